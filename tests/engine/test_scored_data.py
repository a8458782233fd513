"""Which images a score is of: the test split, other data, and a validation set that has changed."""

import shlex
import shutil

import layouts
import numpy as np
import pytest
from PIL import Image
from scipy.stats import binomtest
from support import SGD, checkpoint, metrics, picture, run_args, train, write_folders

from vitkiln.engine import load
from vitkiln.engine.scores import accuracy_interval
from vitkiln.main import main

HOLDOUT = SGD | {"DATA.VAL_HOLDOUT": 0.25}


def redraw(folder):
    """Other images under the same names."""
    for number, path in enumerate(sorted(folder.rglob("*.jpg"))):
        Image.fromarray(picture([7, number])).save(path)
    return folder


@pytest.fixture
def run(tmp_path):
    data = write_folders(tmp_path / "data", train=16, val=0)
    train(data, tmp_path / "out", HOLDOUT)
    return data, tmp_path / "out", metrics(tmp_path / "out", "val")[0]["samples"]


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
    for path in (other, other / "train", redraw(data)):
        line = score(path, output, with_config)
        interval = binomtest(round(line["acc1"] * 0.48), 48).proportion_ci(method="wilson")
        assert line["samples"] == 48 and "scored" in line
        assert [line["acc1_low"], line["acc1_high"]] == pytest.approx([100 * interval.low, 100 * interval.high])
    assert "was trained on" not in capsys.readouterr().out
    assert load(output / "naflexvit/default").evaluate(other)["samples"] == 48


def test_images_that_are_right_or_wrong_together_count_as_one():
    hits, groups = np.repeat(np.arange(20) % 4 > 0, 10), np.repeat(np.arange(1, 21), 10)
    assert accuracy_interval(hits, groups) == pytest.approx(accuracy_interval(hits[::10]))


def test_the_leak_warning_names_its_cause(run, capsys):
    data, output, _ = run
    for share, warns in ((0.15, False), (0.6, True)):
        train(data, output, SGD, {"DATA.VAL_HOLDOUT": share}, flags=["--eval"])
        said = capsys.readouterr().out
        assert ("was trained on" in said) == ("VAL_HOLDOUT: 0.25 in the checkpoint, 0.6" in said) == warns
        assert "renamed" not in said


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
        texts = {
            name: "\n".join(lines).replace("\n", "\nimages/").replace(".csv", "") for name, lines in tables.items()
        }
        texts = {name: text if layout == "column" else f"images/{text}" for name, text in texts.items()}
        data = layouts.write(tmp_path / "listed", texts)
        shutil.move(tmp_path / "data", data / "images")
    train(data, output, SGD)
    before = checkpoint(output, "ckpt_best.pth")["best"]
    main(["pack", "--data-path", str(data), "--to", str(tmp_path / "pack")])
    first, second = (score(path, output, False, "--split", "test") for path in (data, tmp_path / "pack"))
    assert (first["samples"], first["split"]) == (9, "test") and first["loss"] == pytest.approx(second["loss"])
    assert (output / "naflexvit/default/eval_test/predictions.csv").exists()
    train(data, output, SGD)
    assert checkpoint(output, "ckpt_best.pth")["best"] == before and len(metrics(output, "test")) == 2


def test_a_test_split_that_is_missing_or_was_validated_on_is_said_to_be(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    train(data, tmp_path / "a", SGD)
    with pytest.raises(SystemExit, match="has no test split"):
        score(data, tmp_path / "a", False, "--split", "test")
    train(data, tmp_path / "b", SGD, {"DATA.VAL_PATH": (data / "val").rename(data / "test")})
    score(data, tmp_path / "b", False, "--split", "test")
    assert "validated on this test split" in capsys.readouterr().out


def test_a_best_score_and_a_teachers_belong_to_one_validation_set(tmp_path, capsys):
    data, output = write_folders(tmp_path / "data"), tmp_path / "out"
    train(data, tmp_path / "teacher", SGD)
    teacher = {"DISTILL.TEACHER": next(tmp_path.glob("teacher/*/*/ckpt_best.pth")).with_name("config.yaml")}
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
    assert "were read with DATA.TABLE.MIN_SCORE 0.5" in capsys.readouterr().out


def test_resized_copies_of_the_runs_images_get_a_warning(run, tmp_path, capsys):
    data, output, _ = run
    for path in shutil.copytree(data, tmp_path / "small").rglob("*.jpg"):
        Image.open(path).resize((40, 40)).save(path)
    score(tmp_path / "small", output, False)
    assert "resized or re-encoded copies" in capsys.readouterr().out


def test_a_test_split_is_compared_with_validation(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    train(data, tmp_path / "out", SGD)
    shutil.copytree(data / "val", data / "test", ignore=shutil.ignore_patterns("ant_100*"))
    train(
        data, tmp_path / "out", SGD, {"DATA.GROUP_PATTERN": r"(ant_\d)|(\w+)\.jpg"}, flags=["--eval", "--split", "test"]
    )
    said = capsys.readouterr().out
    assert "5 of the 5 test images are also validation images" in said and "share a group with validation" in said


def test_a_holdout_refuses_names_that_repeat_and_its_advice_works(tmp_path):
    files = {f"patient{number}/study1/view1.jpg": layouts.encoded(number) for number in range(30)}
    table = "path,label\n" + "".join(f"{name},{number % 2}\n" for number, name in enumerate(files))
    data = layouts.write(tmp_path / "data", files | {"train.csv": table})
    with pytest.raises(SystemExit, match="the same name") as refusal:
        train(data, tmp_path / "out", HOLDOUT)
    train(data, tmp_path / "out", HOLDOUT, dict([shlex.split(str(refusal.value))[-2:]]))
    assert 3 <= metrics(tmp_path / "out", "val")[0]["samples"] <= 13
