"""Patch features: where each model's tokens lie, their compression, and students of several outputs."""

import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from sklearn.decomposition import PCA

from helpers.configs import NAFLEX, RESNET, SWIN, tiny_config
from helpers.images import write_folders
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args
from helpers.teachers import TEACHER, write_teacher
from vitkiln.data import DataError, DistillDataset, build_loader
from vitkiln.data.store.patches import FeatureMap, PatchFormat, Projection
from vitkiln.engine.tasks.features import patch_distances
from vitkiln.main import main
from vitkiln.models.huggingface import HuggingFaceModel
from vitkiln.models.outputs import as_feature_map, outputs_of, read_at
from vitkiln.utils.errors import ConfigError, ModelError

ALL = {"DISTILL.TARGET": ["logits", "embedding", "patches"]}
AS_TEACHER = {name: value for name, value in TEACHER.items() if name.startswith("DATA.")}
BUCKETS = {"DATA.ASPECT_BUCKETS": [0.7, 1.4], "AUG.CROP_FOLLOWS_ASPECT": False}
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}


def targets(*names):
    return {"DISTILL.TARGET": list(names)}


class Saved:
    def __init__(self, folder):
        self.folder, self.data = folder, write_folders(folder / "data", train=8)
        self.teacher = write_teacher(folder, ["ant", "bee", "cat"])
        self.settings = {"DISTILL.TEACHER": folder / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": folder / "store"}
        self.run("save-logits", folder / "out", ALL)

    def run(self, command, output, *settings):
        main([*command.split(), *run_args(self.data, output, self.settings, *settings)])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return Saved(tmp_path_factory.mktemp("patches"))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_resnet", {}),
        ("test_vit", {"img_size": (64, 96), "reg_tokens": 3}),
        ("deit_tiny_distilled_patch16_224", {"img_size": (64, 96), "depth": 1}),
        ("swin_tiny_patch4_window7_224", {"img_size": (64, 96), "embed_dim": 12, "depths": (1, 1, 1, 1)}),
    ],
)
def test_patches_are_timms_last_feature_map(name, arguments):
    model, images = timm.create_model(name, num_classes=3, **arguments).eval(), torch.randn(2, 3, 64, 96)
    outputs = outputs_of(model, images, ["logits", "embedding", "patches"], 3)
    (expected,) = model.forward_intermediates(images, 1, norm=True, intermediates_only=True)
    rows, columns = expected.shape[2:]
    assert_same(outputs["patches"].tokens, expected.flatten(2).mT)
    assert_same(outputs["logits"], model(images))
    assert outputs["patches"].places[1, columns + 1].tolist() == pytest.approx([1.5 / rows, 1.5 / columns])
    assert "forward_features" not in vars(model)


@pytest.mark.parametrize(
    ("kind", "arguments", "side", "stride"),
    [
        ("Dinov2WithRegistersModel", SMALL | {"patch_size": 14, "image_size": 56}, 4, 14),  # 8 pixels are left over.
        ("ViTForImageClassification", SMALL | {"patch_size": 16, "image_size": 64}, 4, 16),
        ("DINOv3ViTModel", SMALL | {"patch_size": 16, "image_size": 64, "num_register_tokens": 4}, 4, 16),
        ("CLIPVisionModel", SMALL | {"patch_size": 16, "image_size": 64}, 4, 16),
        ("SwinModel", {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 1], "image_size": 64}, 8, 8),
        ("ResNetForImageClassification", {"hidden_sizes": [8, 16], "depths": [1, 1], "embedding_size": 8}, 8, 8),
    ],
)
def test_patches_of_transformers_models(kind, arguments, side, stride):
    made = getattr(transformers, kind)
    model = HuggingFaceModel(made(made.config_class(**arguments)), "Classification" in kind, 64).eval()
    features = outputs_of(model, torch.randn(1, 3, 64, 64), ["patches"], model.num_classes)["patches"]
    assert features.tokens.shape == (1, side * side, 16)
    assert features.places[0, -1].tolist() == pytest.approx([(side - 0.5) * stride / 64] * 2)


def test_a_model_that_returns_only_its_class_token_is_refused():
    with pytest.raises(ModelError, match="no patch features"):
        outputs_of(timm.create_model("pit_ti_224", img_size=64), torch.randn(1, 3, 64, 64), ["patches"], 1000)


def test_a_model_that_drops_tokens_by_itself_is_refused():
    """The quarter that is left would pass for a coarser grid."""
    model = timm.create_model("test_vit", img_size=64, patch_drop_rate=0.75)
    with pytest.raises(ModelError, match="patch_drop_rate"):
        outputs_of(model, torch.randn(1, 3, 64, 64), ["patches"], 1000)


@pytest.mark.parametrize(("name", "last"), [("test_convnext", 2.5 * 32 / 120), ("test_resnet", 3.5 / 4)])
def test_places_allow_for_the_pixels_that_a_stride_leaves_over(name, last):
    features = outputs_of(timm.create_model(name).eval(), torch.randn(1, 3, 120, 120), ["patches"], 1000)["patches"]
    assert features.places[0, -1].tolist() == pytest.approx([last, last])


def test_maes_shuffled_patches_are_put_back():
    network = transformers.ViTMAEModel(transformers.ViTMAEConfig(**SMALL, image_size=64, mask_ratio=0.0)).eval()
    images = torch.randn(2, 3, 64, 64)
    tokens = outputs_of(HuggingFaceModel(network, False, 64), images, ["patches"], 0)["patches"].tokens
    unshuffled = network(images, noise=torch.arange(16.0).expand(2, -1))[0][:, 1:]
    assert_same(tokens, unshuffled, rtol=0, atol=1e-5)


def test_reading_a_map_is_grid_sample():
    maps, places = torch.randn(2, 5, 3, 4), torch.rand(2, 50, 2)
    read, is_on = read_at(as_feature_map(maps, torch.empty(2, 3, 12, 16), None), places)
    expected = F.grid_sample(maps, (2 * places - 1).flip(2)[:, None], padding_mode="border", align_corners=False)
    assert_same(read, expected[:, :, 0].mT, rtol=0, atol=1e-5)
    assert is_on.all()


def test_the_loss_by_hand_with_dropped_and_padded_tokens():
    """Of a grid of 2 by 2, the student has the diagonal. Its padding lies at the first cell, and must not count."""
    samples = {
        "patch_coord": torch.tensor([[[0, 0], [1, 1], [0, 0]]]),
        "patch_valid": torch.tensor([[True, True, False]]),
    }
    student = as_feature_map(torch.tensor([[[9.0, 9], [1, 0], [0, 1], [-50, 7]]]), samples, None)
    places = torch.tensor([[[0.25, 0.25], [0.25, 0.75], [0.75, 0.75]]])
    teacher = FeatureMap(torch.tensor([[[2.0, 0], [-1, -1], [1, 1]]]), places)
    assert patch_distances(student, torch.nn.Identity(), teacher).item() == pytest.approx((0 + 1 - 0.5**0.5) / 2)


def test_the_compression_is_pca_with_a_quantiser_close_to_the_best():
    torch.manual_seed(0)
    tokens = F.normalize(torch.randn(4000, 40) * torch.logspace(0, -1.5, 40) + 1, dim=1)
    projection = Projection.fit(tokens, 9)
    exact = PCA(9).fit(tokens).explained_variance_ratio_.sum()
    # The best 16 levels for a normal distribution lose 0.95% of its variance.
    assert projection.measure(tokens)["variance kept"] == pytest.approx(exact * (1 - 0.0095), abs=0.004)
    format, features = (
        PatchFormat(6, projection),
        as_feature_map(tokens[:8].T.reshape(1, 40, 2, 4), torch.empty(1, 3, 2, 4), None),
    )
    records = format.encode(features, 0, np.arange(1), 0)
    assert records.itemsize == 6 * (5 + 2) + 4
    sent = format.decode(records)
    restored = format.expand(type(sent)(*map(torch.from_numpy, sent)))
    assert len(restored.places[0].unique(dim=0)) == 6
    assert F.cosine_similarity(restored.tokens, read_at(features, restored.places)[0], dim=2).min() > 0.95


def test_stored_tokens_are_the_teachers_at_those_places_of_the_mixed_view(saved):
    config = tiny_config(saved.data, saved.settings, AS_TEACHER, ALL)
    train, _, loader, _, _ = build_loader(config)
    for batch in loader:
        tokens = saved.teacher.forward_features(batch.samples)[:, -64:].unflatten(1, (8, 8))
        rows, columns = (8 * batch.teacher_patches.places).long().unbind(2)
        expected = tokens[torch.arange(8)[:, None], rows, columns]
        assert F.cosine_similarity(batch.teacher_patches.tokens, expected, dim=2).mean() > 0.99
        assert F.cosine_similarity(batch.teacher_patches.tokens, expected.roll(1, 1), dim=2).mean() < 0.8
    assert_same(DistillDataset(train, config)[23][2]["patches"]["tokens"], batch.teacher_patches.tokens[-1])


@pytest.mark.parametrize(
    "settings",
    [
        RESNET | targets("patches", "embedding"),
        SWIN | targets("patches"),
        NAFLEX | ALL | {"DATA.NAFLEX.TOKEN_DROP": 0.4, "DISTILL.HARD_LABEL_WEIGHT": 0.2},
        RESNET | targets("embedding") | {"DISTILL.HARD_LABEL_WEIGHT": 0.5, **BUCKETS},
    ],
)
def test_any_student_learns_any_of_the_outputs_and_resumes(saved, tmp_path, settings):
    longer = {"TRAIN.EPOCHS": 4, "DISTILL.REUSE_EPOCHS": True, "TEST.FREQ": 4, "TRAIN.BASE_LR": 0.5}
    saved.run("train", tmp_path / "whole", settings, longer)
    lines = metrics(tmp_path / "whole", "train")
    name = "patches_agreement" if "patches" in settings["DISTILL.TARGET"] else "embedding_agreement"
    assert lines[-1][name] > lines[0][name] + 10
    begun = next(tmp_path.glob("whole/*/*/ckpt_epoch_2.pth"))
    saved.run(f"train --resume {begun}", tmp_path / "resumed", settings, longer)
    whole, resumed = (checkpoint(tmp_path / run, "ckpt_epoch_3.pth") for run in ("whole", "resumed"))
    assert_same(*([side["model"], side["task_modules"]] for side in (whole, resumed)))
    assert ("acc1" in metrics(tmp_path / "whole", "val")[0]) == ("DISTILL.HARD_LABEL_WEIGHT" in settings)


def test_the_terms_of_the_loss_have_their_weights_online_and_stored(saved, tmp_path):
    def first(name, *settings):
        saved.run("train", tmp_path / name, {"TRAIN.EPOCHS": 1, "AUG.MIXUP_MODE": "pair"}, *settings)
        return metrics(tmp_path / name, "train")[0]

    online = {"DISTILL.TEACHER_LOGITS_PATH": "none"}
    labels, divergence = first("a", {"DISTILL.HARD_LABEL_WEIGHT": 1})["loss"], first("b")["loss"]
    weighted = {"DISTILL.LOSS_WEIGHTS": [2, 3, 5], "DISTILL.HARD_LABEL_WEIGHT": 0.25}
    lines = [
        first(name, targets("patches", "logits", "embedding"), weighted, feed)
        for name, feed in {"c": {}, "d": online}.items()
    ]
    for line in lines:
        patches, embedding = (1 - line[f"{name}_agreement"] / 100 for name in ("patches", "embedding"))
        expected = 0.25 * labels + 0.75 * (2 * patches + 3 * divergence + 5 * embedding)
        assert line["loss"] == pytest.approx(expected, abs=0.01)
    assert lines[0]["patches_agreement"] == pytest.approx(lines[1]["patches_agreement"], abs=4)
    line = first("e", targets("embedding"), {"DISTILL.HARD_LABEL_WEIGHT": 0.25})
    assert line["loss"] == pytest.approx(0.25 * labels + 0.75 * (1 - line["embedding_agreement"] / 100), abs=1e-4)


def test_the_export_is_a_plain_backbone_whose_maps_embed_writes(saved, tmp_path):
    saved.run("train", tmp_path, RESNET, targets("embedding", "patches"))
    weights = str(next(tmp_path.glob("*/*/ckpt_best.pth")))
    main(["export", "--resume", weights, "--to", str(tmp_path / "export")])
    main(["embed", "--resume", weights, str(saved.data / "val"), "--patches", "--to", str(tmp_path / "maps.npz")])
    backbone = timm.create_model(f"local-dir:{tmp_path / 'export'}", pretrained=True, features_only=True).eval()
    (batch,) = build_loader(tiny_config(saved.data, RESNET))[3]
    expected = backbone(batch.samples)[-1].permute(0, 2, 3, 1).detach().numpy()
    np.testing.assert_allclose(np.load(tmp_path / "maps.npz")["patches"], expected, atol=1e-4)


def test_patches_alone_on_two_ranks_without_labels(saved, tmp_path):
    data = write_folders(tmp_path / "data", train=8, val=0)
    own = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store", "DISTILL.SAVE_MISSING": True, "DATA.UNLABELLED": True}
    args = run_args(data, tmp_path / "out", saved.settings, own, targets("patches"), NAFLEX)
    assert re.search(r"84 bytes a view.*keep 9\d\.\d% of the variance", launch("--batch-size", 4, *args, ranks=2))
    trained = max(line["agreement"] for line in metrics(tmp_path / "out", "val"))
    main(["--eval", *args])
    assert metrics(tmp_path / "out", "val")[-1]["agreement"] == pytest.approx(trained, abs=1e-3)
    main(["embed", str(data), "--patches", "--to", str(tmp_path / "maps.npz"), *args[:2], *args[4:]])
    assert np.load(tmp_path / "maps.npz")["patches"].shape == (24, 6, 6, 16)


def test_check_logits_covers_every_output(saved, tmp_path, capsys, monkeypatch):
    saved.run("check-logits", tmp_path, {"DISTILL.CHECK_TOLERANCE": 1e-3})
    assert len(re.findall("epoch 1, (logits|embedding|patches): 24 views", capsys.readouterr().out)) == 3
    monkeypatch.setattr(
        "vitkiln.models.outputs.as_feature_map", lambda tokens, *rest: as_feature_map(tokens.flip(1), *rest)
    )
    with pytest.raises(SystemExit, match=r"this teacher:\s+epoch 0, patches"):
        saved.run("check-logits", tmp_path)


def test_what_is_refused(saved, tmp_path):
    with pytest.raises(SystemExit, match="PATCH_TOKENS: 8 in the store, 4 in this run"):
        saved.run("save-logits", tmp_path, ALL, {"DISTILL.PATCH_TOKENS": 4})
    for settings in (targets("patches", "patches"), ALL | {"DISTILL.LOSS_WEIGHTS": [1, 2]}):
        with pytest.raises(ConfigError, match=r"different ones|one weight for each"):
            tiny_config("unused", settings)
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    saved.run("save-logits --skip-eval", tmp_path, store, targets("embedding", "patches"))
    with pytest.raises(DataError, match="TARGET: embedding, patches in the store, logits in this run"):
        build_loader(tiny_config(saved.data, store))
    (tmp_path / "store/projection.safetensors").write_bytes(b"other")
    with pytest.raises(DataError, match="missing or damaged"):
        build_loader(tiny_config(saved.data, store, targets("patches")))
