"""Exports and weights, each used as its consumer would."""

import re
import shlex

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from helpers.configs import NAFLEX, RESNET, ROOT, SGD, tiny_config
from helpers.images import write_folders
from helpers.runs import assert_same, metrics, run_args, train
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.utils.errors import ModelError


def export(run, to):
    main(["export", "--resume", str(run), "--to", str(to)])
    return to


@pytest.mark.parametrize("buckets", [[2], [0.5, 1, 2]])
def test_an_export_of_a_bucket_model_reproduces_its_predictions(small_set, tmp_path, capsys, buckets):
    train(small_set, tmp_path, RESNET, SGD, {"DATA.ASPECT_BUCKETS": buckets, "TRAIN.BASE_LR": 10})
    run, files = tmp_path / "test_resnet/default", sorted(small_set.glob("val/*/*"))
    expected = load(run).predict(files)
    for name in ("folder", "model.onnx"):
        assert load(export(run, tmp_path / name)).predict(files) == pytest.approx(expected, abs=1e-4)
    assert ("aspect buckets" in capsys.readouterr().err) == (len(buckets) > 1)
    if len(buckets) == 1:
        model = timm.create_model(f"local-dir:{tmp_path / 'folder'}", pretrained=True).eval()
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        theirs = model(torch.stack([prepare(Image.open(file)) for file in files])).softmax(1)
        assert theirs.detach().numpy() == pytest.approx(expected, abs=0.02)
    else:
        with pytest.raises(KeyError, match="nearest of the aspect buckets"):
            timms_transform(tmp_path / "folder")


def timms_transform(folder):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def test_a_naflex_export_offers_no_squares_and_no_other_models_tag_or_licence(small_set, tmp_path):
    train(small_set, tmp_path, NAFLEX, SGD, {"DATA.INTERPOLATION": "bilinear"})
    folder, files = export(run := tmp_path / "naflexvit/default", tmp_path / "export"), small_set / "val"
    with pytest.raises(KeyError, match="NaFlex patches"):
        timms_transform(folder)
    assert load(folder).predict(files) == pytest.approx(load(run).predict(files), abs=1e-5)
    for exported, expected in (
        (folder, [None, None]),
        (export("resnet18.a1_in1k", tmp_path / "same"), ["a1_in1k", "apache-2.0"]),
    ):
        described = timm.create_model(f"local-dir:{exported}", pretrained=True).pretrained_cfg
        assert [described.get("tag"), described.get("license")] == expected


def test_a_timm_vit_under_naflex_keeps_its_positions_in_onnx_and_no_local_path(small_set, tmp_path):
    vit = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "vit_tiny_patch16_224", "DATA.NAFLEX.PATCH_SIZE": 16}
    train(small_set, tmp_path, vit, NAFLEX, SGD, {"MODEL.TIMM.ARGS": {"embed_dim": 16, "depth": 1, "num_heads": 2}})
    checkpoint = torch.load(next(tmp_path.glob("*/*/ckpt_best.pth")))
    for name, value in checkpoint["model"].items():
        if "pos_embed" in name or name == "head.weight" or ".attn." in name:
            value.normal_(generator=torch.Generator().manual_seed(0))
    torch.save(checkpoint, tmp_path / "trained.pth")
    images = [
        np.random.default_rng(0).integers(0, 255, (*size, 3), np.uint8) for size in ((20, 400), (90, 60), (64, 64))
    ]
    file = export(tmp_path / "trained.pth", tmp_path / "vit.onnx")
    assert load(file).predict(images) == pytest.approx(load(tmp_path / "trained.pth").predict(images), abs=1e-4)
    assert not re.search(rb"site-packages|\.py\b|" + re.escape(bytes(ROOT)), file.read_bytes())


def test_foreign_weights_beside_our_description_are_not_replaced(small_set, tmp_path):
    train(small_set, tmp_path, SGD)
    folder = export(tmp_path / "naflexvit/default", tmp_path / "export")
    (folder / "model.safetensors").write_bytes(b"someone else's")
    with pytest.raises(SystemExit, match="has been changed since"):
        export(tmp_path / "naflexvit/default", folder)
    assert (folder / "model.safetensors").read_bytes() == b"someone else's"


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: {
            "state_dict": {f"model.{name}": value for name, value in state.items()} | {"loss.w": torch.ones(2)}
        },
        lambda state: {f"net.module._orig_mod.{name}": value for name, value in state.items()},
        lambda state: {
            "model_state_dict": state,
            "ema": {name: value * 0 for name, value in state.items()},
            "epoch": 3,
        },
    ],
)
def test_weights_load_from_under_any_prefix(tmp_path, wrap):
    keys = RESNET | {"MODEL.NUM_CLASSES": 3, "MODEL.PRETRAINED": tmp_path / "last.ckpt"}
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(wrap(state), tmp_path / "last.ckpt")
    assert_same(build_model(tiny_config("", keys)).state_dict(), state)
    torch.save({"student": state, "teacher": state}, tmp_path / "last.ckpt")
    with pytest.raises(ModelError, match="more than once"):
        build_model(tiny_config("", keys))


def test_a_checkpoint_teaches_and_a_store_must_be_the_named_teachers(small_set, tmp_path):
    for seed in (1, 2):
        train(small_set, tmp_path, SGD, {"SEED": seed, "MODEL.NAME": f"teacher{seed}"})
    first, second = (tmp_path / f"teacher{seed}/default/ckpt_best.pth" for seed in (1, 2))
    store = SGD | {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    main(["save-logits", *run_args(small_set, tmp_path / "a", store, {"DISTILL.TEACHER": first})])
    train(small_set, tmp_path / "a", store, {"DISTILL.TEACHER": export(first, tmp_path / "exported")})
    own = metrics(tmp_path / "a", "val")[0]["teacher_acc1"]
    assert own == load(first).evaluate()["acc1"]

    with pytest.raises(SystemExit, match="was saved from other weights") as refusal:
        train(small_set, tmp_path / "b", store, {"DISTILL.TEACHER": second})
    train(small_set, tmp_path / "b", store, dict([shlex.split(str(refusal.value).partition("--opts")[2])]))
    with pytest.raises(SystemExit, match="name: teacher1 in the store, resnet26d"):
        train(small_set, tmp_path / "c", store, {"DISTILL.TEACHER": "timm:resnet26d.bt_in1k"})


def test_a_chosen_crop_that_misses_most_of_each_image_gets_a_warning_whose_advice_ends_it(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    for path in data.rglob("*.jpg"):
        Image.open(path).resize((160, 40)).save(path)
    train(data, tmp_path / "a", SGD, {"TEST.CROP": True})
    advice = re.search(r"keeps only 19% of the typical image.*--opts (.*)", capsys.readouterr().out)[1].split()
    train(data, tmp_path / "b", SGD, dict(zip(advice[::2], advice[1::2], strict=True)))
    assert "crop keeps" not in capsys.readouterr().out
