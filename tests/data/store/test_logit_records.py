import numpy as np
import pytest
import torch

from vitkiln.data.store.records import TopK, decode, encode, spread


def round_trip(logits, topk):
    records = encode(logits, topk, 0, np.arange(len(logits)), 0)
    return records, spread(TopK(*map(torch.from_numpy, decode(records))), logits.shape[1])


@pytest.mark.parametrize(("classes", "topk"), [(10, 10), (1000, 1), (1000, 100), (21841, 100), (65536, 10)])
@pytest.mark.parametrize("sharpness", [0, 0.1, 1, 4, 30, 1000])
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
