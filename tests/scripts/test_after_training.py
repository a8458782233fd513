import csv
import io
import json
import shutil

import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from PIL import Image

from helpers.configs import NAFLEX, SWIN, TINY_VIT, tiny_config, words
from helpers.images import write_folders
from helpers.runs import metrics, run_args
from vitkiln.data import build_loader
from vitkiln.main import main
from vitkiln.models.example import example_samples


def predictions(capsys, *args):
    capsys.readouterr()
    main(["predict", *map(str, args)])
    return capsys.readouterr().out


def table(path):
    return list(csv.DictReader(io.StringIO(path.read_text())))


def test_a_fine_tuned_resnet18_predicts_and_exports_as_it_evaluates(photos, tmp_path, capsys):
    for name, folder in zip(("fish", "shark", "ray"), sorted((photos / "val").iterdir()), strict=False):
        photo = Image.open(next(folder.iterdir())).convert("RGB")
        for split, angles in (("train", range(-12, 12, 3)), ("val", (20, 90))):
            (tmp_path / "data" / split / name).mkdir(parents=True)
            for angle in angles:
                photo.rotate(angle).save(tmp_path / "data" / split / name / f"{angle}.jpg")
    settings = {"TRAIN.EPOCHS": 3, "DATA.IMG_SIZE": 96, "DATA.NUM_WORKERS": 0, "ONLY_CPU": True, "TRAIN.BASE_LR": 0.1}
    settings["TRAIN.HEAD_LR_SCALE"] = 1  # That rate is already twelve times the recipe's.
    main(["--cfg", "finetune.yaml", "--data-path", str(tmp_path / "data"), "--output", str(tmp_path / "out"),
          "--batch-size", "8", "--pretrained", "resnet18.a1_in1k", "--opts", *words(settings)])  # fmt: skip
    moved = str(shutil.copy(next(tmp_path.glob("out/*/*/ckpt_epoch_2.pth")), tmp_path / "model.pth"))
    main(["--eval", "--resume", moved, "--output", str(tmp_path / "eval")])
    (line,) = metrics(tmp_path / "eval", "val")
    assert line["acc1"] > 80

    results = json.loads(predictions(capsys, "--resume", moved, tmp_path / "data/val", "--format", "json"))
    classes = ["fish", "ray", "shark"]
    labels = torch.tensor([classes.index(result["file"].split("/")[-2]) for result in results])
    shares = [{each["class"]: each["probability"] for each in result["top"]} for result in results]
    outputs = [torch.tensor([[own[name] for name in classes] for own in shares]).log()]

    main(["export", "--resume", moved, "--to", str(tmp_path / "timm")])
    main(["export", "--resume", moved, "--to", str(tmp_path / "model.onnx")])
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    assert model.pretrained_cfg["label_names"] == classes
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = torch.stack([transform(Image.open(result["file"])) for result in results])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs += [model(images), torch.from_numpy(session.run(None, {"images": images.numpy()})[0])]
    # At so small a size we decode these photos at half scale, and timm's transform does not.
    for logits, tolerance in zip(outputs, (1e-4, 0.02, 0.02), strict=True):
        assert F.cross_entropy(logits, labels).item() == pytest.approx(line["loss"], abs=tolerance)
        assert 100 * (logits.argmax(1) == labels).float().mean().item() == pytest.approx(line["acc1"])


def test_an_export_is_checked_on_input_no_rougher_than_photos(photos, small_set):
    def roughness(images):
        return images.diff().abs().mean().item()

    transform = timm.data.create_transform(96)
    of_photos = [roughness(transform(Image.open(file).convert("RGB"))) for file in sorted(photos.glob("val/*/*"))[::10]]
    assert min(of_photos) < roughness(example_samples(tiny_config(small_set), 3)) < max(of_photos)


@pytest.mark.parametrize(
    ("settings", "target"),
    [
        (TINY_VIT, "timm"),
        (SWIN, "timm"),
        ({**NAFLEX, "DATA.IN_CHANS": 1}, "timm"),
        (NAFLEX, "model.onnx"),
        (TINY_VIT, "model.onnx"),
    ],
)
def test_our_own_model_types_export(small_set, tmp_path, settings, target):
    main(run_args(small_set, tmp_path / "out", settings, {"TRAIN.EPOCHS": 1, "TRAIN.EMA_DECAY": 0.5}))
    main(
        [
            "export",
            "--ema",
            "--resume",
            str(next(tmp_path.glob("out/*/*/ckpt_best.pth"))),
            "--to",
            str(tmp_path / target),
        ]
    )
    ((samples, labels),) = build_loader(tiny_config(small_set, settings, {"DATA.BATCH_SIZE": 10}))[3]
    if target == "timm":
        logits = timm.create_model(f"local-dir:{tmp_path / target}", pretrained=True).eval()(samples)
    else:
        feed = {
            name: value.numpy()
            for name, value in (samples if isinstance(samples, dict) else {"images": samples}).items()
        }
        logits = torch.from_numpy(onnxruntime.InferenceSession(tmp_path / target).run(None, feed)[0])
    assert F.cross_entropy(logits, labels).item() == pytest.approx(
        metrics(tmp_path / "out", "val")[0]["ema_loss"], abs=1e-5
    )


def test_predict_formats_and_mistakes(tmp_path, capsys):
    root = write_folders(tmp_path / "data", classes=("=SUM(1)", "b, c"))
    main(run_args(root, tmp_path / "out", {"TRAIN.EPOCHS": 1}))
    resume, file = ["--resume", next(tmp_path.glob("out/*/*/ckpt_best.pth"))], next(root.glob("val/*/*"))
    header, row = predictions(capsys, file, *resume, "--top-k", 1).splitlines()
    assert (header.split(), row.startswith(str(file))) == (["file", "rank", "class", "name", "probability"], True)
    predictions(capsys, *resume, file, "--to", tmp_path / "top.csv")
    rows = table(tmp_path / "top.csv")
    assert {row["class"] for row in rows} == {"'=SUM(1)", "b, c"}
    assert sum(float(row["probability"]) for row in rows) == pytest.approx(1, abs=1e-5)
    for args, message in (
        ([tmp_path / "gone.jpg"], "There is no"),
        ([tmp_path / "out"], "holds no images"),
        ([file, "--ema"], "no EMA"),
    ):
        with pytest.raises(SystemExit, match=message):
            predictions(capsys, *resume, *args)


def test_a_checkpoints_holdout_does_not_carry_over_to_other_data(small_set, tmp_path):
    main(run_args(small_set / "train", tmp_path / "out", {"TRAIN.EPOCHS": 1, "DATA.VAL_HOLDOUT": 0.4}))
    for data in ([], ["--data-path", str(small_set)]):
        main(["--eval", "--resume", str(next(tmp_path.glob("out/*/*/ckpt_best.pth"))), *data])
    assert [line["samples"] for line in metrics(tmp_path / "out", "val")] == [23, 23, 10]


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
