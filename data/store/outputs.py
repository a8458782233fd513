"""The outputs of a teacher that a student can learn, and what its own head is then for."""

from collections.abc import Mapping

from yacs.config import CfgNode

from vitkiln.utils.config.validators import as_list

LOGITS = "logits"  # Whatever the head gives.
EMBEDDING = "embedding"  # The head's input or, for a model without a head, its output.
PATCHES = "patches"  # The last feature map, before pooling.
OUTPUTS = (LOGITS, EMBEDDING, PATCHES)


def taught_outputs(config: CfgNode) -> list[str]:
    """In the order of `OUTPUTS`."""
    return [output for output in OUTPUTS if output in as_list(config.DISTILL.TARGET)]


def learns_classes(config: CfgNode) -> bool:
    return LOGITS in taught_outputs(config) or bool(config.DISTILL.HARD_LABEL_WEIGHT)


def projection_width(config: CfgNode, teacher_widths: Mapping[str, int]) -> int:
    """A student that learns no classes has a head of this width, which exports drop. For any other it is 0."""
    return 0 if learns_classes(config) else teacher_widths.get(taught_outputs(config)[0], 0)
