"""Which weights a name means, for every command, `load` and teachers."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

from helpers.configs import RESNET, TINY, tiny_config
from helpers.images import write_folders
from helpers.runs import assert_same, checkpoint, metrics, run_args, train
from vitkiln.engine import load
from vitkiln.engine.teacher.members import identity_of, load_members
from vitkiln.main import main
from vitkiln.models import build_model
from vitkiln.models.weights.read import WeightsReader, hash_of

EMA = {"TRAIN.EMA_DECAY": 0.9, "MODEL.NAME": "teacher"}
ONE_EPOCH = {"TRAIN.EPOCHS": 1}


@pytest.fixture(scope="module")
def finished(small_set, tmp_path_factory):
    """A run whose best score is that of the first epoch's EMA, so that each candidate has other weights."""
    output = tmp_path_factory.mktemp("finished")
    train(small_set, output, EMA)
    folder = output / "teacher/default"
    first = torch.load(folder / "ckpt_epoch_0.pth")
    best = {"metric": "acc1", "mode": "max", "value": 100.0, "line": {"acc1": 10.0, "ema_acc1": 100.0}}
    first["model_ema"] = {name: (30 if "qkv" in name else 0.9) * value for name, value in first["model"].items()}
    torch.save(first | {"best": best}, folder / "ckpt_best.pth")
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A copy. Its config.yaml still names the original's folder."""
    return shutil.copytree(finished, tmp_path / "out/teacher/default")


def best_of(run, entry="model_ema"):
    return torch.load(run / "ckpt_best.pth")[entry]


def exported(folder, *flags):
    main(["export", *map(str, flags), "--to", str(folder / "export"), "--overwrite"])
    return load_file(folder / "export/model.safetensors")


def teacher_of(data, output, name, begun_with=None):
    config = tiny_config(data, {"DISTILL.TEACHER": name, "OUTPUT": output})
    return load_members(config, torch.device("cpu"), WeightsReader(), begun_with or {})[0]


def own_config(folder, more=""):
    (folder / "own.yaml").write_text(f"BASE: {TINY}\nMODEL.NAME: teacher\nOUTPUT: {folder / 'out'}\n{more}")
    return folder / "own.yaml"


@pytest.mark.parametrize("kind", ["folder", "saved config", "own config", "config without auto-resume"])
def test_a_run_means_the_weights_that_set_its_best_score(run, small_set, tmp_path, kind):
    name = {"folder": run, "saved config": run / "config.yaml"}.get(kind)
    name = name or own_config(tmp_path, "TRAIN.AUTO_RESUME: false" * ("without" in kind))
    expected = best_of(run)
    assert_same(exported(tmp_path, "--resume" if kind == "folder" else "--cfg", name), expected)
    assert_same(teacher_of(small_set, tmp_path, name).model.state_dict(), expected)
    config = tiny_config(small_set, {"MODEL.PRETRAINED": name, "MODEL.NUM_CLASSES": 3})
    assert_same(build_model(config, ["ant", "bee", "cat"]).state_dict(), expected)
    assert_same(load(name).model.state_dict(), expected)


def test_a_file_means_its_plain_weights_and_the_key_chooses(run, tmp_path):
    assert_same(load(run / "ckpt_best.pth").model.state_dict(), best_of(run, "model"))
    assert_same(exported(tmp_path, "--resume", run / "ckpt_best.pth", "--ema"), best_of(run))
    assert_same(load(run, {"TEST.USE_EMA": False}).model.state_dict(), best_of(run, "model"))
    assert_same(load(own_config(tmp_path, "TEST.USE_EMA: false")).model.state_dict(), best_of(run, "model"))


@pytest.mark.parametrize(
    ("flag", "name", "opts", "entry"),
    [
        ("--resume", ".", [], "model_ema"),
        ("--cfg", "config.yaml", ["--opts", "TEST.USE_EMA", "false"], "model"),
    ],
)
def test_a_probe_takes_the_same_weights_as_its_backbone(run, tmp_path, flag, name, opts, entry):
    main(["probe", flag, str(run / name), "--output", str(tmp_path / "probed"), *opts])
    probed = checkpoint(tmp_path / "probed", "ckpt_best.pth")["model"]
    body = [name for name in probed if not name.startswith("head.")]
    assert_same([probed[name] for name in body], [best_of(run, entry)[name] for name in body])


def test_a_resume_takes_a_folders_newest_checkpoint_and_its_saved_config_still_means_the_best(run, small_set, tmp_path):
    train(small_set, tmp_path / "elsewhere", EMA, {"TRAIN.EPOCHS": 3}, flags=["--resume", str(run)])
    assert {line["epoch"] for line in metrics(tmp_path / "elsewhere", "train")} == {2}
    main(["--resume", str(run), "--opts", "TRAIN.EPOCHS", "3"])
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_2.pth")["model"] for name in ("out", "elsewhere")))

    main(["--resume", str(run / "ckpt_epoch_2.pth")])  # Its config.yaml now names that file.
    assert_same(exported(tmp_path, "--cfg", run / "config.yaml"), best_of(run))


def test_a_training_config_without_a_run_is_refused_and_a_published_one_is_not(run, small_set, tmp_path):
    timm.models.save_for_hf(theirs := timm.create_model("test_resnet"), tmp_path / "hub", safe_serialization=True)
    name = f"local-dir:{tmp_path / 'hub'}"
    for start in ({"MODEL.PRETRAINED": run}, RESNET | {"MODEL.TIMM.NAME": name, "MODEL.TIMM.PRETRAINED": True}):
        with pytest.raises(SystemExit, match=r"holds no checkpoint.* To use its starting weights"):
            exported(tmp_path, *run_args(small_set, tmp_path / "none", start))
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        exported(tmp_path, "--cfg", run / "config.yaml", "--tag", "misspelt")
    with pytest.raises(SystemExit, match="did not begin from --pretrained"):
        exported(tmp_path, "--cfg", run / "config.yaml", "--pretrained", tmp_path / "hub")

    (tmp_path / "published.yaml").write_text(f"BASE: timm/resnet18.yaml\nMODEL.TIMM.NAME: {name}")
    for flags in (["--cfg", f"timm:{name}"], ["--resume", f"timm:{name}"], ["--cfg", tmp_path / "published.yaml"]):
        assert_same(exported(tmp_path, *flags, "--output", tmp_path)["fc.weight"], theirs.fc.weight.data)


def test_a_config_with_other_layers_than_its_checkpoint_is_refused(run, tmp_path):
    with pytest.raises(SystemExit, match="NUM_HEADS: 2 in the weights, 4 in this config"):
        exported(tmp_path, "--cfg", own_config(tmp_path, "MODEL.NAFLEXVIT.NUM_HEADS: 4"))
    assert load(run, {"MODEL.NAFLEXVIT.NUM_HEADS": 4}).model.blocks[0].attn.num_heads == 4


def test_a_resume_from_other_starting_weights_is_refused(run, small_set, tmp_path):
    def resume(*settings, flags=()):
        train(small_set, tmp_path / "tuned", ONE_EPOCH, *settings, flags=flags)

    start = shutil.copy(run / "ckpt_epoch_0.pth", tmp_path / "start.pth")
    resume({"MODEL.PRETRAINED": start})
    main(["--resume", str(tmp_path / "tuned/naflexvit/default"), "--opts", "TRAIN.EPOCHS", "2"])
    resume({"MODEL.PRETRAINED": run / "ckpt_epoch_0.pth"})  # The same weights at another path.
    shutil.copy(run / "ckpt_epoch_1.pth", start)
    for other in (start, run):
        with pytest.raises(SystemExit, match=r"began from .*start\.pth \w{16}, and this config starts from"):
            resume({"MODEL.PRETRAINED": other})
    with pytest.raises(SystemExit, match="did not start from --resume"):
        resume(flags=["--resume", str(start)])
    start.unlink()
    resume({"MODEL.PRETRAINED": start, "TRAIN.EPOCHS": 3})
    assert metrics(tmp_path / "tuned", "val")[-1]["epoch"] == 2


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("DISTILL.TEACHER", "."),
        ("DISTILL.TEACHER", "config.yaml"),
        ("MODEL.PRETRAINED", "ckpt_best.pth"),
        ("MODEL.PRETRAINED", "config.yaml"),
    ],
)
def test_a_run_does_not_replace_what_it_learns_from(run, small_set, tmp_path, key, name):
    before = {path: path.read_bytes() for path in run.glob("ckpt_*")}
    for afresh in (True, False):
        with pytest.raises(SystemExit, match="in this run's own folder"):
            train(small_set, tmp_path / "out", EMA, {key: run / name, "TRAIN.AUTO_RESUME": not afresh})
    assert {path: path.read_bytes() for path in run.rglob("ckpt_*")} == before


def test_a_teachers_identity_has_its_layers_but_not_its_rounding(run, small_set, tmp_path):
    torch.save(best_of(run), tmp_path / "bare.pth")

    def identity(more="", begun_with=None):
        config = own_config(tmp_path, f"MODEL.NUM_CLASSES: 3\nMODEL.RESUME: {tmp_path / 'bare.pth'}\n{more}")
        return identity_of(teacher_of(small_set, tmp_path, config, begun_with))

    first = identity()
    for change in ("MODEL.NAFLEXVIT.NUM_HEADS: 4", "MODEL.TIMM.ARGS: {act_layer: relu}"):
        other = identity(change, first)
        assert other["weights"] == first["weights"] and other["layers"] != first["layers"]
    rounded = np.array(first["layers"].split()[1:], float) * (1 + 2e-5)
    elsewhere = first | {"layers": " ".join(["outputs", *map(str, rounded)])}
    assert identity("MODEL.DROP_PATH_RATE: 0.3", elsewhere) == elsewhere


def test_a_store_refuses_a_teacher_with_other_layers(run, small_set, tmp_path):
    keys = ONE_EPOCH | {"DISTILL.TEACHER": own_config(tmp_path), "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    main(["save-logits", *run_args(small_set, tmp_path, keys)])
    own_config(tmp_path, "MODEL.NAFLEXVIT.NUM_HEADS: 4")
    for command in ("save-logits", "train"):
        with pytest.raises(SystemExit, match="layers: outputs"):
            main([command, *run_args(small_set, tmp_path, keys)])


@pytest.mark.parametrize(("kind", "meant"), [("config", "ckpt_epoch_1.pth"), ("folder", "ckpt_best.pth")])
def test_a_released_store_and_run_go_on_with_the_weights_that_their_teachers_name_meant(run, tmp_path, kind, meant):
    data, name = write_folders(tmp_path / "data", train=3), own_config(tmp_path) if kind == "config" else run
    weights = hash_of(torch.load(run / meant)["model"])
    store = ONE_EPOCH | {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    main(["save-logits", *run_args(data, tmp_path, store, {"DISTILL.TEACHER": run / meant})])
    manifest = json.loads((tmp_path / "store/manifest.json").read_text())
    del manifest["teacher"]["layers"]
    (tmp_path / "store/manifest.json").write_text(json.dumps(manifest))
    write_folders(data, train=4)
    for command in ("save-logits", "check-logits"):
        main([command, *run_args(data, tmp_path, store, {"DISTILL.TEACHER": name})])

    train(data, tmp_path / "online", ONE_EPOCH, {"DISTILL.TEACHER": run / meant})
    stopped = torch.load(path := Path(tmp_path, "online/naflexvit/default/ckpt_epoch_0.pth"))
    del stopped["teacher"]["layers"]
    torch.save(stopped, path)
    for epochs in (2, 3):
        train(data, tmp_path / "online", {"DISTILL.TEACHER": name, "TRAIN.EPOCHS": epochs})
    assert checkpoint(tmp_path / "online", "ckpt_epoch_2.pth")["teacher"]["weights"] == weights


def test_a_checkpoint_or_its_export_teaches_and_a_store_must_be_the_named_teachers(run, small_set, tmp_path):
    first, second = run / "ckpt_epoch_0.pth", run / "ckpt_epoch_1.pth"
    store = ONE_EPOCH | {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    main(["save-logits", *run_args(small_set, tmp_path / "a", store, {"DISTILL.TEACHER": first})])
    exported(tmp_path, "--resume", first)
    train(small_set, tmp_path / "a", store, {"DISTILL.TEACHER": tmp_path / "export"})
    assert metrics(tmp_path / "a", "val")[0]["teacher_acc1"] == load(first).evaluate()["acc1"]

    with pytest.raises(SystemExit, match="was saved from other weights") as refusal:
        train(small_set, tmp_path / "b", store, {"DISTILL.TEACHER": second})
    train(small_set, tmp_path / "b", store, dict([str(refusal.value).partition("--opts")[2].split()]))
    with pytest.raises(SystemExit, match="name: teacher in the store, resnet26d"):
        train(small_set, tmp_path / "c", store, {"DISTILL.TEACHER": "timm:resnet26d.bt_in1k"})
