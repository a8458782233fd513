"""Data sets as people have and download them are found and opened. An image's red level says its true class."""

import io
import itertools
import json
import os
import re
import shlex
from collections import defaultdict
from functools import cache

import pytest
from PIL import Image
from torchvision import datasets as torchvision_sets

from helpers import layouts
from helpers.configs import open_datasets, tiny_config
from helpers.images import picture
from vitkiln.data.build import build_loader
from vitkiln.utils.errors import DataError

PARTS = ["bolt", "nut", "washer"]
HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}


@cache
def image(truth, format="JPEG"):
    file = io.BytesIO()
    Image.new("RGB", (16, 12), (10 + 20 * truth, 100, 100)).save(file, format)
    return file.getvalue()


def images(folder, suffix=".jpg", name="p{}"):
    return {f"{folder}{name.format(n)}{suffix}": image(n % 3, "PNG" if suffix == ".png" else "JPEG") for n in range(12)}


def lines(pattern, title=None, numbers=range(12)):
    rows = [pattern.format(n=n, k=n % 3, part=PARTS[n % 3], split="train" if n < 9 else "valid") for n in numbers]
    return "\n".join([title, *rows] if title else rows)


def write(root, files):
    return layouts.write(root, layouts.distinct(files))


def opened(root, *settings, trains=True):
    return open_datasets(tiny_config(root, *settings), trains=trains)


def truths(*datasets):
    """Each class's name, with the true classes of its images."""
    found = defaultdict(set)
    for dataset in datasets:
        for pixels, label in dataset:
            found[dataset.classes[label]].add(round((pixels[..., 0].mean() - 10) / 20))
    return dict(found)


NAMED, NUMBERED = {part: {k} for k, part in enumerate(PARTS)}, {str(k): {k} for k in range(3)}
COCO = {
    "images": [{"id": n, "file_name": f"p{n}.jpg"} for n in range(12)],
    "annotations": [{"image_id": n, "category_id": 7 * (n % 3)} for n in reversed(range(12))],
    "categories": [{"id": 7 * k, "name": part} for k, part in enumerate(PARTS)],
}
ONE_HOT = "filename, bolt, nut, washer\n" + "\n".join(
    f"p{n}.jpg, {int(n % 3 == 0)}, {int(n % 3 == 1)}, {int(n % 3 == 2)}" for n in range(12)
)
SHAPES = {
    "ids": (
        images("train_images/", ".png") | images("test_images/") | {"train.csv": lines("p{n},{k}", "id_code,grade")},
        NUMBERED,
    ),
    "numbers as ids": (images("train/", name="{}") | {"trainLabels.csv": lines("{n},{k}", "id,label")}, NUMBERED),
    "wrapped": (images("train/train/") | {"train.csv": lines("p{n}.jpg;{part}")}, NAMED),
    "leading slash": (images("images/a/") | {"meta/train.txt": lines("/a/p{n}.jpg {k}")}, NUMBERED),
    "one table": (images("images/") | {"labels.csv": lines("{n},p{n},{part}", ",image,kind")}, NAMED),
    "bare names in class folders": (
        {f"train_images/{PARTS[n % 3]}/p{n}.jpg": image(n % 3) for n in range(12)}
        | {"train.csv": lines("p{n}.jpg,{part}")},
        NAMED,
    ),
    "metadata about something else": (
        {f"train/{PARTS[n % 3]}/p{n}.jpg": image(n % 3) for n in range(12)}
        | {"train/metadata.csv": lines("{part}/p{n}.jpg,camera{n}", "file_name,camera")},
        NAMED,
    ),
    "not Food-101": (
        images("images/a/")
        | images("images/b/")
        | {"meta/train.txt": lines("a/p{n}.jpg {k}"), "meta/test.txt": lines("b/p{n}.jpg {k}")},
        NUMBERED,
    ),
    "masks first": (
        images("train/") | {"train.csv": lines("m{n}.png,p{n}.jpg,{k}", "segmentation,image,label")},
        NUMBERED,
    ),
    "a class called target": (
        images("train/") | {"train/_classes.csv": ONE_HOT.replace("washer", "target")},
        {"bolt": {0}, "nut": {1}, "target": {2}},
    ),
    "labels with spaces": (
        images("train/") | {"train.txt": lines("p{n} {part}").replace("nut", "hex nut")},
        {"bolt": {0}, "hex nut": {1}, "washer": {2}},
    ),
    "one-hot": (images("train/") | {"train/_classes.csv": ONE_HOT}, NAMED),
    "coco": (images("train/") | {"annotations/train.json": json.dumps(COCO)}, NAMED),
    "metadata wins": (
        images("train/batch1/") | {"train/metadata.jsonl": lines('{{"file_name": "batch1/p{n}.jpg", "label": {k}.0}}')},
        NUMBERED,
    ),
    "spaces and forms": (
        images("train/")
        | {
            "train.csv": lines("p{n}.jpg,a {k}", numbers=range(6))
            + "\n"
            + lines("p{n}.jpg,a\u00a0{k}", numbers=range(6, 12))
        },
        {f"a {k}": {k} for k in range(3)},
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_tables_are_found_and_read(tmp_path, shape):
    files, expected = SHAPES[shape]
    train_set, val_set = opened(write(tmp_path, files), HOLDOUT)
    assert (len(train_set) + len(val_set), truths(train_set, val_set)) == (12, expected)


def test_a_split_column_gives_both_splits(tmp_path):
    write(tmp_path, images("images/") | {"labels.csv": lines("p{n}.jpg,{part},{split}", "file,kind,split")})
    for path in (tmp_path, tmp_path / "labels.csv"):
        train_set, val_set = opened(path)
        assert (len(train_set), len(val_set), truths(train_set, val_set)) == (9, 3, NAMED)


def test_keys_read_any_table(tmp_path):
    files = {"sheet.tsv": lines("{k}\tp{n}\t{n}\t{k}", "grade\tscan\tage\tfold"), "names.txt": "\n".join(PARTS)}
    keys = {"TRAIN": "sheet.tsv", "IMAGES": "scans", "PATH_COLUMN": "Scan", "LABEL_COLUMN": 1,
            "CLASS_NAMES": "names.txt",
            "SPLIT_COLUMN": "age", "TRAIN_VALUES": list(range(9)), "VAL_VALUES": [9, 10]}  # fmt: skip
    root = write(tmp_path, images("scans/") | files)
    train_set, val_set = opened(root, {f"DATA.TABLE.{name}": value for name, value in keys.items()})
    assert (len(train_set), len(val_set), truths(train_set, val_set)) == (9, 2, NAMED)


def test_a_table_with_its_own_name_labels_the_folder_beside_it(tmp_path):
    write(tmp_path, images("Lot9_Input/") | {"Lot9_GroundTruth.csv": lines("p{n},{part}", "image,label")})
    assert truths(*opened(tmp_path, HOLDOUT)) == NAMED
    write(tmp_path, {"Lot10_Input/q.jpg": image(0)})
    with pytest.raises(DataError) as refusal:
        opened(tmp_path, HOLDOUT)
    key, value = shlex.split(re.search(r"--opts (.*)", str(refusal.value))[1])[:2]
    assert truths(*opened(tmp_path, HOLDOUT, {key: value})) == NAMED


def test_odd_numbers_are_refused_and_sparse_ones_get_a_way_on(tmp_path, caplog):
    write(tmp_path, images("train/") | {"train.csv": lines("p{n}.jpg,{k}") + "\ngone.jpg,-1"})
    with pytest.raises(DataError, match="are numbers, except for -1"):
        opened(tmp_path, HOLDOUT)
    write(tmp_path, {"train.csv": lines("p{n}.jpg,{k}07")})
    assert len(opened(tmp_path, HOLDOUT)[0].classes) == 208 and "DATA.COMPACT_LABELS" in caplog.text
    assert truths(*opened(tmp_path, HOLDOUT, {"DATA.COMPACT_LABELS": True})) == {"7": {0}, "107": {1}, "207": {2}}


def official_splits(root):
    """Of a download without a validation split: the sets that make up its training split, and its test split."""
    return opened(root), open_datasets(tiny_config(root), trains=False, split="test")[1:]


def same_as_torchvisions(sets, theirs):
    assert sorted((os.path.realpath(ours.name(n)), ours[n][1]) for ours in sets for n in range(len(ours))) == sorted(
        (os.path.realpath(path), label) for path, label in theirs
    )


def test_oxford_pets_as_torchvision_reads_it(tmp_path):
    breeds = ["Abyssinian", "american_bulldog", "Bengal"]
    files = {f"images/{breeds[n % 3]}_{n}.jpg": image(n % 3) for n in range(12)} | images(
        "annotations/trimaps/", ".png"
    )
    for name, numbers in (("trainval", range(9)), ("test", range(9, 12))):
        files[f"annotations/{name}.txt"] = "\n".join(f"{breeds[n % 3]}_{n} {n % 3 + 1} 1 1" for n in numbers)
    root = write(tmp_path / "oxford-iiit-pet", files)
    for ours, split in zip(official_splits(root), ("trainval", "test"), strict=True):
        theirs = torchvision_sets.OxfordIIITPet(tmp_path, split)
        same_as_torchvisions(ours, zip(theirs._images, theirs._labels, strict=True))
        assert all(each.classes == breeds for each in ours)


def test_food101_as_torchvision_reads_it(tmp_path):
    files = {f"images/{PARTS[n % 3]}/{n}.jpg": image(n % 3) for n in range(12)}
    for name, numbers in (("train", range(9)), ("test", range(9, 12))):
        files[f"meta/{name}.txt"] = lines("{part}/{n}", numbers=numbers)
        files[f"meta/{name}.json"] = json.dumps(
            {part: [f"{part}/{n}" for n in numbers[k::3]] for k, part in enumerate(PARTS)}
        )
    root = write(tmp_path / "food-101", files)
    as_given = opened(root, {"DATA.ALLOW_OVERLAP": True})
    for ours, given, split in zip(official_splits(root), as_given, ("train", "test"), strict=True):
        theirs = torchvision_sets.Food101(tmp_path, split)
        for sets in (ours, [given]):
            same_as_torchvisions(sets, zip(theirs._image_files, theirs._labels, strict=True))


def test_places365_as_torchvision_reads_it(tmp_path, monkeypatch):
    scenes = ["a/inn/outdoor", "b/barn/outdoor", "b/bar"]
    files = {f"data_256_standard/{scenes[n % 3]}/{n}.jpg": image(n % 3) for n in range(12)} | images("val_256/")
    files["places365_train_standard.txt"] = "\n".join(f"/{scenes[n % 3]}/{n}.jpg {n % 3}" for n in range(12))
    files["categories_places365.txt"] = "\n".join(f"/{scene} {k}" for k, scene in enumerate(scenes))
    write(tmp_path, files | {"places365_val.txt": lines("p{n}.jpg {k}")})
    monkeypatch.setattr(torchvision_sets.Places365, "_check_integrity", lambda *_: True)
    for ours, split in zip(opened(tmp_path), ("train-standard", "val"), strict=True):
        theirs = torchvision_sets.Places365(tmp_path, split, small=True)
        same_as_torchvisions([ours], theirs.imgs)
        assert {f"/{name}": label for label, name in enumerate(ours.classes)} == theirs.class_to_idx


def test_the_other_known_downloads(tmp_path):
    by_class = {f"{PARTS[n % 3]}/{n}.jpg": image(n % 3) for n in range(12)}

    def under(folder):
        return {f"{folder}/{name}": data for name, data in by_class.items()}

    downloads = {
        "cub": under("images") | {"images.txt": lines("{n} {part}/{n}.jpg"),
                                  "train_test_split.txt": "\n".join(f"{n} {int(n < 9)}" for n in reversed(range(12)))},
        "tiny": under("train") | images("val/images/")
        | {"val/val_annotations.txt": lines("p{n}.jpg\t{part}\t0\t1\t9\t9", numbers=range(3))},
        "mmpretrain": under("train") | images("val/")
        | {"meta/train.txt": lines("{part}/{n}.jpg {k}", numbers=range(9)),
           "meta/val.txt": lines("p{n}.jpg {k}", numbers=range(3))},
        "inaturalist": images("") | images("", name="v{}")
        | {"train2019.json": json.dumps(COCO), "val2019.json": json.dumps(COCO).replace('"p', '"v')},
    }  # fmt: skip
    for (name, files), sizes in zip(downloads.items(), [(9, 3), (12, 3), (9, 3), (12, 12)], strict=True):
        root = write(tmp_path / name, files)
        *training, scored = itertools.chain(*official_splits(root)) if name == "cub" else opened(root)
        assert ((sum(map(len, training)), len(scored)), truths(*training, scored)) == (sizes, NAMED), name


def test_inaturalists_mini_split_and_places_easy_format_load_unedited(tmp_path):
    for name, train in (("inat", "train_mini"), ("places", "train")):
        files = {f"{split}/{PARTS[n % 3]}/{n}.jpg": image(n % 3) for split in (train, "val") for n in range(6)}
        for split in (train, "val"):
            paths = lines(split + "/{part}/{n}.jpg", numbers=range(6))
            files |= {f"{split}.txt": paths} if name == "places" else {f"{split}.json": "{}"}
        splits = opened(write(tmp_path / name, files))
        assert (list(map(len, splits)), truths(*splits)) == ([6, 6], NAMED)


def test_shards_with_labels_in_json_after_all_images_and_a_gap(tmp_path, caplog):
    members = {f"{n}.jpg": image(n % 3) for n in range(70)} | {
        f"{n}.json": b'{"label": %d}' % (n % 3) for n in range(70)
    }
    files = {f"train/{number:05}.tar": layouts.tar_bytes(layouts.distinct(members)) for number in (0, 3)}
    write(tmp_path, files | {"_info.json": json.dumps({"splits": {"train": {"num_samples": 280}}})})
    assert truths(*opened(tmp_path, HOLDOUT, {"DATA.ALLOW": "partial_train"})) == NUMBERED
    assert "2 train shards, but their numbers say 4" in caplog.text and "hold 140 images, but" in caplog.text
    write(tmp_path, {name: layouts.tar_bytes(images("")) for name in files})
    with pytest.raises(DataError, match="has no label"):
        opened(tmp_path, HOLDOUT)


def test_folders_as_people_have_them(tmp_path, caplog):
    def classes(folder, names=PARTS):
        return {f"{folder}/{names[n % 3]}/{n}.jpg": image(n % 3) for n in range(12)}

    vehicles = ["car", "plane", "train"]
    write(tmp_path, classes("a/train") | classes("a/test") | classes("b/train.X1") | classes("b/train.X2")
                  | classes("b/val.X") | classes("c", vehicles) | classes("d/images") | classes("d/annotations")
                  | classes("e/x") | classes("e/y"))  # fmt: skip
    assert sum(map(len, opened(tmp_path / "a"))) == 12
    assert truths(opened(tmp_path / "a/test", trains=False)[1]) == NAMED
    assert list(map(len, opened(tmp_path / "b"))) == [24, 12]
    assert truths(*opened(tmp_path / "c", {"DATA.VAL_HOLDOUT": 0.6})) == {"car": {0}, "plane": {1}, "train": {2}}
    with pytest.raises(DataError, match="do not look like classes"):
        opened(tmp_path / "d", HOLDOUT)
    with pytest.raises(DataError, match="folders such as x/bolt may be groups"):
        opened(tmp_path / "e", HOLDOUT)
    assert "are x, y, but its images lie deeper" in caplog.text


def test_a_test_folder_that_is_named_for_training_is_trained_on(tmp_path):
    write(tmp_path, {name: image(0) for split in ("a/train", "a/test", "b/val") for name in images(f"{split}/bolt/")})
    keys = {"DATA.TRAIN_FOLDERS": ["train", "test"], "DATA.VAL_PATH": tmp_path / "b"}
    assert len(opened(tmp_path / "a", keys)[0]) == 24


def test_parquet_and_pipes_get_the_way_on(tmp_path):
    write(tmp_path, {"data/train-00000.parquet": b""})
    for settings in ({}, HOLDOUT):
        with pytest.raises(DataError, match="vitkiln pack"):
            opened(tmp_path, settings)
    with pytest.raises(DataError, match=r"DATA\.FACTORY"):
        opened("pipe:cat shard.tar")


def test_a_map_style_set_is_held_out_by_index():
    def held_out(count):
        items = [(picture(0), n) for n in range(count)]
        config = tiny_config("", {"DATA.VAL_HOLDOUT": 0.3, "MODEL.NUM_CLASSES": count})
        train_set, val_set = ({label for _, label in side} for side in build_loader(config, items)[:2])
        assert train_set | val_set == set(range(count)) and not train_set & val_set
        return val_set

    assert held_out(40) == held_out(60) & set(range(40))


def test_a_split_column_is_kept_to_whatever_reads_the_table(tmp_path):
    table = lines("p{n},{part},{split}", "id,kind,split").replace("p0,bolt,train", "p0,bolt,other")
    files = {name.replace("a/", f"part{n % 2}/"): data for n, (name, data) in enumerate(images("a/").items())}
    write(tmp_path, files | {"labels.csv": table})
    folders = {"DATA.TABLE.IMAGES": ["part0", "part1"], "DATA.ALLOW": "unknown_splits"}
    for settings in ({}, {"DATA.TABLE.VAL": "labels.csv"}, {"DATA.UNLABELLED": True}):
        train_set, val_set = open_datasets(tiny_config(tmp_path, folders, settings), trains=True)
        assert (len(train_set), len(val_set), truths(val_set)) == (8, 3, NAMED)
