"""Small random models in timm's and transformers' formats, against the outputs of those libraries."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from helpers.configs import tiny_config, words
from helpers.images import picture
from helpers.runs import assert_same, train
from vitkiln.config import load_config
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.models.published import describe_processor
from vitkiln.utils.errors import ModelError

CLASSES = ["cat", "ant", "bee"]
CPU = {"ONLY_CPU": True, "DATA.NUM_WORKERS": 0}
VIT = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32, "image_size": 32,
       "patch_size": 8, "initializer_range": 0.2}  # fmt: skip
INPUT = {"input_size": [3, 64, 64], "interpolation": "bilinear", "crop_pct": 1.0, "mean": [0.3] * 3, "std": [0.4] * 3}
IMAGES = [Image.fromarray(picture(seed, 64, 64)) for seed in range(4)]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@torch.no_grad()
def by_transformers(folder):
    inputs = transformers.AutoImageProcessor.from_pretrained(folder)(images=IMAGES, return_tensors="pt")
    return transformers.AutoModelForImageClassification.from_pretrained(folder)(**inputs).logits


@torch.no_grad()
def by_timm(folder):
    model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return model(torch.stack(list(map(transform, IMAGES))))


def assert_predicts(predictor, logits):
    assert predictor.classes == CLASSES
    assert np.log(predictor.predict(IMAGES)) == pytest.approx(logits.log_softmax(1).numpy(), abs=0.03)


def save_vit(folder, processor=None, **options):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, **options))
    model.save_pretrained(folder)
    (processor or transformers.ViTImageProcessor(size={"height": 32, "width": 32})).save_pretrained(folder)
    return folder


def save_timm(folder, described, file="model.safetensors"):
    model = timm.create_model("test_resnet", num_classes=3)
    model.fc.weight.data *= 30
    folder.mkdir()
    (save_file if file.endswith("tensors") else torch.save)(model.state_dict(), folder / file)
    (folder / "config.json").write_text(json.dumps({"architecture": "test_resnet", "num_classes": 3} | described))
    return folder


def probe(cfg, data, output, *flags):
    main(
        list(map(str, ["probe", "--cfg", cfg, "--data-path", data, "--output", output, *flags, "--opts", *words(CPU)]))
    )


@pytest.mark.parametrize(
    ("described", "file"),
    [
        (INPUT | {"labels": CLASSES}, "pytorch_model.bin"),
        ({"pretrained_cfg": INPUT, "label_names": dict(enumerate(CLASSES))}, "model.safetensors"),
    ],
    ids=["flat", "nested"],
)
def test_a_timm_folder_under_any_of_its_names(tmp_path, described, file):
    folder = save_timm(tmp_path / "model", described, file)
    expected = by_timm(folder)
    for name in (folder, f"timm:local-dir:{folder}", f"transformers:{folder}"):
        assert_predicts(load(name, CPU), expected)


def test_a_timm_model_that_transformers_has_saved(small_set, tmp_path):
    folder = save_timm(tmp_path / "timm", {"pretrained_cfg": INPUT, "label_names": CLASSES})
    transformers.AutoModelForImageClassification.from_pretrained(folder).save_pretrained(tmp_path / "wrapped")
    for name in (tmp_path / "wrapped", f"transformers:{tmp_path / 'wrapped'}"):
        assert_predicts(load(name, CPU), by_transformers(tmp_path / "wrapped"))
    probe(name, small_set, tmp_path / "out")
    assert load(next(tmp_path.glob("out/*/*")), CPU).embed(IMAGES) == pytest.approx(
        load(folder, CPU).embed(IMAGES), abs=1e-5
    )


def test_a_transformers_folder_with_ids_from_one_with_and_without_a_config(tmp_path):
    folder = save_vit(tmp_path / "model", id2label=dict(enumerate(CLASSES, 1)))
    (tmp_path / "own.yaml").write_text(f"MODEL: {{TYPE: transformers, TRANSFORMERS: {{NAME: {folder}}}}}")
    for predictor in (load(folder, CPU), load(folder, CPU, cfg=tmp_path / "own.yaml")):
        assert_predicts(predictor, by_transformers(folder))
    with pytest.raises(ModelError, match="id2label have gaps"):
        load(save_vit(tmp_path / "gaps", id2label={0: "a", 2: "b"}), CPU)


@pytest.mark.parametrize("outputs", [1, 2])
def test_a_regression_model_gives_its_values_also_after_an_export(tmp_path, outputs):
    folder = save_vit(tmp_path / "model", num_labels=outputs, problem_type="regression")
    main(["export", "--resume", str(folder), "--to", str(tmp_path / "export")])
    for name in (folder, tmp_path / "export"):
        assert load(name, CPU).predict(IMAGES) == pytest.approx(by_transformers(folder).numpy(), abs=0.03)


PROCESSORS = {
    "bgr": lambda: transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=32),
    "normalised twice": lambda: transformers.EfficientNetImageProcessor(size={"height": 32, "width": 32}),
    "levit": lambda: transformers.LevitImageProcessor(size={"shortest_edge": 32}, crop_size=32),
}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_a_processors_own_ways_are_repeated_also_by_exports(tmp_path, kind):
    folder = save_vit(tmp_path / "model", PROCESSORS[kind](), id2label=dict(enumerate(CLASSES)))
    expected = by_transformers(folder)
    assert_predicts(load(folder, CPU), expected)
    for export in ("export", "model.onnx") if kind == "bgr" else ("export",):
        main(["export", "--resume", str(folder), "--to", str(tmp_path / export)])
        assert_predicts(load(tmp_path / export, CPU), expected)
    assert_same(by_transformers(tmp_path / "export"), expected, rtol=0, atol=0.03)


def test_a_folder_whose_processor_has_changed_is_described_anew(tmp_path):
    for size in (32, 48):
        transformers.ViTImageProcessor(size={"height": size, "width": size}).save_pretrained(tmp_path)
        assert describe_processor(str(tmp_path))["input_size"] == (3, size, size)


def test_a_model_for_bgr_is_fine_tuned_on_the_right_colours(tmp_path):
    folder = save_vit(tmp_path / "model", PROCESSORS["bgr"](), id2label=dict(enumerate(CLASSES)))
    keys = {"MODEL.TYPE": "transformers", "MODEL.TRANSFORMERS.NAME": folder, "MODEL.NUM_CLASSES": 3}
    theirs, images = transformers.ViTForImageClassification.from_pretrained(folder), torch.rand(2, 3, 32, 32)
    torch.save(theirs.state_dict(), tmp_path / "bare.pth")
    (tmp_path / "classes.txt").write_text("\n".join(CLASSES))
    bare = {"MODEL.PRETRAINED": tmp_path / "bare.pth", "MODEL.CLASS_LIST": tmp_path / "classes.txt"}
    for source in ({}, {"MODEL.PRETRAINED": folder}, bare):
        model = build_model(tiny_config("", keys, source, {"DATA.MEAN": 0, "DATA.STD": 1}), CLASSES).eval()
        assert_same(model(images), theirs(images.flip(1)).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("cause", ["DonutImageProcessor does more", "takes 64x32 pixels"])
def test_preprocessing_that_cannot_be_repeated_allows_only_fine_tuning(small_set, tmp_path, cause):
    if "Donut" in cause:
        folder = save_vit(tmp_path / "model", transformers.DonutImageProcessor(size={"height": 32, "width": 32}))
        name = f"transformers:{folder}"
    else:
        folder = save_timm(tmp_path / "model", {"pretrained_cfg": INPUT | {"input_size": [3, 64, 32]}})
        name = f"timm:local-dir:{folder}"
    with pytest.raises(ModelError, match=cause):
        load(folder, CPU)
    with pytest.raises(SystemExit, match=cause):
        probe(name, small_set, tmp_path / "out")
    with pytest.raises(SystemExit, match=cause):
        train(small_set, tmp_path / "out", {"DISTILL.TEACHER": name, "DISTILL.TARGET": "embedding"})
    keys = words(CPU, {"DATA.IMG_SIZE": 32, "DATA.BATCH_SIZE": 48, "TRAIN.EPOCHS": 1})
    main(["--cfg", name, "--data-path", str(small_set), "--output", str(tmp_path / "tuned"), "--opts", *keys])
    assert load(next(tmp_path.glob("tuned/*/*")), CPU).classes == sorted(CLASSES)


def test_a_bare_state_dict_has_the_preprocessing_of_the_model_that_the_config_names(tmp_path):
    folder = save_timm(tmp_path / "model", {"pretrained_cfg": INPUT}, "pytorch_model.bin")
    predictor = load(folder / "pytorch_model.bin", CPU | {"MODEL.NUM_CLASSES": 3}, cfg=f"timm:local-dir:{folder}")
    assert predictor.predict(IMAGES) == pytest.approx(by_timm(folder).softmax(1).numpy(), abs=0.01)


def dinov2(state):
    registers, positions = state.pop("reg_token"), torch.randn(1, 17, 16)
    return state | {"register_tokens": registers, "pos_embed": positions, "mask_token": torch.zeros(1, 16)}


def deit3(state):
    return {name.replace("ls1.gamma", "gamma_1").replace("ls2.gamma", "gamma_2"): state[name] for name in state}


@pytest.mark.parametrize(
    ("name", "as_original"), [("vit_small_patch14_reg4_dinov2", dinov2), ("deit3_small_patch16_224", deit3)]
)
def test_the_authors_own_files_are_converted_as_in_timm(tmp_path, name, as_original):
    sizes = {"patch_size": 8, "embed_dim": 16, "depth": 1, "num_heads": 2}
    state = timm.create_model(name, num_classes=0, img_size=32, **sizes).state_dict()
    torch.save(as_original({name: torch.randn_like(value) for name, value in state.items()}), tmp_path / "own.pth")
    overlay = {"file": str(tmp_path / "own.pth"), "input_size": (3, 32, 32), "num_classes": 0}
    theirs = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, img_size=32, **sizes).state_dict()

    config = {"MODEL": {"TYPE": "timm", "TIMM": {"NAME": name, "ARGS": sizes}}, "DATA.IMG_SIZE": 32}
    (tmp_path / "model.yaml").write_text(json.dumps(config))
    assert_same(load(tmp_path / "own.pth", CPU, cfg=tmp_path / "model.yaml").model.state_dict(), theirs)
    tuned = build_model(load_config(tmp_path / "model.yaml", ["MODEL.PRETRAINED", tmp_path / "own.pth"])).state_dict()
    assert_same({name: tuned[name] for name in theirs}, dict(theirs))


def test_a_frozen_backbone_may_not_keep_a_random_tensor(small_set, tmp_path):
    folder = save_timm(tmp_path / "model", {"pretrained_cfg": INPUT})
    state = timm.create_model("test_resnet", num_classes=3).state_dict()
    del state["layer2.0.conv1.weight"]
    save_file(state, folder / "model.safetensors")
    for flags in ([], ["--pretrained", folder]):
        with pytest.raises(SystemExit, match=r"layer2\.0\.conv1\.weight"):
            probe(f"timm:local-dir:{folder}", small_set, tmp_path / "out", *flags)
