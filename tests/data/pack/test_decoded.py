"""Shards of pixels, from `pack --decoded` and in `DATA.DECODED_CACHE`."""

import os
import random
import re
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image, ImageOps

from helpers.configs import TINY, tiny_config
from helpers.images import brightness_gap, picture, write_folders
from helpers.layouts import datasets, labels
from helpers.processes import launch
from helpers.runs import assert_same, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.data import build_loader
from vitkiln.data.render.frames import cut
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.copies import Original, pixels_copy
from vitkiln.data.sources.decode import Decoding, decode, decode_region
from vitkiln.data.sources.identity import with_ids
from vitkiln.main import main
from vitkiln.utils.errors import DataError

CACHE = {"DATA.DECODED_CACHE": 64}


@pytest.fixture(autouse=True)
def small_shards(monkeypatch, tmp_path):
    monkeypatch.setattr("vitkiln.data.pack.shards.PIXEL_SHARD_IMAGES", 4)
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "cache"))


def pack(source, target, *flags):
    main(["pack", "--cfg", TINY, "--data-path", str(source), "--to", str(target), *flags])
    return target


def train_batches(root, *settings):
    return [(batch.ids, batch.samples, batch.targets) for batch in build_loader(tiny_config(root, *settings))[2]]


def shard_times(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("cache/*/*.pixels")}


def test_pixels_size_and_estimate(small_set, tmp_path, capsys):
    packed, _ = datasets(pack(small_set, tmp_path / "packed", "--decoded", "--short-side", "64"))
    originals, pixels = datasets(small_set)[0], 0
    assert (packed.fingerprint, labels(packed)) == (originals.fingerprint, labels(originals))
    for index, (image, _) in enumerate(packed):
        original, pixels = Image.open(originals.name(index)), pixels + image[..., 0].size
        assert (min(image.shape[:2]), packed.aspect(index)) == (
            min(64, *original.size),
            original.width / original.height,
        )
        expected = original.resize(image.shape[1::-1], Image.BICUBIC)
        assert brightness_gap(image, expected) < 1.5
        assert np.abs(image - np.array(expected, int)).mean() < 6
    assert sum(path.stat().st_size for path in tmp_path.glob("packed/train/*")) < 1.6 * pixels
    estimate = float(re.search(r"about ([\d.]+) MB", capsys.readouterr().err)[1])
    assert estimate == pytest.approx(sum(path.stat().st_size for path in tmp_path.glob("packed/*/*")) / 1e6, abs=0.1)


@pytest.mark.parametrize("grey", [False, True])
def test_any_crop_is_that_part_of_the_whole(grey):
    rng = random.Random(0)
    for height, width in [(1, 1), (1, 8), (7, 2), (33, 47), (48, 64)]:
        image = picture(0, height, width)[..., [0, 0, 0] if grey else [0, 1, 2]].copy()
        copy = pixels_copy(image, Original(height, width, 0))
        assert not grey or (decode(copy) == image).all()
        for _ in range(30):
            box = Box(rng.random() / 2, rng.random() / 2, rng.random() / 2, rng.random() / 2)
            crop, _ = decode_region(copy, Decoding(), lambda _, box=box: Region(box, 1, 1))
            assert np.array_equal(crop, cut(decode(copy), box))


def test_too_little_room_is_found_before_writing(small_set, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(SystemExit, match="too little room"):
        pack(small_set, tmp_path / "packed", "--decoded")
    with pytest.raises(DataError, match=r"too little room.*VITKILN_CACHE"):
        train_batches(small_set, CACHE)
    assert not list(tmp_path.rglob("*.pixels"))


def test_the_cache_gives_the_batches_of_the_pack_and_the_views_of_the_originals(small_set, tmp_path):
    build_loader(tiny_config(small_set, CACHE, {"DATA.NUM_WORKERS": 2}))  # Workers write the cache.
    cached = train_batches(small_set, CACHE)
    assert_same(cached, train_batches(pack(small_set, tmp_path / "packed", "--decoded", "--short-side", "64")))
    for (ids, samples, targets), original in zip(cached, train_batches(small_set), strict=True):
        assert_same((ids, targets), (original[0], original[2]))
        assert (samples - original[1]).abs().median() < 0.06


def test_the_cache_rewrites_only_what_is_missing_or_has_changed(tmp_path):
    root = write_folders(tmp_path / "data")
    first, before = train_batches(root, CACHE), shard_times(tmp_path)
    (root / "train/ant/ant_000.jpg").touch()
    assert_same(train_batches(root, CACHE), first)
    assert shard_times(tmp_path) == before

    Image.new("RGB", (50, 50), "white").save(root / "train/bee/bee_000.jpg")
    Image.new("RGB", (50, 50), "black").save(root / "train/ant/added.jpg")
    dataset = build_loader(tiny_config(root, CACHE))[2].dataset
    assert (dataset[0][0].max(), dataset[5][0].min()) == (0, 255)
    assert before.items() < shard_times(tmp_path).items() and len(shard_times(tmp_path)) == len(before) + 1

    next(tmp_path.glob("cache/*/*.index")).unlink()  # As after a kill.
    for path in [path for folder in root.glob("train/*") for path in sorted(folder.iterdir())[1:]]:
        path.unlink()
    originals, _, loader, *_ = build_loader(tiny_config(root, {"DATA.DECODED_CACHE": 64, "DATA.BATCH_SIZE": 2}))
    assert len(shard_times(tmp_path)) <= 2
    assert all(
        abs(ours.mean() - theirs.mean()) < 1 for (ours, _), (theirs, _) in zip(loader.dataset, originals, strict=True)
    )


@pytest.mark.parametrize("during_the_run", [False, True])
def test_damage_in_the_cache_changes_no_batch_and_is_repaired(small_set, tmp_path, during_the_run):
    expected, loader = train_batches(small_set, CACHE), build_loader(tiny_config(small_set, CACHE))[2]
    zeroed, removed, cut, *_ = sorted(tmp_path.glob("cache/*/*.pixels"))
    good = zeroed.read_bytes()
    zeroed.write_bytes(bytes(100) + good[100:4096] + bytes(4096) + good[8192:])
    removed.unlink()
    cut.write_bytes(cut.read_bytes()[:-999])
    if during_the_run:
        assert_same([(batch.ids, batch.samples, batch.targets) for batch in loader], expected)
    assert_same(train_batches(small_set, CACHE), expected)
    assert zeroed.read_bytes() == good


@pytest.mark.parametrize("grey", [False, True])
def test_the_cache_reads_and_checks_only_the_rows_of_a_crop(tmp_path, monkeypatch, caplog, grey):
    root = write_folders(tmp_path / "data", train=1, classes="ab")
    Image.fromarray(picture(0, 301, 257)).convert("L" if grey else "RGB").save(root / "train/a/a_000.jpg")
    dataset = build_loader(tiny_config(root, {"DATA.DECODED_CACHE": 320, "DATA.BATCH_SIZE": 2}))[2].dataset
    whole, read, preadv, rng = dataset[0][0], [], os.preadv, random.Random(0)
    monkeypatch.setattr(os, "preadv", lambda *args: read.append(preadv(*args)))

    def crop(box):
        read.clear()
        assert np.array_equal(dataset.sample(0, lambda _: Region(box, 1, 1)).image, cut(whole, box))
        return sum(read)

    for box in [Box(*(rng.random() / 2 for _ in range(4))) for _ in range(40)]:
        assert crop(box) < (box.height + 0.08) * crop(Box())
    with next(tmp_path.glob("cache/*/*.pixels")).open("r+b") as shard:
        shard.seek(5000)  # In the first rows.
        shard.write(b"damage")
    assert crop(Box(top=0.5, height=0.5)) and "repaired" not in caplog.text
    assert crop(Box(height=0.5)) and "repaired" in caplog.text


def test_a_second_run_on_changed_data_does_not_end_the_first(tmp_path):
    root = write_folders(tmp_path / "data", train=8)
    expected, loader = train_batches(root, CACHE), build_loader(tiny_config(root, CACHE))[2]
    Image.new("RGB", (50, 50)).save(root / "train/ant/added.jpg")
    train_batches(root, CACHE)
    assert_same([(batch.ids, batch.samples, batch.targets) for batch in loader], expected)


def test_the_cache_keeps_the_place_of_an_unreadable_image(tmp_path):
    root = write_folders(tmp_path / "data", train=8)
    (root / "train/bee/bee_003.jpg").write_text("no")
    with pytest.raises(DataError, match=r"bee_003\.jpg: it is not an image"):
        train_batches(root, CACHE)
    loader = build_loader(tiny_config(root, CACHE, {"DATA.MAX_BAD_IMAGES": 1}))[2]
    assert (len(list(loader)), list(loader.bad_images)) == (3, [11])


def test_two_ranks_make_the_cache_once(small_set, tmp_path):
    args = run_args(small_set, tmp_path / "out", CACHE, {"TRAIN.EPOCHS": 1})
    output = launch(*args, ranks=2, script="tests/helpers/programs/slow_shards.py")
    assert re.findall(r"writes the shard of (\d+)", output) == ["51"] and len(shard_times(tmp_path)) == 1
    assert metrics(tmp_path / "out", "val")[0]["samples"] == 10


def test_a_store_of_the_originals_serves_their_copies_and_no_others(tmp_path):
    root = write_folders(tmp_path / "data", train=6)
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    store = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    train(root, tmp_path / "out", store, flags=["save-logits"])

    def logits(data, *settings):
        return [batch.teacher_logits for batch in build_loader(tiny_config(data, store, *settings))[2]]

    def copies(name):
        yield pack(root, tmp_path / f"{name} shrunk", "--short-side", "48"), {}
        yield pack(root, tmp_path / f"{name} decoded", "--decoded", "--short-side", "48"), {}
        yield root, CACHE

    for data, settings in copies("same"):
        assert_same(logits(data, settings), logits(root))
    for path in root.glob("train/cat/*"):
        ImageOps.mirror(Image.open(path)).save(path)
    for data, settings in copies("changed"):
        with pytest.raises(DataError, match="lacks 6 of the 18 training images"):
            build_loader(tiny_config(data, store, settings))


def test_a_copy_is_not_packed_again_under_other_decoding(small_set, tmp_path):
    pack(small_set, tmp_path / "first", "--decoded")
    with pytest.raises(SystemExit, match="apply_exif: True in the packed data, False"):
        main(["pack", "--data-path", str(tmp_path / "first"), "--to", str(tmp_path / "second"), "--decoded",
              "--opts", "DATA.APPLY_EXIF", "false"])  # fmt: skip


def test_a_cache_below_the_input_size_gets_a_warning(small_set, caplog):
    build_loader(tiny_config(small_set, {"DATA.DECODED_CACHE": 1}))
    assert "every crop is enlarged for the model's 48" in caplog.text


def test_a_copy_of_a_training_image_in_validation_is_noticed(small_set, tmp_path):
    train(small_set, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    copy = pack(small_set, tmp_path / "packed", "--decoded")
    weights = next(tmp_path.glob("out/*/*/ckpt_best.pth"))
    held_out = len(datasets(small_set, {"DATA.VAL_HOLDOUT": 0.3})[1])
    with pytest.raises(SystemExit, match=f"were trained on {held_out} of the {held_out} validation images"):
        main(["--eval", "--resume", str(weights), "--data-path", str(copy), "--opts", "DATA.VAL_HOLDOUT", "0.3"])
    originals, copies = datasets(small_set)[0], datasets(copy)[0]
    packed, read = with_ids(copies.source, reads=False).identities, with_ids(originals.source, reads=True).identities
    assert packed[["id", "checksum"]].tolist() == read[["id", "checksum"]].tolist() and read["id"].all()
