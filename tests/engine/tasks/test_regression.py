"""Regression from training to its exports. The values are far from 0 and 1, so a slip in the units shows."""

import csv
import json
import math

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from helpers.configs import NAFLEX, SGD, tiny_config
from helpers.processes import launch
from helpers.regression_data import LEVELS, REGRESSION, TITLES, swatch, values_of, write_table
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.data import build_loader
from vitkiln.engine import Regression, load
from vitkiln.engine import train as train_in_python
from vitkiln.main import main
from vitkiln.utils.errors import ConfigError, ModelError, RunError

LEARNS = REGRESSION | {"AUG.NO_AUG": True, "TRAIN.EPOCHS": 20, "TRAIN.BASE_LR": 0.8, "MODEL.NAFLEXVIT.DEPTH": 1}
LEARNS |= {"TEST.FREQ": 20, "SAVE_FREQ": 18, "PRINT_FREQ": 100}
TRUTH = np.array(list(map(values_of, LEVELS)))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Every fifth tilt is blank."""
    root = tmp_path_factory.mktemp("measured")
    return write_table(root, row=lambda file, year, tilt: f"{file},{year},{tilt if int(file[:-4]) % 5 else ''}")


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    output = tmp_path_factory.mktemp("regression")
    train(data, output, LEARNS)
    return output / "naflexvit/default"


def test_its_figures_are_scikit_learns_on_any_number_of_ranks(run):
    launch("--eval", "--resume", run / "ckpt_best.pth", "--batch-size", 5, ranks=2)
    trained, line = metrics(run.parents[1], "val")
    assert line == pytest.approx(trained, abs=1e-3) and line["r2"] > 0.95
    rows = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
    for name, score in {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}.items():
        by_column = [
            score(*np.array([[row[title], row[f"predicted {title}"]] for row in rows if row[title]], float).T)
            for title in TITLES
        ]
        assert [line[f"{name}_{title}"] for title in TITLES] == pytest.approx(by_column, abs=1e-4)
        assert line[name] == pytest.approx(np.mean(by_column), abs=1e-4)


def test_predictions_and_both_exports_are_in_the_users_units(data, run, tmp_path, capsys):
    predictor, images = load(run), list(map(swatch, LEVELS))
    values = predictor.predict(images)
    assert predictor.classes == TITLES and min(r2_score(TRUTH, values, multioutput="raw_values")) > 0.95

    resume = ["--resume", str(run / "ckpt_best.pth")]
    for name in ("out.csv", "out.json"):
        main(["predict", *resume, str(data / "val/3.png"), "--to", str(tmp_path / name)])
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert [float(row[title]) for title in TITLES] == pytest.approx(values[3], abs=1e-3)
    assert json.loads((tmp_path / "out.json").read_text())[0]["values"]["tilt"] == float(row["tilt"])

    pixels = (torch.tensor(LEVELS) / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    pixels = pixels[..., None, None].expand(-1, -1, 48, 48).contiguous()
    for name in ("folder", "model.onnx"):
        main(["export", *resume, "--to", str(tmp_path / name)])
        assert load(tmp_path / name).predict(images) == pytest.approx(values, abs=2e-3)
    assert load(f"timm:local-dir:{tmp_path / 'folder'}").predict(images) == pytest.approx(values, abs=2e-3)
    assert load(tmp_path / "model.onnx").evaluate(data) == pytest.approx(predictor.evaluate(), abs=1e-3)
    with pytest.raises(ModelError, match="predicts numbers"):
        load(run, {"DATA.REGRESSION": False})
    plain = timm.create_model(f"local-dir:{tmp_path / 'folder'}", pretrained=True).eval()
    assert plain(pixels).detach().numpy() == pytest.approx(values, abs=2e-3)
    (from_onnx,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["values"], {"images": pixels.numpy()})
    assert from_onnx == pytest.approx(values, abs=2e-3)
    assert predictor.embed(images).shape == (32, 16)


def test_a_resumed_run_ends_with_the_same_weights(data, run, tmp_path):
    train(data, tmp_path, LEARNS, flags=["--resume", str(run / "ckpt_epoch_17.pth")])
    assert_same(*(checkpoint(output, "ckpt_epoch_19.pth")["model"] for output in (tmp_path, run.parents[1])))


def test_fine_tuning_keeps_a_trained_head_of_the_same_columns(run, tmp_path):
    settings = LEARNS | {"TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 0, "TRAIN.MIN_LR": 0}
    narrow = write_table(tmp_path / "narrow", "file,tilt,year", "{0},{2},{1}".format)
    (narrow / "train.csv").write_text("\n".join((narrow / "train.csv").read_text().splitlines()[:10]))
    train(narrow, tmp_path, settings, flags=["--pretrained", str(run / "ckpt_best.pth")])
    assert metrics(tmp_path, "val")[0]["r2"] > 0.95


@pytest.mark.parametrize(("loss", "expected"), [("mse", (0.25 + 9) / 2), ("l1", 3.5 / 2), ("huber", (0.125 + 2.5) / 2)])
def test_losses_are_in_standard_deviations_and_skip_blanks(data, loss, expected):
    config = tiny_config(data, REGRESSION, {"TRAIN.LOSS": loss})
    task, batch = Regression(config), next(iter(build_loader(config)[2]))
    task.scale = torch.tensor([10.0, 2.0])
    batch.targets = torch.tensor([[1990, math.nan], [math.nan, 1]])
    outputs = torch.tensor([[1995.0, 4], [7, -5]], requires_grad=True)
    (result := task.loss(outputs, batch)).backward()
    assert result.item() == pytest.approx(expected)
    assert (outputs.grad != 0).tolist() == [[True, False], [False, True]]


def test_a_teacher_teaches_the_same_online_and_stored(data, run, tmp_path):
    student = REGRESSION | NAFLEX | SGD | {"DISTILL.TEACHER": run / "config.yaml", "DISTILL.HARD_LABEL_WEIGHT": 0.3}
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store", "DISTILL.CHECK_TOLERANCE": 1e-10}
    for command in ("save-logits", "check-logits", "train"):
        main([command, *run_args(data, tmp_path / "stored", student, store)])
    train(data, tmp_path / "online", student)
    stored, online = ([line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("stored", "online"))
    assert stored == pytest.approx(online, rel=1e-4)
    assert metrics(tmp_path / "stored", "val")[0]["teacher_r2"] > 0.95


def test_a_student_learns_the_teachers_units_from_unlabelled_images(data, run, tmp_path):
    train(data / "val", tmp_path, LEARNS, {"DISTILL.TEACHER": run / "config.yaml", "DATA.VAL_HOLDOUT": 0.2})
    student = load(tmp_path / "naflexvit/default")
    assert student.classes == TITLES and r2_score(TRUTH, student.predict(list(map(swatch, LEVELS)))) > 0.8


@pytest.mark.parametrize("keys", [{"TRAIN.LOSS": "bce"}, {"DATA.SAMPLING": "balanced"}, {"DATA.MULTI_LABEL": True}])
def test_keys_for_classes_are_refused(keys):
    with pytest.raises(ConfigError, match=r"DATA\.REGRESSION"):
        tiny_config("", REGRESSION, keys)


class ByParts(Regression):
    def train_step(self, model, batch):
        return {"loss": self.loss(self.convert(model.forward_head(model.forward_features(batch.samples))), batch)}

    def convert(self, outputs):
        return self.in_units(outputs)


class WithoutUnits(ByParts):
    def convert(self, outputs):
        return outputs


def test_a_task_that_calls_the_models_parts_must_convert_their_outputs(data, tmp_path):
    def weights_after(task):
        settings = {"OUTPUT": tmp_path, "TAG": task or "plain", "TRAIN.TASK": task and f"{__name__}:{task}"}
        return train_in_python(tiny_config(data, LEARNS, {"TRAIN.EPOCHS": 1}, settings)).model.state_dict()

    with pytest.raises(RunError, match="in_units"):
        weights_after("WithoutUnits")
    assert_same(weights_after("ByParts"), weights_after(""))


def test_features_are_scored_by_their_neighbours_numbers(data, run, tmp_path):
    train(data, tmp_path, REGRESSION, SGD, {"DISTILL.TEACHER": run / "config.yaml", "DISTILL.TARGET": "embedding"})
    assert 70 < metrics(tmp_path, "val")[0]["teacher_knn"] < 100
