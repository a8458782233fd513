"""What `predict`, `embed`, `export`, `probe` and `audit` may replace, and what they leave behind."""

import csv
import io
import os
import re
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.configs import SGD
from helpers.images import picture, write_folders
from helpers.processes import launch, started, wait_until
from helpers.runs import metrics, run_args, train
from vitkiln import VitkilnError
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.scripts import predict
from vitkiln.utils.log import muted
from vitkiln.utils.run_files import Maker, write_result

RUN = "naflexvit/default"
# The file of each command that the tests watch.
WATCHED = {
    "predict": "to/top.csv",
    "embed": "to/features.npz",
    "export": "to/model.safetensors",
    "probe": f"to/{RUN}/ckpt_best.pth",
    "audit": "to/labels.csv",
}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    write_folders(folder / "data")
    write_folders(folder / "other", classes=("dog", "eel"))
    train(folder / "data", folder / "first", SGD, {"TRAIN.EPOCHS": 2})
    train(folder / "data", folder / "second", SGD, {"SEED": 1})
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(template, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template, tmp_path / "work"))


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """What the results hold does not matter here."""
    monkeypatch.setattr("vitkiln.engine.probe.fitting._PENALTIES", [1.0])
    monkeypatch.setattr("vitkiln.engine.tasks.reports._plot_confusion_matrix", lambda *_: None)
    monkeypatch.setattr("vitkiln.scripts.audit.find_duplicates", lambda *_: {})


def line(command, *flags, model="first", data="data"):
    path = Path(WATCHED[command])
    where = {
        "export": ["--to", "to"],
        "probe": ["--data-path", data, "--output", "to"],
        "audit": ["--data-path", data, "--to", "to"],
    }.get(command, [f"{data}/val", "--to", str(path)])
    return [command, "--resume", f"{model}/{RUN}/ckpt_epoch_0.pth", *where, *flags]


def contents(folder="to"):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and not path.name.startswith("log_"))
    return {path: path.read_bytes() for path in files if path.name != ".lock"}


def assert_refused(arguments, cause):
    before = contents()
    with pytest.raises(SystemExit, match=f"{cause}.*--overwrite"):
        main(arguments)
    assert contents() == before


@pytest.mark.parametrize("command", WATCHED)
def test_only_the_same_jobs_unedited_result_is_replaced(command, monkeypatch, tmp_path):
    path = Path(WATCHED[command])
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert_refused(line(command), "not an earlier output")
    main(line(command, "--overwrite"))
    assert_refused(line(command, model="second"), "another model")
    if command != "export":
        assert_refused(line(command, data="other"), "other data")

    earlier = path.read_bytes()
    Image.fromarray(picture(1)).save("data/val/ant/new.jpg")
    monkeypatch.setenv("VITKILN_CACHE", str(tmp_path / "another machine's"))
    main([word.replace("ckpt_epoch_0", "ckpt_epoch_1") for word in line(command)])
    assert path.read_bytes() != earlier

    with open(path, "ab") as file:
        file.write(b"corrected")
    assert_refused(line(command), "has been changed")


def test_a_shell_pattern_may_match_more_or_fewer_files_but_not_other_ones():
    def predicting(*photos):
        return ["predict", "--resume", f"first/{RUN}", "--to", "to/top.csv", *map(str, photos)]

    first, second, third = sorted(Path("data/train/ant").iterdir())[:3]
    main(predicting(first))
    assert_refused(predicting(second), "other data")
    main(predicting(first, second))
    assert_refused(predicting(second, third), "other data")
    first.unlink()
    main(predicting(second, third))
    assert {row["file"] for row in csv.DictReader(io.StringIO(Path("to/top.csv").read_text()))} == {
        str(second),
        str(third),
    }


def test_a_file_that_appears_during_the_work_is_kept(monkeypatch):
    as_text = predict._as_text
    monkeypatch.setattr(predict, "_as_text", lambda *args: Path("to/top.csv").write_text("mine") and as_text(*args))
    with pytest.raises(SystemExit, match="not an earlier output"):
        main(line("predict"))
    assert contents() == {Path("to/top.csv"): b"mine"}


def test_a_folder_is_refused_a_link_is_followed_and_a_pipe_is_written_to():
    with pytest.raises(SystemExit, match="is a folder"):
        main(line("predict", "--to", "data"))
    Path("link.csv").symlink_to("target.csv")
    for _ in range(2):
        main(line("predict", "--to", "link.csv"))
    assert Path("link.csv").is_symlink() and Path("target.csv").read_text().startswith("file,rank")
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        received = pool.submit(Path("pipe").read_bytes)
        main(line("embed", "--to", "pipe"))
    np.testing.assert_allclose(
        np.load(io.BytesIO(received.result()))["embeddings"], load(f"first/{RUN}").embed("data/val"), atol=1e-6
    )


def test_audit_keeps_out_of_the_datas_folder():
    with pytest.raises(SystemExit, match="data's own folder"):
        main(line("audit", "--to", "data"))
    assert sorted(os.listdir("data")) == ["train", "val"]


def test_a_probe_leaves_nothing_of_its_earlier_self():
    folder = Path("to", RUN)
    main(["check-data", *run_args("data", "to")])
    train("data", "to", {"DATA.VAL_HOLDOUT": 0.3}, flags=["probe"])
    main(["--eval", "--resume", str(folder), "--split", "train", "--sizes", "32", "48"])
    main(["--eval", "--resume", str(folder), "--sizes", "48"])
    assert list(folder.glob("eval_*")) and (folder / "sizes.csv").exists() and (folder / "held_out.txt").exists()
    (folder / "predictions.csv").write_text("corrected")
    for output in ("to", "fresh"):
        train("data", output, flags=["probe"])

    def names(output):
        return sorted(name.partition(".tfevents")[0] for name in os.listdir(Path(output, RUN)))

    assert names("to") == sorted([*names("fresh"), "check_data.json", "predictions.kept-1.csv"])
    assert len(metrics("to", "val")) == 1


def test_files_that_the_new_result_lacks_are_deleted():
    for written in (["a", "b"], ["a"]):
        with write_result(Path("to"), ["a", "b"], Maker("job"), False) as drafts:
            for name in written:
                (drafts / name).write_text(name)
        assert sorted(path.name for path in Path("to").glob("[!.]*")) == written


def test_a_kill_between_the_record_and_the_file_blocks_no_later_job(monkeypatch):
    main(line("predict"))
    replace = Path.replace

    def replace_only_the_record(path, target):
        if target.name == "top.csv":
            raise KeyboardInterrupt
        return replace(path, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Path, "replace", replace_only_the_record)
        main(line("predict", "--top-k", "1"))
    main(line("predict", "--top-k", "2"))
    assert len(Path("to/top.csv").read_text().splitlines()) == 1 + 2 * 6


def test_a_second_job_is_refused_and_a_killed_ones_drafts_are_deleted():
    os.mkfifo("endless.jpg")
    with started(*line("embed"), "endless.jpg") as first:
        wait_until(lambda: any(Path("to").glob(".*/features.npz")), first)
        with pytest.raises(SystemExit, match="Another job is writing"):
            main(line("embed", "--overwrite"))
        main(line("predict"))
        assert any(Path("to").glob(".*/features.npz"))
        os.kill(first.pid, signal.SIGKILL)
    main(line("predict"))
    assert sorted(os.listdir("to")) == [".top.csv.written.json", "top.csv"]


def test_all_ranks_are_refused():
    main(line("embed"))
    said = launch(*line("embed", model="second"), ranks=2, fails=True)
    assert "--overwrite" in said and "has died" not in said


@pytest.mark.parametrize("command", WATCHED)
def test_a_full_disk_is_a_plain_error_and_keeps_the_earlier_result(command):
    main(line(command))
    before, most = contents(), Path(WATCHED[command]).stat().st_size // 2
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with muted(), pytest.raises(SystemExit, match="File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
        try:
            main(line(command))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents() == before


@pytest.mark.parametrize(
    ("workers", "allocate"),
    [
        (0, lambda: bytearray(1 << 60)),
        (1, lambda: np.empty(1 << 60, np.uint8)),
        (0, lambda: torch.empty(1 << 58)),
        (1, lambda: torch.empty(1 << 58)),
    ],
    ids=["python", "numpy in a worker", "torch", "torch in a worker"],
)
def test_no_memory_is_a_plain_error(monkeypatch, workers, allocate):
    monkeypatch.setattr("vitkiln.data.datasets.images.decode_region", lambda *_: allocate())
    with pytest.raises(SystemExit, match=r"^Error: Memory has run out"):
        main(
            line(
                "predict", "--batch-size", "2", "--opts", "DATA.NUM_WORKERS", str(workers), "DATA.START_METHOD", "fork"
            )
        )
    assert not contents()


def test_unreadable_files_are_listed_and_the_others_finished():
    predictor = load(f"first/{RUN}")
    names, embeddings = predictor.names("data/val"), predictor.embed("data/val")
    bad = [Path(f"data/val/{name}.jpg") for name in ("ant/0", "ant/1")] + [Path("data/val/cat/z.heic")]
    Path(names[0]).with_suffix(".heic").write_bytes(b"The original of a photo that has been converted.")
    for path in bad:
        path.write_bytes(Path(names[0]).read_bytes()[:300])
    listed = "(?s)Cannot read 3 of the 9 images:" + "".join(f".*{path}" for path in bad)

    with pytest.raises(SystemExit, match=listed):
        main(line("predict", "--top-k", "1", "--batch-size", "2"))
    assert [row["file"] for row in csv.DictReader(io.StringIO(Path("to/top.csv").read_text()))] == names
    assert re.search(listed, launch(*line("embed", "--batch-size", "2"), ranks=2, fails=True))
    with np.load("to/features.npz") as saved:
        assert saved["names"].tolist() == names
        np.testing.assert_allclose(saved["embeddings"], embeddings, atol=1e-5)
    with pytest.raises(VitkilnError, match=listed):
        predictor.predict("data/val")

    before = contents()
    for name in names:
        Path(name).write_bytes(b"")
    for command in ("predict", "embed"):
        with pytest.raises(SystemExit, match="9 of the 9"):
            main(line(command))
    assert contents() == before


def test_audit_does_not_let_a_model_vouch_for_the_labels_that_it_learned():
    Image.fromarray(picture(1)).save("data/train/ant/new.jpg")
    main(line("audit"))
    judged = {os.path.relpath(row["name"]) for row in csv.DictReader(io.StringIO(Path("to/labels.csv").read_text()))}
    assert judged == {"data/train/ant/new.jpg", *map(str, Path("data/val").glob("*/*"))}
