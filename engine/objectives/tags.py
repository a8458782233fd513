"""Any number of tags for each image: a sigmoid for each, and timm's multi-label losses."""

from collections.abc import Sequence

import torch
from timm.loss import AsymmetricLossMultiLabel, BinaryCrossEntropy
from timm.loss.class_weights import compute_class_weights
from torch import nn
from yacs.config import CfgNode

from vitkiln.data.datasets.images import Images
from vitkiln.data.labels.tags import Tags
from vitkiln.engine.objectives.base import Objective, Prediction, Verdict, ranked
from vitkiln.engine.tasks.base import Task, weighted_sum
from vitkiln.engine.tasks.classification import MultiLabel, MultiLabelDistillation, where_known
from vitkiln.engine.tasks.losses import Loss, check_threshold, class_weights, focusing_exponents

# A store keeps these logits in 8 bits, so their range must be bounded. This keeps them within 0.05 of the truth.
_LEAST_PROBABILITY = 1e-5


class TagsObjective(Objective):
    target = Tags()
    task_class = MultiLabel
    problem_type = "multi_label_classification"

    def task(self, config: CfgNode) -> Task:
        return MultiLabel(config)

    def distillation(self, config: CfgNode) -> Task:
        return MultiLabelDistillation(config)

    def loss(self, config: CfgNode, train_set: Images, device: torch.device) -> Loss:
        train, weights = config.TRAIN, class_weights(config, train_set, _weights_from_counts, device)
        check_threshold(config, least_target=config.MODEL.LABEL_SMOOTHING / 2)
        if train.LOSS in ("focal", "asymmetric"):
            gamma_pos, gamma_neg = focusing_exponents(config)
            clip = train.ASYMMETRIC_CLIP if train.LOSS == "asymmetric" else None
            asymmetric = AsymmetricLossMultiLabel(gamma_neg, gamma_pos, clip, reduction="none", pos_weight=weights)
            return lambda logits, batch: weighted_sum(where_known(asymmetric, logits, batch.targets).sum(1), batch)
        bce = BinaryCrossEntropy(0, train.BCE_TARGET_THRESHOLD, reduction="none", pos_weight=weights)
        return lambda logits, batch: weighted_sum(where_known(bce, logits, batch.targets).mean(1), batch)

    def activate(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.sigmoid()

    def onnx_activation(self, num_outputs: int) -> str:
        return "Sigmoid"

    def average(self, outputs: list[torch.Tensor], shares: Sequence[float]) -> torch.Tensor:
        mean = sum(share * logits.sigmoid() for logits, share in zip(outputs, shares, strict=True))
        return torch.as_tensor(mean).logit(_LEAST_PROBABILITY)

    def predictions(
        self, values: torch.Tensor, classes: list[str], config: CfgNode, top_k: int | None
    ) -> list[Prediction]:
        return ranked(values, classes, top_k or len(classes), config.TEST.THRESHOLD)

    def judge(
        self, values: torch.Tensor, labels: torch.Tensor, classes: list[str], model: nn.Module, config: CfgNode
    ) -> list[Verdict]:
        """The score is the highest probability that one of its tags is wrong."""

        def listed(present: torch.Tensor) -> str:
            return "|".join(classes[tag] for tag in present.nonzero().flatten().tolist())

        rows = zip(
            labels == 1, values >= config.TEST.THRESHOLD, (values - labels.float()).abs().nan_to_num(), strict=True
        )
        return [Verdict(listed(given), listed(predicted), float(gaps.max())) for given, predicted, gaps in rows]


def _weights_from_counts(counts: torch.Tensor, images: int, power: float) -> torch.Tensor:
    weights = compute_class_weights(counts, images, "neg_pos", power)[1]
    return weights.masked_fill(counts == images, 1)  # Without negatives, the ratio would switch the class off.
