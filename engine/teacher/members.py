"""The models that make up a teacher: their configs, loading them, and whether a store holds their outputs.

They are loaded before the data, which may take its classes from them.
"""

import math
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_from_file, config_values, origin_of, with_values
from vitkiln.data.build import Preprocessing
from vitkiln.data.labels.build import target_for
from vitkiln.data.migrations.files import earlier_teachers
from vitkiln.data.store.manifest import Manifest, store_differences
from vitkiln.data.store.outputs import LOGITS, DistillTargets
from vitkiln.engine.checkpoint.preprocessing import recorded_by_teacher, warn_of_other_decoding
from vitkiln.engine.checkpoint.stored_config import config_from_weights
from vitkiln.engine.device import use_channels_last
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.models.classes import as_logits
from vitkiln.models.heads import MEAN, STD
from vitkiln.models.weights.names import WEIGHTS_SUFFIXES, is_for_training, starting_weights, weights_of
from vitkiln.models.weights.read import WeightsReader, hash_of
from vitkiln.utils.config.files import output_root
from vitkiln.utils.config.schema import Fact, Layer, Setting
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list
from vitkiln.utils.distributed import alone, from_first_rank, rank
from vitkiln.utils.errors import RunError, VitkilnError, differences, indented
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.urls import UNFOLLOWED, is_url, without_secrets
from vitkiln.utils.torch_internals import tree_map
from vitkiln.utils.user_code import user_code

JOINER = " + "  # Between the members, in an ensemble's identity.
_TEST_OUTPUTS = 8
_TOLERANCE = 2e-4  # Of those, relative to the largest. Rounding in float32 is about a hundredth of that.


def teacher_configs(config: CfgNode) -> list[CfgNode]:
    """Return the configs of `DISTILL.TEACHER` or, as in TinyViT when there is none, the student's own."""
    student = config_values(config)
    shared = {name: student[name] for name in SCHEMA.having(Fact.TEACHER_INHERITS)}
    inherited = SCHEMA.parse_values(shared, "the student's config", Layer.OPTS)
    root = output_root(config.OUTPUT, config.MODEL.NAME, config.TAG)
    teachers = [_read_config(name, inherited, root, config.OUTPUT) for name in as_list(config.DISTILL.TEACHER)]
    if not teachers:
        # With `--cfg timm:NAME`, the keys for training only say which views to save.
        is_named = MODEL_BY_NAME.fullmatch(origin_of(config, "MODEL.TYPE"))
        teachers = [_ignoring_its_run(config) if is_named else config]
    if config.DISTILL.TEACHER_WEIGHTS:
        teachers[0] = with_values(teachers[0], {"MODEL.RESUME": config.DISTILL.TEACHER_WEIGHTS})
    return teachers


def _read_config(name: str, inherited: list[Setting], students_root: str, students_folder: str) -> CfgNode:
    """Return the config that one entry of `DISTILL.TEACHER` names, or that its weights describe."""
    is_path = Path(name).is_dir() or Path(name).suffix.lower() in WEIGHTS_SUFFIXES
    if is_path or is_url(name) or MODEL_BY_NAME.fullmatch(name):
        teacher, withheld = config_from_weights(name, inherited, WeightsReader())
        if "MODEL.FACTORY" in withheld:
            raise RunError(
                f"DISTILL.TEACHER: {name} was built by code that is not vitkiln's, and a checkpoint never chooses code "
                "to import. Name its run's config.yaml instead."
            )
        return teacher
    teacher = config_from_file(name, inherited)
    if output_root(teacher.OUTPUT, teacher.MODEL.NAME, teacher.TAG) == SCHEMA.keys["OUTPUT"].default:
        # Its config names no output folder, so look for its run under the student's `--output`.
        folder = Path(students_root, teacher.MODEL.NAME, teacher.TAG)
        teacher = with_values(teacher, {"OUTPUT": without_secrets(str(folder))})
    if Path(teacher.OUTPUT).resolve() == Path(students_folder).resolve() and not is_for_training(teacher):
        return _ignoring_its_run(teacher)  # The checkpoints there are the student's.
    return teacher


def _ignoring_its_run(config: CfgNode) -> CfgNode:
    return with_values(config, {"MODEL.RESUME": config.MODEL.RESUME or starting_weights(config)})


def warn_of_students_flags(args: Namespace) -> None:
    """Refuse or warn of flags that do not reach `DISTILL.TEACHER`, in a command that runs only the teacher."""
    if args.ema:
        raise RunError("--ema is the student's. For the teacher's EMA weights, set TEST.USE_EMA in its config.")
    for flag in ("resume", "pretrained"):
        if getattr(args, flag):
            log.warning(
                f"--{flag} is the student's, and does nothing for the teacher. For that, set DISTILL.TEACHER_WEIGHTS."
            )


def load_members(
    student: CfgNode, device: torch.device, reader: WeightsReader, recorded: dict[str, Any]
) -> list[TrainedModel]:
    """Load the teacher's models. `recorded` is its identity in the store or run that is being continued, if any."""
    members, targets = [], DistillTargets.from_config(student)
    for number, config in enumerate(teacher_configs(student)):
        identity = {name: _entry_of_member(str(value), number) for name, value in recorded.items()}
        member = _load_member(config, targets, identity, device, reader)
        subject = "The teacher sees the images that the student decodes, but"
        warn_of_other_decoding(student, config_values(member.config), subject)
        if not identity or "layers" in identity:
            # Of outputs that differ only by rounding, every rank and every later job records the same ones.
            own, stored = _test_outputs(member, device), identity.get("layers", "")
            agreed = from_first_rank(stored if _are_close(stored, own) else own)
            member.layers = agreed if _are_close(agreed, own) else own
        members.append(member)
    return members


def _entry_of_member(joined: str, number: int) -> str:
    entries = joined.split(JOINER)
    return entries[number] if number < len(entries) else ""


def _load_member(
    config: CfgNode, targets: DistillTargets, identity: dict[str, str], device: torch.device, reader: WeightsReader
) -> TrainedModel:
    """Load one model. If it has a recorded `identity`, its input stays as it was."""

    def load(weights: str) -> TrainedModel:
        chosen = config if weights == config.MODEL.RESUME else with_values(config, {"MODEL.RESUME": weights})
        member = load_trained(chosen, device, reader, "The teacher", overriding=recorded_by_teacher(identity))
        _prepare_to_teach(member, targets)
        return member

    # Its name may have meant other weights when the identity was recorded. Take those that have the recorded hash.
    for weights in earlier_teachers(identity, config.MODEL.RESUME, config.OUTPUT, starting_weights(config)):
        with suppress(VitkilnError):
            member = load(weights)
            if hash_of(member.model.state_dict()) == identity["weights"]:
                return member
    return load(config.MODEL.RESUME)


def _prepare_to_teach(member: TrainedModel, targets: DistillTargets) -> None:
    """Drop a head that the student does not learn from, or check that it predicts the student's kind of label."""
    if LOGITS in targets.outputs:
        member.require_classifier("To distil its features, set DISTILL.TARGET to embedding.")
        taught, learned = target_for(member.config), targets.label_kind
        if taught != learned:
            raise RunError(
                f"The teacher, {member.origin}, predicts {taught.name} and the student {learned.name}, which cannot "
                f"teach each other. Check DATA.{taught.key or learned.key}."
            )
    else:
        member.drop_head()
    use_channels_last(member.model)


def classes_of(members: Sequence[TrainedModel]) -> list[str] | None:
    """Return the classes that unlabelled images get: those of the first member, if it has any."""
    return (members[0].output_names or None) if members else None


def identity_of(*members: TrainedModel) -> dict[str, str]:
    """Return what makes these models' outputs differ from others'. Stores and checkpoints record it in these words."""
    entries = defaultdict(list)
    for member in members:
        preprocessing = Preprocessing.from_config(member.config)
        normalisation, interpolation = (
            preprocessing.input_format.normalisation,
            preprocessing.input_format.interpolation,
        )
        entries["name"].append(member.config.MODEL.NAME)
        entries["weights"].append(hash_of(member.model.state_dict()))
        entries["input"].append(f"{preprocessing.shape}, {len(normalisation.mean)} channels, {interpolation}")
        entries["normalisation"].append(normalisation.name or str(normalisation))
        if member.layers:
            entries["layers"].append(member.layers)
    return {name: JOINER.join(values) for name, values in entries.items()}


@torch.no_grad()
def _test_outputs(member: TrainedModel, device: torch.device) -> str:
    """Return a few of its outputs for a fixed pattern, in float32.

    They show what the layers compute. A list of the layers would miss a number of heads, and would change whenever a
    library renames a class.
    """

    def pattern(values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point():
            steps = torch.arange(values.numel(), dtype=torch.float64).view(values.shape)
            values = (1.5 * torch.sin(60 * steps / steps.numel()) + 0.5 * torch.sin(steps / 7)).float()
        return values.to(device)

    samples = tree_map(pattern, member.spec.example(2))
    # cuDNN would compute convolutions in TF32.
    with user_code("the teacher"), torch.backends.cudnn.flags(enabled=False), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        outputs = member.model(samples)
    outputs = as_logits(outputs, None) if member.num_outputs else outputs
    if (std := getattr(member.model, STD, None)) is not None:
        outputs = (outputs - getattr(member.model, MEAN, 0)) / std
    values = outputs.flatten().tolist()
    return "outputs " + " ".join(f"{value:.6g}" for value in values[:: math.ceil(len(values) / _TEST_OUTPUTS)])


def _are_close(first: str, second: str) -> bool:
    a, b = (np.array(text.split()[1:], float) for text in (first, second))
    return first == second or (len(a) == len(b) and np.abs(a - b).max() <= _TOLERANCE * (0.1 + np.abs(a).max()))


def with_stored_outputs(config: CfgNode, stored: Manifest | None) -> CfgNode:
    """Return the config for a store's teacher, which gives all of its outputs even if this student learns only some."""
    if stored is None or stored.missing_targets(DistillTargets.from_config(config)):
        return config
    outputs = stored.outputs if stored.further_outputs else stored.outputs[0]
    return with_values(config, {"DISTILL.TARGET": outputs, "DISTILL.LOSS_WEIGHTS": []})


def teacher_changes(stored: Manifest, identity: dict[str, Any]) -> list[str]:
    """Return how a teacher differs from the store's. Its name alone may differ."""
    changes = store_differences(stored.teacher, identity | {"name": stored.teacher["name"]})
    return [f"the teacher's {change}" for change in changes]


def check_stores_teacher(config: CfgNode, stored: Manifest) -> list[dict[str, Any]]:
    """Refuse a store from another teacher than the config names. Return what its weights record of their runs.

    A store is meant to make the teacher unnecessary, so this needs no weights, and downloads none from a hub.
    """
    is_named = config.DISTILL.TEACHER or config.DISTILL.TEACHER_WEIGHTS
    # If the store holds other outputs, opening it names that cause.
    if not is_named or stored.missing_targets(DistillTargets.from_config(config)):
        return []
    identity, runs = from_first_rank(_identify_offline(config, stored) if rank() == 0 else ({}, []))
    compared = ["weights" if "weights" in identity else "name"]  # With the same weights, its name may differ.
    if identity.get("input") == stored.teacher["input"]:
        compared.append("layers")
    known = {name: identity[name] for name in compared if name in identity}
    if changes := differences(stored.teacher, known, "in the store"):
        raise RunError(
            f"{config.DISTILL.TEACHER_LOGITS_PATH} was saved from other weights or layers ({stored.teacher['name']}) "
            f"than those of DISTILL.TEACHER ({identity['name']}):{indented(changes.values())}\nSave a store in another "
            "folder or, to train from this one, add --opts DISTILL.TEACHER none"
        )
    return runs


def _identify_offline(config: CfgNode, stored: Manifest) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """Return as much of the teacher's identity as is known without a download, and its members' runs."""
    identity: dict[str, str] = {}
    if any(name.startswith(UNFOLLOWED) for name in as_list(config.DISTILL.TEACHER)):
        return identity, []
    with suppress(VitkilnError), alone(), muted(), torch.random.fork_rng(devices=[]):
        configs = teacher_configs(config)
        identity["name"] = JOINER.join(each.MODEL.NAME for each in configs)
        if all(_needs_no_hub(weights_of(each)) for each in configs):
            student = with_stored_outputs(config, stored)
            members = load_members(student, torch.device("cpu"), WeightsReader(), stored.teacher)
            return identity_of(*members), [member.run for member in members]
    return identity, []


def _needs_no_hub(weights: str) -> bool:
    name = re.sub("^(timm|transformers):", "", weights)
    # Unlike a published model, the user's own file at a URL may have been replaced.
    if is_url(name) or Path(name.removeprefix("local-dir:")).exists():
        return True
    try:
        described = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        repository = described.hf_hub_id if described else name.rpartition(":")[2]
        files = ("model.safetensors", "pytorch_model.bin")
        return any(isinstance(try_to_load_from_cache(repository or "", file), str) for file in files)
    except (ValueError, RuntimeError):  # It is no name on the hub.
        return False
