"""Keys that follow the weights, and runs and stores, which keep what they recorded."""

import json
import re
import shutil

import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from helpers.configs import TINY
from helpers.runs import checkpoint, metrics, run_args, train
from vitkiln.config import load_config
from vitkiln.main import main

MEAN, STD = (0.3, 0.5, 0.7), (0.2, 0.3, 0.4)


@pytest.fixture(scope="module")
def timm_folder(tmp_path_factory):
    """A fixed-size ViT whose preprocessing is unlike ours in every way."""
    folder = tmp_path_factory.mktemp("timm")
    torch.manual_seed(0)
    model = timm.create_model("test_vit", img_size=64, num_classes=3)
    model.head.weight.data *= 30
    described = {"mean": MEAN, "std": STD, "crop_pct": 0.8, "crop_mode": "squash", "interpolation": "bilinear"}
    names = {"label_names": ["ant", "bee", "cat"]}
    timm.models.save_for_hf(
        model, folder, names, safe_serialization=True, data_config=described | {"input_size": (3, 64, 64)}
    )
    return folder


def config_file(path, settings):
    base = {"ONLY_CPU": True, "DATA.NUM_WORKERS": 0, "DATA.BATCH_SIZE": 24, "MODEL.TYPE": "timm", "MODEL.NAME": "vit"}
    path.write_text(json.dumps(base | settings))
    return str(path)


@pytest.mark.parametrize("by_name", [True, False])
def test_eval_predict_export_and_teachers_follow_the_weights(small_set, timm_folder, tmp_path, capsys, by_name):
    source = {"MODEL.TIMM.NAME": "test_vit", "MODEL.PRETRAINED": str(timm_folder)}
    if by_name:
        source = {"MODEL.TIMM.NAME": f"local-dir:{timm_folder}", "MODEL.TIMM.PRETRAINED": True}
    args = ["--cfg", config_file(tmp_path / "vit.yaml", source), "--output", str(tmp_path / "out")]
    model = timm.create_model(f"local-dir:{timm_folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    logits = model(torch.stack([transform(Image.open(path)) for path in sorted(small_set.glob("val/*/*"))])).detach()
    loss = F.cross_entropy(logits, torch.tensor([0] * 4 + [1] * 3 + [2] * 3)).item()

    main(["--eval", "--data-path", str(small_set), *args])
    assert metrics(tmp_path / "out", "val")[0]["loss"] == pytest.approx(loss, abs=0.01)
    assert re.search(r"taken from .*DATA\.MEAN \[0\.3.*TEST\.CROP_PCT 0\.8.*DATA\.IMG_SIZE 64", capsys.readouterr().out)
    main(["predict", str(small_set / "val"), "--format", "json", *args])
    assert [result["top"][0]["probability"] for result in json.loads(capsys.readouterr().out)] == pytest.approx(
        logits.softmax(1).amax(1).tolist(), abs=0.01
    )
    main(["export", "--to", str(tmp_path / "exported"), *args])
    exported = timm.create_model(f"local-dir:{tmp_path / 'exported'}")
    assert timm.data.resolve_model_data_config(exported) == timm.data.resolve_model_data_config(model)
    store = {"DISTILL.TEACHER": args[1], "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits", "TRAIN.EPOCHS": 1}
    train(small_set, tmp_path / "student", store, flags=["save-logits"])
    assert json.loads((tmp_path / "logits/manifest.json").read_text())["teacher_accuracy"]["loss"] == pytest.approx(
        loss, abs=0.01
    )


def test_fine_tuning_takes_the_normalisation_and_a_begun_run_keeps_its_own(small_set, timm_folder, tmp_path):
    settings = {"MODEL.TIMM.NAME": "test_vit", "MODEL.PRETRAINED": str(timm_folder), "DATA.IMG_SIZE": 48}
    settings |= {"TRAIN.EPOCHS": 1, "TRAIN.WARMUP_EPOCHS": 0}
    args = [
        "--cfg",
        config_file(tmp_path / "vit.yaml", settings),
        "--data-path",
        str(small_set),
        "--output",
        str(tmp_path),
    ]
    main(args)
    saved = load_config(tmp_path / "vit/default/config.yaml")
    assert [*saved.DATA.MEAN, *saved.DATA.STD, saved.TEST.CROP_PCT] == [*MEAN, *STD, None]
    main(["--eval", *args])
    trained, evaluated = metrics(tmp_path, "val")
    assert evaluated == pytest.approx(trained, abs=1e-5)

    main([*args, "--tag", "old", "--opts", "DATA.MEAN_AND_STD_TYPE", "default"])
    main([*args, "--tag", "old", "--opts", "TRAIN.EPOCHS", "2"])
    assert load_config(tmp_path / "vit/old/config.yaml").DATA.MEAN is None


def test_a_store_keeps_its_teachers_input(small_set, timm_folder, tmp_path):
    teacher = {"MODEL.TIMM.NAME": "test_vit", "MODEL.PRETRAINED": str(timm_folder)}
    as_saved = {"DATA.IMG_SIZE": 32, "DATA.MEAN_AND_STD_TYPE": "default", "DATA.INTERPOLATION": "bicubic"}
    store = {
        "DISTILL.TEACHER": tmp_path / "vit.yaml",
        "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "logits",
        "DATA.VAL_HOLDOUT": 0.5,
    }
    config_file(tmp_path / "vit.yaml", teacher | as_saved)
    train(small_set, tmp_path, store, {"TRAIN.EPOCHS": 1}, flags=["save-logits"])
    saved = json.loads((tmp_path / "logits/manifest.json").read_text())["teacher"]
    config_file(tmp_path / "vit.yaml", teacher)
    for command in ("save-logits", "check-logits", "train"):
        train(small_set, tmp_path, store, flags=[command])
    assert checkpoint(tmp_path, "ckpt_epoch_1.pth")["teacher"].items() >= saved.items()


def test_resnet18_scores_as_with_timms_transform(photos, tmp_path, capsys):
    for folder in sorted((photos / "val").iterdir())[::50]:
        shutil.copytree(folder, tmp_path / "data/val" / folder.name)
    opts = "DATA.NUM_WORKERS 0 TEST.IMG_SIZE 288 TEST.CROP_PCT 1"
    args = f"--eval --cfg timm/resnet18.yaml --only-cpu --opts {opts}".split()
    main([*args, "--data-path", str(tmp_path / "data"), "--output", str(tmp_path / "out")])
    assert "usually published with TEST.PRESENT" in capsys.readouterr().out

    model, files = timm.create_model("resnet18.a1_in1k", pretrained=True).eval(), sorted(tmp_path.glob("data/val/*/*"))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, use_test_size=True))
    with torch.no_grad():
        logits = model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
    labels = torch.tensor([timm.data.ImageNetInfo().label_names().index(file.parent.name) for file in files])
    assert metrics(tmp_path / "out", "val")[0]["loss"] == pytest.approx(
        F.cross_entropy(logits, labels).item(), abs=0.01
    )


def test_decoding_follows_the_weights_or_gets_a_warning(small_set, tmp_path, capsys):
    once = {"TRAIN.EPOCHS": 1}
    train(small_set, tmp_path / "first", once, {"DATA.APPLY_EXIF": False, "DATA.BACKGROUND": "white"})
    folder, exported = tmp_path / "first/naflexvit/default", str(tmp_path / "exported")
    main(["export", "--resume", str(folder / "ckpt_best.pth"), "--to", exported])
    train(small_set, tmp_path / "eval", flags=["--eval", "--resume", exported])
    saved = load_config(tmp_path / "eval/naflexvit/default/config.yaml").DATA
    assert (saved.APPLY_EXIF, saved.BACKGROUND) == (False, [255, 255, 255])
    assert "was made for" not in capsys.readouterr().out
    train(small_set, tmp_path / "student", once, {"DISTILL.TEACHER": folder / "config.yaml", "DATA.BACKGROUND": "none"})
    assert "made for DATA.BACKGROUND [255, 255, 255], and this config has None" in capsys.readouterr().out
    main(["pack", "--cfg", TINY, "--data-path", str(small_set), "--to", str(tmp_path / "small"), "--short-side", "24"])
    train(tmp_path / "small", tmp_path / "eval", flags=["--eval", "--resume", exported])
    assert "was shrunk with DATA.BACKGROUND auto" in capsys.readouterr().out


def test_weights_that_were_made_for_other_input_say_so(small_set, tmp_path, capsys):
    main(run_args(small_set, tmp_path / "out", {"TRAIN.EPOCHS": 1}))
    best = str(tmp_path / "out/naflexvit/default/ckpt_best.pth")
    main(["export", "--resume", best, "--to", str(tmp_path / "exported")])
    for weights in (best, str(tmp_path / "exported")):
        for settings, warnings in (({}, 0), ({"DATA.IMG_SIZE": 32, "DATA.MEAN_AND_STD_TYPE": "clip"}, 2)):
            capsys.readouterr()
            main(["--eval", "--resume", weights, *run_args(small_set, tmp_path / "eval", settings)])
            printed = capsys.readouterr().out
            assert printed.count("made for other input") == warnings
        assert "DATA.IMG_SIZE: 48 in the weights, 32 in this config" in printed
