"""What we rely on in torch's private APIs. After a torch upgrade, these fail first."""

import multiprocessing
import os
import platform
import re
import signal

import pytest
import torch
from timm.layers import BatchNormAct2d
from torch import nn
from torch.utils.data import DataLoader

from helpers.configs import ROOT
from vitkiln.data import Shard
from vitkiln.utils import torch_internals
from vitkiln.utils.failures import explain
from vitkiln.utils.torch_internals import (
    BatchNorm,
    copy_all,
    keep_freed_memory,
    kill_workers,
    shared_bytes,
    step_unless,
    tree_leaves,
    tree_map,
    was_receiving_a_tensor,
)


def test_no_other_file_uses_private_torch_or_ctypes():
    private = re.compile(r"\bctypes\b|\b(torch|timm)[\w.]*\._[a-z]|from (torch|timm)\S* import _|\._iterator|found_inf")
    files = [path for path in (ROOT / "vitkiln").glob("*/**/*.py") if private.search(path.read_text())]
    assert [path.name for path in files] == ["torch_internals.py"]


def test_the_batch_norm_base_class():
    assert all(issubclass(layer, BatchNorm) for layer in (nn.BatchNorm1d, nn.SyncBatchNorm, BatchNormAct2d))
    assert not issubclass(nn.InstanceNorm2d, BatchNorm)


def test_trees_keep_their_containers_and_stop_at_a_leaf():
    tree = {"a": [1, Shard(2, 3, 4)], "b": (5, 6)}
    assert tree_leaves(tree) == [1, 2, 3, 4, 5, 6]
    mapped = tree_map(lambda leaf: leaf * 2, tree, is_leaf=lambda node: node == (5, 6))
    assert (mapped, type(mapped["a"][1])) == ({"a": [2, (4, 6, 8)], "b": (5, 6, 5, 6)}, Shard)


def test_a_child_process_writes_into_shared_bytes():
    values = shared_bytes(5000).zero_()
    child = multiprocessing.get_context("fork").Process(target=values.numpy().fill, args=(7,))
    child.start()
    child.join()
    assert (values.is_shared(), values.tolist()) == (True, [7] * 5000)


def test_glibc_takes_the_malloc_options():
    assert keep_freed_memory() == (platform.libc_ver()[0] == "glibc")


def test_killed_workers_end_though_they_ignore_signals_and_the_next_pass_starts_new_ones():
    def ignore_signals(_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    options = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": ignore_signals}
    loader = DataLoader([0], collate_fn=lambda _: os.getpid(), multiprocessing_context="fork", **options)
    (first,) = loader
    assert list(loader) == [first]
    kill_workers(loader)
    assert first not in [child.pid for child in multiprocessing.active_children()]
    assert list(loader) != [first]


def test_a_tensor_whose_sender_has_died_is_recognised():
    fork = torch.multiprocessing.get_context("fork")
    queue = fork.SimpleQueue()
    worker = fork.Process(target=lambda: (queue.put(torch.ones(3)), os.kill(os.getpid(), signal.SIGKILL)))
    worker.start()
    worker.join()
    with pytest.raises(OSError) as caught:
        queue.get()
    assert was_receiving_a_tensor(caught.value)
    assert explain(caught.value).startswith("A loader process died")
    assert explain(ConnectionResetError(104, "Connection reset by peer")) is None


def test_copying_many_tensors():
    targets = [torch.zeros(1), torch.zeros(2)]
    copy_all(targets, torch.arange(3.0).split([1, 2]))
    assert [target.tolist() for target in targets] == [[0], [1, 2]]


def test_more_shapes_are_compiled_than_by_default():
    graphs = []
    double = torch.compile(lambda x: x * 2, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph)
    torch_internals.prepare_to_compile()
    for size in range(2, 14):
        double(torch.ones(size))
    assert len(graphs) == 12


@pytest.mark.parametrize("fused", [True, False])
def test_a_skipped_step_changes_neither_weights_nor_state(fused):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.AdamW([weight], lr=0.5, weight_decay=0, fused=fused)
    for skip, gradient, expected in ((True, torch.nan, 1), (False, 1.0, 0.5)):
        weight.grad = torch.full((2,), gradient)
        step_unless(optimizer, torch.tensor(skip))
        assert weight.tolist() == pytest.approx([expected] * 2)
