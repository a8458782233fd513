"""Given splits that share images, sets with only a test split, and large sets. A file holds a text, not an image."""

import re
import time

import pytest

from helpers import layouts
from helpers.configs import tiny_config
from helpers.layouts import digests, file_names, write
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.resolve import open_data
from vitkiln.data.sources import identity
from vitkiln.data.sources.source import Source
from vitkiln.data.splits import opening, separation
from vitkiln.data.splits.spec import DataSpec
from vitkiln.utils.errors import DataError

HOLDOUT, UNLABELLED = {"DATA.VAL_HOLDOUT": 0.3}, {"DATA.UNLABELLED": True}
AS_GIVEN, STRICT = {"DATA.ALLOW_OVERLAP": True}, {"DATA.ALLOW_OVERLAP": False}


@pytest.fixture(autouse=True)
def every_line(caplog):
    caplog.set_level("INFO", "vitkiln")


def folder(split, numbers, text="image {}".format):
    return {f"{split}/{'ab'[n % 2]}/{n}.jpg": text(n) for n in numbers}


def names(numbers):
    return {f"{n}.jpg" for n in numbers}


def opened(root, *settings):
    return open_data(tiny_config(root, *settings), trains=True)[1:3]


def sides(root, *settings):
    return list(map(file_names, opened(root, *settings)))


def names_for_testing(root):
    return file_names(open_data(tiny_config(root), trains=False, split="test").val)


FILES = folder("train", range(20)) | folder("val", range(20, 26)) | folder("test", range(30, 34))
COPIES = {"train/a/of val.jpg": "image 20", "train/a/relabelled.png": "image 21", "train/b/of test.jpg": "image 31"}


@pytest.mark.parametrize("keys", [{}, UNLABELLED])
def test_training_leaves_out_and_names_its_copies_of_validation_and_test_images(tmp_path, caplog, keys):
    opened(write(tmp_path, FILES), keys)
    assert "Leaving out" not in caplog.text and "none is left out" in caplog.text
    write(tmp_path, COPIES | {"train/b/within training.jpg": "image 1"})
    (tmp_path / "train/a/link.jpg").symlink_to(tmp_path / "val/a/22.jpg")
    for _ in ("cold", "warm"):
        caplog.clear()
        assert sides(tmp_path, keys) == [names(range(20)) | {"within training.jpg"}, names(range(20, 26))]
        named = re.search(r"Leaving out 4 training images .*((\n  .*)+)", caplog.text)[1].split("\n  ")[1:]
        assert sorted(named) == sorted(str(tmp_path / name) for name in [*COPIES, "train/a/link.jpg"])
    assert list(map(len, opened(tmp_path, keys, AS_GIVEN))) == [25, 6]


def test_a_file_that_is_overwritten_with_a_copy_is_noticed(tmp_path):
    opened(write(tmp_path, FILES))
    time.sleep(0.02)  # File times are only as fine as the kernel's tick.
    assert sides(write(tmp_path, {"val/a/20.jpg": "image 10"}))[0] == names(range(20)) - {"10.jpg"}


def test_a_file_in_the_rows_of_two_splits_is_only_scored(tmp_path):
    parts = {"train": range(12), "val": range(10, 14), "test": (0, 14, 15)}
    files = {f"images/{n}.jpg": str(n) for n in range(16)}
    tables = {f"{name}.csv": "".join(f"{n}.jpg,{'ab'[n % 2]}\n" for n in numbers) for name, numbers in parts.items()}
    rows = [f"{n}.jpg,{'ab'[n % 2]},{name}" for name, numbers in parts.items() for n in numbers]
    for name, own in (("three", tables), ("one", {"labels.csv": "\n".join(["file,label,split", *rows])})):
        assert sides(write(tmp_path / name, files | own)) == [names(range(1, 10)), names(range(10, 14))], name


def test_copies_are_found_between_layouts_and_in_a_test_folder_without_labels(tmp_path):
    shard = layouts.tar_bytes({name: text.encode() for name, text in folder("train", range(20)).items()})
    files = {"train.tar": shard, "val/a/x.jpg": "image 2", "val/b/y.jpg": "new", "test/z.jpg": "image 3"}
    assert sides(write(tmp_path, files)) == [names(range(20)) - names([2, 3]), {"x.jpg", "y.jpg"}]


@pytest.mark.parametrize("other", ["val", "test"])
def test_splits_that_are_the_same_are_refused_with_the_way_on(tmp_path, other):
    write(tmp_path, folder("train", range(8)) | folder(other, range(8)))
    with pytest.raises(DataError, match=r"left to train on.*--opts DATA\.ALLOW_OVERLAP true"):
        opened(tmp_path)
    train, val = sides(tmp_path, AS_GIVEN)
    assert train | val == names(range(8)) and (train == val) == (other == "val")


@pytest.mark.parametrize(
    ("count", "keys", "keeps_the_copy"),
    [(1000, {}, True), (1000, STRICT, False), (1000, {"DATA.DATASET": "folder"}, False), (100, {}, False)],
)
def test_only_imagenet_itself_keeps_its_published_splits(tmp_path, count, keys, keeps_the_copy):
    wnids = imagenet_wnids("imagenet-1k")[:count]
    for split in ("train", "val"):
        files = {f"{wnid}/{wnid}.JPEG": f"{split} {wnid}".encode() for wnid in wnids}
        write(tmp_path, {f"{split}.tar": layouts.tar_bytes(files | {f"{wnids[0]}/both.JPEG": b"both"})})
    assert list(map(len, opened(tmp_path, keys))) == [count + keeps_the_copy, count + 1]


def with_only_a_test_split(kind):
    """Image 0 has a copy in the test split."""
    parts, text = {"train": range(40), "test": range(40, 50)}, lambda n: f"image {n % 49}"
    if kind == "folders":
        return folder("train", parts["train"], text) | folder("test", parts["test"], text)
    files = folder("images", range(50), text)
    if kind == "Food-101":
        return files | {f"meta/{name}.txt": "\n".join(f"{'ab'[n % 2]}/{n}" for n in own) for name, own in parts.items()}
    rows = [f"images/{'ab'[n % 2]}/{n}.jpg,{'ab'[n % 2]},{name}" for name, own in parts.items() for n in own]
    return files | {"labels.csv": "\n".join(["file,label,split", *rows])}


@pytest.mark.parametrize("keys", [{}, HOLDOUT, UNLABELLED], ids=["default", "holdout", "unlabelled"])
@pytest.mark.parametrize("kind", ["folders", "split column", "Food-101"])
def test_a_set_with_only_a_test_split_validates_on_a_holdout(tmp_path, kind, keys):
    train, val = sides(write(tmp_path, with_only_a_test_split(kind)), keys)
    assert 1 < len(val) < 20 and not train & val and train | val == names(range(1, 40))
    assert names_for_testing(tmp_path) == names(range(40, 50))


def test_added_unlabelled_images_are_no_labelled_ones_and_of_no_scored_group(tmp_path):
    more = {"new.jpg": "new", "x.jpg": "image 1", "y.jpg": "image 20", "z.jpg": "image 30"}
    more |= {f"{n}_later.jpg": f"later {n}" for n in (2, 21, 31)}
    keys = {"DATA.UNLABELLED_PATH": write(tmp_path / "more", more), "DISTILL.TEACHER": "unused.pth"}
    root = write(tmp_path / "data", FILES)

    def added(*settings):
        return file_names(open_data(tiny_config(root, keys, *settings), trains=True).train) - names(range(20))

    assert added() == {"new.jpg", "2_later.jpg", "21_later.jpg", "31_later.jpg"}
    assert added({"DATA.GROUP_PATTERN": r"(\d+)(?:_later)?\.jpg"}) == {"new.jpg", "2_later.jpg"}


def test_a_table_that_is_the_data_path_gives_all_of_its_splits(tmp_path):
    parts = {"train": range(8), "val": range(8, 12), "test": range(12, 14)}
    rows = [f"{n}.jpg,{'ab'[n % 2]},{name}" for name, numbers in parts.items() for n in numbers]
    files = {f"{n}.jpg": f"image {n}" for n in range(14)} | {"labels.csv": "\n".join(["file,label,split", *rows])}
    table = write(tmp_path / "data", files) / "labels.csv"
    for_pack = opening.open_data_path(DataSpec.from_config(tiny_config(table)), opening.Purpose.INSPECT)
    assert list(map(file_names, for_pack)) == [names(parts["train"]), names(parts["val"])]

    more = write(tmp_path / "more", {"new.jpg": "new", "of test.jpg": "image 12"})
    train, _ = sides(table, {"DATA.UNLABELLED_PATH": more, "DISTILL.TEACHER": "unused.pth"})
    assert train == names(parts["train"]) | {"new.jpg"}


@pytest.fixture
def reads(monkeypatch):
    """The images that are read whole."""
    found, read = [], Source.read
    monkeypatch.setattr(
        Source, "read", lambda source, index: found.append(source.location(index)) or read(source, index)
    )
    return found


@pytest.fixture
def beyond(monkeypatch):
    """Makes the test's data count as larger than the limits that are named."""

    def lower(*limits):
        for module in (identity, separation, opening):
            for limit in set(limits) & set(vars(module)):
                monkeypatch.setattr(module, limit, 10)

    return lower


def of_its_own_size(n):
    return f"{n:04}" * (20 + n)


LARGE = folder("train", range(200), of_its_own_size) | folder("val", range(200, 240), of_its_own_size)


def test_a_large_set_reads_only_the_files_that_may_be_copies(tmp_path, reads, beyond):
    beyond("MOST_READ")
    others = {"train/b/copy.jpg": of_its_own_size(200), "train/a/same size.jpg": "x" * len(of_its_own_size(201))}
    others |= {"train/a/same start.jpg": "y" * 5000 + "1", "val/a/long.jpg": "y" * 5000 + "2"}
    expected = [names(range(200)) | {"same size.jpg", "same start.jpg"}, names(range(200, 240)) | {"long.jpg"}]
    assert sides(write(tmp_path, LARGE | others)) == expected and len(reads) == 4
    assert sides(tmp_path) == expected and len(reads) == 4


def test_a_set_too_large_to_ask_for_sizes_finds_copies_by_name_and_all_if_asked(tmp_path, reads, beyond):
    beyond("MOST_READ", "MOST_SIZED")
    others = {"train/b/200.jpg": of_its_own_size(200), "train/b/201.jpg": "a namesake"}
    write(tmp_path, LARGE | others | {"train/a/renamed.jpg": of_its_own_size(202)})
    assert sides(tmp_path)[0] - {"renamed.jpg"} == names([*range(200), 201]) and len(reads) <= 4
    assert sides(tmp_path, STRICT)[0] == names([*range(200), 201])


def test_a_large_set_of_files_of_one_size_is_not_read_whole(tmp_path, reads, beyond, caplog):
    beyond("MOST_READ")
    write(
        tmp_path,
        folder("train", range(201), "{0:04}{0:04}".format) | folder("val", range(200, 240), "{0:04}{0:04}".format),
    )
    assert sides(tmp_path)[0] == names(range(200)) and len(reads) == 2
    assert "Compared 2 of the 241 files" in caplog.text


def test_a_large_holdout_reads_its_images_once_and_is_that_of_a_small_set(tmp_path, reads, beyond):
    expected = sides(write(tmp_path / "small", LARGE), HOLDOUT)
    beyond("MOST_READ", "MOST_SIZED")
    reads.clear()
    write(tmp_path / "large", LARGE)
    for _ in ("cold", "warm"):
        assert sides(tmp_path / "large", HOLDOUT) == expected
        assert len(reads) == len(set(reads)) == 200


@pytest.mark.parametrize("has_sizes", [True, False])
def test_a_holdout_too_large_to_read_scores_no_copy_of_a_training_image(tmp_path, reads, beyond, has_sizes):
    beyond("MOST_READ", "MOST_RECORDED", *([] if has_sizes else ["MOST_SIZED"]))
    name = "copy of {}" if has_sizes else "{}"
    copies = {f"train/{'ba'[n % 2]}/{name.format(n)}.jpg": of_its_own_size(n) for n in range(20)}
    opened(write(tmp_path, LARGE | copies), HOLDOUT, AS_GIVEN)  # Its cached sides must not serve the next start.
    train, val = map(digests, opened(tmp_path, HOLDOUT))
    assert set(train).isdisjoint(val) and len(set(train + val)) == 200 and 40 < len(val) < 90
    assert 0 < len(reads) <= 40
