"""Streams: data sets that can only be read from their start."""

import pytest
import torch
from torch.utils.data import IterableDataset

from helpers.configs import NAFLEX, PLAIN, TINY, tiny_config, words
from helpers.images import picture
from helpers.processes import launch
from helpers.runs import metrics
from vitkiln.data import (
    DataError,
    build_loader,
)
from vitkiln.main import main

VAL = [(picture(0), 0)]

STREAM = {"DATA.STREAM.SAMPLES": 48, "MODEL.NUM_CLASSES": 100, **PLAIN}


def numbered(count=24):
    return ((picture(number, 8, 8), number) for number in range(count))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_shuffled_and_no_pass_repeats_an_item(workers):
    settings = {"DATA.NUM_WORKERS": workers, "DATA.STREAM.SHARDS_ITSELF": False, "DATA.STREAM.SHUFFLE_BUFFER": 8}
    config = tiny_config("", STREAM, settings, {"DATA.BATCH_SIZE": 4})
    loader, val_loader = build_loader(config, lambda: numbered(), lambda: numbered(11))[2:4]
    seen = [label for batch in loader for label in batch.targets.tolist()]
    assert sorted(seen[:24]) == sorted(seen[24:]) == list(range(24))
    assert list(range(24)) != seen[:24] != seen[24:]
    assert sorted(label for batch in val_loader for label in batch.targets.tolist()) == list(range(11))


def test_all_shards_are_read_alike_when_an_epoch_is_one_batch():
    config = tiny_config("", STREAM, {"DATA.NUM_WORKERS": 2, "DATA.STREAM.SAMPLES": 8})
    loader = build_loader(config, lambda shard: [(picture(0), shard.number)], VAL)[2]
    assert [batch.targets[0].item() for _ in range(4) for batch in loader] == [0, 1, 0, 1]


def test_workers_global_generators_follow_the_data_seed():
    def draws(seed):
        config = tiny_config("", STREAM, {"DATA.NUM_WORKERS": 1, "DATA.SEED": seed})
        return next(
            iter(build_loader(config, lambda _: [(picture(0), torch.randint(100, ()))], VAL)[2])
        ).targets.tolist()

    assert draws(0) == draws(0) != draws(1)


class Naive(IterableDataset):
    def __iter__(self):
        return numbered()


@pytest.mark.parametrize(
    ("stream", "settings", "message"),
    [
        (Naive(), {"DATA.NUM_WORKERS": 2}, "SHARDS_ITSELF"),
        (numbered, {"DATA.NUM_WORKERS": 2}, "SHARDS_ITSELF"),
        (Naive(), {"DATA.STREAM.SAMPLES": 0}, "no length"),
        (Naive(), {"DISTILL.TEACHER_LOGITS_PATH": "logits"}, "which a stream does not promise"),
        (numbered(), {}, "only once"),
        (lambda: iter(()), {}, "is empty"),
    ],
)
def test_stream_refusals(stream, settings, message):
    with pytest.raises(DataError, match=message):
        list(build_loader(tiny_config("", STREAM, settings), stream, VAL)[2])


def test_naflex_trains_from_uneven_shards_on_two_ranks_with_two_workers(tmp_path):
    settings = {
        "DATA.FACTORY": "helpers.programs.stream_factory:uneven",
        "DATA.NUM_WORKERS": 2,
        "DATA.BATCH_SIZE": 2,
        "MODEL.NUM_CLASSES": 3,
    }
    launch("--cfg", TINY, "--output", tmp_path, "--opts", *words(NAFLEX, STREAM, settings, {"AUG.MIXUP": 0.8}), ranks=2)
    assert [line["samples"] for line in metrics(tmp_path, "val")] == [8, 8]
    for shard, size in enumerate((3, 11, 6, 20)):
        read = next(tmp_path.glob(f"*/*/read_{shard}")).read_text().split()
        assert len(read) >= 8
        assert all(
            len(set(read[first : first + size])) == len(read[first : first + size])
            for first in range(0, len(read), size)
        )
    with pytest.raises(SystemExit, match=r"add: --opts DATA\.FACTORY helpers\.programs\.stream_factory:uneven$"):
        main(["--eval", "--resume", str(next(tmp_path.glob("*/*/ckpt_best.pth")))])
