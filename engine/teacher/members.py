"""The models that make up a teacher: their configs, loading them, and whether a store holds their outputs.

They are loaded before the data, which may take its classes from them.
"""

import math
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import try_to_load_from_cache
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_from_file, config_values, origin_of, with_values
from vitkiln.data.build import build_input_format, eval_shape
from vitkiln.data.labels.build import target_for
from vitkiln.data.migrations.files import earlier_teachers
from vitkiln.data.store.manifest import Manifest, store_differences
from vitkiln.data.store.outputs import LOGITS, taught_outputs
from vitkiln.engine.checkpoint.preprocessing import Recorded, recorded_by_teacher, warn_of_other_decoding
from vitkiln.engine.checkpoint.stored_config import config_from_weights
from vitkiln.engine.device import use_channels_last
from vitkiln.engine.inference.load import TrainedModel, load_trained
from vitkiln.models.classes import as_logits
from vitkiln.models.example import example_samples
from vitkiln.models.units import MEAN, STD
from vitkiln.models.weights.names import WEIGHTS_SUFFIXES, is_for_training, starting_weights, weights_of
from vitkiln.models.weights.read import WeightsReader, hash_of
from vitkiln.utils.config.files import output_root
from vitkiln.utils.config.schema import Fact, Layer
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
    """Those of `DISTILL.TEACHER` or, as in TinyViT when there is none, a copy of the student's."""
    teachers = [_load(name, config) for name in as_list(config.DISTILL.TEACHER)] or [config]
    if config.DISTILL.TEACHER_WEIGHTS:
        teachers[0] = with_values(teachers[0], {"MODEL.RESUME": config.DISTILL.TEACHER_WEIGHTS})
    elif not config.DISTILL.TEACHER and MODEL_BY_NAME.fullmatch(origin_of(config, "MODEL.TYPE")):
        # With `--cfg timm:NAME`, the keys for training only say which views to save.
        teachers[0] = _without_run(config)
    return teachers


def _load(name: str, config: CfgNode) -> CfgNode:
    student = config_values(config)
    values = {key: student[key] for key in SCHEMA.having(Fact.TEACHER_INHERITS)}
    inherited = SCHEMA.parse_values(values, "the student's config", Layer.OPTS)
    is_path = Path(name).is_dir() or Path(name).suffix.lower() in WEIGHTS_SUFFIXES
    is_weights = is_path or is_url(name) or MODEL_BY_NAME.fullmatch(name)
    if is_weights:
        teacher, withheld = config_from_weights(name, inherited, WeightsReader())
        if "MODEL.FACTORY" in withheld:
            raise RunError(
                f"DISTILL.TEACHER: {name} was built by code that is not vitkiln's, and a checkpoint never chooses code "
                "to import. Name its run's config.yaml instead."
            )
        return teacher
    teacher = config_from_file(name, inherited)
    if _output_root(teacher) == SCHEMA.keys["OUTPUT"].default:
        # Its config names no output folder, so look for its run under the student's `--output`.
        teacher = with_values(
            teacher, {"OUTPUT": without_secrets(str(Path(_output_root(config), teacher.MODEL.NAME, teacher.TAG)))}
        )
    if Path(teacher.OUTPUT).resolve() == Path(config.OUTPUT).resolve() and not is_for_training(teacher):
        return _without_run(teacher)  # The checkpoints there are the student's.
    return teacher


def _without_run(config: CfgNode) -> CfgNode:
    return with_values(config, {"MODEL.RESUME": config.MODEL.RESUME or starting_weights(config)})


def _output_root(config: CfgNode) -> str:
    return output_root(config.OUTPUT, config.MODEL.NAME, config.TAG)


def warn_of_students_flags(config: CfgNode, args: Namespace) -> None:
    """For the commands that run only the teacher."""
    if config.DISTILL.TEACHER and args.ema:
        raise RunError("--ema is the student's. For the teacher's EMA weights, set TEST.USE_EMA in its config.")
    for flag in ("resume", "pretrained"):
        if config.DISTILL.TEACHER and getattr(args, flag):
            log.warning(
                f"--{flag} is the student's, and does nothing for the teacher. For that, set DISTILL.TEACHER_WEIGHTS."
            )


def identity_of(member: TrainedModel) -> dict[str, str]:
    """What makes its outputs differ from another model's. Stores and checkpoints record it in these words."""
    config = member.config
    normalisation = build_input_format(config).normalisation
    return {
        "name": config.MODEL.NAME,
        "weights": hash_of(member.model.state_dict()),
        "input": f"{eval_shape(config)}, {config.DATA.IN_CHANS} channels, {config.DATA.INTERPOLATION}",
        "normalisation": normalisation.name or str(normalisation),
        **({"layers": member.layers} if member.layers else {}),
    }


def load_members(
    student: CfgNode, device: torch.device, reader: WeightsReader, begun_with: dict[str, Any]
) -> list[TrainedModel]:
    """`begun_with` is the teacher's identity in the store or run that is being continued. Its input stays the same."""
    members = []
    for number, config in enumerate(teacher_configs(student)):
        identity = {name: "".join(str(value).split(JOINER)[number : number + 1]) for name, value in begun_with.items()}
        load = partial(_load_member, student, device, reader, recorded_by_teacher(identity))
        trained = _as_begun(config, identity, load) or load(config)
        if not identity or "layers" in identity:
            # Of outputs that differ only by rounding, every rank and every later job records the same ones.
            own, stored = _test_outputs(trained, device), identity.get("layers", "")
            known = from_first_rank(stored if _are_close(stored, own) else own)
            trained.layers = known if _are_close(known, own) else own
        members.append(trained)
    return members


def _load_member(
    student: CfgNode, device: torch.device, reader: WeightsReader, begun_with: Recorded, config: CfgNode
) -> TrainedModel:
    trained = load_trained(config, device, reader, "The teacher", overriding=begun_with)
    subject = "The teacher sees the images that the student decodes, but"
    warn_of_other_decoding(student, config_values(trained.config), subject)
    if LOGITS not in taught_outputs(student):
        trained.drop_head()
    else:
        trained.require_classifier("To distil its features, set DISTILL.TARGET to embedding.")
    taught, learned = target_for(trained.config), target_for(student)
    if trained.classifies and taught != learned:
        raise RunError(
            f"The teacher, {trained.origin}, predicts {taught.name} and the student {learned.name}, which cannot "
            f"teach each other. Check DATA.{taught.key or learned.key}."
        )
    use_channels_last(trained.model)
    return trained


def _as_begun(
    config: CfgNode, identity: dict[str, str], load: Callable[[CfgNode], TrainedModel]
) -> TrainedModel | None:
    """The weights that have the identity's hash, if the teacher's name may have meant others when it was recorded."""
    for name in earlier_teachers(identity, config.MODEL.RESUME, config.OUTPUT, starting_weights(config)):
        with suppress(VitkilnError):
            trained = load(with_values(config, {"MODEL.RESUME": name}))
            if hash_of(trained.model.state_dict()) == identity["weights"]:
                return trained
    return None


@torch.no_grad()
def _test_outputs(member: TrainedModel, device: torch.device) -> str:
    """A few of its outputs for a fixed pattern, in float32.

    They show what the layers compute. A list of the layers would miss a number of heads, and would change whenever a
    library renames a class.
    """

    def pattern(values: torch.Tensor) -> torch.Tensor:
        if values.is_floating_point():
            steps = torch.arange(values.numel(), dtype=torch.float64).view(values.shape)
            values = (1.5 * torch.sin(60 * steps / steps.numel()) + 0.5 * torch.sin(steps / 7)).float()
        return values.to(device)

    samples = tree_map(pattern, example_samples(member.config, 2))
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
    """A store's teacher gives all of the store's outputs, even if this student learns only some."""
    if not (stored and stored.serves(config)):
        return config
    outputs = stored.outputs if stored.further_outputs else stored.outputs[0]
    return with_values(config, {"DISTILL.TARGET": outputs, "DISTILL.LOSS_WEIGHTS": []})


def classes_of(members: Sequence[TrainedModel]) -> list[str] | None:
    """What unlabelled images are classified into: the classes of the first member, if it has any."""
    return (members[0].output_names or None) if members else None


def teacher_changes(stored: Manifest, teacher: dict[str, Any]) -> list[str]:
    """How `teacher` differs from the store's. Its name alone may differ."""
    return [
        f"the teacher's {change}"
        for change in store_differences(stored.teacher, teacher | {"name": stored.teacher["name"]})
    ]


def check_stores_teacher(config: CfgNode, stored: Manifest) -> list[dict[str, Any]]:
    """Returns what the teachers' weights record of their runs, if they are at hand.

    A store is meant to make the teacher unnecessary, so this needs no weights, and downloads none from a hub.
    """
    # If the store holds other outputs, opening it names that cause.
    if not (config.DISTILL.TEACHER or config.DISTILL.TEACHER_WEIGHTS) or not stored.serves(config):
        return []
    teacher, runs = from_first_rank(_identify(config, stored) if rank() == 0 else ({}, []))
    compared = ["weights" if "weights" in teacher else "name"]  # With the same weights, its name may differ.
    if teacher.get("input") == stored.teacher["input"]:
        compared.append("layers")
    if changes := differences(
        stored.teacher, {name: teacher[name] for name in compared if name in teacher}, "in the store"
    ):
        raise RunError(
            f"{config.DISTILL.TEACHER_LOGITS_PATH} was saved from other weights or layers ({stored.teacher['name']}) "
            f"than those of DISTILL.TEACHER ({teacher['name']}):{indented(changes.values())}\nSave a store in another "
            "folder or, to train from this one, add --opts DISTILL.TEACHER none"
        )
    return runs


def _identify(config: CfgNode, stored: Manifest) -> tuple[dict[str, str], list[dict[str, Any]]]:
    """As much of the teacher's identity as is known without a download, and its members' runs."""
    teacher: dict[str, str] = {}
    with suppress(VitkilnError), alone(), muted(), torch.random.fork_rng(devices=[]):
        if any(name.startswith(UNFOLLOWED) for name in as_list(config.DISTILL.TEACHER)):
            return {}, []
        configs = teacher_configs(config)
        teacher["name"] = JOINER.join(each.MODEL.NAME for each in configs)
        if all(map(_is_at_hand, configs)):
            members = load_members(
                with_stored_outputs(config, stored), torch.device("cpu"), WeightsReader(), stored.teacher
            )
            identities = list(map(identity_of, members))
            teacher = {name: JOINER.join(each[name] for each in identities) for name in identities[0]}
            return teacher, [member.run for member in members]
    return teacher, []


def _is_at_hand(teacher: CfgNode) -> bool:
    name = re.sub("^(timm|transformers):", "", weights_of(teacher))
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
