"""Small random models of the families that differ most: each trains, and exports as its consumer loads it."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from helpers.configs import words
from helpers.regression_data import REGRESSION, write_table
from vitkiln.config import load_config
from vitkiln.data.migrations.files import group_parameters_as_before
from vitkiln.engine import load
from vitkiln.engine.training.optimizer import build_optimizer
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.utils.errors import ModelError

VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 32,
       "patch_size": 8}  # fmt: skip
SWIN = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 6, "image_size": 48, "patch_size": 4}
TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8, "vocab_size": 9}
MODELS = {
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**VIT)),
    "dinov2": lambda: transformers.Dinov2Model(transformers.Dinov2Config(**VIT)),
    "resnet": lambda: transformers.ResNetModel(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    ),
    "mae": lambda: transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT)),
    "clip": lambda: transformers.CLIPForImageClassification(
        transformers.CLIPConfig(text_config=TEXT, vision_config=VIT)
    ),
    "swin": lambda: transformers.SwinForImageClassification(transformers.SwinConfig(**SWIN)),
    "swinv2": lambda: transformers.Swinv2ForImageClassification(transformers.Swinv2Config(**SWIN)),
    "siglip2": lambda: transformers.Siglip2VisionModel(transformers.Siglip2VisionConfig(**VIT)),
}
QUICK = {"ONLY_CPU": True, "DATA.NUM_WORKERS": 0, "DATA.BATCH_SIZE": 24, "DATA.IMG_SIZE": 32, "TRAIN.EPOCHS": 1,
         "TRAIN.WARMUP_EPOCHS": 0, "TRAIN.BASE_LR": 1}  # fmt: skip


def saved(kind, folder):
    torch.manual_seed(0)
    MODELS[kind]().save_pretrained(folder / kind)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder / kind)
    return f"transformers:{folder / kind}"


def trained(kind, data, folder, *settings):
    keys = words(QUICK, {"MODEL.NAME": "model"}, *settings)
    main(["--cfg", saved(kind, folder), "--data-path", str(data), "--output", str(folder), "--opts", *keys])
    return folder / "model/default"


@pytest.mark.parametrize(("kind", "keys"), [("vit", {}), ("resnet", {}), ("dinov2", REGRESSION)])
def test_an_export_is_a_transformers_folder_with_the_same_predictions(small_set, tmp_path, kind, keys):
    data = write_table(tmp_path / "table") if keys else small_set
    run, files, export = trained(kind, data, tmp_path, keys), sorted(data.glob("val/**/*.*g")), tmp_path / "export"
    for _ in range(2 if kind == "vit" else 1):  # The second replaces the first.
        main(["export", "--resume", str(run), "--to", str(export)])
    original = load(run)
    expected = original.predict(files)

    model, report = transformers.AutoModelForImageClassification.from_pretrained(export, output_loading_info=True)
    assert not report["missing_keys"] and list(model.config.id2label.values()) == original.classes
    inputs = transformers.AutoImageProcessor.from_pretrained(export)(
        [Image.open(file) for file in files], return_tensors="pt"
    )
    outputs = model(**inputs).logits.detach()
    assert (outputs if keys else outputs.softmax(1)).numpy() == pytest.approx(expected, abs=0.02)
    for predictor in (load(export), load(export, cfg=run / "config.yaml"), load(f"transformers:{export}")):
        assert predictor.predict(files) == pytest.approx(expected, abs=1e-3)
    assert str(tmp_path) not in (export / "config.json").read_text()


def test_a_model_that_transformers_cannot_rebuild_does_not_load_there_as_another(small_set, tmp_path, capsys):
    run = trained("mae", small_set, tmp_path)
    main(["export", "--resume", str(run), "--to", str(tmp_path / "export")])
    assert "cannot load this folder" in capsys.readouterr().err
    with pytest.raises(ValueError, match="vitkiln"):
        transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "export")
    assert np.isfinite(load(tmp_path / "export", cfg=run / "config.yaml").predict(small_set / "val")).all()


def test_other_sizes_work_or_are_refused_with_the_models_own(small_set, tmp_path):
    assert load(saved("clip", tmp_path), {"DATA.IMG_SIZE": 48}).predict(small_set / "val/ant").shape == (4, 2)
    with pytest.raises(ModelError, match=r"add --opts DATA\.IMG_SIZE 48"):
        load(saved("swin", tmp_path))
    with pytest.raises(ModelError, match="SigLIP 2 NaFlex"):
        load(saved("siglip2", tmp_path))


@pytest.mark.parametrize("kind", ["swin", "swinv2"])
def test_swin_decays_by_block_and_spares_its_position_tables(tmp_path, kind):
    keys = {"DATA.IMG_SIZE": 48, "TRAIN.LAYER_LR_DECAY": 0.5, "DATA.MEAN_AND_STD_TYPE": "inception"}
    config = load_config(saved(kind, tmp_path), words(keys))

    def groups(checkpoint):
        group_parameters_as_before(checkpoint, model := build_model(config))
        name_of = {parameter: name for name, parameter in model.named_parameters()}
        found = build_optimizer(config, model).param_groups
        return {name_of[parameter]: group for group in found for parameter in group["params"]}

    now, released = groups({"parameter_names": []}), groups({})
    blocks = [f"layers.{stage}.blocks.{block}." for stage in (0, 1) for block in (0, 1)]
    scales = [{group["lr_scale"] for name, group in now.items() if block in name} for block in blocks]
    assert scales == [{1 / 16}, {1 / 8}, {1 / 4}, {1 / 2}]
    spared = [name for name in now if "logit_scale" in name or "bias_table" in name]
    assert spared and not any(now[name]["weight_decay"] for name in spared)
    assert all(released[name]["weight_decay"] for name in spared)
    assert len({group["lr_scale"] for group in released.values()}) == 4


def test_one_logit_gets_a_sigmoid(small_set, tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, id2label={0: "spam"}))
    model.classifier.weight.data.zero_(), model.classifier.bias.data.fill_(-1)
    name = saved("vit", tmp_path)
    model.save_pretrained(tmp_path / "vit")
    main(["predict", "--cfg", name, str(small_set / "val/ant"), "--to", str(tmp_path / "out.json")])
    assert json.loads((tmp_path / "out.json").read_text())[0]["top"][0]["probability"] == pytest.approx(0.268941)
