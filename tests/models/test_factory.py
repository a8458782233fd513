"""Users' own models, from training to export."""

import json
import shutil

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from helpers.configs import NAFLEX, PLAIN, TINY, tiny_config
from helpers.programs import own_code
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.data import build_loader
from vitkiln.main import main
from vitkiln.models import build_model


def factory(name):
    return {"MODEL.FACTORY": f"helpers.programs.own_code:{name}", "MODEL.NAME": "own"}


@pytest.mark.parametrize(
    ("settings", "onnx"),
    [
        (factory("awkward"), True),
        (factory("linear") | NAFLEX, True),
        (factory("registered_linear"), False),
        (factory("timms_with_new_head"), False),
        ({"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "registered_linear"}, False),
    ],
    ids=["awkward", "naflex", "registered", "changed timm", "by name"],
)
def test_a_plain_module_trains_resumes_evaluates_teaches_predicts_and_exports(
    small_set, tmp_path, capsys, settings, onnx
):
    settings = settings | {"TRAIN.EMA_DECAY": 0.5}
    train(small_set, tmp_path / "whole", settings)
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    next(tmp_path.glob("resumed/*/*/ckpt_epoch_1.pth")).unlink()
    train(small_set, tmp_path / "resumed", settings)
    whole, resumed = (checkpoint(tmp_path / name, "ckpt_epoch_1.pth") for name in ("whole", "resumed"))
    assert_same(whole["model"], resumed["model"])

    last = ["--resume", str(next(tmp_path.glob("whole/*/*/ckpt_epoch_1.pth")))]
    train(small_set, tmp_path / "whole", settings, flags=["--eval", *last])
    *_, trained, evaluated = metrics(tmp_path / "whole", "val")
    assert evaluated == pytest.approx(trained, abs=1e-5)

    config = tiny_config(small_set, settings, {"DATA.BATCH_SIZE": 10})
    ((samples, labels),) = build_loader(config)[3]
    args = [*last, *run_args(small_set, tmp_path / "whole", settings)]
    capsys.readouterr()
    main(["predict", str(small_set / "val"), "--format", "json", *args])
    results = json.loads(capsys.readouterr().out)
    outputs = [
        torch.tensor(
            [[top["probability"] for top in sorted(result["top"], key=lambda top: top["class"])] for result in results]
        ).log()
    ]
    main(["export", "--to", str(tmp_path / "exported"), *args])
    torch.manual_seed(0)
    (model := build_model(config)).eval()
    model.load_state_dict(load_file(tmp_path / "exported/model.safetensors"))
    outputs.append(model(samples))
    if onnx:
        main(["export", "--to", str(tmp_path / "model.onnx"), *args])
        feed = {
            name: value.contiguous().numpy()
            for name, value in (samples if isinstance(samples, dict) else {"images": samples}).items()
        }
        outputs.append(torch.from_numpy(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, feed)[0]))
    for logits in outputs:
        assert F.cross_entropy(logits, labels).item() == pytest.approx(trained["loss"], abs=1e-3)

    teacher = {"DISTILL.TEACHER": next(tmp_path.glob("whole/*/*/config.yaml")), "TRAIN.EPOCHS": 1}
    teacher |= {"DISTILL.TEACHER_WEIGHTS": tmp_path / "exported", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits"}
    for command in ("save-logits", "train"):
        train(small_set, tmp_path / "student", teacher, flags=[command])
    assert metrics(tmp_path / "student", "val")[0]["teacher_acc1"] == trained["acc1"]


def test_timm_loads_the_export_of_a_factory_that_returns_one_of_its_models(small_set, tmp_path):
    train(small_set, tmp_path, factory("timms_own"), {"TRAIN.EPOCHS": 1})
    train(small_set, tmp_path, factory("timms_own"), flags=["export", "--to", str(tmp_path / "exported")])
    loaded = timm.create_model(f"local-dir:{tmp_path / 'exported'}", pretrained=True)
    assert_same(loaded.state_dict(), checkpoint(tmp_path, "ckpt_epoch_0.pth")["model"], check_stride=False)


def test_fine_tuning_finds_the_head_and_matches_its_classes(small_set, tmp_path):
    train(small_set, tmp_path, factory("linear"), {"TRAIN.EPOCHS": 1})
    path = tmp_path / "own/default/ckpt_best.pth"
    model = build_model(
        tiny_config("", factory("linear"), {"MODEL.PRETRAINED": path, "MODEL.NUM_CLASSES": 3}), ["cat", "ant", "bee"]
    )
    saved = checkpoint(tmp_path, path.name)["model"]
    assert_same((model.out.weight, model.body.weight), (saved["out.weight"][[2, 0, 1]], saved["body.weight"]))


def test_a_checkpoint_alone_imports_nothing_and_says_what_to_pass(small_set, tmp_path, monkeypatch, capsys):
    task = {"TRAIN.TASK": "helpers.programs.own_code:Regression"}
    train(small_set, tmp_path / "teacher", factory("linear"), task, {"TRAIN.EPOCHS": 1})
    teacher_config = tmp_path / "teacher/own/default/config.yaml"
    train(small_set, tmp_path / "student", {"DISTILL.TEACHER": teacher_config, "TRAIN.EPOCHS": 1})
    own, student = (str(next(tmp_path.glob(f"{name}/*/*/ckpt_best.pth"))) for name in ("teacher", "student"))
    photo, model_key = str(next(small_set.glob("val/*/*"))), "MODEL.FACTORY programs.own_code:linear"
    for args, advice in [
        (["predict", photo, "--resume", own], model_key),
        (["predict", photo, "--resume", own, "--cfg", TINY], model_key),
        (["--eval", "--resume", own], f"{model_key} TRAIN.TASK programs.own_code:Regression"),
        (["--resume", own, "--opts", *model_key.split()], "TRAIN.TASK programs.own_code:Regression"),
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
        (factory("nothing"), "cannot find programs.own_code:nothing"),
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
