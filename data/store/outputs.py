"""The outputs of a teacher, and which of them a student learns."""

from collections.abc import Mapping
from dataclasses import dataclass

from yacs.config import CfgNode

from vitkiln.data.labels.base import Target
from vitkiln.data.labels.build import target_for
from vitkiln.utils.config.validators import as_list

LOGITS = "logits"  # Whatever the head gives.
EMBEDDING = "embedding"  # The head's input or, for a model without a head, its output.
PATCHES = "patches"  # The last feature map, before pooling.
OUTPUTS = (LOGITS, EMBEDDING, PATCHES)


@dataclass(frozen=True)
class DistillTargets:
    """What a student learns. Without a teacher, these are the logits of its own labels."""

    outputs: list[str]  # In the order of `OUTPUTS`.
    label_kind: Target
    uses_labels: bool  # Whether the labels' loss is added to the teacher's.

    @classmethod
    def from_config(cls, config: CfgNode) -> "DistillTargets":
        outputs = [output for output in OUTPUTS if output in as_list(config.DISTILL.TARGET)]
        return cls(outputs, target_for(config), bool(config.DISTILL.HARD_LABEL_WEIGHT))

    @property
    def learns_classes(self) -> bool:
        return LOGITS in self.outputs or self.uses_labels

    @property
    def stored_as(self) -> list[str]:
        """The outputs as a manifest names them. The name of the logits depends on the kind of label."""
        return [self.label_kind.stored_as if output == LOGITS else output for output in self.outputs]

    def projection_width(self, teacher_widths: Mapping[str, int]) -> int:
        """Return the width of a head that projects to the teacher's features, or 0 if the head learns classes."""
        return 0 if self.learns_classes else teacher_widths.get(self.outputs[0], 0)
