"""`calibrate`, and what `predict`, `Predictor` and the exports make of its result."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.covariance import LedoitWolf

from helpers import regression_data
from helpers.calibrated import CLASSES, calibrate, probe, tinted, write_strangers, write_tinted
from helpers.configs import NAFLEX, RESNET
from helpers.runs import metrics, train
from vitkiln import VitkilnError
from vitkiln.engine import load
from vitkiln.engine.probe import calibrating, fitting
from vitkiln.main import main


@pytest.fixture(scope="module", autouse=True)
def few_penalties():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fitting, "_PENALTIES", [1.0])  # So strong that the head is too unsure of itself.
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_tinted(tmp_path_factory.mktemp("tinted"))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """300 known images and then 30 strangers, none of which a calibration sees."""
    root = tmp_path_factory.mktemp("new")
    known = write_tinted(root / "known", 0, 100, first_seed=1000)
    return [*sorted(known.glob("val/*/*")), *sorted(write_strangers(root / "strange", first_seed=1000).iterdir())]


@pytest.fixture(scope="module")
def plain(data, tmp_path_factory):
    return probe(data, tmp_path_factory.mktemp("plain"), RESNET)


@pytest.fixture
def run(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "runs/resnet/copy")


@pytest.fixture(scope="module")
def calibrated(plain, tmp_path_factory):
    run = shutil.copytree(plain, tmp_path_factory.mktemp("calibrated") / "resnet/copy")
    calibrate(run, "--keep", 0.9, "--others", write_strangers(run.parents[1] / "others"))
    return run


def table(capsys, *args):
    capsys.readouterr()
    main(["predict", "--format", "csv", "--resume", *map(str, args)])
    return list(csv.DictReader(capsys.readouterr().out.splitlines()))


def test_the_distance_is_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    classes, mixing = torch.arange(90) % 3, torch.randn(20, 20, generator=generator)
    features, queries = (torch.randn(count, 20, generator=generator) @ mixing + 2 for count in (90, 30))
    unit, features = F.normalize(queries).double().numpy(), features + 3 * torch.eye(20)[classes]
    known = F.normalize(features).double().numpy()
    means = np.stack([known[classes == label].mean(0) for label in range(3)])
    covariance = LedoitWolf(assume_centered=True).fit(known - means[classes])
    expected = np.sqrt(np.min([covariance.mahalanobis(unit - mean) for mean in means], axis=0))
    ratios = calibrating._gate_for(features, classes).scores(queries).numpy() / expected
    np.testing.assert_allclose(ratios, ratios[0], rtol=1e-3)


def test_it_keeps_its_share_declines_strangers_and_changes_no_answer(plain, calibrated, new, capsys):
    before, after = load(plain).predict(new), (predictor := load(calibrated)).predict(new)
    assert (before.argmax(1) == after.argmax(1)).all()
    accuracy = np.mean(after[:300].argmax(1) == np.arange(300) // 100)
    assert abs(after[:300].max(1).mean() - accuracy) < 0.05 < accuracy - before[:300].max(1).mean()
    accepted = predictor.accepts(new)
    assert accepted.dtype == bool and 0.82 < accepted[:300].mean() < 0.97 and not accepted[300:].any()
    figures = predictor.trained.calibration.figures
    assert figures["others declined"] == 100 and 85 < figures["coverage"] < 95
    assert figures["top-1 of all images"] == pytest.approx(metrics(plain.parents[1], "val")[0]["acc1"])

    rows = table(capsys, calibrated, *new, "--top-k", 1)
    assert [row["accepted"] == "true" for row in rows] == accepted.tolist()
    np.testing.assert_allclose([float(row["probability"]) for row in rows], after.max(1), atol=1e-5)
    main(["predict", "--resume", str(calibrated), str(new[-1]), "--format", "json"])
    assert json.loads(capsys.readouterr().out)[0]["accepted"] is False
    assert "accepted" not in table(capsys, plain, new[0])[0]
    with pytest.raises(VitkilnError, match="cannot decline"):
        load(plain).accepts(new[0])
    assert predictor.evaluate() == load(plain).evaluate()


def test_no_figure_is_from_the_images_that_chose_it(run, tmp_path):
    """Others that are just like the known images can only be told from them by heart."""
    others = write_tinted(tmp_path / "alike", 0, 5, first_seed=5000)
    calibrate(run, "--others", others, "--keep", 0.8)
    predictor = load(run)
    assert predictor.trained.calibration.figures["others declined"] < 100 * (1 - predictor.accepts(others).mean()) - 10


def test_a_precision_declines_the_doubtful_answers(run, data, new):
    calibrate(run, "--precision", 0.995)
    predictor, files = load(run), sorted(data.glob("val/*/*"))
    is_right, accepted = predictor.predict(files).argmax(1) == np.arange(120) // 40, predictor.accepts(files)
    assert not is_right.all() and is_right[accepted].all() and accepted.mean() > 0.3
    main(["export", "--resume", str(run), "--to", str(run / "model.onnx")])
    assert (load(run / "model.onnx").accepts(new) == predictor.accepts(new)).all()


@pytest.mark.parametrize("flags", [[], ["--int8", "--with-preprocessing"]])
def test_an_onnx_file_gives_both(calibrated, new, tmp_path, flags):
    main(["export", "--resume", str(calibrated), "--to", str(path := tmp_path / "model.onnx"), *flags])
    predictor, exported, session = load(calibrated), load(path), onnxruntime.InferenceSession(path)
    assert [output.name for output in session.get_outputs()] == ["probabilities" if flags else "logits", "accepted"]
    assert np.abs(exported.predict(new[:300]) - predictor.predict(new[:300])).mean() < (0.02 if flags else 1e-5)
    assert np.mean(exported.accepts(new) == predictor.accepts(new)) >= (0.97 if flags else 1)
    if flags:
        accepted = [session.run(["accepted"], {"image": np.array(Image.open(file))})[0][0] for file in new]
        assert np.mean(accepted == exported.accepts(new)) > 0.98


def test_a_naflex_model_and_its_onnx_file(data, new, tmp_path):
    calibrate(run := probe(data, tmp_path, NAFLEX))
    main(["export", "--resume", str(run), "--to", str(tmp_path / "model.onnx")])
    accepted = load(run).accepts(new)
    assert accepted[:300].mean() > 0.85 > accepted[300:].mean()
    assert (load(tmp_path / "model.onnx").accepts(new) == accepted).all()


def test_a_timm_folder_gets_the_temperature(calibrated, new, tmp_path):
    main(["export", "--resume", str(calibrated), "--to", str(tmp_path)])
    model = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    theirs = model(torch.stack([transform(Image.open(file)) for file in new[:300:30]])).softmax(1).detach()
    np.testing.assert_allclose(theirs, load(calibrated).predict(new[:300:30]), atol=0.02)
    np.testing.assert_allclose(load(tmp_path).predict(new), load(calibrated).predict(new), atol=1e-4)
    with pytest.raises(VitkilnError, match="cannot decline"):
        load(tmp_path).accepts(new[0])


def test_it_lapses_when_the_run_trains_on_and_holds_for_no_other_input(data, new, tmp_path, capsys):
    settings = {"TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 40}
    train(data, tmp_path, settings)
    calibrate(run := tmp_path / "naflexvit/default")
    train(data, tmp_path, settings)  # It has finished, and takes no step.
    assert load(run).can_decline and not load(run, {"TEST.CROP_PCT": 0.7}).can_decline
    kept = (run / "calibration.safetensors").read_bytes()
    train(data, tmp_path, settings, {"TRAIN.EPOCHS": 2})
    capsys.readouterr()
    main(["predict", "--resume", str(run), str(new[0])])
    printed, logged = capsys.readouterr()
    assert "accepted" not in printed and "Run calibrate again" in logged

    (run / "calibration.safetensors").write_bytes(kept)
    assert load(run / "ckpt_epoch_0.pth").can_decline and not load(run / "ckpt_epoch_1.pth").can_decline
    (run / "calibration.safetensors").write_bytes(kept[:-9])
    with pytest.raises(VitkilnError, match="is damaged"):
        load(run)
    calibrate(run)
    assert load(run).can_decline and not list(run.glob("*lapsed*"))


def write_table(root, header, cells):
    """Write images of any tint. `cells` gives an image's labels from its tint."""
    rng, rows = np.random.default_rng(0), [f"file,{header},split"]
    (root / "images").mkdir(parents=True)
    for number, colour in enumerate(colours := rng.random((400, 3))):
        tinted(number, 2 * colour).save(root / f"images/{number:03}.png")
        rows.append(f"{number:03}.png,{cells(colour)},{'train' if number < 100 else 'val' if number < 250 else 'test'}")
    (root / "labels.csv").write_text("\n".join(rows))
    return sorted(root.glob("images/*"))[250:], colours[250:]


def test_tags_get_a_threshold_each(tmp_path, capsys):
    levels = np.array([0.8, 0.5, 0.2])
    files, colours = write_table(tmp_path / "data", "tags", lambda tint: "|".join(np.array(CLASSES)[tint > levels]))
    calibrate(
        run := probe(tmp_path / "data", tmp_path / "out", RESNET, {"DATA.MULTI_LABEL": True}), "--precision", 0.95
    )
    predictor = load(run)
    predicted = predictor.predict(files) >= predictor.thresholds
    assert len(set(predictor.thresholds)) == 3 and (colours > levels)[predicted].mean() > 0.88
    main(["export", "--resume", str(run), "--to", str(tmp_path / "model.onnx")])
    expected = {(str(files[row]), CLASSES[tag]) for row, tag in np.argwhere(predicted)}
    for weights in (run, tmp_path / "model.onnx"):
        rows = table(capsys, weights, *files)
        assert {(row["file"], row["class"]) for row in rows if row["class"]} == expected
    assert len(table(capsys, run, *files, "--threshold", 0)) == 3 * len(files)


def test_numbers_get_an_interval(tmp_path, capsys):
    files, colours = write_table(tmp_path / "data", "year,tilt", lambda tint: f"{1900 + 100 * tint[0]},{tint[1]}")
    run = probe(tmp_path / "data", tmp_path / "out", RESNET, regression_data.REGRESSION)
    before = load(run).predict(files)
    calibrate(run, "--keep", 0.8)
    assert (load(run).predict(files) == before).all()
    main(["export", "--resume", str(run), "--to", str(tmp_path / "model.onnx")])
    for weights in (run, tmp_path / "model.onnx"):
        rows = table(capsys, weights, *files)
        assert list(rows[0]) == ["file", "year", "tilt", "year low", "year high", "tilt low", "tilt high", "accepted"]
        for name, truth in (("year", 1900 + 100 * colours[:, 0]), ("tilt", colours[:, 1])):
            low, high = (np.array([float(row[f"{name} {end}"]) for row in rows]) for end in ("low", "high"))
            assert 0.7 < np.mean((low <= truth) & (truth <= high)) < 0.9
        assert high[0] - low[0] == pytest.approx(2 * load(weights).half_widths[1], rel=1e-4)
    with pytest.raises(SystemExit, match="--precision is for classes and tags"):
        calibrate(run, "--precision", 0.9)


def test_refusals_leave_the_run_as_it_was(run, data, small_set, tmp_path):
    for flags, message in [
        (["--keep", 95], "between 0 and 1"),
        (["--keep", 0.999], "120 validation images are too few"),
        (["--others", data], "--others needs 10 different photos that are not in the data"),
        (["--others", tmp_path / "missing"], "There is no"),
    ]:
        with pytest.raises(SystemExit, match=message):
            calibrate(run, *flags)
    assert not load(run).can_decline
    main(["export", "--resume", str(run), "--to", str(tmp_path / "exported")])
    with pytest.raises(SystemExit, match="no checkpoint of a run"):
        calibrate(tmp_path / "exported")
