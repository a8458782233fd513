"""The models that make up a teacher. They are loaded before the data, which may take its classes from them."""

import hashlib
from collections.abc import Sequence
from typing import Any

import torch
from yacs.config import CfgNode

from vitkiln.config import config_values, with_values
from vitkiln.data.build import build_input_format, eval_shape
from vitkiln.data.logits.manifest import Manifest
from vitkiln.data.logits.outputs import LOGITS, taught_outputs
from vitkiln.data.targets.build import target_for
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.errors import RunError

from ..inference import TrainedModel, load_trained
from ..parallelize import use_channels_last
from ..preprocessing import recorded_by_teacher, warn_of_other_decoding
from .configs import teacher_configs

JOINER = " + "  # Between the members, in an ensemble's identity.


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
