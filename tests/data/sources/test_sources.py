import gzip
import os
import pickle
import shutil
import tarfile
import unicodedata
import zipfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import torchvision.datasets.imagenet

from helpers import layouts
from helpers.configs import tiny_config
from helpers.images import write_folders
from helpers.layouts import (
    LAYOUTS,
    LAYOUTS_22K,
    WNIDS,
    WNIDS_1K,
    contents,
    datasets,
    distinct,
    encoded,
    expected,
    image_set,
    labels,
    tar_bytes,
    write,
    zip_bytes,
)
from helpers.runs import metrics, run_args
from vitkiln.data import DataError, build_loader
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.sources import source
from vitkiln.data.sources.entries import Entry
from vitkiln.data.sources.index import build_index, cached_index, index_path
from vitkiln.main import main

JPEG, VAL_JPEG = encoded(0), encoded(1)
GOOD = {"train/a/1.jpg": JPEG, "train/b/1.jpg": JPEG, "val/a/1.jpg": VAL_JPEG}
TRAIN_TAR = tar_bytes({"a/1.jpg": bytes(600), "b/1.jpg": bytes(600)})


@pytest.mark.parametrize("label_of", [WNIDS_1K, {"ant": 0, "bee": 1, "cat": 2}], ids=["imagenet", "own"])
def test_every_layout_gives_the_same_images_and_labels(tmp_path, label_of):
    images, fingerprints = image_set(list(label_of)), set()
    write(tmp_path / "ImageNet", layouts.folder(images))
    for layout in LAYOUTS + LAYOUTS_22K:
        if layout is layouts.kaggle and label_of is not WNIDS_1K:
            continue
        elsewhere = {"DATA.VAL_PATH": tmp_path / "ImageNet"} if layout in LAYOUTS_22K else {}
        train, val = datasets(write(tmp_path / layout.__name__, layout(images)), elsewhere)
        assert contents(train) == expected(images["train"], label_of), layout
        assert contents(val) == expected(images["val"], label_of), layout
        fingerprints.add((train.source.fingerprint, tuple(train.classes)))
    assert len(fingerprints) == 1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_evaluation_needs_no_training_split(tmp_path, layout):
    write(tmp_path, {name: data for name, data in layout(image_set()).items() if "train" not in name})
    assert labels(datasets(tmp_path, {"EVAL_MODE": True})[1]) == [1, 224, 999, 999]
    with pytest.raises(DataError, match="no train split"):
        datasets(tmp_path)


def test_the_devkit_is_read_as_torchvision_reads_it(tmp_path, monkeypatch):
    monkeypatch.setattr(torchvision.datasets.imagenet, "_verify_archive", lambda *_: None)
    _, val = datasets(write(tmp_path, layouts.ilsvrc(image_set())))
    torchvision.datasets.imagenet.parse_devkit_archive(tmp_path)
    ours = sorted((val.source.index.name(index), val.classes[label]) for index, label in enumerate(labels(val)))
    assert [wnid for _, wnid in ours] == torchvision.datasets.imagenet.load_meta_file(tmp_path)[1]


def test_a_class_that_validation_lacks_shifts_no_label(tmp_path):
    assert labels(datasets(write_folders(tmp_path, val=(0, 1, 1)))[1]) == [1, 2]


def test_wnids_can_be_plain_folders_and_numbers_sort_as_numbers(tmp_path):
    write(tmp_path / "wnids", layouts.folder(image_set()))
    assert datasets(tmp_path / "wnids", {"DATA.DATASET": "folder"})[1].classes == list(WNIDS_1K)
    assert datasets(write_folders(tmp_path / "numbers", classes=("10", "9", "2")))[0].classes == ["2", "9", "10"]


def test_numbers_in_a_list_are_the_labels_and_must_agree_between_splits(tmp_path):
    files = distinct({f"{name}/{number}.jpg": JPEG for name in ("cat", "dog") for number in (1, 2)})
    train, val = datasets(write(tmp_path, files | {"train.txt": "cat/1.jpg 2\ndog/1.jpg 0", "val.txt": "cat/2.jpg 2"}))
    assert (train.classes, labels(val)) == (["dog", "1", "cat"], [2])
    with pytest.raises(DataError, match=r"Class 0 is dog in .*train\.txt but cat in"):
        datasets(write(tmp_path, {"val.txt": "cat/2.jpg 0\ndog/2.jpg 2"}))


@pytest.mark.parametrize("layout", LAYOUTS_22K)
def test_imagenet_22k_is_validated_on_1k(tmp_path, layout):
    write(tmp_path / "ImageNet", layouts.swin_zip(image_set()))
    config = tiny_config(write(tmp_path / "22k", layout(image_set(WNIDS))), {"DATA.DATASET": "imagenet22K"})
    train, val = build_loader(config)[:2]
    assert (config.MODEL.NUM_CLASSES, len(val.classes), labels(val)) == (21841, 1000, [1, 224, 999, 999])
    assert labels(train)[::3] == [imagenet_wnids("imagenet-22k").index(wnid) for wnid in WNIDS]


def test_another_21k_release_trains_and_evaluates_by_wnid(tmp_path):
    wnids = ["n00000001", *WNIDS_1K]
    write(tmp_path / "ImageNet", layouts.folder(image_set()))
    root = write(tmp_path / "21k", layouts.tars_22k(image_set(wnids)))
    assert datasets(root, {"DATA.DATASET": "imagenet22k"})[0].classes == wnids
    args = run_args(root, tmp_path / "out", {"DATA.DATASET": "imagenet22k", "TRAIN.EPOCHS": 1})
    main(args)
    main(["--eval", *args])
    trained, evaluated = metrics(tmp_path / "out", "val")
    assert trained == evaluated
    assert (trained["acc5"], trained["loss"]) == (100, pytest.approx(np.log(3), abs=0.2))


def test_fname_format(tmp_path):
    files = {"n01.zip": zip_bytes({"x/n01_1.png": JPEG, "x/n01_2.png": JPEG}), "in22k_image_names.txt": "n01_2\r\n\r\n"}
    settings = {"DATA.VAL_PATH": write(tmp_path / "val", {"n01/1.jpg": VAL_JPEG})}
    with pytest.raises(DataError, match=r"no member n01_2\.jpeg.*x/n01_1\.png.*FNAME_FORMAT"):
        datasets(write(tmp_path / "data", files), settings)
    assert len(datasets(tmp_path / "data", settings, {"DATA.FNAME_FORMAT": "x/{}.png"})[0]) == 1


def test_a_number_does_not_hide_a_class_that_training_lacks(tmp_path):
    files = distinct({f"{name}.jpg": JPEG for name in ("cat/1", "cat/2", "dog/1", "fox/1")})
    lists = {"train.txt": "cat/1.jpg 0\ndog/1.jpg 1", "val.txt": "cat/2.jpg 0\nfox/1.jpg 1"}
    with pytest.raises(DataError, match=r"Class 1 is dog in .* but fox in"):
        datasets(write(tmp_path, files | lists))


def test_padded_numbers_are_names_and_not_places(tmp_path):
    files = {f"train/{name}/1.jpg": JPEG for name in ("001", "002", "003")} | {"x.jpg": VAL_JPEG, "y.jpg": VAL_JPEG}
    assert labels(datasets(write(tmp_path, files | {"val.csv": "x.jpg,001\ny.jpg,2"}))[1]) == [0, 1]


def test_a_key_that_comes_twice_in_a_shard_keeps_both_labels(tmp_path):
    first, second = (tar_bytes({"1.jpg": JPEG, "1.cls": label}).rstrip(b"\0") for label in (b"0", b"1"))
    shard = first + bytes(511) + second + bytes(2047)
    files = {"train-0.tar": shard, "val-0.tar": tar_bytes({"1.jpg": VAL_JPEG, "1.cls": b"0"})}
    assert labels(datasets(write(tmp_path, files))[0]) == [0, 1]


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_class_may_be_called_train(tmp_path, pack):
    files = {f"train.{pack.__name__[:3]}": pack({"train/1.jpg": JPEG, "a/1.jpg": JPEG}), "val/a/1.jpg": VAL_JPEG}
    assert datasets(write(tmp_path, files))[0].classes == ["a", "train"]


def test_one_class_is_not_trained_on(tmp_path):
    with pytest.raises(SystemExit, match="val/images has no label"):
        main(run_args(write_folders(tmp_path, train=8, classes=["images"]), tmp_path / "out"))


def test_two_layouts_need_a_key(tmp_path):
    write(tmp_path, layouts.folder(image_set()) | layouts.swin_zip(image_set()))
    with pytest.raises(DataError, match=r"\(folder\) and .*\(zip\)\. Choose one:\n  --opts DATA\.LAYOUT"):
        datasets(tmp_path)
    for settings, origin in (({"DATA.LAYOUT": "folder"}, "train"), ({"DATA.ZIP_MODE": True}, "train.zip")):
        assert datasets(tmp_path, settings)[0].source.origin.name == origin


def test_debug_keeps_few_images_and_all_classes(small_set, monkeypatch):
    monkeypatch.setattr("vitkiln.data.splits.opening.DEBUG_IMAGES", 2)
    train, _ = datasets(small_set, {"DATA.DEBUG": True})
    assert (labels(train), len(train.classes)) == ([0, 2], 3)


@pytest.mark.parametrize("pack", [None, tar_bytes, zip_bytes])
def test_odd_names_load_and_hidden_ones_are_ignored(tmp_path, pack):
    good = ["café/a b.JPG", "café/deep/猫.Png", "zoo/1.WebP"]
    hidden = [
        "café/._a.jpg",
        "__MACOSX/zoo/1.jpg",
        ".ipynb_checkpoints/1.jpg",
        "zoo/x/.cache/2.jpg",
        "zoo/Thumbs.db",
        "README",
    ]
    files = dict.fromkeys(good + hidden, JPEG)
    packed = {f"train.{pack.__name__[:3]}": pack(files)} if pack else {f"train/{name}": JPEG for name in files}
    train, val = datasets(write(tmp_path, packed | {unicodedata.normalize("NFD", "val/café/1.jpg"): VAL_JPEG}))
    assert (train.classes, [label for _, label in contents(train)], labels(val)) == (["café", "zoo"], [0, 0, 1], [0])


def test_links(tmp_path):
    write(tmp_path, GOOD | {"disk/1.jpg": JPEG})
    (tmp_path / "train/c").symlink_to(tmp_path / "disk")
    os.link(tmp_path / "disk/1.jpg", tmp_path / "disk/2.jpg")
    assert labels(datasets(tmp_path)[0]) == [0, 1, 2, 2]
    with tarfile.open(tmp_path / "packed.tar", "w") as archive:
        archive.add(tmp_path / "disk", "c")
    of_training = {"DATA.VAL_PATH": tmp_path / "packed.tar", "DATA.ALLOW_OVERLAP": True}
    assert len(contents(datasets(tmp_path, of_training)[1])) == 2
    (tmp_path / "disk/loop").symlink_to(tmp_path / "disk")
    with pytest.raises(DataError, match="links back"):
        datasets(tmp_path)
    shutil.rmtree(tmp_path / "disk")
    with pytest.raises(DataError, match="train/c links to"):
        datasets(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffpath;label\r\n\r\nx/a, b.jpg;big cat\r\n;\r\nx/2.jpg;dog\r\n",
        'My photos\n\nLabel,File\nbig cat,"x/a, b.jpg"\n dog , x/2.jpg \n',
        "x\\a, b.jpg\tbig cat\n./x/2.jpg\tdog\nx/._2.jpg\tdog",
        ',file,width,label\n0,"x/a, b.jpg",3,big cat\n1,x/2.jpg,4,dog\n',
    ],
)
def test_lists_as_people_save_them(tmp_path, text):
    files = {"x/a, b.jpg": JPEG, "x/2.jpg": JPEG, "train.csv": text, "val/dog/1.jpg": VAL_JPEG}
    train, _ = datasets(write(tmp_path, files))
    assert (train.classes, [label for _, label in contents(train)]) == (["big cat", "dog"], [0, 1])
    assert train.name(0).endswith("a, b.jpg")


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"train.tar": TRAIN_TAR[:2500]}, "", "train.tar is cut short"),
        ({"train.tar": TRAIN_TAR[:1536]}, "", "train.tar is cut short"),
        ({"train.tar": TRAIN_TAR[:1700]}, "", "train.tar is cut short"),
        ({"train.tar": tar_bytes({"a.tar": TRAIN_TAR[:1536]})}, "", "a.tar in .*train.tar is cut short"),
        ({"train.zip": zip_bytes(GOOD)[:-30]}, "", "train.zip is cut short"),
        ({"train.zip": zip_bytes({"a/1.jpg": JPEG}, zipfile.ZIP_BZIP2)}, "", "unusually compressed"),
        ({"train.tar": gzip.compress(TRAIN_TAR)}, "", "train.tar is compressed.*Decompress"),
        ({"train.tar.gz": b""}, "", "train.tar.gz is compressed"),
        ({"train/1.jpg": JPEG}, "", "1.jpg has no label"),
        ({"train/1.jpg": JPEG, "train/a/1.jpg": JPEG}, "", "1.jpg has no label"),
        ({"train.tar": tar_bytes({"train/1.jpg": JPEG})}, "", "1.jpg in .*train.tar has no label"),
        ({"train/b/1.jpg": JPEG}, "", "val has 1 classes that training lacks: a"),
        (GOOD, "train", "one level too low. Pass --data-path .*set$"),
        (GOOD, "..", "one level too high. Pass --data-path .*set$"),
        ({"train/train/a/1.jpg": JPEG, "train/train/b/1.jpg": JPEG}, "", "one level too high"),
        ({"train/seg_train/a/1.jpg": JPEG, "train/seg_test/a/1.jpg": JPEG}, "", "one level too high"),
        (GOOD | {"train/all.zip": zip_bytes({"a/1.jpg": JPEG})}, "", "all.zip holds the class folders beside it"),
        (
            {"train.tar": tar_bytes({"a/1.jpg": JPEG, "a/1.txt": b"CC-BY"})},
            "",
            "webdataset.* and .*tar.*\n.*DATA.LAYOUT",
        ),
        ({"train.txt": "val/a/1.jpg brown bear\nval/a/1.jpg a"}, "", "if a label has spaces, put a tab"),
        ({"train/a/notes.txt": ""}, "", "train holds no images"),
        ({"train.csv": "val/a/1.jpg,a\nval/a/1.jpg\n"}, "", "train.csv, line 2"),
        ({"train.csv": "val/a/1.jpg,a,b\n"}, "", "several columns"),
        ({"train.csv": "gone.jpg,a\n"}, "", "line 1: there is no gone.jpg"),
        ({"train.csv": "é.jpg,a".encode("utf-16")}, "", "not UTF-8"),
        ({"train.zip": zip_bytes(GOOD), "train_map.txt": "a/2.jpg\t0"}, "", "no member a/2.jpg"),
        ({"train-0.tar": tar_bytes({"1.jpg": JPEG, "1.cls": b"0", "2.jpg": JPEG})}, "", "2.jpg in .* has no label"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_refusals(tmp_path, files, path, message):
    root = write(tmp_path / "set", {"val/a/1.jpg": VAL_JPEG} | files)
    with pytest.raises(DataError, match=message):
        datasets((root / path).resolve())


def test_captions_are_not_taken_for_classes(tmp_path):
    files = {
        f"{n}.{suffix}": data for n in range(100) for suffix, data in (("jpg", JPEG), ("txt", b"a dog on lawn %d" % n))
    }
    with pytest.raises(DataError, match="are captions"):
        datasets(write(tmp_path, {"train-0.tar": tar_bytes(files), "val/a/1.jpg": VAL_JPEG}))


def test_without_data_or_validation_the_message_names_the_way_out(tmp_path):
    with pytest.raises(DataError, match="--data-path"):
        datasets("")
    with pytest.raises(DataError, match=r"no val split.*VAL_HOLDOUT"):
        datasets(write(tmp_path, {"train/a/1.jpg": JPEG}))


def test_the_index_is_cached_outside_the_data_and_rebuilt_when_stale_or_damaged(tmp_path, monkeypatch):
    builds = []
    monkeypatch.setattr(source, "build_index", lambda entries: builds.append(1) or build_index(entries))
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))
    root = write(tmp_path / "set", GOOD | {"train/b/deep/1.jpg": JPEG})
    before = sorted(root.rglob("*"))

    def open_train():
        builds.clear()
        return len(contents(datasets(root)[0])), len(builds)

    assert [open_train(), open_train()] == [(3, 2), (3, 0)]
    assert sorted(root.rglob("*")) == before
    write(root, {"train/b/deep/2.jpg": JPEG})
    assert open_train() == (4, 1)
    for damage in (lambda data: data[:40] + b"\xff" + data[41:], lambda data: data[:-9], lambda data: b""):
        for path in (tmp_path / "cache").glob("index-*[!k]"):
            path.write_bytes(damage(path.read_bytes()))
        assert open_train() == (4, 2)


def build_slowly(log):
    def build(_):
        with open(log, "a") as file:
            file.write("built\n")
        return build_index(Entry("a", f"{number}.jpg", "x") for number in range(200_000))

    return len(cached_index(index_path(log, ""), build).index.records)


def test_one_process_builds_and_the_others_wait(tmp_path):
    with ProcessPoolExecutor(3, get_context("fork")) as pool:
        assert list(pool.map(build_slowly, [tmp_path / "log"] * 3)) == [200_000] * 3
    assert (tmp_path / "log").read_text() == "built\n"
    assert len(pickle.dumps(cached_index(index_path(tmp_path / "log", ""), None))) < 500


def test_reading_keeps_no_file_open_and_parses_no_zip_directory(tmp_path, monkeypatch):
    write(
        tmp_path,
        {f"train/{number}.zip": zip_bytes({"1.jpg": JPEG}) for number in range(200)} | {"val/1/1.jpg": VAL_JPEG},
    )
    train, _ = datasets(tmp_path)
    monkeypatch.setattr(zipfile, "ZipFile", None)
    before = len(os.listdir("/dev/fd"))
    assert len(contents(train)) == 200
    assert len(os.listdir("/dev/fd")) <= before
