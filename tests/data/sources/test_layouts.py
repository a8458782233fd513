"""Recognising and listing each layout, and refusing those that would be misread."""

import gzip
import os
import re
import shutil
import subprocess
import sys
import tarfile
import unicodedata
import zipfile

import pytest
import torchvision.datasets.imagenet

from helpers import layouts
from helpers.configs import TINY
from helpers.layouts import (
    JPEG,
    LAYOUTS,
    LAYOUTS_22K,
    VAL_JPEG,
    WNIDS_1K,
    contents,
    datasets,
    encoded,
    expected,
    image_set,
    labels,
    tar_bytes,
    write,
    zip_bytes,
)
from helpers.processes import environment
from vitkiln.data import DataError

pytestmark = pytest.mark.usefixtures("no_inspection")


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


@pytest.mark.parametrize(
    "layout", [layouts.folder, layouts.ilsvrc, layouts.kaggle, layouts.swin_zip, layouts.webdataset, layouts.caffe_list]
)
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


def test_fname_format(tmp_path):
    files = {"n01.zip": zip_bytes({"x/n01_1.png": JPEG, "x/n01_2.png": JPEG}), "in22k_image_names.txt": "n01_2\r\n\r\n"}
    settings = {"DATA.VAL_PATH": write(tmp_path / "val", {"n01/1.jpg": VAL_JPEG})}
    with pytest.raises(DataError, match=r"no member n01_2\.jpeg.*x/n01_1\.png.*FNAME_FORMAT"):
        datasets(write(tmp_path / "data", files), settings)
    assert len(datasets(tmp_path / "data", settings, {"DATA.FNAME_FORMAT": "x/{}.png"})[0]) == 1


@pytest.mark.parametrize("pack", [tar_bytes, zip_bytes])
def test_a_class_may_be_called_train(tmp_path, pack):
    files = {f"train.{pack.__name__[:3]}": pack({"train/1.jpg": JPEG, "a/1.jpg": JPEG}), "val/a/1.jpg": VAL_JPEG}
    assert datasets(write(tmp_path, files))[0].classes == ["a", "train"]


def test_a_folder_called_images_is_no_class(tmp_path):
    with pytest.raises(DataError, match="val/images has no label"):
        datasets(write(tmp_path, {"train/images/1.jpg": JPEG, "val/images/1.jpg": VAL_JPEG}))


def test_two_layouts_need_a_key(tmp_path):
    write(tmp_path, layouts.folder(image_set()) | layouts.swin_zip(image_set()))
    with pytest.raises(DataError, match=r"\(folder\) and .*\(zip\)\. Choose one:\n  --opts DATA\.LAYOUT"):
        datasets(tmp_path)
    for settings, origin in (({"DATA.LAYOUT": "folder"}, "train"), ({"DATA.ZIP_MODE": True}, "train.zip")):
        assert datasets(tmp_path, settings)[0].source.origin.name == origin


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


@pytest.mark.parametrize("pack", [None, tar_bytes, zip_bytes])
def test_avif_counts_and_skipped_files_are_counted_at_every_start(tmp_path, caplog, pack):
    files = {"a/1.jpg": JPEG, "b/1.avif": encoded(1, "AVIF"), "c/1.HEIC": b"", "c/2.heic": b"", "a/notes.xml": b""}
    packed = (
        {f"train.{pack.__name__[:3]}": pack(files)} if pack else {f"train/{name}": data for name, data in files.items()}
    )
    write(tmp_path, packed | {"val/a/1.jpg": encoded(2)})
    for _ in ("cold", "warm"):
        caplog.clear()
        train = datasets(tmp_path, {"DATA.ALLOW": "partial_train"})[0]
        assert (train.classes, len(contents(train))) == (["a", "b"], 2)
        assert re.search(r"Skipped 3 files: 2 \.heic, 1 \.xml\..*Convert them", caplog.text)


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


def test_without_data_or_validation_the_message_names_the_way_out(tmp_path):
    with pytest.raises(DataError, match="--data-path"):
        datasets("")
    with pytest.raises(DataError, match=r"no val split.*VAL_HOLDOUT"):
        datasets(write(tmp_path, {"train/a/1.jpg": JPEG, "eval/a/1.jpg": JPEG}))


def test_accents_in_an_ascii_locale(tmp_path):
    rows = "café/é.jpg,café\ntea/1.jpg,thé\n"
    write(tmp_path, {"café/é.jpg": JPEG, "tea/1.jpg": JPEG, "train.csv": rows, "val/café/1.jpg": VAL_JPEG})
    ascii_only = {
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
        "VITKILN_CACHE": str(tmp_path / "cache"),
    }
    program = f"""
from vitkiln.config import load_config
from vitkiln.data import build_loader
train, val = build_loader(load_config({TINY!r}, ["DATA.DATA_PATH", {str(tmp_path)!r}]))[:2]
print(train.fingerprint, train[0][1], val[0][1])
"""
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment() | ascii_only, text=True)
    assert printed.split() == [datasets(tmp_path)[0].fingerprint, "0", "0"]
