"""Users' own map-style data sets, and the wrappers for them."""

import pickle

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, RandomSampler, Subset
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from helpers.configs import PLAIN, tiny_config
from helpers.images import picture
from vitkiln.data import (
    DataError,
    DistributedSampler,
    SampledIterable,
    SharedList,
    build_loader,
    map_dataset,
)
from vitkiln.data.resolve import open_data

VAL = [(picture(0), 0)]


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


def test_captions_without_text_enabled_are_named():
    for mixing in (PLAIN, {}):
        with pytest.raises(DataError, match=r"item \d has a caption but no class.*TEXT\.ENABLED"):
            list(build_loader(tiny_config("", mixing), [(picture(0), None, "a dog")] * 8, VAL)[2])


def unlabelled_images(config):
    pictures = [torch.full((3, 8, 8), 9 * n, dtype=torch.uint8) for n in range(24)]
    return pictures if config.CUSTOM.label == "bare" else [(each, config.CUSTOM.label) for each in pictures], None


@pytest.mark.parametrize("label", ["bare", None, 0])
def test_a_factorys_images_may_be_unlabelled(label):
    keys = {"DATA.FACTORY": f"{__name__}:unlabelled_images", "CUSTOM.label": label, "DATA.UNLABELLED": True}
    _, train, val, _ = open_data(tiny_config("", keys, {"DATA.VAL_HOLDOUT": 0.25}), ["ant", "bee"], trains=True)
    assert not train.labelled and not val.labelled and train.classes == val.classes == ["ant", "bee"]
    assert sorted((image[0, 0, 0], label) for image, label in [*train, *val]) == [(9 * n, -1) for n in range(24)]
