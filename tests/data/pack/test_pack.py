import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import webdataset
from PIL import Image

from helpers import layouts
from helpers.configs import open_datasets, tiny_config
from helpers.images import picture, write_folders
from helpers.layouts import contents, datasets, expected, labels
from vitkiln.data import DataError
from vitkiln.main import main


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr("vitkiln.data.pack.shards.SHARD_IMAGES", 4)


def pack(source, target, *flags, opts=()):
    main(["pack", "--data-path", str(source), "--to", str(target), *flags, "--opts", "DATA.NUM_WORKERS", "0", *opts])
    return target


@pytest.mark.parametrize(
    ("layout", "classes", "workers"),
    [
        (layouts.ilsvrc, tuple(layouts.WNIDS_1K), "0"),
        (layouts.swin_zip, tuple(layouts.WNIDS_1K), "2"),
        (layouts.csv_list, ("ant", "bee", "cat"), "0"),
    ],
)
def test_packing_keeps_images_names_and_labels(tmp_path, layout, classes, workers):
    source = layouts.write(tmp_path / "source", layout(layouts.image_set(classes)))
    target = pack(source, tmp_path / "packed", opts=["DATA.NUM_WORKERS", workers])
    for packed, original in zip(datasets(target), datasets(source), strict=True):
        assert (contents(packed), packed.classes) == (contents(original), original.classes)
    assert datasets(target)[0].fingerprint == datasets(source)[0].fingerprint


def test_webdataset_reads_the_shards(tmp_path):
    images = layouts.image_set()
    target = pack(layouts.write(tmp_path / "source", layouts.folder(images)), tmp_path / "packed")
    theirs = webdataset.WebDataset(sorted(map(str, target.glob("train/*.tar"))), shardshuffle=False).decode("rgb8")
    assert sorted((item["jpg"].tobytes(), item["cls"]) for item in theirs) == sorted(
        expected(images["train"], layouts.WNIDS_1K)
    )


def test_a_packed_22k_is_still_validated_on_1k(tmp_path):
    layouts.write(tmp_path / "ImageNet", layouts.folder(layouts.image_set()))
    source = layouts.write(tmp_path / "22k", layouts.tars_22k(layouts.image_set(layouts.WNIDS)))
    train, val = datasets(pack(source, tmp_path / "packed", opts=["DATA.DATASET", "imagenet22k"]))
    assert (len(train.classes), len(contents(train)), labels(val)) == (21841, 9, [1, 224, 999, 999])


def test_shrinking_and_its_estimate(small_set, tmp_path, capsys):
    packed, _ = datasets(pack(small_set, tmp_path, "--short-side", "64"))
    originals, _ = datasets(small_set)
    for index, (image, _) in enumerate(packed):
        original = Image.open(originals.name(index))
        assert min(image.shape[:2]) == min(64, *original.size)
        assert image.shape[1] / image.shape[0] == pytest.approx(original.width / original.height, abs=0.02)
        assert np.abs(image - np.array(original.resize(image.shape[1::-1], Image.BICUBIC), int)).mean() < 3
    assert "16 shards left, about 0.2 MB" in capsys.readouterr().err


def test_an_interrupted_pack_is_unreadable_and_goes_on(small_set, tmp_path):
    pack(small_set, tmp_path)
    whole = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in tmp_path.glob("train/*.tar")}
    (tmp_path / "train/000001.json").unlink()
    (tmp_path / "train/000002.tar").write_bytes(b"cut")
    with pytest.raises(DataError, match=r"000001\.tar or its index is missing"):
        datasets(tmp_path)
    with pytest.raises(SystemExit, match="short_side: None in the folder, 32 now"):
        pack(small_set, tmp_path, "--short-side", "32")
    pack(small_set, tmp_path)
    assert all(path.read_bytes() == data for path, (data, _) in whole.items())
    assert sorted(path.stem for path, (_, time) in whole.items() if path.stat().st_mtime_ns != time) == [
        "000001",
        "000002",
    ]


def test_bad_images_and_a_target_in_use(tmp_path):
    source = write_folders(tmp_path / "source")
    (source / "train/ant/bad.jpg").write_text("no")
    with pytest.raises(SystemExit, match=r"ant/bad\.jpg"):
        pack(source, tmp_path / "packed")
    assert len(datasets(pack(source, tmp_path / "packed", opts=["DATA.MAX_BAD_IMAGES", "1"]))[0]) == 12
    with pytest.raises(SystemExit, match=r"ant/bad\.jpg"):  # A second run does not forget it.
        pack(source, tmp_path / "packed")
    (source / "train/ant/bad.jpg").write_bytes(layouts.encoded(5))
    assert len(datasets(pack(source, tmp_path / "packed"))[0]) == 13
    with pytest.raises(SystemExit, match="holds other files"):
        pack(source, source)


def test_hugging_face_parquet(tmp_path):
    features = {"img": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["zebra", "ant", "unseen"]}}
    (tmp_path / "hub/data").mkdir(parents=True)
    for name, numbers in (
        ("train-00000-of-00002", (0, 1)),
        ("train-00001-of-00002", (2,)),
        ("test-00000-of-00001", (3,)),
    ):
        rows = [{"img": {"bytes": layouts.encoded(n, "PNG"), "path": None}, "label": n % 2} for n in numbers]
        table = pyarrow.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
        pyarrow.parquet.write_table(table, tmp_path / f"hub/data/{name}.parquet")
    train, val = datasets(pack(tmp_path / "hub", tmp_path / "packed"))
    assert train.classes == ["zebra", "ant", "unseen"]
    assert sorted(contents(train) + contents(val)) == sorted((picture(n).tobytes(), n % 2) for n in range(3))
    test = open_datasets(tiny_config(tmp_path / "packed"), trains=False, split="test")[1]
    assert contents(test) == [(picture(3).tobytes(), 1)]

    pyarrow.parquet.write_table(table, tmp_path / "hub/data/validation-00000-of-00001.parquet")
    assert (pack(tmp_path / "hub", tmp_path / "three") / "test/pack.json").exists()
    unlabelled = pyarrow.Table.from_pylist([row | {"label": -1} for row in rows], metadata=table.schema.metadata)
    pyarrow.parquet.write_table(unlabelled, tmp_path / "hub/data/test-00000-of-00001.parquet")
    assert not (pack(tmp_path / "hub", tmp_path / "two") / "test").exists()


def test_a_shard_whose_images_changed_is_written_again(tmp_path):
    source = write_folders(tmp_path / "source")
    target = pack(source, tmp_path / "packed")
    before = {path: path.stat().st_ino for path in target.glob("*/*.tar")}
    (source / "train/ant/ant_000.jpg").write_bytes(layouts.encoded(5))
    assert contents(datasets(pack(source, target))[0]) == contents(datasets(source)[0])
    assert sum(path.stat().st_ino != inode for path, inode in before.items()) == 1


@pytest.mark.parametrize("name", ["000000.json", "pack.json"])
def test_an_index_of_another_shape_is_damaged(small_set, tmp_path, name):
    path = pack(small_set, tmp_path) / "train" / name
    for text in ("{}", "[]", '{"format_version": "1.0", "bytes": 20480, "images": [1], "left_out": []}'):
        path.write_text(text)
        with pytest.raises(DataError, match="damaged"):
            datasets(tmp_path)


def test_a_missing_image_is_not_called_empty(tmp_path):
    rows = "a.jpg,a\ngone.jpg,b\n"
    source = layouts.write(tmp_path / "source", {"a.jpg": layouts.encoded(0), "train.csv": rows, "val.csv": "a.jpg,a"})
    with pytest.raises(SystemExit, match=r"gone\.jpg: No such file"):
        pack(source, tmp_path / "packed")
