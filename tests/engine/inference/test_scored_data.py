"""Which images a score is of: the test split, other data, and a validation set that has changed."""

import shlex
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest

from helpers import layouts
from helpers.configs import SGD
from helpers.images import picture, write_folders
from helpers.runs import checkpoint, metrics, run_args, train
from vitkiln.engine import load
from vitkiln.engine.tasks.base import accuracy_interval
from vitkiln.main import main

HOLDOUT = SGD | {"DATA.VAL_HOLDOUT": 0.25}


def redraw(folder):
    """Other images under the same names."""
    for number, path in enumerate(sorted(folder.rglob("*.jpg"))):
        Image.fromarray(picture([7, number])).save(path)
    return folder


@pytest.fixture(scope="module")
def finished_runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(write_folders(root / "holdout", train=16, val=0), root / "holdout_out", HOLDOUT)
    train(write_folders(root / "given"), root / "given_out", SGD)
    return root


@pytest.fixture
def run(finished_runs, tmp_path):
    """A run with a holdout: its data, which must stay as it is, a copy of its output, and how many it held out."""
    output = shutil.copytree(finished_runs / "holdout_out", tmp_path / "out")
    return finished_runs / "holdout", output, metrics(output, "val")[0]["samples"]


@pytest.fixture
def given_run(finished_runs, tmp_path):
    """Copies of the data and the output of a run with given splits."""
    return [shutil.copytree(finished_runs / name, tmp_path / name) for name in ("given", "given_out")]


def score(data, output, with_config, *flags):
    resume = ["--resume", str(next(output.glob("*/*/ckpt_best.pth"))), "--data-path", str(data)]
    main(["--eval", *flags, *(run_args(data, output, HOLDOUT) if with_config else resume)])
    return metrics(output, "test" if "test" in flags else "val")[-1]


@pytest.mark.parametrize("with_config", [True, False])
def test_a_holdout_applies_to_the_runs_images_wherever_they_are_and_to_no_others(run, tmp_path, capsys, with_config):
    data, output, held_out = run
    moved = shutil.copytree(data, tmp_path / "moved")
    assert score(moved, output, with_config)["samples"] == held_out
    assert held_out <= score(write_folders(moved, train=20, val=0), output, with_config)["samples"] < 30
    main(["pack", *run_args(data, output, HOLDOUT), "--to", str(tmp_path / "pack"), "--short-side", "40"])
    assert score(tmp_path / "pack", output, with_config)["samples"] == held_out

    other = redraw(shutil.copytree(data, tmp_path / "other"))
    for path in (other, other / "train"):
        line = score(path, output, with_config)
        interval = binomtest(round(line["acc1"] * 0.48), 48).proportion_ci(method="wilson")
        assert line["samples"] == 48 and "scored" in line
        assert [line["acc1_low"], line["acc1_high"]] == pytest.approx([100 * interval.low, 100 * interval.high])
    assert "were trained on" not in capsys.readouterr().out
    assert load(output / "naflexvit/default").evaluate(other)["samples"] == 48


def test_other_images_at_the_runs_path_are_all_scored(tmp_path):
    data = write_folders(tmp_path / "data", train=8, val=0)
    train(data, tmp_path / "out", HOLDOUT)
    assert [score(redraw(data), tmp_path / "out", with_config)["samples"] for with_config in (True, False)] == [24, 24]


def test_images_that_are_right_or_wrong_together_count_as_one():
    hits, groups = np.repeat(np.arange(20) % 4 > 0, 10), np.repeat(np.arange(1, 21), 10)
    assert accuracy_interval(hits, groups) == pytest.approx(accuracy_interval(hits[::10]))


def test_another_share_scores_only_what_the_run_held_out(run, capsys):
    data, output, held_out = run
    for share, is_wider in ((0.15, False), (0.35, True)):
        train(data, output, SGD, {"DATA.VAL_HOLDOUT": share}, flags=["--eval"])
        samples = metrics(output, "val")[-1]["samples"]
        assert samples == held_out if is_wider else samples < held_out
        assert ("were trained on" in capsys.readouterr().out) == is_wider
    with pytest.raises(SystemExit, match="Too few are left to score"):
        train(data, output, SGD, {"DATA.VAL_HOLDOUT": 0.9}, flags=["--eval"])


@pytest.mark.parametrize("layout", ["folder", "table", "column"])
def test_a_test_split_is_packed_and_scored_and_chooses_nothing(tmp_path, layout):
    data, output = write_folders(tmp_path / "data", train=4, val=2), tmp_path / "out"
    redraw(shutil.copytree(write_folders(tmp_path / "more", train=3, val=0) / "train", data / "test"))
    rows = [f"{path.relative_to(data)},{path.parent.name},{path.parts[-3]}" for path in sorted(data.rglob("*.jpg"))]
    if layout != "folder":
        tables = {"labels.csv": ["file,label,split", *rows]}
        if layout == "table":
            names = ("train", "val", "test")
            tables = {f"{name}.csv": [row.rpartition(",")[0] for row in rows if row.endswith(name)] for name in names}
        texts = {name: "\n".join(lines).replace("\n", "\nimages/") for name, lines in tables.items()}
        texts = {name: text if layout == "column" else f"images/{text}" for name, text in texts.items()}
        data = layouts.write(tmp_path / "listed", texts)
        shutil.move(tmp_path / "data", data / "images")
    train(data, output, SGD)
    before = checkpoint(output, "ckpt_best.pth")["best"]
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack")])
    first, second = (score(path, output, False, "--split", "test") for path in (data, tmp_path / "pack"))
    assert (first["samples"], first["split"]) == (9, "test") and first["loss"] == pytest.approx(second["loss"])
    assert (output / "naflexvit/default/eval_test/predictions.csv").exists()
    if layout == "folder":
        train(data, output, SGD)  # A resume reads the metrics again.
    assert checkpoint(output, "ckpt_best.pth")["best"] == before and len(metrics(output, "test")) == 2


def test_a_test_split_that_is_missing_or_was_validated_on_is_said_to_be(given_run, tmp_path, capsys):
    data, output = given_run
    with pytest.raises(SystemExit, match="has no test split"):
        score(data, output, False, "--split", "test")
    train(data, tmp_path / "b", SGD, {"DATA.VAL_PATH": (data / "val").rename(data / "test")})
    score(data, tmp_path / "b", False, "--split", "test")
    assert "validated on 6 of these test images" in capsys.readouterr().out


def test_a_best_score_and_a_teachers_belong_to_one_validation_set(given_run, tmp_path, capsys):
    data, output = given_run[0], tmp_path / "out"
    teacher = {"DISTILL.TEACHER": next(given_run[1].glob("*/*/ckpt_best.pth"))}
    student = SGD | teacher | {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store", "DISTILL.STORED_EPOCHS": 1}
    main(["save-logits", *run_args(data, output, student)])
    train(data, output, student)
    assert "teacher_acc1" in metrics(output, "val")[-1]

    redraw(data / "val")
    train(data, output, student, {"TRAIN.EPOCHS": 2})
    assert "no longer counts" in capsys.readouterr().out and "teacher_acc1" not in metrics(output, "val")[-1]
    best = checkpoint(output, "ckpt_best.pth")["best"]
    assert best["line"]["loss"] in [line["loss"] for line in metrics(output, "val")]
    assert list(output.glob("*/*/previous_1/ckpt_best.pth"))


def test_a_copy_of_the_runs_table_gives_the_runs_labels(tmp_path, capsys):
    data = write_folders(tmp_path / "data", train=4, val=4)
    for split in ("train", "val"):
        files = [path.relative_to(data) for path in sorted(data.glob(f"{split}/*/*"))]
        rows = [f"{file},{tag},{0.1 + 0.8 * (tag in file.name)}" for file in files for tag in ("ant", "bee")]
        (data / f"{split}.csv").write_text("\n".join(["file,label,confidence", *rows]))
    train(data, tmp_path / "out", SGD, {"DATA.MULTI_LABEL": True, "DATA.TABLE.MIN_SCORE": 0.5, "DATA.LAYOUT": "list"})
    own, copy = metrics(tmp_path / "out", "val")[0], shutil.copytree(data, tmp_path / "copy")
    assert score(copy, tmp_path / "out", False)["loss"] == pytest.approx(own["loss"])
    (copy / "val.csv").write_text("\n".join((copy / "val.csv").read_text().splitlines()[:-2]))
    score(redraw(copy), tmp_path / "out", False)
    assert "as the run did, with DATA.TABLE.MIN_SCORE 0.5" in capsys.readouterr().out
    rows = next(tmp_path.glob("out/*/*/eval_*/predictions.csv")).read_text().splitlines()
    assert not [row for row in rows if row.split(",")[1] == "ant|bee"]


def test_a_test_split_is_compared_with_validation_and_training(given_run, capsys):
    data, output = given_run
    shutil.copytree(data / "val", data / "test", ignore=shutil.ignore_patterns("ant_100*"))
    shutil.copy(data / "train/ant/ant_000.jpg", data / "test/bee/renamed.jpg")
    assert score(data, output, False, "--split", "test")["samples"] == 5
    said = capsys.readouterr().out
    assert "were trained on 1 of the 6 test images" in said and "validated on 5 of these test images" in said


def test_a_holdout_refuses_folders_that_may_be_groups_and_its_advice_works(tmp_path):
    files = {f"patient{number // 2}/study1/view{number % 2}.jpg": layouts.encoded(number) for number in range(60)}
    table = "path,label\n" + "".join(f"{name},{number % 2}\n" for number, name in enumerate(files))
    data = layouts.write(tmp_path / "data", files | {"train.csv": table})
    with pytest.raises(SystemExit, match="may be groups") as refusal:
        train(data, tmp_path / "out", HOLDOUT)
    train(data, tmp_path / "out", HOLDOUT, dict([shlex.split(str(refusal.value).splitlines()[1])[-2:]]))
    held_out = next(tmp_path.glob("out/*/*/held_out.txt")).read_text().splitlines()
    patients = {line.split("/")[-3] for line in held_out}
    assert 3 <= len(patients) <= 13 and len(held_out) == 2 * len(patients)


def test_the_closing_line_leads_with_the_last_epoch(small_set, tmp_path, capsys):
    keys = {"TRAIN.OPTIMIZER.NAME": "sgd", "TRAIN.BASE_LR": 30, "TRAIN.EPOCHS": 4, "TEST.BEST_METRIC": "loss"}
    train(small_set, tmp_path, keys)
    losses = [f"{line['loss']:.4f}" for line in metrics(tmp_path, "val")]
    best = min(losses, key=float)
    assert best != losses[-1]
    closing = capsys.readouterr().out.splitlines()[-1]
    assert f"Done. Last epoch: loss {losses[-1]}. Best epoch ({losses.index(best)}), picked by" in closing
    assert f"this same score: loss {best}." in closing


def test_a_checkpoints_holdout_does_not_carry_over_to_other_data(small_set, tmp_path):
    main(run_args(small_set / "train", tmp_path / "out", {"TRAIN.EPOCHS": 1, "DATA.VAL_HOLDOUT": 0.4}))
    for data in ([], ["--data-path", str(small_set)]):
        main(["--eval", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth"))), *data])
    assert [line["samples"] for line in metrics(tmp_path / "out", "val")] == [23, 23, 10]
