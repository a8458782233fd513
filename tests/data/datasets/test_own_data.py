import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from helpers.configs import NAFLEX, PLAIN, RESNET, TINY, tiny_config, words
from helpers.images import picture
from helpers.processes import launch
from helpers.runs import metrics, run_args
from vitkiln.data import (
    DataError,
    DistributedSampler,
    SampledIterable,
    SharedList,
    build_loader,
    group_by_aspect,
    map_dataset,
)
from vitkiln.main import main

STREAM = {"DATA.STREAM.SAMPLES": 48, "MODEL.NUM_CLASSES": 100, **PLAIN}
VAL = [(picture(0), 0)]


def numbered(count=24):
    return ((picture(number), number) for number in range(count))


@pytest.mark.parametrize("form", [None, np.array, pil_to_tensor])
def test_an_image_folder_gives_the_batches_of_its_path(small_set, form):
    own = build_loader(tiny_config(""), *(ImageFolder(small_set / split, form) for split in ("train", "val")))
    for theirs, ours in zip(own[2:4], build_loader(tiny_config(small_set))[2:4], strict=True):
        torch.testing.assert_close(list(map(tuple, theirs)), list(map(tuple, ours)), rtol=0, atol=0)


def test_records_subsets_and_lambdas_under_spawn(small_set):
    records = SharedList({"file": path, "kind": path.parent.name} for path in sorted(small_set.glob("train/*/*")))
    train = Subset(
        map_dataset(records, lambda record: {"image": record["file"], "label": record["kind"]}), range(10, 26)
    )
    config = tiny_config(small_set, PLAIN, {"DATA.NUM_WORKERS": 1, "DATA.START_METHOD": "spawn"})
    _, val, loader, _, _ = build_loader(config, train, classes=["cat", "bee", "ant"])
    assert sorted(label for batch in loader for label in batch.targets.tolist()) == [1] * 9 + [2] * 7
    assert val[0][1] == 2


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((picture(0), 1000), "label 1000"),
        ((picture(0), 0.5), "label 0.5"),
        ((torch.rand(3, 8, 8), 0), "uint8"),
        (picture(0), "not .image, label"),
    ],
)
def test_wrong_items_are_named(item, message):
    with pytest.raises(DataError, match=message):
        list(build_loader(tiny_config(""), [item] * 8, VAL)[2])


def test_rejected_items_are_substituted_or_skipped():
    def evens(number):
        return None if number % 2 else number

    mapped = map_dataset(range(40), evens, retries=30)
    forwards = [mapped[index] for index in range(40)]
    assert forwards[::2] == list(range(0, 40, 2))
    assert all(number % 2 == 0 for number in forwards)
    assert len(set(forwards[1::2])) > 5
    assert [pickle.loads(pickle.dumps(mapped))[index] for index in reversed(range(40))] == forwards[::-1]
    assert list(map_dataset(lambda: iter(range(6)), evens)) == [0, 2, 4]
    with pytest.raises(DataError, match="so were 3 substitutes"):
        map_dataset(range(9), lambda _: None, retries=3)[0]
    rejecting = Subset(map_dataset(range(8), lambda number: (picture(0), 0) if number else None), range(8))
    loader, val_loader = build_loader(tiny_config(""), rejecting, rejecting)[2:4]
    assert len(list(loader)) == 1
    with pytest.raises(DataError, match="no substitute"):
        list(val_loader)


def test_a_shared_list_is_a_sequence():
    records = [{"a": [1, 2.5]}, None, "é"]
    shared = SharedList(iter(records))
    assert (list(shared), shared[-1], shared[1:], list(SharedList([]))) == (records, "é", records[1:], [])


@pytest.mark.parametrize("sampler", [RandomSampler(range(21)), DistributedSampler(range(21))])
def test_a_sampled_iterable_has_no_duplicates_over_workers(sampler):
    iterable = SampledIterable(range(21), sampler)
    loader, epochs = DataLoader(iterable, None, num_workers=2, persistent_workers=True), []
    for epoch in (0, 1):
        iterable.set_epoch(epoch)
        epochs.append(list(loader))
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(21))
    assert epochs[0] != epochs[1]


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
    with pytest.raises(SystemExit, match=r"add: --opts DATA\.FACTORY programs\.stream_factory:uneven$"):
        main(["--eval", "--resume", str(next(tmp_path.glob("*/*/ckpt_best.pth")))])


def test_a_loader_restarts_mid_epoch(small_set, tmp_path):
    def fresh(*settings):
        return build_loader(tiny_config(small_set, NAFLEX, {"DATA.BATCH_SIZE": 2, "DATA.NUM_WORKERS": 1}, *settings))[2]

    loader, whole = fresh(), []
    loader.sampler.set_epoch(3)
    for number, batch in enumerate(loader):
        whole.append(tuple(batch))
        if number == 4:
            torch.save(loader.state_dict(), tmp_path / "state")
    again, state = fresh(), torch.load(tmp_path / "state", weights_only=True)
    again.load_state_dict(state)
    again.sampler.set_epoch(state["epoch"])
    torch.testing.assert_close(list(map(tuple, again)), whole[5:], rtol=0, atol=0)
    again.sampler.set_epoch(3)
    assert len(again) == len(whole)
    with pytest.raises(DataError, match="SEED: 0 in the state, 1 in this config"):
        fresh({"DATA.SEED": 1}).load_state_dict(state)


def test_grouping_by_aspect_loses_nothing():
    batches = list(group_by_aspect([0.5, 2, 1, 0.6, 1.1, 3, 0.4], float, 2, buckets=(2, 1, 0.5)))
    assert batches == [[0.5, 0.6], [1, 1.1], [2, 3], [0.4]]


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_bucketed_batches_are_rectangles_and_hold_every_image(small_set, mixing):
    settings = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet", "DATA.ASPECT_BUCKETS": [0.6, 1, 1.6]}
    dataset, val, loader, val_loader, _ = build_loader(
        tiny_config(small_set, settings, mixing, {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 2})
    )
    batches = list(loader)
    assert sorted(position for batch in batches for position in batch.positions.tolist()) == list(
        range(51 if mixing else 52)
    )
    assert {batch.samples.shape[2:] for batch in batches} == {(64, 40), (48, 48), (40, 64)}
    for images, own in ((dataset, batches[:-6] if mixing else []), (val, list(val_loader))):
        for batch in own:
            sizes = np.array([Image.open(images.name(index)).size for index in batch.ids.tolist()])
            nearest = np.abs(np.log(sizes[:, :1] / sizes[:, 1:] / [0.6, 1, 1.6])).argmin(1)
            assert set(nearest) == {[64, 48, 40].index(batch.samples.shape[2])}
    assert sorted(index for batch in val_loader for index in batch.ids.tolist()) == list(range(10))


def test_a_convolutional_model_trains_on_buckets(small_set, tmp_path):
    settings = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet", "DATA.ASPECT_BUCKETS": [0.6, 1, 1.6]}
    main(run_args(small_set, tmp_path, settings))
    assert [(line["step"], line["samples"]) for line in metrics(tmp_path, "val")] == [(7, 10), (14, 10)]


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_bucketed_steps_are_the_same_on_every_split(tmp_path, monkeypatch, mixing):
    settings = RESNET, mixing, {"DATA.ASPECT_BUCKETS": [0.6, 1, 1.6], "MODEL.NUM_CLASSES": 1}

    def counted(count, world, accumulation):
        """The positions that have weight in each step."""
        steps, split = (
            defaultdict(list),
            {"DATA.BATCH_SIZE": 8 // world // accumulation, "TRAIN.ACCUMULATION_STEPS": accumulation},
        )
        for rank in range(world):
            for module in ("sampling.samplers", "build"):
                monkeypatch.setattr(f"vitkiln.data.{module}.rank_and_world", lambda rank=rank: (rank, world))
            loader = build_loader(tiny_config("", *settings, split), [(picture(n), 0) for n in range(count)], VAL)[2]
            batches = list(loader)
            assert (len(batches), min(len(batch.ids) for batch in batches) >= 2) == (len(loader), True)
            for batch in batches:
                steps[batch.step] += batch.positions.tolist() if batch.weights is None else []
        return {step: sorted(positions) for step, positions in steps.items()}

    for count in range(16, 24):
        assert counted(count, 1, 1) == counted(count, 1, 4) == counted(count, 4, 1) == counted(count, 2, 2)


def test_captions_without_text_enabled_are_named():
    for mixing in (PLAIN, {}):
        with pytest.raises(DataError, match=r"item \d has a caption but no class.*TEXT\.ENABLED"):
            list(build_loader(tiny_config("", mixing), [(picture(0), None, "a dog")] * 8, VAL)[2])
