"""Sizes at which a model would not see all of its input."""

import shutil

import pytest
import transformers

from helpers.configs import RESNET, SWIN
from helpers.runs import metrics, run_args, train
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.utils.errors import ModelError

VIT = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_vit", "TRAIN.EPOCHS": 1}  # Its patches have 16 pixels.


def dinov2(folder, size):
    config = transformers.Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, patch_size=14)
    transformers.Dinov2Model(config).save_pretrained(folder / "dinov2")
    transformers.BitImageProcessor(size={"shortest_edge": size}, crop_size=size).save_pretrained(folder / "dinov2")
    return folder / "dinov2"


@pytest.mark.parametrize(
    ("command", "keys", "message"),
    [
        ("train", VIT | {"DATA.IMG_SIZE": 56}, "DATA.IMG_SIZE gives 56 pixels.* patches of 16 .* 48 or 64"),
        ("probe", VIT | {"DATA.IMG_SIZE": 56}, "the last 8"),
        ("train", VIT | {"TEST.IMG_SIZE": 56}, "TEST.IMG_SIZE gives 56"),
        ("train", RESNET | {"MODEL.TIMM.NAME": "test_convnext", "DATA.IMG_SIZE": 50}, "patches of 4 .* 48 or 52"),
    ],
)
def test_it_is_refused_with_the_nearest_sizes(small_set, tmp_path, command, keys, message):
    with pytest.raises(SystemExit, match=message):
        main([command, *run_args(small_set, tmp_path, keys)])


def test_a_transformers_model_may_have_only_its_published_size(small_set, tmp_path):
    folder, files = dinov2(tmp_path, 48), small_set / "val/ant"
    assert load(folder, {"DATA.NUM_WORKERS": 0}).embed(files).shape == (4, 16)
    with pytest.raises(ModelError, match=r"patches of 14 .* 84 or 98"):
        load(folder, {"DATA.IMG_SIZE": 96})
    (tmp_path / "teacher.yaml").write_text(
        f"MODEL: {{TYPE: transformers, TRANSFORMERS.NAME: {folder}}}\nDATA.IMG_SIZE: 96"
    )
    with pytest.raises(SystemExit, match="patches of 14"):
        train(small_set, tmp_path, {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TARGET": "embedding"})
    keys = {"MODEL.TYPE": "transformers", "MODEL.TRANSFORMERS.NAME": folder, "TRAIN.EPOCHS": 1, "DATA.IMG_SIZE": 56}
    keys["MODEL.TRANSFORMERS.NAME"] = shutil.copytree(folder, tmp_path / "unknown")  # The name tells of no patches.
    with pytest.raises(SystemExit, match=r"TRAIN\.SIZE_SCHEDULE gives 24 pixels"):
        train(small_set, tmp_path, keys, {"TRAIN.SIZE_SCHEDULE": [0.4, 1]})


def test_a_model_that_pads_its_last_patches_takes_any_size(small_set, tmp_path):
    train(small_set, tmp_path, VIT, {"DATA.IMG_SIZE": 56, "MODEL.TIMM.ARGS": "{dynamic_img_pad: true}"})
    assert metrics(tmp_path, "val")[0]["samples"] == 10


def test_a_run_that_exists_keeps_its_size_but_gets_no_other_such_size(small_set, tmp_path, monkeypatch):
    keys = VIT | {"MODEL.TIMM.NAME": "test_convnext", "DATA.IMG_SIZE": 50}
    with monkeypatch.context() as unchecked:
        unchecked.setattr("vitkiln.engine.training.trainer.check_whole_patches", lambda *_, **__: None)
        train(small_set, tmp_path, keys)
    train(small_set, tmp_path, keys, {"TRAIN.EPOCHS": 2})
    train(small_set, tmp_path, keys, flags=["--eval"])
    assert [line["epoch"] for line in metrics(tmp_path, "val")][:2] == [0, 1]
    with pytest.raises(SystemExit, match="gives 70 pixels"):
        train(small_set, tmp_path, keys, flags=["--eval", "--sizes", "64", "70"])


def test_a_size_that_the_model_cannot_take_fails_before_training(small_set, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot take the 64 of TEST\.IMG_SIZE"):
        train(small_set, tmp_path / "vit", SWIN, {"DATA.IMG_SIZE": 32, "TEST.IMG_SIZE": 64})
    train(small_set, tmp_path / "resnet", RESNET, {"TEST.IMG_SIZE": 64, "TRAIN.EPOCHS": 1})
    train(small_set, tmp_path / "resnet", RESNET, flags=["--eval"])
    trained, evaluated = metrics(tmp_path / "resnet", "val")
    assert evaluated == pytest.approx(trained, abs=1e-5)
