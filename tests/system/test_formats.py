"""Files of each format version, from synthetic images. Every release must open them; never write them again."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image

from helpers.configs import tiny_config, words
from helpers.images import brightness_gap, picture
from helpers.runs import assert_same, checkpoint, metrics
from vitkiln.config import load_config
from vitkiln.data.build import build_loader
from vitkiln.data.render.frames import resize
from vitkiln.engine import load
from vitkiln.main import main

V1 = Path(__file__).parents[1] / "formats/v1"
V2, V3, V4, V5 = (V1.with_name(name) for name in ("v2", "v3", "v4", "v5"))
TEACHER_OF_V5 = V1.with_name("releases") / "67210da/teacher.pth"
EXPECTED = json.loads((V1 / "expected.json").read_text())
STORE_OF_V1 = {"DISTILL.TEACHER_LOGITS_PATH": V1 / "logits", "DISTILL.REUSE_EPOCHS": True, "TRAIN.EPOCHS": 2}
# Runs that SIGTERM stopped inside an epoch. Their commands work in this folder. The figures are those of the same
# commands left to finish: `order` is of the stopped epoch, and `distance` is how far the weights moved after the stop.
RUNS = V2 / "runs"
AS_GIVEN = {"DATA.ALLOW_OVERLAP": True}  # For fixtures that have the same images in both splits.
STOPPED = json.loads((RUNS / "expected.json").read_text())


def flags(tmp_path):
    return ["--resume", str(V1 / "checkpoint.pth"), "--data-path", str(V1 / "packed"), "--output", str(tmp_path)]


def test_the_checkpoint_scores_the_packed_set_as_it_did(tmp_path):
    main(["--eval", *flags(tmp_path)])
    (line,) = metrics(tmp_path, "val")
    assert {name: line[name] for name in EXPECTED["val"]} == pytest.approx(EXPECTED["val"], abs=1e-3)


def test_the_checkpoint_resumes(tmp_path):
    main([*flags(tmp_path), "--opts", "TRAIN.EPOCHS", "2"])
    assert [line["loss"] for line in metrics(tmp_path, "train")] == pytest.approx(EXPECTED["next_losses"], abs=1e-2)


def test_the_store_still_matches_its_views_and_teacher(tmp_path, capsys):
    main(
        [
            "check-logits",
            *flags(tmp_path),
            "--opts",
            "DISTILL.TEACHER_LOGITS_PATH",
            str(V1 / "logits"),
            "DISTILL.CHECK_TOLERANCE",
            "1e-4",
        ]
    )
    assert "12 views" in capsys.readouterr().out


def test_shards_of_pixels_hold_the_packed_set_and_the_store_serves_them(tmp_path):
    resume = ["--resume", str(V1 / "checkpoint.pth"), "--output", str(tmp_path)]
    pixels, originals = (
        build_loader(tiny_config(path, {"DATA.BATCH_SIZE": 2}))[0] for path in (V2 / "decoded", V1 / "packed")
    )
    for (image, label), (original, original_label) in zip(pixels, originals, strict=True):
        assert label == original_label
        assert brightness_gap(image, resize(original, *image.shape[:2], "bicubic")) < 1.5
    main([*resume, "--data-path", str(V2 / "decoded"), "--allow-changes", "--opts", *words(STORE_OF_V1)])
    assert len(metrics(tmp_path, "train")) == len(EXPECTED["next_losses"])


def test_the_store_of_embeddings_of_unlabelled_images_still_matches_and_teaches(tmp_path, capsys):
    """Its teacher is the checkpoint of version 1, and its images are the packed set's, read without their labels."""
    store = {"DISTILL.TEACHER_LOGITS_PATH": V2 / "embeddings", "DISTILL.TARGET": "embedding", "DATA.VAL_HOLDOUT": 0.5}
    main(["check-logits", *flags(tmp_path), "--opts", *words(store)])
    assert float(re.search(r"mean cosine ([\d.]+)", capsys.readouterr().out)[1]) > 0.999
    (tmp_path / "student.yaml").write_text(torch.load(V1 / "checkpoint.pth")["config"])
    main(["--cfg", str(tmp_path / "student.yaml"), *flags(tmp_path)[2:], "--batch-size", "2", "--opts", *words(store)])
    assert "agreement" in metrics(tmp_path, "val")[0]


def test_the_multi_label_shards_keep_their_labels():
    dataset = build_loader(tiny_config(V2 / "multi_label", AS_GIVEN, {"DATA.MULTI_LABEL": True, "DATA.BATCH_SIZE": 2}))[
        0
    ]
    assert (dataset.classes, sorted(label for _, label in dataset)) == (["a", "b"], [(), (0,), (0, 1)])


@pytest.fixture
def among_the_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))


def file_name(location):
    return re.search(r"\b\d+\.png", location)[0]


def finish(name):
    """Resumes a stopped run with its own command, and checks it. Returns its checkpoints from before and after."""
    expected, output = STOPPED[name], Path("out", name)
    stopped, earlier_lines = checkpoint(output, "ckpt_step_*"), metrics(output, "train")
    main(expected["command"].split())

    lines = metrics(output, "train")
    assert lines[: expected["stopped_after"]] == earlier_lines  # With their timings, so it did not start afresh.
    lines = lines[expected["stopped_after"] :]
    assert [line["lr"] for line in lines] == pytest.approx(expected["rates"], rel=1e-6)
    assert [line["loss"] for line in lines] == pytest.approx(expected["losses"], abs=3e-3)
    line = metrics(output, "val")[-1]
    for key, value in expected["val"].items():
        is_percentage = key not in ("epoch", "step", "samples", "loss")  # Rounding may tip one image over.
        assert line[key] == pytest.approx(value, abs=101 / line["samples"] if is_percentage else 3e-3), key

    last = checkpoint(output, f"ckpt_epoch_{line['epoch']}.pth")
    moves = [
        (last["model"][key] - value).flatten() for key, value in stopped["model"].items() if key.endswith("weight")
    ]
    assert torch.cat(moves).norm().item() == pytest.approx(expected["distance"], rel=0.02)
    assert last["classes"] == expected["classes"]
    assert last["plan"]["training images"].endswith(expected["fingerprints"][0])
    assert last["val_fingerprint"] == expected["fingerprints"][1]
    held_out = [row for path in output.glob("*/*/held_out.txt") for row in path.read_text().splitlines()]
    assert list(map(file_name, held_out)) == expected["held_out"]
    return stopped, last


@pytest.mark.parametrize("name", ["multi_label", "embedding", "decoded", "finetune"])
def test_a_stopped_run_finds_its_images_in_the_same_order(among_the_runs, name):
    expected = STOPPED[name]
    config, stopped = (
        load_config(next(Path("out", name).glob("*/*/config.yaml"))),
        checkpoint(f"out/{name}", "ckpt_step_*"),
    )
    # A config alone begins a new run, which holds out other images.
    state = {"format_version": 1, "epoch": stopped["epoch"], "position": 0, "plan": stopped["plan"]}
    train_set, val_set, loader, *_ = build_loader(config, state=state if name == "multi_label" else None)
    assert [train_set.fingerprint, val_set.fingerprint] == expected["fingerprints"]
    for dataset, names in ((train_set, expected["train_images"]), (val_set, expected["val_images"])):
        assert [file_name(dataset.name(index)) for index in range(len(dataset))] == names
    loader.sampler.set_epoch(expected["epoch"])
    assert [index for batch in loader for index in batch.ids.tolist()] == expected["order"]


@pytest.mark.parametrize("name", ["multi_label", "embedding", "decoded"])
def test_a_stopped_run_ends_as_it_would_have(among_the_runs, name):
    finish(name)


def test_a_run_begun_on_measurements_keeps_them_as_its_classes(among_the_runs):
    """Its labels are fractions, nearly all different. Whatever becomes of new runs on those, this one must go on."""
    finish("measurements")


def test_a_run_begun_from_a_shipped_recipe_keeps_its_values(among_the_runs):
    """Its command names finetune.yaml, which may have changed since."""
    before, after = (yaml.safe_load(saved["config"]) for saved in finish("finetune"))
    del before["TRAIN"]["ALLOW_CHANGES"]  # A saved config no longer has it.
    for group in ("AUG", "TRAIN"):
        values = {key: value for key, value in before[group].items() if not isinstance(value, dict)}
        assert {key: after[group][key] for key in values} == values


def test_a_regression_run_its_export_its_store_and_its_pack_of_numbers(tmp_path):
    """The pack has a blank cell, and the store is the checkpoint's own outputs."""
    expected = json.loads((V3 / "expected.json").read_text())
    for weights in ("checkpoint.pth", "export"):
        assert load(V3 / weights, AS_GIVEN).evaluate(V3 / "numbers") == pytest.approx(expected["val"], abs=1e-3)
    arguments = ["--resume", str(V3 / "checkpoint.pth"), "--data-path", str(V3 / "numbers"), "--output", str(tmp_path)]
    main(["check-logits", *arguments, "--opts", "DISTILL.TEACHER_LOGITS_PATH", str(V3 / "values")])
    main([*arguments, "--opts", "TRAIN.EPOCHS", "2"])
    assert [line["loss"] for line in metrics(tmp_path, "train")] == pytest.approx(expected["next_losses"], abs=1e-2)


def test_a_grown_store_of_three_outputs_and_a_run_that_pins_it(tmp_path, monkeypatch, capsys):
    """Its teacher is the checkpoint of version 1. One image was deleted and three were added after the first pass."""
    monkeypatch.chdir(shutil.copytree(V4, tmp_path / "v4"))
    teacher = ["--cfg", "student.yaml", "--opts", "DISTILL.TEACHER", str(V1 / "checkpoint.pth")]
    main(["check-logits", *teacher])
    assert "epoch 1, patches: 10 views" in capsys.readouterr().out
    add_an_image(Path("data"))
    main(["save-logits", *teacher])
    assert "9 kept, 1 added and 0 dropped" in capsys.readouterr().out
    main(["--cfg", "student.yaml", "--resume", "checkpoint.pth", "--output", "out"])
    expected = json.loads((V4 / "expected.json").read_text())["next_losses"]
    assert [line["loss"] for line in metrics("out", "train")] == pytest.approx(expected, abs=1e-2)


def add_an_image(data):
    Image.fromarray(picture(0)).save(path := min((data / "train").iterdir()) / "0_new.png")
    return path


def test_a_released_store_is_adopted_and_grows_while_its_run_goes_on(tmp_path, capsys):
    store, data = shutil.copytree(V1 / "logits", tmp_path / "store"), tmp_path / "data"
    for split in ("train", "val"):
        pack = V1 / "packed" / split
        shard, classes = (pack / "000000.tar").read_bytes(), json.loads((pack / "pack.json").read_text())["classes"]
        for label, name, offset, size in json.loads((pack / "000000.json").read_text())["images"]:
            (data / split / classes[label]).mkdir(parents=True, exist_ok=True)
            (data / split / classes[label] / name).write_bytes(shard[offset : offset + size])
    (config := tmp_path / "student.yaml").write_text(torch.load(V1 / "checkpoint.pth")["config"])

    def run(*command, output="out"):
        settings = STORE_OF_V1 | {"DISTILL.TEACHER_LOGITS_PATH": store, "DISTILL.STORED_EPOCHS": 1}
        settings |= {"DISTILL.TEACHER": V1 / "checkpoint.pth"}
        paths = ["--cfg", config, "--data-path", data, "--output", tmp_path / output]
        main([*map(str, (*command, *paths)), "--opts", *words(settings)])

    run("train", output="whole")
    begun, before = next(tmp_path.glob("whole/*/*/ckpt_epoch_0.pth")), sorted(V1.glob("logits/*"))
    added = add_an_image(data)
    with pytest.raises(SystemExit, match=r"no list of its images. Restore the data and run save-logits once"):
        run("save-logits")
    added.unlink()
    run("save-logits", "--skip-eval")
    add_an_image(data)
    run("save-logits", "--skip-eval")
    assert "kept, 1 added and 0 dropped" in capsys.readouterr().out
    assert all(path.read_bytes() == (store / path.name).read_bytes() for path in before)
    run("check-logits")
    run("train", "--resume", begun)
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "out")))


def test_files_with_ids_go_on_and_know_their_images_under_other_names(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(V5, tmp_path / "v5"))
    expected = json.loads((V5 / "expected.json").read_text())
    main(["check-logits", "--cfg", "student.yaml", "--opts", "DISTILL.TEACHER", str(TEACHER_OF_V5)])
    main(["--cfg", "student.yaml", "--resume", "checkpoint.pth", "--output", "out"])
    assert [line["loss"] for line in metrics("out", "train")] == pytest.approx(expected["next_losses"], abs=1e-2)
    loader = build_loader(load_config("student.yaml"))[2]
    loader.load_state_dict(expected["loader_state"])
    assert [batch.ids.tolist() for batch in loader] == expected["remaining"]

    for number, file in enumerate(sorted(Path("data").rglob("*.png"))):
        file.rename(file.with_name(f"renamed{number}.png"))
    export = load("export", {"DATA.NUM_WORKERS": 0})
    assert export.evaluate("data")["loss"] == pytest.approx(expected["val_loss"], abs=1e-3)
    for model in (export, load("checkpoint.pth", {"DATA.NUM_WORKERS": 0})):
        assert {model.evaluate(data)["samples"] for data in ("data", "pack")} == {len(expected["held_out"])}


def test_a_store_that_keeps_only_the_changes_of_its_top_up(tmp_path, monkeypatch, capsys):
    """It began without a quarter of the images, and with three under other names. Its validation has no labels."""
    monkeypatch.chdir(shutil.copytree(V5, tmp_path / "v5"))
    monkeypatch.setattr("vitkiln.data.store.stored_images.match_images", None)  # The store's own file must serve.
    settings = {"DISTILL.TEACHER_LOGITS_PATH": "grown", "DISTILL.TEACHER": TEACHER_OF_V5, "TRAIN.EPOCHS": 1}
    for command in ("check-logits", "train"):
        main([command, "--cfg", "student.yaml", "--output", "out", "--opts", *words(settings)])
    assert "The store matches" in capsys.readouterr().out
    assert "agreement" in metrics("out", "val")[0]


def test_a_calibrated_probe_and_its_summary(capsys):
    folder = V1.with_name("calibrated_v1")
    predictor, expected = load(folder), json.loads((folder / "expected.json").read_text())
    assert predictor.accepts(folder / "images").tolist() == expected["accepted"]
    assert abs(predictor.predict(folder / "images") - expected["probabilities"]).max() < 1e-3
    main(["compare", str(folder)])
    assert f"top-1 {expected['acc1']:.2f}%" in capsys.readouterr().out
