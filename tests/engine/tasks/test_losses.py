"""Each loss against its formula, and as a sum that does not depend on how a step is split."""

import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torchvision.datasets import FakeData

from helpers.configs import SGD, tiny_config
from helpers.runs import assert_same, checkpoint, train
from vitkiln.data.datasets.custom import CustomImages
from vitkiln.data.labels.build import target_for
from vitkiln.data.loading.batch import to_batch
from vitkiln.data.sources.decode import Decoding
from vitkiln.engine import load
from vitkiln.engine.tasks.build import build_supervised_task
from vitkiln.engine.tasks.supervised import LossOptions
from vitkiln.utils.errors import RunError

LOGITS = torch.tensor([[2.0, -1, 0.5], [0.3, 0.2, -2]])
LABELS, MULTI = torch.tensor([0, 2]), torch.tensor([[True, False, True], [False] * 3])
P, S = LOGITS.softmax(1)[[0, 1], LABELS], torch.where(MULTI, LOGITS.sigmoid(), 1 - LOGITS.sigmoid())
CLIPPED = torch.where(MULTI, S, (S + 0.05).clamp(max=1))


def loss_of(settings, labels=LABELS, **fields):
    multi_label = labels.ndim == 2
    config = tiny_config("", {"MODEL.LABEL_SMOOTHING": 0, "DATA.MULTI_LABEL": multi_label}, settings)
    dataset = CustomImages(FakeData(10), ["a", "b", "c"], Decoding(), target_for(config))
    dataset.dataset.targets = [0] * 6 + [1] * 3 + [2]
    batch = {"samples": None, "labels": labels, "ids": None, "positions": None, "step": None, "ends_step": True}
    task = build_supervised_task(config)
    task.criterion = task.build_criterion(LossOptions.from_config(config), dataset, "cpu")
    return task.loss(LOGITS, to_batch(batch | fields, dataset, 0.0)).item()


@pytest.mark.parametrize(
    ("settings", "labels", "expected"),
    [
        ({"TRAIN.LOSS": "focal"}, LABELS, -((1 - P) ** 2 * P.log()).sum()),
        ({"TRAIN.LOSS": "asymmetric"}, LABELS, -((1 - P) * P.log()).sum()),
        ({"TRAIN.LOSS": "bce"}, LABELS, F.binary_cross_entropy_with_logits(LOGITS, F.one_hot(LABELS).float()) * 2),
        ({"TRAIN.CLASS_WEIGHTS": "balanced"}, LABELS, -(torch.tensor([10 / 18, 10 / 3]) * P.log()).sum()),
        ({"TRAIN.CLASS_WEIGHTS": "{c: 4}"}, LABELS, -(torch.tensor([1, 4]) * P.log()).sum()),
        ({}, MULTI, -S.log().mean(1).sum()),
        ({"TRAIN.CLASS_WEIGHTS": [3, 3, 3]}, MULTI, -(S.log() * (1 + 2 * MULTI)).mean(1).sum()),
        ({"TRAIN.LOSS": "focal"}, MULTI, -((1 - S) ** 2 * S.log()).sum()),
        ({"TRAIN.LOSS": "asl"}, MULTI, -((1 - CLIPPED) ** torch.where(MULTI, 1, 4) * CLIPPED.log()).sum()),
    ],
)
def test_losses_by_hand(settings, labels, expected):
    assert loss_of(settings, labels) == pytest.approx(expected.item(), rel=1e-5)


def test_mixed_targets_and_unreadable_images():
    mixed = {"mix_weights": torch.tensor([0.9, 0.7])}
    targets = torch.tensor([[0.9, 0, 0.1], [0.3, 0, 0.7]])
    expected = F.cross_entropy(LOGITS, targets, torch.tensor([1.0, 2, 3]), reduction="sum")
    assert loss_of({"TRAIN.CLASS_WEIGHTS": [1, 2, 3]}, **mixed) == pytest.approx(expected.item())
    expected = F.binary_cross_entropy_with_logits(LOGITS, (targets > 0.2).float()) * 2
    assert loss_of({"TRAIN.LOSS": "bce", "TRAIN.BCE_TARGET_THRESHOLD": 0.2}, **mixed) == pytest.approx(expected.item())
    assert loss_of({}, MULTI, weights=torch.tensor([1.0, 0])) == pytest.approx(-S[0].log().mean().item())


@pytest.mark.parametrize(
    ("weights", "message"),
    [([0, 0, 0], "not all 0"), ([1e300, 1, 1], "ordinary numbers"), ([1, 2], "2 weights"), ("{d: 2}", "no class d")],
)
def test_nonsense_class_weights_are_refused(weights, message):
    with pytest.raises(RunError, match=rf"TRAIN\.CLASS_WEIGHTS.*{message}"):
        loss_of({"TRAIN.CLASS_WEIGHTS": weights})


@pytest.mark.parametrize(
    ("kind", "targets", "expected"),
    [
        ({}, LABELS, 2 * math.log(3)),
        ({"DATA.MULTI_LABEL": True}, MULTI.float(), 2 * math.log(2)),
        ({"DATA.REGRESSION": True}, torch.tensor([[1.0, 4, 7], [4, 4, math.nan]]), 6),
    ],
)
def test_a_guess_gives_all_classes_one_logit_and_each_column_its_mean(kind, targets, expected):
    task = build_supervised_task(tiny_config("", kind))
    task.centre = 4
    batch = SimpleNamespace(ids=torch.arange(2), targets=targets, weights=None, num_classes=3, label_smoothing=0.0)
    assert task.guessing_loss(batch).item() == pytest.approx(expected)


def test_weighted_focal_loss_does_not_depend_on_the_split(small_set, tmp_path):
    settings = SGD | {"TRAIN.LOSS": "focal", "TRAIN.CLASS_WEIGHTS": "{ant: 5}", "DATA.SAMPLING": "balanced"}
    train(small_set, tmp_path / "whole", settings)
    train(small_set, tmp_path / "split", settings, {"DATA.BATCH_SIZE": 4, "TRAIN.ACCUMULATION_STEPS": 2})
    assert_same(
        *(checkpoint(tmp_path / name, "ckpt_epoch_0.pth")["model"] for name in ("whole", "split")), rtol=1e-3, atol=1e-5
    )
    assert load(tmp_path / "whole/naflexvit/default").evaluate()["samples"] == 10  # It has no training set to count.
