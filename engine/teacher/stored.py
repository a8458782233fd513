"""Whether a store holds the outputs of the teacher that the config names."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import try_to_load_from_cache
from yacs.config import CfgNode

from vitkiln.data.logits.manifest import Manifest, store_differences
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.config.validators import as_list
from vitkiln.utils.distributed import alone, from_first_rank, rank
from vitkiln.utils.errors import RunError, VitkilnError
from vitkiln.utils.log import log, muted
from vitkiln.utils.storage.urls import UNFOLLOWED, is_url

from ..preprocessing import published_name
from .configs import teacher_configs
from .members import JOINER, identity_of, load_members, with_stored_outputs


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
