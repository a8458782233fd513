"""`save-logits` and `check-logits`: kills, other jobs, other teachers and TinyViT's way."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from helpers.processes import launch
from helpers.teachers import TEACHER, Project, write_teacher
from vitkiln.data import DataError
from vitkiln.data.store.records import TopKFormat


def test_a_job_killed_inside_a_write_goes_on_with_other_ranks(saved):
    saved.run("save-logits")  # Indexes the data and takes its checksums, so that the records are the only writes.
    (saved.store / "epoch_1.logits").unlink()
    args = saved.args()
    launch(2, "save-logits", "--skip-eval", *args, script="tests/helpers/programs/killed_in_writes.py")
    assert (saved.store / "epoch_1.logits.partial").stat().st_size % TopKFormat(3, 3).dtype.itemsize
    with open(saved.store / "epoch_1.logits.partial", "ab") as file:
        file.write(bytes(60))  # What a power cut may leave.
    with pytest.raises(DataError, match="lacks 1"):
        saved.loader()
    log = launch("save-logits", "--batch-size", 3, *args, ranks=3)
    assert "epoch 0: already saved" in log
    assert "resuming at view 12" in log
    names = {path.name for path in saved.store.glob("[!.]*")}
    assert names == {"manifest.json", "images_0.ids", "teacher_splits.json", "epoch_0.logits", "epoch_1.logits"}
    checked = launch("--check-saved-logits", "--batch-size", 2, *saved.args({"DISTILL.CHECK_TOLERANCE": 1e-4}), ranks=2)
    assert "epoch 1: 22 views, top-1 agreement 100.00%" in checked


def test_jobs_share_a_store_by_epoch(saved):
    hold = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'wb'), fcntl.LOCK_EX); print(flush=True); input()"
    job = [sys.executable, "-S", "-c", hold, saved.store / "epoch_2.vitkiln-lock"]
    (saved.store / "epoch_2.logits.partial").touch()
    with subprocess.Popen(job, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        printed = saved.run("save-logits", {"TRAIN.START_EPOCH": 2, "TRAIN.EPOCHS": 4})
        other.communicate(b"\n")
    assert "epoch 2: another job is saving it" in printed
    assert saved.loader().store.epochs == [0, 1, 3]


def test_another_teacher_can_neither_add_to_a_store_nor_pass_its_check(saved):
    write_teacher(saved.folder, ["ant", "bee", "cat"], seed=1)
    settings = {"DISTILL.TEACHER_WEIGHTS": saved.folder / "teacher.pth", "TRAIN.EPOCHS": 3}
    with pytest.raises(SystemExit, match=r"begun differently \(the teacher's weights"):
        saved.run("save-logits", settings)
    with pytest.raises(SystemExit, match=r"(?s)teacher's weights.*epoch 1: top-1 agreement"):
        saved.run("check-logits --samples 6", settings)


def test_tinyvits_way_and_its_stores(saved):
    own = {
        **TEACHER,
        "DISTILL.TEACHER": "none",
        "DISTILL.SAVE_TEACHER_LOGITS": True,
        "DISTILL.TEACHER_LOGITS_PATH": saved.folder / "own",
    }
    with pytest.raises(SystemExit, match="The teacher has no weights"):
        saved.run("train", own)
    saved.run(f"--resume {saved.folder / 'teacher.pth'}", own)
    assert (saved.folder / "own/epoch_1.logits").read_bytes() == (saved.store / "epoch_1.logits").read_bytes()

    (saved.folder / "theirs/logits_top100_epoch0").mkdir(parents=True)
    for command in ("train", "save-logits"):
        with pytest.raises(SystemExit, match="from TinyViT"):
            saved.run(command, {"DISTILL.TEACHER_LOGITS_PATH": saved.folder / "theirs"})


def test_a_store_that_does_not_fit_is_refused_before_anything_is_done(saved, monkeypatch):
    shutil.rmtree(saved.store)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=100))
    monkeypatch.setattr("vitkiln.engine.teacher.model.Teacher.accuracy", None)
    with pytest.raises(SystemExit, match="The store needs"):
        saved.run("save-logits")
    assert not saved.store.exists()


def test_a_published_teachers_store_of_photos_passes_its_check_in_other_batches(photos, tmp_path):
    folders = sorted((photos / "val").iterdir())
    for split, chosen in (("train", folders[:3]), ("val", folders[3:5])):
        for folder in chosen:
            shutil.copytree(folder, tmp_path / "data" / split / folder.name)
    project, settings = Project(tmp_path, None), {"DISTILL.TEACHER": "timm/resnet18.yaml", "TRAIN.EPOCHS": 1}
    assert "teacher  top-1" in project.run("save-logits", settings)
    assert "4 views, top-1 agreement 100.00%" in project.run("check-logits --batch-size 2", settings)
