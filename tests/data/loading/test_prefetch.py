from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from torch.utils.data import DataLoader

from helpers.configs import NAFLEX, tiny_config
from vitkiln.data import Normalisation, Pixels, Prefetcher, build_loader


def batch_of(level, size=2):
    return Pixels(torch.full((2, size, size, 3), level, dtype=torch.uint8), Normalisation.named("inception"))


def test_an_empty_loader():
    prefetcher = Prefetcher(DataLoader([]), "cpu")
    assert (len(prefetcher), list(prefetcher)) == (0, [])


def test_other_fields_pass_through():
    ((images, labels, note),) = Prefetcher([(batch_of(255), torch.tensor([1, 2]), "note")], "cpu", torch.bfloat16)
    assert (images.shape, images.dtype, images.unique().item()) == ((2, 3, 2, 2), torch.bfloat16, 1)
    assert (labels.dtype, note) == (torch.int64, "note")


@pytest.mark.parametrize(("threads", "parts"), [(1, 5), (2, 1)])
def test_only_a_single_thread_normalises_a_batch_in_parts(monkeypatch, threads, parts):
    values = torch.randint(256, (5, 224, 224, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(torch, "addcmul", scale := Mock(wraps=torch.addcmul))
    (images,) = Prefetcher([Pixels(values, Normalisation.named("inception"))], "cpu")
    torch.testing.assert_close(images, values.permute(0, 3, 1, 2) / 127.5 - 1)
    assert scale.call_count == parts


@pytest.mark.parametrize("count", [0, 1, 3])
def test_stream_protocol_on_a_mock_device(monkeypatch, count):
    """A batch is staged on the side stream, waited for and recorded before use, one batch ahead."""
    events = []

    @contextmanager
    def stream(_):
        events.append("stage")
        yield

    prefetcher = Prefetcher([batch_of(level) for level in range(count)], "cpu")
    current = SimpleNamespace(wait_stream=lambda _: events.append("wait"))
    prefetcher._stream, prefetcher._backend = "side", SimpleNamespace(stream=stream, current_stream=lambda _: current)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: events.append("record"))
    for images in prefetcher:
        events.append(round((images.mean().item() + 1) * 127.5))
    ready = ["wait", "record"]
    expected = {0: [], 1: ["stage", *ready, 0], 3: ["stage", *ready, "stage", 0, *ready, "stage", 1, *ready, 2]}
    assert events == expected[count]


@pytest.mark.gpu
def test_batches_survive_a_busy_gpu():
    load, means = torch.randn(4096, 4096, device="cuda"), []
    for images in Prefetcher([batch_of(level, 512) for level in range(64)], "cuda"):
        for _ in range(4):
            load @ load
        means.append(images.mean())
    assert ((torch.stack(means) + 1) * 127.5).round().tolist() == list(range(64))


@pytest.mark.gpu
def test_gpu_batches_equal_cpu_batches(small_set):
    settings = {"DATA.NUM_WORKERS": 2, "AUG.REPROB": 1, "AUG.RECOUNT": 3}
    loaders = [build_loader(tiny_config(small_set, NAFLEX, settings, {"ONLY_CPU": cpu}))[2] for cpu in (True, False)]
    for cpu, gpu in zip(*loaders, strict=True):
        assert gpu.targets.is_cuda
        torch.testing.assert_close(tuple(cpu), tuple(gpu), check_device=False)
