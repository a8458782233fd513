"""No score counts an image that the model, its starting weights or its teacher were trained on."""

import base64
import csv
import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
from PIL import Image

from helpers.configs import SGD
from helpers.images import picture, write_folders
from helpers.runs import checkpoint, metrics, run_args, train
from vitkiln.data import DataError
from vitkiln.engine import load
from vitkiln.main import main

HOLDOUT = SGD | {"AUG.NO_AUG": True, "DATA.VAL_HOLDOUT": 0.25}
FACTORY = {"DATA.FACTORY": f"{__name__}:items", "MODEL.NUM_CLASSES": 3, "DATA.VAL_HOLDOUT": 0.3, "DATA.BATCH_SIZE": 40}
CLASSES = ["ant", "bee", "cat"]
EXPORTS = {"folder": "export", "onnx": "model.onnx", "int8": "int8.onnx"}


def held_out(output):
    return {Path(line).stem for line in next(output.glob("*/*/held_out.txt")).read_text().splitlines()}


def stems(data):
    return {path.stem for path in data.rglob("*.jpg")}


def first_run(folder, count, *kinds):
    data = write_folders(folder / "data", train=count, val=0)
    train(data, folder / "out", HOLDOUT, {"DATA.BATCH_SIZE": count // 2})
    weights = {"checkpoint": next(folder.glob("out/*/*/ckpt_best.pth"))}
    for kind in kinds:
        weights[kind] = folder / EXPORTS[kind]
        flags = ["--int8"] if kind == "int8" else []
        with mock.patch("vitkiln.engine.export.int8.FEWEST_IMAGES", 1):
            main(["export", "--resume", str(weights["checkpoint"]), "--to", str(weights[kind]), *flags])
    held = held_out(folder / "out")
    return SimpleNamespace(data=data, weights=weights, held=held, trained=stems(data) - held)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return first_run(tmp_path_factory.mktemp("first"), 16, *EXPORTS)


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    """It has more training images than an export records."""
    run = first_run(tmp_path_factory.mktemp("large"), 140, "folder")
    assert len(run.trained) > 256
    return run


def add(folder, count, seed=9):
    for number in range(count):
        (folder / CLASSES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture([seed, number])).save(folder / CLASSES[number % 3] / f"new{seed}_{number}.jpg")
    return folder


def changed(run, data, change):
    """A copy of the run's data."""
    for number, path in enumerate(sorted(shutil.copytree(run.data, data).rglob("*.jpg"))):
        if change == "resized":
            Image.open(path).resize((40, 40)).save(path)
        elif change in ("new", "new table"):
            Image.fromarray(picture([7, number])).save(path)
        elif change == "renamed":
            path.rename(path.with_name(f"other{number}.jpg"))
        elif change == "relabelled" and number % 4 == 0:
            path.rename(data / "train" / ("bee" if path.parent.name == "ant" else "ant") / path.name)
    if change == "grown":
        add(data / "train", 24)
    if change == "new table":
        rows = (f"{path.relative_to(data)},{path.parent.name}\n" for path in sorted(data.rglob("*.jpg")))
        (data / "labels.csv").write_text("".join(["file,label\n", *rows]))
        return data / "labels.csv"
    return data


def scored(weights, data, output):
    """The images that `--eval` scores. `Predictor.evaluate` must give the same line."""
    cfg = None if weights.suffix else weights.parent / "out/naflexvit/default/config.yaml"
    main(["--eval", "--resume", str(weights), "--data-path", str(data), "--output", str(output),
          *(["--cfg", run_args(data, output)[1]] if cfg else []), "--opts", "DATA.NUM_WORKERS", "0"])  # fmt: skip
    with open(next(output.rglob("predictions.csv"))) as file:
        names = [Path(row["file"]).stem for row in csv.DictReader(file)]
    line = load(weights, {"DATA.NUM_WORKERS": 0}, cfg=cfg).evaluate(data)
    assert line["samples"] == len(names) and line["loss"] == pytest.approx(metrics(output, "val")[0]["loss"], abs=1e-3)
    return set(names)


@pytest.mark.parametrize(
    ("kind", "change"),
    [
        *(("checkpoint", change) for change in ("relabelled", "grown", "resized", "new", "new table")),
        *(("folder", change) for change in ("grown", "resized", "new table")),
        ("onnx", "relabelled"),
        ("onnx", "new"),
        ("int8", "moved"),
    ],
)
def test_eval_scores_the_holdout_of_changed_data_and_all_of_new_data(run, tmp_path, kind, change):
    names = scored(run.weights[kind], changed(run, tmp_path / "data", change), tmp_path / "out")
    assert names == (stems(tmp_path / "data") if "new" in change else stems(tmp_path / "data") - run.trained)


def test_eval_scores_the_holdout_under_other_names(run, tmp_path):
    data = changed(run, tmp_path / "data", "renamed")
    expected = metrics(run.weights["checkpoint"].parents[2], "val")[0]
    line = load(run.weights["checkpoint"]).evaluate(data)
    assert (line["samples"], line["loss"]) == (expected["samples"], pytest.approx(expected["loss"]))


def test_an_export_keeps_a_sketch_of_a_bounded_size_and_no_names(large_run):
    text = (large_run.weights["folder"] / "config.json").read_text()
    (sketch,) = json.loads(text)["vitkiln"]["splits"]
    assert not sketch["complete"] and len(json.dumps(sketch)) < 12_000
    contents = text.encode() + base64.b64decode(sketch["rows"]) + base64.b64decode(sketch["looks"])
    assert not any(name.encode() in contents for name in (*stems(large_run.data), large_run.data.parent.name))


@pytest.mark.parametrize("change", ["grown", "new"])
def test_a_sketch_is_enough_to_score_no_trained_image(large_run, tmp_path, change):
    names = scored(large_run.weights["folder"], changed(large_run, tmp_path / "data", change), tmp_path / "out")
    assert names & stems(large_run.data) == (stems(large_run.data) if change == "new" else large_run.held)


def test_resized_data_needs_more_than_a_sketch(large_run, tmp_path):
    data = changed(large_run, tmp_path / "data", "resized")
    with pytest.raises(SystemExit, match=r"holds only a sample.*use its checkpoint"):
        scored(large_run.weights["folder"], data, tmp_path / "out")
    with pytest.raises(DataError, match="holds only a sample"):
        load(large_run.weights["folder"], cfg=run_args(data, tmp_path)[1]).evaluate(data)
    assert scored(large_run.weights["checkpoint"], data, tmp_path / "out") == large_run.held


def follow(use, weights, data, output, *settings):
    """A second run that builds on the weights. Returns how many images it scored."""
    keys = {"DISTILL.TEACHER" if "teacher" in use else "MODEL.PRETRAINED": weights}
    if use == "stored teacher":
        store = {"DISTILL.TEACHER_LOGITS_PATH": output / "store"}
        train(data, output, SGD, keys, store, *settings, flags=["save-logits"])
        keys = store  # The store alone must know what its teacher was trained on.
    train(data, output, SGD, keys, *settings, flags=["probe"] * (use == "probe"))
    return metrics(output, "val")[-1]["samples"]


USES = ["pretrained", "probe", "online teacher", "stored teacher"]


@pytest.mark.parametrize(("use", "kind"), [*((use, "checkpoint") for use in USES), ("pretrained", "folder")])
def test_what_earlier_weights_were_trained_on_is_left_out_or_refused(run, tmp_path, capsys, use, kind):
    data, weights = add(tmp_path / "data/train", 12).parent, run.weights[kind]
    add(data / "val", 6, seed=8)
    for number, name in enumerate([*sorted(run.trained)[:3], *sorted(run.held)[:2]]):
        shutil.copy(next(run.data.rglob(f"{name}.jpg")), data / f"val/cat/renamed{number}.jpg")
    assert follow(use, weights, data, tmp_path / "out") == 8
    assert "were trained on 3 of the 11 validation images" in capsys.readouterr().out
    # The second run's weights remember the first run's images too.
    assert load(tmp_path / "out/naflexvit/default/ckpt_best.pth").evaluate(data)["samples"] == 8
    with pytest.raises(SystemExit, match=r"were trained on \d+ of the \d+ validation.*Too few.*DATA.ALLOW_OVERLAP"):
        follow(use, weights, run.data, tmp_path / "other", HOLDOUT, {"DATA.HOLDOUT_SEED": 1})


@pytest.mark.parametrize("use", ["pretrained", "online teacher"])
def test_the_same_holdout_of_renamed_files_loses_no_image(run, tmp_path, use):
    data = changed(run, tmp_path / "data", "renamed")
    assert follow(use, run.weights["checkpoint"], data, tmp_path / "out", HOLDOUT) == len(run.held)


def test_overlap_may_be_allowed(run, tmp_path):
    keys = {"DATA.VAL_PATH": run.data / "train", "DATA.ALLOW_OVERLAP": True}
    assert follow("pretrained", run.weights["checkpoint"], run.data, tmp_path, keys) == len(stems(run.data))


def items(config):
    return [(picture(number, 16, 16), number % 3) for number in range(120)], None


@pytest.fixture(scope="module")
def factory_run(tmp_path_factory):
    train("", output := tmp_path_factory.mktemp("factory"), SGD, FACTORY)
    return next(output.glob("*/*/ckpt_best.pth")), metrics(output, "val")[0]["samples"]


@pytest.mark.parametrize("use", ["probe", "stored teacher"])
def test_a_factorys_holdout_leaves_trained_items_out_too(factory_run, tmp_path, capsys, use):
    weights, held = factory_run
    assert follow(use, weights, "", tmp_path / "wider", FACTORY, {"DATA.VAL_HOLDOUT": 0.5}) == held
    left_out, of = map(int, re.search(r"were trained on (\d+) of the (\d+) val", capsys.readouterr().out).groups())
    assert of - left_out == held
    with pytest.raises(SystemExit, match="Too few are left"):
        follow(use, weights, "", tmp_path / "other", FACTORY, {"DATA.HOLDOUT_SEED": 1})


@pytest.mark.parametrize("change", ["relabelled", "edited", "grown"])
def test_a_resume_that_allows_changes_keeps_every_images_side(run, tmp_path, change):
    output = shutil.copytree(run.weights["checkpoint"].parents[2], tmp_path / "out")
    data = changed(run, tmp_path / "changed", change)
    for path in sorted(data.rglob("*.jpg"))[::2] if change == "edited" else ():
        Image.open(path).point(lambda level: level + 6).save(path)
    with pytest.raises(SystemExit, match="--allow-changes"):
        train(data, output, HOLDOUT, {"TRAIN.EPOCHS": 2})
    train(data, output, HOLDOUT, {"TRAIN.EPOCHS": 2}, flags=["--allow-changes"])
    held = held_out(output)
    assert held & stems(run.data) == run.held and (held > run.held) == (change == "grown")
    assert checkpoint(output, "ckpt_epoch_1.pth")["plan"]["training images"].startswith(f"{len(stems(data) - held)} ")
