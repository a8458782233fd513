"""The record formats: their size, and what they lose."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.decomposition import PCA

from vitkiln.data.store.patches import PatchFormat, Projection
from vitkiln.data.store.records import TopK, TopKFormat, spread
from vitkiln.models.outputs import as_feature_map, read_at


def round_trip(logits, topk):
    format = TopKFormat(topk, logits.shape[1])
    records = format.encode(logits, 0, np.arange(len(logits)), 0)
    return records, spread(TopK(*map(torch.from_numpy, format.decode(records))), logits.shape[1])


@pytest.mark.parametrize(
    ("classes", "topk", "sharpness"),
    [
        *itertools.product([10, 1000], [1, 10], [0, 1, 30]),
        *itertools.product([1000], [100], [0, 0.1, 1, 4, 30, 1000]),
        (21841, 100, 4),
        (65536, 10, 1),
    ],
)
def test_records_are_small_and_close_to_the_exact_top_k(classes, topk, sharpness):
    logits = sharpness * torch.randn(32, classes, generator=torch.Generator().manual_seed(0))
    records, stored = round_trip(logits, topk)
    assert records.itemsize == 3 * topk + 8
    top, which = logits.double().softmax(1).topk(topk)
    rest = (1 - top.sum(1, keepdim=True)).clamp(min=0) / max(1, classes - topk)
    exact = rest.repeat(1, classes).scatter(1, which, top)
    assert (torch.xlogy(exact, exact) - exact * stored).sum(1).mean() < 3e-4
    assert stored.isfinite().all()
    assert stored.double().exp().sum(1) == pytest.approx(torch.ones(32), abs=1e-5)


def test_classes_beyond_65536():
    logits = torch.zeros(2, 70_000)
    logits[0, 69_999] = logits[1, 65_536] = 20
    assert round_trip(logits, 5)[1].argmax(1).tolist() == [69_999, 65_536]


def test_the_rest_is_spread_evenly():
    stored = round_trip(torch.tensor([[0.5, 0.15, 0.3, 0.05]]).log(), 2)[1]
    assert stored.exp()[0].tolist() == pytest.approx([0.5, 0.1, 0.3, 0.1], abs=1e-3)


def test_the_compression_is_pca_with_a_quantiser_close_to_the_best():
    torch.manual_seed(0)
    tokens = F.normalize(torch.randn(4000, 40) * torch.logspace(0, -1.5, 40) + 1, dim=1)
    projection = Projection.fit(tokens, 9)
    exact = PCA(9).fit(tokens).explained_variance_ratio_.sum()
    # The best 16 levels for a normal distribution lose 0.95% of its variance.
    assert projection.measure(tokens)["variance kept"] == pytest.approx(exact * (1 - 0.0095), abs=0.004)
    format = PatchFormat(6, projection)
    features = as_feature_map(tokens[:8].T.reshape(1, 40, 2, 4), torch.empty(1, 3, 2, 4), None)
    records = format.encode(features, 0, np.arange(1), 0)
    assert records.itemsize == 6 * (5 + 2) + 4
    sent = format.decode(records)
    restored = format.expand(tuple(map(torch.from_numpy, sent)))
    assert len(restored.places[0].unique(dim=0)) == 6
    assert F.cosine_similarity(restored.tokens, read_at(features, restored.places)[0], dim=2).min() > 0.95
