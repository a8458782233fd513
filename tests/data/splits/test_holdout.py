"""Which images are held out. Where nothing is decoded, a file holds only a text that sets it apart."""

import hashlib
import random
import re
import zlib
from pathlib import Path

import pytest

from helpers import layouts
from helpers.bucket_runs import pack
from helpers.configs import tiny_config, words
from helpers.images import write_folders
from helpers.layouts import digests, distinct, file_names, write
from helpers.runs import metrics, train
from vitkiln.data.resolve import open_data
from vitkiln.data.splits.holdout import Holdout
from vitkiln.main import main
from vitkiln.utils.errors import DataError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}


def split(root, *settings):
    return open_data(tiny_config(root, *settings), trains=True)[1:3]


def sides(root, *settings):
    """The file names for training and for validation."""
    return list(map(file_names, split(root, HOLDOUT, *settings)))


def test_an_id_is_the_start_of_the_md5_in_any_layout(tmp_path):
    images = layouts.image_set(("ant", "bee", "cat"))
    expected = sorted((int(hashlib.md5(data).hexdigest()[:16], 16), zlib.crc32(data)) for *_, data in images["train"])
    roots = [write(tmp_path / each.__name__, each(images)) for each in (layouts.folder, layouts.tar, layouts.swin_zip)]
    shrunk = pack(roots[0], tmp_path / "shrunk", "--short-side", "32")
    for root in (*roots, shrunk, pack(shrunk, tmp_path / "packed again", "--short-side", "16")):
        assert sorted(split(root)[0].source.identities[["id", "checksum"]].tolist()) == expected, root


NAMES = [f"{name}/{name}{number}.jpg" for name in "abc" for number in range(100)]
TABLE = "file,label\n" + "".join(f"{Path(name).name},{name[0]}\n" for name in NAMES)


@pytest.mark.parametrize("layout", ["classes", "train", "table", "zip"])
def test_data_without_splits_holds_out_a_fifth_and_says_so(tmp_path, caplog, layout):
    files = {name: name.encode() for name in NAMES}
    root = write(tmp_path, {
        "classes": files,
        "train": {f"train/{name}": data for name, data in files.items()},
        "table": {f"images/{Path(name).name}": data for name, data in files.items()} | {"labels.csv": TABLE.encode()},
        "zip": {"pets.zip": layouts.zip_bytes(files)},
    }[layout])  # fmt: skip
    root = root / "pets.zip" if layout == "zip" else root
    with caplog.at_level("INFO"):
        opened = open_data(tiny_config(root), trains=True)
    assert "has no validation split, so some of its images are held out" in caplog.text
    assert opened.config.DATA.VAL_HOLDOUT == 0.2 and 45 < len(opened.val) == 300 - len(opened.train) < 75
    assert file_names(opened.val) == file_names(split(root, {"DATA.VAL_HOLDOUT": 0.2})[1])


@pytest.mark.parametrize(
    ("prefix", "other"), [("train/", "dev/a/1.jpg"), ("train/", "evaluation/a/1.jpg"), ("", "test/1.jpg")]
)
def test_nothing_is_held_out_unasked_beside_a_folder_that_may_be_a_split(tmp_path, prefix, other):
    with pytest.raises(DataError, match="has no val split"):
        split(write(tmp_path, {name: name.encode() for name in [other, *(prefix + name for name in NAMES)]}))


def test_nor_beside_such_a_folder_in_an_archive(tmp_path):
    write(tmp_path, {"pets.zip": layouts.zip_bytes({name: name.encode() for name in [*NAMES, "test/1.jpg"]})})
    with pytest.raises(DataError, match="VAL_HOLDOUT"):
        split(tmp_path / "pets.zip")


def test_a_run_on_a_plain_folder_resumes_and_is_scored_on_its_holdout(tmp_path):
    root = write_folders(tmp_path / "data", train=12) / "train"
    root = root.rename(tmp_path / "pets")
    train(root, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    train(root, tmp_path / "out")
    train(root, tmp_path / "out", flags=["--eval"])
    *_, last, scored = lines = metrics(tmp_path / "out", "val")
    assert len(lines) == 3 and "scored" not in scored and 0 < scored["samples"] == last["samples"] < 18


def test_no_image_changes_sides_when_others_come_or_go(tmp_path):
    rng, names = random.Random(0), [f"{name}/{name}{number}.jpg" for name in "abcd" for number in range(150)]
    side_of = {}
    for attempt in range(4):
        chosen = rng.sample(names, rng.randint(100, 600))
        train, val = sides(write(tmp_path / str(attempt), distinct(dict.fromkeys(chosen, b""))))
        assert (len(train | val), len(val) / len(chosen)) == (len(chosen), pytest.approx(0.3, abs=0.1))
        assert all(side_of.setdefault(name, name in val) == (name in val) for name in train | val)


def test_the_split_follows_its_own_seed_and_not_the_layout(small_set, tmp_path):
    expected = sides(small_set / "train")
    assert (
        sides(small_set / "train", {"DATA.SEED": 1}) == expected != sides(small_set / "train", {"DATA.HOLDOUT_SEED": 1})
    )
    files = {f"{path.parent.name}/{path.name}": path.read_bytes() for path in small_set.glob("train/*/*")}
    assert sides(write(tmp_path, {"train.tar": layouts.tar_bytes(files)})) == expected


def test_the_rows_of_one_file_stay_together_and_its_folder_may_be_renamed(tmp_path):
    rows = "".join(
        f"{number}.jpg,{label}\n" for number in range(40) for label in ["rust" if number % 2 else "scab"] * 3
    )
    root = write(tmp_path / "before", {"train.csv": rows, **{f"{number}.jpg": str(number) for number in range(40)}})
    train, val = sides(root)
    assert val and not train & val
    assert sides(root.rename(tmp_path / "after")) == [train, val]


def test_renaming_moving_and_relabelling_change_no_side(tmp_path):
    root = write(tmp_path / "before", {f"{'ab'[n % 2]}/{n}.jpg": str(n) for n in range(80)})
    before = list(map(digests, split(root, HOLDOUT)))
    for place, path in enumerate(random.Random(0).sample(sorted(root.glob("*/*")), 80)):
        path.rename(root / "ab"[place % 2] / f"other{place}.png")
    assert list(map(digests, split(root, HOLDOUT))) == before
    assert list(map(digests, split(root.rename(tmp_path / "after"), HOLDOUT))) == before


def test_an_overwritten_file_takes_the_side_of_its_new_bytes(tmp_path):
    kept, held = split(write(tmp_path, {f"{'ab'[n % 2]}/{n}.jpg": f"{n:02}" for n in range(80)}), HOLDOUT)
    path, count = Path(kept.name(0)), len(held)
    path.write_bytes(Path(held.name(0)).read_bytes())
    held = split(tmp_path, HOLDOUT)[1]
    assert path.name in file_names(held) and len(held) == count + 1


@pytest.mark.parametrize("keys", [HOLDOUT, {"DATA.FOLDS": 3, "DATA.FOLD": 1}])
def test_copies_and_links_stay_together(tmp_path, keys):
    write(tmp_path, {f"{'aab'[copy]}/{n}_{copy}.jpg": str(n) for n in range(40) for copy in range(3)})
    for n in range(40):
        (tmp_path / f"b/link{n}.jpg").symlink_to(tmp_path / f"a/{n}_0.jpg")
    kept, held = map(digests, split(tmp_path, keys))
    assert len(kept + held) == 160 and set(kept).isdisjoint(held) and len(held) == 4 * len(set(held)) > 20


@pytest.mark.parametrize("flags", [["--short-side", "32"], ["--decoded", "--short-side", "32"]])
def test_a_pack_holds_out_what_its_originals_do(small_set, tmp_path, flags):
    packed = pack(small_set, tmp_path, *flags)
    for keys in (HOLDOUT, {"DATA.FOLDS": 3, "DATA.FOLD": 2}):
        assert list(map(file_names, split(packed, keys))) == list(map(file_names, split(small_set, keys)))


def test_only_a_pack_that_was_made_with_the_holdout_refuses_it(small_set, tmp_path):
    main(["pack", "--data-path", str(small_set), "--to", str(tmp_path / "split"), "--opts", *words(HOLDOUT)])
    with pytest.raises(DataError, match="was packed with this holdout"):
        sides(tmp_path / "split")
    assert sides(tmp_path / "split", {"DATA.VAL_HOLDOUT": 0}) == sides(small_set)
    whole = pack(small_set, tmp_path / "whole")
    pool = split(small_set)[0].source
    draws_none = next(seed for seed in range(200) if not Holdout(0.05, seed).by_draw(pool).any())
    keys = {"DATA.VAL_HOLDOUT": 0.05, "DATA.HOLDOUT_SEED": draws_none}
    assert sides(whole, keys) == sides(small_set, keys)


@pytest.mark.parametrize("kind", ["classes", "tags", "groups"])
def test_a_class_of_two_images_or_groups_is_on_both_sides_and_one_of_one_is_trained_on(tmp_path, kind):
    units = [f"c{number}" for number in range(12) for _ in range(1 + number % 4)]
    cells = [f"{name}|t{n // 3}" if kind == "tags" else name for n, name in enumerate(units)]
    shots = [f"{n}_{shot}.jpg,{cell},{n}" for n, cell in enumerate(cells) for shot in range(2)]
    files = {row.split(",")[0]: row if kind == "groups" else row.split("_")[0] for row in shots}  # Or else copies.
    write(tmp_path, files | {"train.csv": "\n".join([f"file,label,{'patient' if kind == 'groups' else 'n'}", *shots])})
    everything = [name for cell in cells for name in cell.split("|")]
    for seed, share in enumerate([0.02, 0.3, 0.98] * 2):
        keys = {"DATA.VAL_HOLDOUT": share, "DATA.HOLDOUT_SEED": seed, "DATA.MULTI_LABEL": kind == "tags"}
        kept, held = ({int(name.split("_")[0]) for name in side} for side in sides(tmp_path, keys))
        assert not kept & held
        trained, scored = ({name for n in side for name in cells[n].split("|")} for side in (kept, held))
        assert (trained, scored) == (set(everything), {name for name in everything if everything.count(name) > 1})


def test_one_image_and_its_copies_are_too_few(tmp_path):
    with pytest.raises(DataError, match="needs two different images"):
        sides(write(tmp_path, dict.fromkeys(["a/1.jpg", "a/2.jpg", "b/3.jpg"], "same")))


def test_a_fold_names_the_classes_that_it_lacks(tmp_path, caplog):
    write(tmp_path, {f"{'ab'[n % 2]}/{n}.jpg": str(n) for n in range(60)} | {"rare/one.jpg": "rare"})
    for fold in range(3):
        caplog.clear()
        is_held = "one.jpg" in file_names(split(tmp_path, {"DATA.FOLDS": 3, "DATA.FOLD": fold})[1])
        problem = "not trained on" if is_held else "not scored"
        assert re.findall(r"1 classes are (.*?),.* fold (\d) of 3: (.*)", caplog.text) == [(problem, str(fold), "rare")]


def test_a_runs_split_follows_it_into_its_export_and_its_pack(tmp_path):
    root = write_folders(tmp_path / "data", train=10)
    train(root, tmp_path / "run", HOLDOUT, {"TRAIN.EPOCHS": 1, "DATA.HOLDOUT_SEED": 5})
    best = str(tmp_path / "run/naflexvit/default/ckpt_best.pth")
    main(["export", "--resume", best, "--to", str(tmp_path / "exported")])
    main(["pack", "--resume", best, "--to", str(tmp_path / "packed")])
    train(root, tmp_path / "eval", HOLDOUT, flags=["--eval", "--resume", str(tmp_path / "exported")])
    train(tmp_path / "packed", tmp_path / "eval", flags=["--eval", "--resume", best])
    expected = metrics(tmp_path / "run", "val")[0]["loss"]
    assert [line["loss"] for line in metrics(tmp_path / "eval", "val")] == pytest.approx([expected] * 2)


def test_the_key_for_earlier_rules_does_nothing(small_set):
    assert sides(small_set, {"DATA.READ_VERSION": 1}) == sides(small_set)
