"""Pairing a shard's images with their labels."""

import pytest

from helpers.layouts import (
    JPEG,
    VAL_JPEG,
    datasets,
    distinct,
    labels,
    tar_bytes,
    write,
)
from vitkiln.data import DataError

pytestmark = pytest.mark.usefixtures("no_inspection")


def test_a_key_that_comes_twice_in_a_shard_keeps_both_labels(tmp_path):
    first, second = (tar_bytes({"1.jpg": JPEG, "1.cls": label}).rstrip(b"\0") for label in (b"0", b"1"))
    shard = first + bytes(511) + second + bytes(2047)
    files = {"train-0.tar": shard, "val-0.tar": tar_bytes({"1.jpg": VAL_JPEG, "1.cls": b"0"})}
    assert labels(datasets(write(tmp_path, files))[0]) == [0, 1]


def test_captions_are_not_taken_for_classes(tmp_path):
    files = {
        f"{n}.{suffix}": data for n in range(100) for suffix, data in (("jpg", JPEG), ("txt", b"a dog on lawn %d" % n))
    }
    with pytest.raises(DataError, match="are captions"):
        datasets(write(tmp_path, {"train-0.tar": tar_bytes(files), "val/a/1.jpg": VAL_JPEG}))


@pytest.mark.parametrize(
    ("images", "label_files"),
    [
        (["a.input.jpg", "b.input.jpg"], ["a.output.cls", "b.output.cls"]),
        (["v1.2.jpg", "v1.3.jpg"], ["v1.2.cls", "v1.3.cls"]),
        (["a.jpg", "b.jpg", "a.mask.png", "b.mask.png"], ["a.cls", "b.cls"]),
    ],
    ids=["roles", "dots in names", "masks"],
)
def test_keys_with_dots(tmp_path, images, label_files):
    shard = tar_bytes(distinct(dict.fromkeys(images, JPEG)) | dict(zip(label_files, (b"1", b"0"), strict=True)))
    files = {"train-0.tar": shard, "val-0.tar": tar_bytes({"1.jpg": VAL_JPEG, "1.cls": b"0"})}
    train, _ = datasets(write(tmp_path, files))
    assert (list(map(train.source.index.name, range(len(train)))), labels(train)) == ([images[1], images[0]], [0, 1])
