"""Students of a teacher's patches, and of several of its outputs at once."""

import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F

from helpers.configs import NAFLEX, RESNET, SWIN, tiny_config
from helpers.images import write_folders
from helpers.processes import launch
from helpers.runs import assert_same, checkpoint, metrics, run_args
from helpers.teachers import TEACHERS_INPUT, Project
from vitkiln.data import DataError, DistillDataset, build_loader
from vitkiln.data.store.patches import FeatureMap
from vitkiln.engine.tasks.features import patch_distances
from vitkiln.main import main
from vitkiln.models.outputs import as_feature_map
from vitkiln.utils.errors import ConfigError

ALL = {"DISTILL.TARGET": ["logits", "embedding", "patches"]}
BUCKETS = {"DATA.ASPECT_BUCKETS": [0.7, 1.4], "AUG.CROP_FOLLOWS_ASPECT": False}


def targets(*names):
    return {"DISTILL.TARGET": list(names)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Runs write into their test's own folder, which they name in full as their `output`."""
    project = Project.create(tmp_path_factory.mktemp("patches"), train=8)
    project.run("save-logits", ALL)
    return project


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


def test_stored_tokens_are_the_teachers_at_those_places_of_the_mixed_view(saved):
    config = tiny_config(saved.data, saved.settings, TEACHERS_INPUT, ALL)
    train, _, loader, _, _ = build_loader(config)
    for batch in loader:
        tokens = saved.model.forward_features(batch.samples)[:, -64:].unflatten(1, (8, 8))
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
    longer = {
        "DISTILL.TEACHER": "none",
        "TRAIN.EPOCHS": 4,
        "DISTILL.REUSE_EPOCHS": True,
        "TEST.FREQ": 4,
        "TRAIN.BASE_LR": 0.5,
    }
    saved.run("train", settings, longer, output=tmp_path / "whole")
    lines = metrics(tmp_path / "whole", "train")
    name = "patches_agreement" if "patches" in settings["DISTILL.TARGET"] else "embedding_agreement"
    assert lines[-1][name] > lines[0][name] + 10
    begun = next(tmp_path.glob("whole/*/*/ckpt_epoch_2.pth"))
    saved.run(f"train --resume {begun}", settings, longer, output=tmp_path / "resumed")
    whole, resumed = (checkpoint(tmp_path / run, "ckpt_epoch_3.pth") for run in ("whole", "resumed"))
    assert_same(*([side["model"], side["task_modules"]] for side in (whole, resumed)))
    assert ("acc1" in metrics(tmp_path / "whole", "val")[0]) == ("DISTILL.HARD_LABEL_WEIGHT" in settings)


def test_the_terms_of_the_loss_have_their_weights_online_and_stored(saved, tmp_path):
    def first(name, *settings):
        saved.run("train", {"TRAIN.EPOCHS": 1, "AUG.MIXUP_MODE": "pair"}, *settings, output=tmp_path / name)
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
    saved.run("train", RESNET, targets("embedding", "patches"), output=tmp_path)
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


def test_check_logits_covers_every_output(saved, tmp_path, monkeypatch):
    printed = saved.run("check-logits", {"DISTILL.CHECK_TOLERANCE": 1e-3}, output=tmp_path)
    assert len(re.findall("epoch 1, (logits|embedding|patches): 24 views", printed)) == 3
    monkeypatch.setattr(
        "vitkiln.models.outputs.as_feature_map", lambda tokens, *rest: as_feature_map(tokens.flip(1), *rest)
    )
    with pytest.raises(SystemExit, match=r"this teacher:\s+epoch 0, patches"):
        saved.run("check-logits", output=tmp_path)


def test_what_is_refused(saved, tmp_path):
    with pytest.raises(SystemExit, match="PATCH_TOKENS: 8 in the store, 4 in this run"):
        saved.run("save-logits", ALL, {"DISTILL.PATCH_TOKENS": 4}, output=tmp_path)
    for settings in (targets("patches", "patches"), ALL | {"DISTILL.LOSS_WEIGHTS": [1, 2]}):
        with pytest.raises(ConfigError, match=r"different ones|one weight for each"):
            tiny_config("unused", settings)
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    saved.run("save-logits --skip-eval", store, targets("embedding", "patches"), output=tmp_path)
    with pytest.raises(DataError, match="TARGET: embedding, patches in the store, logits in this run"):
        build_loader(tiny_config(saved.data, store))
    (tmp_path / "store/projection.safetensors").write_bytes(b"other")
    with pytest.raises(DataError, match="missing or damaged"):
        build_loader(tiny_config(saved.data, store, targets("patches")))
