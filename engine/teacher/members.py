"""The models that make up a teacher: their configs, loading them, and whether a store holds their outputs.

They are loaded before the data, which may take its classes from them.
"""

import hashlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from yacs.config import CfgNode

from vitkiln.config import SCHEMA, config_values, load_config, output_root, with_values
from vitkiln.data.build import build_input_format, eval_shape
from vitkiln.data.logits.manifest import Manifest, store_differences
from vitkiln.data.logits.outputs import LOGITS, taught_outputs
from vitkiln.data.targets.build import target_for
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.schema import Fact
from vitkiln.utils.config.validators import MODEL_BY_NAME, as_list
from vitkiln.utils.distributed import alone, from_first_rank, rank
from vitkiln.utils.errors import RunError, VitkilnError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.urls import UNFOLLOWED, is_url, without_secrets

from ..inference import TrainedModel, load_trained
from ..parallelize import use_channels_last
from ..preprocessing import published_name, recorded_by_teacher, warn_of_other_decoding
from ..weights_config import WEIGHTS_SUFFIXES, config_of_weights

JOINER = " + "  # Between the members, in an ensemble's identity.


def teacher_configs(config: CfgNode) -> list[CfgNode]:
    """Those of `DISTILL.TEACHER` or, as in TinyViT when there is none, a copy of the student's."""
    teachers = [_load(name, config) for name in as_list(config.DISTILL.TEACHER)] or [config]
    if config.DISTILL.TEACHER_WEIGHTS:
        teachers[0] = with_values(teachers[0], {"MODEL.RESUME": config.DISTILL.TEACHER_WEIGHTS})
    return teachers


def _load(name: str, config: CfgNode) -> CfgNode:
    student = config_values(config)
    inherited = [word for key in SCHEMA.having(Fact.TEACHER_INHERITS) for word in (key, student[key])]
    if not MODEL_BY_NAME.fullmatch(name) and (
        is_url(name) or Path(name).is_dir() or Path(name).suffix.lower() in WEIGHTS_SUFFIXES
    ):
        teacher, withheld = config_of_weights(Namespace(cfg=None, resume=name, opts=inherited), WeightsReader())
        if "MODEL.FACTORY" in withheld:
            raise RunError(
                f"DISTILL.TEACHER: {name} was built by code that is not vitkiln's, and a checkpoint never chooses code "
                "to import. Name its run's config.yaml instead, and the checkpoint in DISTILL.TEACHER_WEIGHTS."
            )
        return with_values(teacher, {"TRAIN.AUTO_RESUME": False})
    teacher = load_config(name, inherited)
    if _output_root(teacher) == SCHEMA.keys["OUTPUT"].default:
        # Its config names no output folder, so look for its run under the student's `--output`.
        teacher = with_values(
            teacher, {"OUTPUT": without_secrets(str(Path(_output_root(config), teacher.MODEL.NAME, teacher.TAG)))}
        )
    # The checkpoints in the student's folder are not the teacher's, and a name always means the published weights.
    if Path(teacher.OUTPUT).resolve() == Path(config.OUTPUT).resolve() or MODEL_BY_NAME.fullmatch(name):
        teacher = with_values(teacher, {"TRAIN.AUTO_RESUME": False})
    return teacher


def _output_root(config: CfgNode) -> str:
    return output_root(config.OUTPUT, config.MODEL.NAME, config.TAG)


def warn_of_students_flags(config: CfgNode, args: Namespace) -> None:
    """For the commands that run only the teacher."""
    advice = {
        "resume": "DISTILL.TEACHER_WEIGHTS",
        "pretrained": "DISTILL.TEACHER_WEIGHTS",
        "ema": "TEST.USE_EMA in its config",
    }
    for flag, instead in advice.items():
        if config.DISTILL.TEACHER and getattr(args, flag):
            log.warning(f"--{flag} is the student's, and does nothing for the teacher. For that, set {instead}.")


def identity_of(member: TrainedModel) -> dict[str, str]:
    """What makes its outputs differ from another model's. Stores and checkpoints record it in these words."""
    digest, config = hashlib.sha256(), member.config
    normalisation = build_input_format(config).normalisation
    for tensor in member.model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            digest.update(tensor.cpu().flatten().view(torch.uint8).numpy().data)
    return {
        "name": config.MODEL.NAME,
        "weights": digest.hexdigest()[:16],
        "input": f"{eval_shape(config)}, {config.DATA.IN_CHANS} channels, {config.DATA.INTERPOLATION}",
        "normalisation": normalisation.name or str(normalisation),
    }


def load_members(
    student: CfgNode, device: torch.device, reader: WeightsReader, begun_with: dict[str, Any]
) -> list[TrainedModel]:
    """`begun_with` is the teacher's identity in the store or run that is being continued. Its input stays the same."""
    members = []
    for number, config in enumerate(teacher_configs(student)):
        identity = {name: "".join(str(value).split(JOINER)[number : number + 1]) for name, value in begun_with.items()}
        trained = load_trained(config, device, reader, "The teacher", overriding=recorded_by_teacher(identity))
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
        members.append(trained)
    return members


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
    names, weights, runs = from_first_rank(_identify(config, stored) if rank() == 0 else ("", "", []))
    if weights and weights != stored.teacher["weights"]:
        raise RunError(
            f"{config.DISTILL.TEACHER_LOGITS_PATH} was saved from other weights ({stored.teacher['name']}, hash "
            f"{stored.teacher['weights']}) than those of DISTILL.TEACHER ({names}, hash {weights}). Save a store in "
            "another folder or, to train from this one, add --opts DISTILL.TEACHER none"
        )
    if not weights and names != stored.teacher["name"]:
        log.warning(f"The store holds the outputs of {stored.teacher['name']}, but DISTILL.TEACHER names {names}.")
    return runs


def _identify(config: CfgNode, stored: Manifest) -> tuple[str, str, list[dict[str, Any]]]:
    """The teacher's name and, if its weights are at hand, their hash and their runs."""
    names = str(config.DISTILL.TEACHER)
    try:
        with alone(), muted(), torch.random.fork_rng(devices=[]):
            if any(name.startswith(UNFOLLOWED) for name in as_list(config.DISTILL.TEACHER)):
                return stored.teacher["name"], "", []
            teachers = teacher_configs(config)
            names = JOINER.join(teacher.MODEL.NAME for teacher in teachers)
            if not all(map(_is_at_hand, teachers)):
                return names, "", []
            members = load_members(
                with_stored_outputs(config, stored), torch.device("cpu"), WeightsReader(), stored.teacher
            )
    except VitkilnError:
        return names, "", []
    return names, JOINER.join(identity_of(member)["weights"] for member in members), [member.run for member in members]


def _is_at_hand(teacher: CfgNode) -> bool:
    name = teacher.MODEL.RESUME or teacher.MODEL.PRETRAINED or published_name(teacher)
    if is_url(name) or is_url(teacher.OUTPUT):  # Unlike a published model, the user's own file may have been replaced.
        return bool(name)
    has_run = teacher.TRAIN.AUTO_RESUME and any(Path(teacher.OUTPUT).glob("ckpt_*.pth"))
    if not name or has_run or Path(name.removeprefix("local-dir:")).exists():
        return True
    try:
        described = timm.get_pretrained_cfg(name) if timm.is_model(name) else None
        repository = described.hf_hub_id if described else name.rpartition(":")[2]
        files = ("model.safetensors", "pytorch_model.bin")
        return any(isinstance(try_to_load_from_cache(repository or "", file), str) for file in files)
    except (ValueError, RuntimeError):  # It is no name on the hub.
        return False
