"""How fine-tuning starts: the head, the rate, batch norm, and the warning of a bad first loss."""

import math
import shutil

import pytest
import timm
import torch

from helpers.configs import PLAIN, RESNET, tiny_config
from helpers.processes import launch
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from helpers.teachers import write_teacher
from vitkiln.engine import load
from vitkiln.models import build_model

CLASSES = ["ant", "bee", "cat"]
STILL = PLAIN | {"TRAIN.EPOCHS": 1, "TRAIN.BASE_LR": 0, "TRAIN.WARMUP_LR": 0, "TRAIN.MIN_LR": 0}


def head_of(output):
    return checkpoint(output, "ckpt_epoch_0.pth")["model"]["head.weight"]


@pytest.mark.parametrize("known", [["bee", "dog", "eel", "ant"], ["cat"], ["cat", "bee", "ant"]])
def test_a_head_keeps_the_rows_of_the_classes_that_it_knows(small_set, tmp_path, known):
    old = write_teacher(tmp_path, known).head.weight
    train(small_set, tmp_path / "out", STILL, {"MODEL.PRETRAINED": tmp_path / "teacher.pth", "MODEL.HEAD_INIT": "auto"})
    for name in set(known) & set(CLASSES):
        assert_same(head_of(tmp_path / "out")[CLASSES.index(name)], old[known.index(name)])


def test_a_regression_head_keeps_the_columns_that_it_knows(tmp_path):
    data = write_table(tmp_path / "data")
    train(data, tmp_path / "old", REGRESSION, {"DATA.TABLE.LABEL_COLUMN": "year", "TRAIN.EPOCHS": 1})
    old = next(tmp_path.glob("old/*/*/ckpt_best.pth"))
    train(data, tmp_path / "new", REGRESSION, STILL, {"MODEL.PRETRAINED": old})
    before, after = (load(path).predict(data / "val") for path in (old, next(tmp_path.glob("new/*/*/ckpt_best.pth"))))
    assert after[:, :1] == pytest.approx(before) and after[:, 1] == pytest.approx(-0.5, abs=0.01)


def test_zeros_are_for_new_classifiers_alone():
    def is_zero(settings, classes):
        config = tiny_config("", {"MODEL.HEAD_INIT": "zeros", "MODEL.NUM_CLASSES": 3}, settings)
        return not build_model(config, classes).get_classifier().weight.any()

    published = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "resnet18.a1_in1k", "MODEL.TIMM.PRETRAINED": True}
    assert is_zero(published, CLASSES) and not is_zero(published, ["ant", "bee", "n01440764"])
    assert not is_zero({"DISTILL.TARGET": "embedding"}, None)


def test_a_fitted_head_is_the_probes_on_any_number_of_ranks(small_set, tmp_path):
    write_teacher(tmp_path, "xy")
    start = {"MODEL.PRETRAINED": tmp_path / "teacher.pth", "MODEL.LABEL_SMOOTHING": 0.1, "DATA.IMG_SIZE": 64}
    train(small_set, tmp_path / "probe", start, flags=["probe"])
    launch(*run_args(small_set, tmp_path / "run", STILL, start, {"MODEL.HEAD_INIT": "auto"}), ranks=2)
    fitted = checkpoint(tmp_path / "probe", "ckpt_best.pth")["model"]["head.weight"]
    assert fitted.any()
    assert_same(head_of(tmp_path / "run"), fitted, rtol=1e-3, atol=1e-6)


def test_a_first_loss_far_above_guessing_gets_a_warning(small_set, tmp_path, capsys):
    write_teacher(tmp_path, CLASSES)
    weights = torch.load(tmp_path / "teacher.pth")
    weights["model"]["head.bias"][0] = 30
    torch.save(weights, tmp_path / "teacher.pth")
    train(small_set, tmp_path / "bad", STILL, {"MODEL.PRETRAINED": tmp_path / "teacher.pth"})
    assert capsys.readouterr().out.count(f"where guessing gives {math.log(3):.3g}") == 1
    train(small_set, tmp_path / "good", STILL, {"MODEL.HEAD_INIT": "zeros"})
    assert "guessing" not in capsys.readouterr().out
    assert metrics(tmp_path / "good", "train")[0]["loss"] == pytest.approx(math.log(3))
    with pytest.raises(SystemExit, match="a head of zeros"):
        train(small_set, tmp_path / "frozen", {"MODEL.HEAD_INIT": "zeros", "TRAIN.FREEZE": "head"})


def test_the_rate_follows_large_weights_and_a_resumed_run_keeps_it(small_set, tmp_path):
    state = timm.create_model("test_resnet").state_dict()
    torch.save(
        {name: 0.06 * value.sign() if value.ndim == 4 else value for name, value in state.items()},
        tmp_path / "large.pth",
    )
    settings = RESNET | {"MODEL.PRETRAINED": tmp_path / "large.pth", "TRAIN.LAYER_LR_DECAY": 0.9}
    train(small_set, tmp_path / "plain", settings)
    train(small_set, tmp_path / "whole", settings := settings | {"TRAIN.LR_FOLLOWS_WEIGHTS": True})
    plain, followed = ([line["lr"] for line in metrics(tmp_path / name, "train")] for name in ("plain", "whole"))
    assert followed == pytest.approx([3 * rate for rate in plain])
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed", ignore=shutil.ignore_patterns("*_1.pth", "*best*"))
    train(small_set, tmp_path / "resumed", settings)
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "resumed")))


@pytest.mark.parametrize(("frozen_epochs", "adapts"), [(1, True), (0, False)])
def test_statistics_adapt_only_in_layers_that_will_thaw(small_set, tmp_path, frozen_epochs, adapts):
    train(
        small_set,
        tmp_path,
        RESNET,
        {"TRAIN.FREEZE": "backbone", "TRAIN.FREEZE_EPOCHS": frozen_epochs, "TRAIN.ADAPT_BN": True},
    )
    state = checkpoint(tmp_path, "ckpt_epoch_0.pth")["model"]
    assert state["bn1.running_mean"].any() == adapts and (state["bn1.weight"] == 1).all()
