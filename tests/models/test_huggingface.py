"""Hugging Face models, against transformers' own processor and model."""

import json
import shutil

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from PIL import Image

from helpers.configs import words
from helpers.runs import checkpoint, metrics
from vitkiln.data.labels.class_names import from_label_texts, imagenet_wnids
from vitkiln.main import main
from vitkiln.models.weights.read import read_weights
from vitkiln.utils.errors import ModelError

CLASSES = ["cat", "dog", "ant", "bee"]
SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32,
         "image_size": 32, "patch_size": 8}  # fmt: skip


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    config = transformers.ViTConfig(**SMALL, id2label=dict(enumerate(CLASSES)), initializer_range=0.5)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


@torch.no_grad()
def theirs(auto, name, files):
    inputs = transformers.AutoImageProcessor.from_pretrained(name)
    images = [Image.open(file).convert("RGB") for file in files]
    return auto.from_pretrained(name)(**inputs(images=images, return_tensors="pt"))


def run(command, name, *flags, opts=()):
    main([command, "--cfg", f"transformers:{name}", "--only-cpu", *map(str, flags),
          "--opts", "DATA.NUM_WORKERS", "0", *map(str, opts)])  # fmt: skip


def test_resnet50_scores_photos_as_in_transformers(photos, tmp_path):
    wnids = [folder.name for folder in sorted((photos / "val").iterdir())[::100]]
    for wnid in wnids:
        shutil.copytree(photos / "val" / wnid, tmp_path / "data/val" / wnid)
    run("evaluate", "microsoft/resnet-50", "--data-path", tmp_path / "data", "--output", tmp_path / "out")
    files = sorted(tmp_path.glob("data/val/*/*"))
    logits = theirs(transformers.AutoModelForImageClassification, "microsoft/resnet-50", files).logits
    labels = torch.tensor([imagenet_wnids().index(wnid) for wnid in wnids])
    assert metrics(tmp_path / "out", "val")[0]["loss"] == pytest.approx(
        F.cross_entropy(logits, labels).item(), abs=0.02
    )


def test_dinov2_embeds_as_in_transformers(photos, tmp_path):
    files = sorted(photos.glob("val/*/*"))[::150]
    run("embed", "facebook/dinov2-small", *files, "--to", tmp_path / "features.npz")
    saved = np.load(tmp_path / "features.npz")
    expected = theirs(transformers.AutoModel, "facebook/dinov2-small", files).pooler_output
    assert saved["names"].tolist() == list(map(str, files))
    assert F.cosine_similarity(torch.from_numpy(saved["embeddings"]), expected).min() > 0.995


def test_a_folder_predicts_fine_tunes_at_another_size_and_exports(classifier, small_set, tmp_path, capsys):
    files = sorted(small_set.glob("val/ant/*"))
    run("predict", classifier, *files, "--format", "json", "--top-k", 1)
    expected = theirs(transformers.AutoModelForImageClassification, classifier, files).logits.softmax(1).max(1)
    top = [result["top"][0] for result in json.loads(capsys.readouterr().out)]
    assert [entry["class"] for entry in top] == [CLASSES[label] for label in expected.indices]
    assert [entry["probability"] for entry in top] == pytest.approx(expected.values.tolist(), abs=0.02)

    opts = words({"TRAIN.EPOCHS": 1, "TRAIN.LAYER_LR_DECAY": 0.5, "DATA.IMG_SIZE": 48, "TRAIN.USE_CHECKPOINT": True})
    run("train", classifier, "--data-path", small_set, "--output", tmp_path, "--batch-size", 8, opts=opts)
    log = capsys.readouterr().out
    assert "3 of the data's 3 classes found by name among its 4" in log and "inception" in log
    saved = checkpoint(tmp_path, "ckpt_best.pth")
    assert {group["lr_scale"] for group in saved["optimizer"]["param_groups"]} == {0.125, 0.25, 0.5, 1}
    best = str(next(tmp_path.glob("*/*/ckpt_best.pth")))
    main(["--eval", "--resume", best])
    trained, evaluated = metrics(tmp_path, "val")
    assert evaluated == pytest.approx(trained, abs=1e-5)
    main(["export", "--resume", best, "--to", str(tmp_path / "exported")])
    assert json.loads((tmp_path / "exported/config.json").read_text())["label_names"] == ["ant", "bee", "cat"]


def test_a_model_that_needs_its_own_code_is_refused(classifier, small_set, tmp_path):
    folder = shutil.copytree(classifier, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    described = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    (folder / "config.json").write_text(json.dumps(described))
    with pytest.raises(SystemExit, match="needs code of its own"):
        run("predict", folder, small_set / "val")
    assert not (tmp_path / "ran").exists()


def test_a_transformers_model_under_timms_prefix_gets_advice(classifier):
    with pytest.raises(ModelError, match="name it transformers:"):
        read_weights(f"local-dir:{classifier}")


def test_label_texts_become_wnids_by_their_meaning():
    texts = list(timm.data.ImageNetInfo().label_descriptions())
    texts[0], texts[1] = texts[1], texts[0]
    wnids = imagenet_wnids()
    assert from_label_texts(texts) == [wnids[1], wnids[0], *wnids[2:]]
    assert from_label_texts([texts[5], texts[1]]) == [wnids[5], wnids[0]]
    assert from_label_texts(["tench", "goldfish"]) == ["tench", "goldfish"]
