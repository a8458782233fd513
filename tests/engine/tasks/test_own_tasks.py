"""`TRAIN.TASK`, `train(config)`, and exceptions in users' code."""

import logging
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from helpers.configs import PLAIN, SGD, tiny_config
from helpers.processes import launch
from helpers.programs import own_code
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln import VitkilnError, engine
from vitkiln.data import build_loader
from vitkiln.engine.tasks.build import checked_train_sums
from vitkiln.engine.tasks.classification import Distillation

LINEAR = {"MODEL.FACTORY": "helpers.programs.own_code:linear"}
FAILING = {
    key: f"helpers.programs.own_code:failing_{name}"
    for key, name in (("DATA.FACTORY", "data"), ("MODEL.FACTORY", "model"), ("TRAIN.TASK", "task"))
}


def task(name):
    return {"TRAIN.TASK": f"helpers.programs.own_code:{name}"}


def test_a_task_owns_its_fields_loss_metrics_and_best_on_any_number_of_ranks(small_set, tmp_path):
    settings = LINEAR, task("Regression"), SGD, PLAIN, {"TRAIN.EPOCHS": 3, "TRAIN.BASE_LR": 10}
    result = engine.train(tiny_config(small_set, *settings, {"OUTPUT": tmp_path / "one"}))
    launch(
        *run_args(small_set, tmp_path / "two", *settings, {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 2}),
        ranks=2,
    )
    one, two = (metrics(tmp_path / name, "val") for name in ("one", "two"))
    assert two == [pytest.approx(line, abs=1e-5) for line in one]
    assert {line["one"] for line in metrics(tmp_path / "two", "train")} == {1}

    ((samples, _),) = build_loader(tiny_config(small_set, {"DATA.BATCH_SIZE": 10}))[3]
    widths = torch.tensor([Image.open(path).width / 100 for path in sorted(small_set.glob("val/*/*"))])
    errors = (result.model(samples)[:, 0] - widths).abs().detach()
    expected = {"samples": 10, "mae": errors.mean(), "median": errors.median(), "ants": 4, "last": errors[-1]}
    assert result.metrics == pytest.approx({name: float(value) for name, value in expected.items()}, abs=1e-5)
    best = min(one, key=lambda line: line["mae"])
    assert best != one[0]
    assert (result.best, checkpoint(tmp_path / "one", "ckpt_best.pth")["epoch"]) == (best["mae"], best["epoch"])
    assert engine.train(tiny_config(small_set, *settings, {"OUTPUT": tmp_path / "one"})).best == best["mae"]


def test_classification_without_arguments_is_the_default_task(small_set, tmp_path):
    train(small_set, tmp_path / "default", PLAIN)
    config = tiny_config(
        small_set, PLAIN, {"TRAIN.TASK": "vitkiln.engine:Classification", "OUTPUT": tmp_path / "named"}
    )
    handlers = list(logging.getLogger("vitkiln").handlers)
    with ThreadPoolExecutor() as pool:
        result = pool.submit(engine.train, config).result()
    assert_same(result.model.state_dict(), checkpoint(tmp_path / "default", "ckpt_epoch_1.pth")["model"])
    assert (config.MODEL.NUM_CLASSES, logging.getLogger("vitkiln").handlers) == (1000, handlers)
    assert "Done." in (result.folder / "log_rank0.txt").read_text()
    with pytest.raises(SystemExit, match=r"TRAIN\.TASK:  in the checkpoint, vitkiln\.engine:Classification in this"):
        train(small_set, tmp_path / "default", PLAIN, {"TRAIN.TASK": "vitkiln.engine:Classification"})
    with pytest.raises(VitkilnError, match="There is no"):
        engine.train(tiny_config(tmp_path / "gone", {"OUTPUT": tmp_path}))


def test_a_task_gets_the_teachers_logits_stored_or_online(small_set, tmp_path, capsys):
    train(small_set, tmp_path / "teacher", {"TRAIN.EPOCHS": 1})
    settings = SGD, task("AgainstTeacher"), {"DISTILL.TEACHER": next(tmp_path.glob("teacher/*/*/config.yaml"))}
    settings += ({"AUG.MIXUP_MODE": "pair", "SEED": 1},)
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits"}
    train(small_set, tmp_path / "online", *settings)
    for command in ("save-logits", "train"):
        train(small_set, tmp_path / "stored", *settings, store, flags=[command])
    online, stored = ([line["loss"] for line in metrics(tmp_path / name, "train")] for name in ("online", "stored"))
    assert stored == pytest.approx(online, rel=0.05)
    assert "only distils if it reads batch.teacher_logits" in capsys.readouterr().out


LOSS = torch.ones((), requires_grad=True)


@pytest.mark.parametrize(
    ("results", "message"),
    [
        (LOSS, "must return a dict"),
        ({"cost": LOSS}, "a sum named 'loss'"),
        ({"loss": LOSS.expand(2)}, "its sum over the batch"),
        ({"loss": 1.0}, "without a gradient"),
        ({"loss": LOSS, "note": "text"}, "'note' as str"),
    ],
)
def test_mistakes_in_the_results_of_a_training_step(results, message):
    with pytest.raises(VitkilnError, match=message):
        checked_train_sums(results, "Mine.train_step", torch.device("cpu"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (task("Returning") | {"CUSTOM.result": "reserved"}, "'lr', a name that vitkiln uses"),
        (task("UnsummedEvaluation"), r"'acc1' with shape \[8\]"),
        (task("linear"), "must return a vitkiln.engine.Task, not Linear"),
        ({"TRAIN.TASK": "vitkiln.engine:Task"}, "has no train_step"),
    ],
)
def test_a_tasks_mistakes(small_set, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        train(small_set, tmp_path, settings)


def test_a_best_metric_that_is_not_reported_loses_no_training(small_set, tmp_path, monkeypatch):
    monkeypatch.setattr(own_code.Regression, "best_metric", ("rmse", "min"))
    with pytest.raises(SystemExit, match="best_metric is rmse, but its evaluation gives samples, mae"):
        train(small_set, tmp_path, LINEAR, task("Regression"))
    assert checkpoint(tmp_path, "ckpt_epoch_0.pth")["step"] == 6


@pytest.mark.parametrize(
    ("place", "error", "workers", "summary"),
    [
        ("item", "reset", 0, "ConnectionResetError was raised in the data set, at item 7"),
        ("item", "reset", 1, "ConnectionResetError was raised in the data set, at item 7"),
        ("item", "stop", 0, "StopIteration was raised in the data set, at item 7"),
        ("item", "stop", 1, "StopIteration was raised in the data set, at item 7"),
        ("stream", "peer", 1, "RuntimeError was raised in the stream, at item 3 of shard 0"),
        ("data factory", "reset", 0, "ConnectionResetError was raised in DATA.FACTORY"),
        ("model factory", "reset", 0, "ConnectionResetError was raised in MODEL.FACTORY"),
        ("task factory", "reset", 0, "ConnectionResetError was raised in TRAIN.TASK"),
        ("training", "peer", 0, r"RuntimeError was raised in step 1, in Classification.train_step .* item \d+, "),
        ("evaluation", "reset", 0, "ConnectionResetError was raised in Classification.eval_step .* stream item"),
    ],
)
def test_an_exception_in_users_code_shows_its_type_the_item_and_their_traceback(
    tmp_path, place, error, workers, summary
):
    settings = {"CUSTOM.place": place, "CUSTOM.error": error, "DATA.NUM_WORKERS": workers, "MODEL.NUM_CLASSES": 2}
    with pytest.raises(SystemExit, match=rf'(?s)^Error: {summary}.*own_code\.py", line \d+, in fail_in.*one reset'):
        train("", tmp_path, FAILING, settings)
    assert "in fail_in" in next(tmp_path.glob("*/*/log_rank0.txt")).read_text()


def test_a_program_can_still_catch_its_own_exception(tmp_path):
    settings = {"CUSTOM.place": "item", "CUSTOM.error": "reset", "OUTPUT": tmp_path, "MODEL.NUM_CLASSES": 2}
    with pytest.raises(ConnectionResetError, match="at item 7"):
        engine.train(tiny_config("", FAILING, settings))


def test_values_assigned_to_a_config_are_checked_and_followed(small_set, tmp_path):
    config = tiny_config(small_set, {"OUTPUT": tmp_path, "TRAIN.EPOCHS": 1})
    teacher = engine.train(config)
    config.defrost()
    config.TAG, config.DISTILL.TEACHER = "student", str(teacher.folder / "config.yaml")
    student = engine.train(config)
    assert (student.folder.name, student.metrics["teacher_acc1"]) == ("student", teacher.metrics["acc1"])
    config.TRAIN.EPOCH = 9
    with pytest.raises(VitkilnError, match=r"unknown key TRAIN\.EPOCH\. Did you mean TRAIN\.EPOCHS"):
        engine.train(config)


def test_a_tasks_own_modules_are_trained_on_all_ranks_resumed_and_left_out_of_exports(small_set, tmp_path, capsys):
    task, last = {"TRAIN.TASK": "helpers.programs.own_code:WithProjection"}, "ckpt_epoch_1.pth"
    settings = SGD, task, {"TRAIN.EPOCHS": 2}
    train(small_set, tmp_path / "one", *settings)
    assert "neither trained" not in capsys.readouterr().out
    first, whole = (checkpoint(tmp_path / "one", name)["task_modules"] for name in ("ckpt_epoch_0.pth", last))
    assert (first["projection.0.weight"] - whole["projection.0.weight"]).abs().max() > 1e-3

    launch(*run_args(small_set, tmp_path / "two", *settings, {"DATA.BATCH_SIZE": 4}), ranks=2)
    assert_same(checkpoint(tmp_path / "two", last)["task_modules"], whole, rtol=1e-4, atol=1e-5)

    next(tmp_path.glob(f"one/*/*/{last}")).unlink()
    train(small_set, tmp_path / "one", *settings)
    assert_same(checkpoint(tmp_path / "one", last)["task_modules"], whole)
    flags = ["--eval", "--resume", str(next(tmp_path.glob(f"one/*/*/{last}")))]
    train(small_set, tmp_path / "one", *settings, {"CUSTOM.dropout": 0.9}, flags=flags)
    during_training, afterwards = metrics(tmp_path / "one", "val")[-2:]
    assert afterwards["loss"] == during_training["loss"]

    train(small_set, tmp_path / "one", *settings, flags=["export", "--to", str(tmp_path / "exported")])
    assert (
        load_file(tmp_path / "exported/model.safetensors").keys() == checkpoint(tmp_path / "one", last)["model"].keys()
    )


class ByBalancedAccuracy(Distillation):
    best_metric = ("balanced_acc", "max")


def test_agreement_replaces_only_the_usual_best_metric():
    config, unlabelled = tiny_config(""), SimpleNamespace(labelled=False, classes=["a", "b"])
    tasks = Distillation(config), ByBalancedAccuracy(config)
    for task in tasks:
        task.setup(None, unlabelled, torch.device("cpu"))
    assert [task.best_metric[0] for task in tasks] == ["agreement", "balanced_acc"]
