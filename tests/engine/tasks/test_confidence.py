"""The statistics of calibration, by hand and against scikit-learn."""

import pytest
import torch
from sklearn.metrics import precision_recall_curve

from vitkiln.engine import Classification
from vitkiln.engine.tasks.confidence import NEVER, best_threshold, calibration_error, upper_bound


def test_the_temperature_undoes_a_known_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(5000, 4, generator=generator)
    labels = logits.softmax(1).multinomial(1, generator=generator)[:, 0]
    assert Classification().fit_temperature(3 * logits, labels) == pytest.approx(3, rel=0.05)


def test_validation_without_mistakes_does_not_make_all_certain():
    logits, labels = torch.eye(2)[[0, 1] * 25], torch.tensor([0, 1] * 25)
    assert (logits / Classification().fit_temperature(logits, labels)).softmax(1).max() == pytest.approx(
        0.99, abs=0.002
    )


def test_the_calibration_error_by_hand():
    probabilities, is_right = torch.tensor([0.9, 0.9, 0.9, 0.9, 0.5, 0.5, 1.0]), torch.tensor([1, 1, 1, 0, 1, 1, 1])
    assert calibration_error(probabilities, is_right) == pytest.approx(100 * (4 * 0.15 + 2 * 0.5) / 7)


def test_a_bound_allows_for_one_more_value():
    values = torch.arange(1.0, 20)
    assert (upper_bound(values, 0.5), upper_bound(values, 0.95), upper_bound(values, 0.96)) == (10.5, 19, torch.inf)


@pytest.mark.parametrize("seed", range(5))
def test_thresholds_are_scikit_learns(seed):
    generator = torch.Generator().manual_seed(seed)
    scores = torch.rand(200, generator=generator).double().round(decimals=2)  # With ties.
    truth = torch.rand(200, generator=generator) < scores
    precision, recall, at = (each[: len(scores.unique())] for each in precision_recall_curve(truth, scores))
    best_f1, precise = at[(precision * recall / (precision + recall + 1e-12)).argmax()], at[precision >= 0.8].min()
    assert (scores >= best_threshold(scores, truth, None)).equal(scores >= best_f1)
    assert (scores >= best_threshold(scores, truth, 0.8)).equal(scores >= precise)
    assert best_threshold(scores, scores < 0.1, 0.8) == NEVER
