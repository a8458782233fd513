"""What vitkiln takes of a machine, and what it leaves alone."""

import csv
import gc
import io
import os
import shutil
from types import SimpleNamespace

import pytest
import torch

from helpers.configs import SGD, tiny_config
from helpers.images import write_folders
from helpers.runs import checkpoint, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.data import build_loader
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.utils import machine
from vitkiln.utils.tables import to_csv


@pytest.mark.parametrize(
    ("files", "workers"),
    [
        ({"cpu.max": "max 100000"}, 32),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "800000 100000", "pod/job/cpu.max": "max 100000"}, 7),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_automatic_workers_respect_a_containers_quota(tmp_path, monkeypatch, files, workers):
    for name, text in (files | {"own": "0::/pod/job\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(machine, "usable_cores", lambda: 96)
    assert workers == tiny_config("", {"DATA.NUM_WORKERS": "auto"}).DATA.NUM_WORKERS


@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_too_little_shared_memory_is_found_at_the_start(small_set, tmp_path, monkeypatch, flags):
    """Three batches of 8 for training and two for validation, of 48 by 48 pixels, on each of 8 ranks: 2.2 MB."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_000_000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    with pytest.raises(SystemExit, match=r"about 2\.2 MB of shared memory.*--shm-size"):
        train(small_set, tmp_path, {"DATA.NUM_WORKERS": 1}, flags=flags)


@pytest.mark.parametrize("which", [2, 3], ids=["training", "validation"])
def test_a_second_iterator_takes_nothing_from_the_first(small_set, which):
    loader = build_loader(tiny_config(small_set, {"DATA.NUM_WORKERS": 2, "DATA.BATCH_SIZE": 2}))[which]
    expected, seen = [batch.ids.tolist() for batch in loader], []
    for number, batch in enumerate(loader):
        seen.append(batch.ids.tolist())
        if number == 1:
            assert next(iter(loader)).ids.tolist() == expected[0]
    assert seen == expected == [batch.ids.tolist() for batch in loader]


def test_a_users_files_in_the_runs_folder_are_kept(small_set, tmp_path):
    folder = tmp_path / "naflexvit/default"
    folder.mkdir(parents=True)
    mine = {name: f"# my {name}\n" for name in ("config.yaml", "predictions.csv", "metrics.jsonl", "mistakes.png")}
    for name, text in mine.items():
        (folder / name).write_text(text)
    for flags in ([], ["--eval"], [], ["--eval", "--batch-size", "3"]):
        train(small_set, tmp_path, SGD, flags=flags)
    assert sorted(path.read_text() for path in folder.glob("*.kept-*")) == sorted(mine.values())
    (folder / "predictions.csv").write_text("with my notes")
    train(small_set, tmp_path, SGD, flags=["--eval"])
    assert (folder / "predictions.kept-2.csv").read_text() == "with my notes"


def test_control_characters_stay_inside_their_cell():
    text = to_csv(["file", "n"], [["a\rb", 1], ["a\n=b", 2], ["a\x0b\x00\u2028b", 3]])
    assert list(csv.reader(io.StringIO(text, newline="")))[1:] == [
        ["a\rb", "1"],
        ["a\n=b", "2"],
        [r"a\x0b\x00\u2028b", "3"],
    ]


def test_indexes_are_pruned_once_outdated_or_old_unless_they_are_in_use(tmp_path, monkeypatch):
    monkeypatch.setenv("VITKILN_CACHE", str(cache := tmp_path / "cache"))

    def indexes_after(root, **counts):
        build_loader(tiny_config(write_folders(root, **counts), {"DATA.VAL_HOLDOUT": 0.4, "DATA.BATCH_SIZE": 2}))
        gc.collect()
        return set(cache.glob("index-*[0-9a-f]"))

    data = write_folders(tmp_path / "data")
    in_use = build_loader(tiny_config(data, {"DATA.VAL_HOLDOUT": 0.4, "DATA.BATCH_SIZE": 2}))
    first = indexes_after(data, classes=[])
    assert first < indexes_after(data, classes=["dog"])  # Its splits keep open the indexes that they come from.
    del in_use
    for name in "xyz":
        current = indexes_after(data, classes=[name])
    assert len(current) == len(first) == 5 and current.isdisjoint(first)
    for path in cache.iterdir():
        os.utime(path, (0, 0))
    assert current.isdisjoint(indexes_after(tmp_path / "other"))


@pytest.mark.parametrize("label", ["bare", None, 0])
def test_a_factorys_images_may_be_unlabelled(tmp_path, label):
    write_teacher(tmp_path, ["ant", "bee"])
    keys = {"DATA.FACTORY": f"{__name__}:images", "CUSTOM.label": label, "DATA.UNLABELLED": True}
    train("", tmp_path / "out", SGD, keys, {"DATA.VAL_HOLDOUT": 0.25, "DISTILL.TEACHER": tmp_path / "teacher.yaml"})
    line = metrics(tmp_path / "out", "val")[0]
    assert "agreement" in line and "acc1" not in line


def images(config):
    pictures = [torch.full((3, 48, 48), 9 * n, dtype=torch.uint8) for n in range(24)]
    return pictures if config.CUSTOM.label == "bare" else [(each, config.CUSTOM.label) for each in pictures], None


def test_a_checkpoint_whose_weight_of_labels_was_ignored_still_loads_and_resumes(small_set, tmp_path):
    write_teacher(tmp_path, ["ant", "bee"])
    keys = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    for command in ("save-logits", "train"):
        main([command, *run_args(small_set / "train/ant", tmp_path / "out", SGD, keys)])
    saved = checkpoint(tmp_path / "out", "ckpt_best.pth")
    saved["config"] = saved["config"].replace("HARD_LABEL_WEIGHT: 0.0", "HARD_LABEL_WEIGHT: 0.5")
    torch.save(saved | {"format_version": 1}, tmp_path / "released.pth")
    assert load(tmp_path / "released.pth").classes == ["ant", "bee"]
    main(["--resume", str(tmp_path / "released.pth"), "--output", str(tmp_path / "resumed")])


@pytest.mark.parametrize(
    "keys",
    [
        {"TRAIN.CLASS_WEIGHTS": [0, 0, 0]},
        {"TRAIN.CLASS_WEIGHTS": [1e300, 1, 1]},
        {"DISTILL.ENSEMBLE_WEIGHTS": [1e308, 1e308]},
    ],
)
def test_nonsense_values_get_a_plain_error(small_set, tmp_path, keys):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    teachers = {"DISTILL.TEACHER": [str(tmp_path / "teacher.yaml")] * 2} if "DISTILL" in str(keys) else {}
    with pytest.raises(SystemExit, match=next(iter(keys))):
        train(small_set, tmp_path, keys, teachers)
