"""Users' own models, from training to export."""

import shutil

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from helpers.configs import NAFLEX, PLAIN, TINY, tiny_config
from helpers.programs import own_code
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.config import config_values
from vitkiln.data import build_loader
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.models import build_model

QUICK = {"TRAIN.EPOCHS": 1, "DATA.BATCH_SIZE": 24}


def factory(name):
    return {"MODEL.FACTORY": f"helpers.programs.own_code:{name}", "MODEL.NAME": "own"}


def test_an_awkward_module_trains_resumes_evaluates_predicts_exports_and_teaches(small_set, tmp_path):
    settings = factory("awkward") | {"TRAIN.EMA_DECAY": 0.5, "DATA.BATCH_SIZE": 24}
    train(small_set, tmp_path / "whole", settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    next(tmp_path.glob("resumed/*/*/ckpt_epoch_1.pth")).unlink()
    train(small_set, tmp_path / "resumed", settings)
    whole, resumed = (checkpoint(tmp_path / name, "ckpt_epoch_1.pth") for name in ("whole", "resumed"))
    assert_same(whole["model"], resumed["model"])

    last, trained = tmp_path / "whole/own/default/ckpt_epoch_1.pth", metrics(tmp_path / "whole", "val")[-1]
    predictor = load(last, factory("awkward"))
    assert predictor.evaluate()["loss"] == pytest.approx(trained["loss"], abs=1e-5)
    for name in ("exported", "model.onnx"):
        main(["export", "--resume", str(last), "--to", str(tmp_path / name), *run_args(small_set, tmp_path, settings)])
    ((samples, labels),) = build_loader(tiny_config(small_set, {"DATA.BATCH_SIZE": 10}))[3]
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(
        None, {"images": samples.contiguous().numpy()}
    )
    for outputs in (logits, np.log(predictor.predict(small_set / "val"))):
        assert F.cross_entropy(torch.from_numpy(outputs), labels).item() == pytest.approx(trained["loss"], abs=1e-3)

    teacher = {"DISTILL.TEACHER": last.with_name("config.yaml"), "DISTILL.TEACHER_WEIGHTS": tmp_path / "exported"}
    train(small_set, tmp_path / "student", teacher, QUICK, {"DISTILL.SAVE_MISSING": True})
    assert metrics(tmp_path / "student", "val")[0]["teacher_acc1"] == trained["acc1"]


@pytest.mark.parametrize(
    "settings",
    [
        factory("linear") | NAFLEX,
        factory("registered_linear"),
        factory("timms_with_new_head"),
        {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "registered_linear"},
    ],
    ids=["naflex", "registered", "changed timm", "by name"],
)
def test_each_kind_of_own_model_trains_and_exports_a_plain_state_dict(small_set, tmp_path, settings):
    train(small_set, tmp_path, settings, QUICK)
    train(small_set, tmp_path, settings, flags=["export", "--to", str(tmp_path / "exported")])
    config = tiny_config(small_set, settings, {"DATA.BATCH_SIZE": 10})
    ((samples, labels),) = build_loader(config)[3]
    model = build_model(config).eval()
    model.load_state_dict(load_file(tmp_path / "exported/model.safetensors"))
    loss = F.cross_entropy(model(samples), labels).item()
    assert loss == pytest.approx(metrics(tmp_path, "val")[0]["loss"], abs=1e-3)


def test_the_factory_gets_the_whole_config_with_the_values_of_the_model_that_is_needed(tmp_path, monkeypatch):
    seen = []

    def linear(config):
        seen.append(config)
        return own_code.Linear(config.MODEL.NUM_CLASSES)

    monkeypatch.setattr(own_code, "linear", linear)
    torch.save({"model": own_code.Linear(2).state_dict(), "classes": ["a", "b"]}, tmp_path / "own.pth")
    keys = {"MODEL.PRETRAINED": tmp_path / "own.pth", "TEST.IMG_SIZE": 64, "TRAIN.SIZE_SCHEDULE": [0.5, 1]}
    build_model(config := tiny_config("", factory("linear"), keys))
    predictor = load(tmp_path / "own.pth", factory("linear") | keys, cfg=TINY)
    assert seen[0] == config
    loaded = config_values(predictor.config)
    assert {key: value for key, value in config_values(seen[1]).items() if value != loaded[key]} == {
        "DATA.IMG_SIZE": 64,
        "MODEL.NUM_CLASSES": 2,
        "MODEL.PRETRAINED": "",
        "MODEL.TRANSFORMERS.PRETRAINED": False,
        "TRAIN.SIZE_SCHEDULE": [],
    }


def test_timm_loads_the_export_of_a_factory_that_returns_one_of_its_models(small_set, tmp_path):
    train(small_set, tmp_path, factory("timms_own"), QUICK)
    train(small_set, tmp_path, factory("timms_own"), flags=["export", "--to", str(tmp_path / "exported")])
    loaded = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True)
    assert_same(loaded.state_dict(), checkpoint(tmp_path, "ckpt_epoch_0.pth")["model"], check_stride=False)


def test_fine_tuning_finds_the_head_and_matches_its_classes(small_set, tmp_path):
    train(small_set, tmp_path, factory("linear"), QUICK)
    path = tmp_path / "own/default/ckpt_best.pth"
    model = build_model(
        tiny_config("", factory("linear"), {"MODEL.PRETRAINED": path, "MODEL.NUM_CLASSES": 3}), ["cat", "ant", "bee"]
    )
    saved = checkpoint(tmp_path, path.name)["model"]
    assert_same((model.out.weight, model.body.weight), (saved["out.weight"][[2, 0, 1]], saved["body.weight"]))


def test_a_checkpoint_alone_imports_nothing_and_says_what_to_pass(small_set, tmp_path, monkeypatch, capsys):
    task = {"TRAIN.TASK": "helpers.programs.own_code:Regression"}
    train(small_set, tmp_path / "teacher", factory("linear"), task, QUICK)
    teacher_config = tmp_path / "teacher/own/default/config.yaml"
    train(small_set, tmp_path / "student", {"DISTILL.TEACHER": teacher_config}, QUICK)
    own, student = (str(next(tmp_path.glob(f"{name}/*/*/ckpt_best.pth"))) for name in ("teacher", "student"))
    photo, model_key = str(next(small_set.glob("val/*/*"))), "MODEL.FACTORY helpers.programs.own_code:linear"
    for args, advice in [
        (["predict", photo, "--resume", own], model_key),
        (["predict", photo, "--resume", own, "--cfg", TINY], model_key),
        (["--eval", "--resume", own], f"{model_key} TRAIN.TASK helpers.programs.own_code:Regression"),
        (["--resume", own, "--opts", *model_key.split()], "TRAIN.TASK helpers.programs.own_code:Regression"),
        (["--resume", student], f"DISTILL.TEACHER {teacher_config}"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
            patch.setattr(own_code, "Linear", None)
            main(args)
        assert str(caught.value).endswith(f"add: --opts {advice}")
        main([*args, "--opts", *advice.split()])
    capsys.readouterr()
    main(["--eval", "--resume", own, "--opts", *model_key.split()])
    assert "Using the metrics of plain classification" in capsys.readouterr().out
    main(["--eval", "--resume", student])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (factory("too_wide") | PLAIN, r"shape \[batch, 3\], but returned a tensor of shape \[8, 5\]"),
        (factory("WithState") | {"CUSTOM.numpy": True}, "checkpoints could not be read back"),
        (factory("WithState") | {"CUSTOM.numpy": False, "TRAIN.EMA_DECAY": 0.9}, "can only average tensors"),
        (factory("nothing"), "cannot find helpers.programs.own_code:nothing"),
        ({"MODEL.FACTORY": "no_such.module:build"}, "there is no module no_such in"),
        ({"MODEL.FACTORY": "models/net.py:build"}, "such as models.net:build"),
        ({"MODEL.FACTORY": "builtins:len"}, "must return an nn.Module, not int"),
        (factory("linear") | {"TRAIN.LAYER_LR_DECAY": 0.5}, "group_matcher"),
        (factory("linear") | {"TRAIN.USE_CHECKPOINT": True}, "set_grad_checkpointing"),
        ({"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "my_net"}, "MODEL.FACTORY YOUR_MODULE:my_net"),
    ],
)
def test_mistakes(small_set, tmp_path, settings, message):
    with pytest.raises(SystemExit, match=message):
        train(small_set, tmp_path, settings)


def test_other_custom_settings_than_the_checkpoints_get_a_warning(small_set, tmp_path, capsys):
    for epochs in (1, 2):
        train(small_set, tmp_path, factory("WithState"), {"CUSTOM.numpy": False, "TRAIN.EPOCHS": epochs})
    train(small_set, tmp_path, factory("WithState"), {"CUSTOM.numpy": True}, flags=["--eval"])
    assert "may be of another model. CUSTOM: {'numpy': False} in the weights" in capsys.readouterr().out
