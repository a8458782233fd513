"""A run is resolved once: its config is not written to, and its guesses about the data are kept."""

import json

import pytest
import yaml
from PIL import Image

from helpers import layouts
from helpers.configs import tiny_config
from helpers.images import picture
from helpers.runs import assert_same, checkpoint, metrics, train
from helpers.teachers import write_teacher
from vitkiln import engine
from vitkiln.config import config_values, with_values
from vitkiln.main import main
from vitkiln.utils.errors import ConfigError

HOLDOUT = {"DATA.VAL_HOLDOUT": 0.3}
BREEDS = ("pug", "collie", "husky")


def write_table(root, titles="file,breed", row="{n}.jpg,{breed}"):
    (root / "images").mkdir(parents=True, exist_ok=True)
    for number in range(30):
        Image.fromarray(picture(number)).save(root / f"images/{number}.jpg")
    rows = [row.format(n=number, breed=BREEDS[number % 3], size="SL"[number % 2]) for number in range(30)]
    (root / "labels.csv").write_text("\n".join([titles, *rows]))
    return root


def test_a_run_saves_its_description_and_leaves_the_callers_config_alone(tmp_path):
    root = write_table(tmp_path / "data")
    config = tiny_config(root, HOLDOUT, {"OUTPUT": tmp_path, "DATA.NUM_WORKERS": "auto", "TRAIN.EPOCHS": 1})
    before = config_values(config)
    result = engine.train(config)
    assert config_values(config) == before and isinstance(config.DATA.NUM_WORKERS, int)

    saved = yaml.safe_load((result.folder / "config.yaml").read_text())
    assert (saved["DATA"]["NUM_WORKERS"], saved["MODEL"]["NUM_CLASSES"]) == ("auto", 3)
    resolved = json.loads((result.folder / "resolved.json").read_text())
    assert resolved == {"format_version": 1} | checkpoint(tmp_path, "ckpt_best.pth")["resolved"]
    assert (resolved["target"], resolved["outputs"]) == ("classes", {"logits": 3})
    found = {"layout": "list", "table": "labels.csv", "path column": ["file"], "label columns": ["breed"]}
    assert resolved["data"]["train"] == found | {"split column": [], "images": "images"}


@pytest.mark.parametrize("added", ["label", "size", "another table", "another folder"])
def test_resuming_and_evaluating_read_the_data_as_the_run_did(tmp_path, added):
    """A new run would take the column called label, and refuse the others as ambiguous."""
    root = write_table(tmp_path / "data")
    train(root, tmp_path / "whole", HOLDOUT)
    train(root, tmp_path / "cut", HOLDOUT)
    next(tmp_path.glob("cut/*/*/ckpt_epoch_1.pth")).unlink()
    if added == "another table":
        (root / "annotations.csv").write_text((root / "labels.csv").read_text().replace("pug", "husky"))
    elif added == "another folder":
        layouts.write(root, {"photos/0.jpg": (root / "images/1.jpg").read_bytes()})
    else:
        write_table(root, f"file,breed,{added}", "{n}.jpg,{breed},{size}")
    train(root, tmp_path / "cut", HOLDOUT)
    assert_same(*(checkpoint(tmp_path / name, "ckpt_epoch_1.pth")["model"] for name in ("whole", "cut")))
    main(["--eval", "--resume", str(next(tmp_path.glob("cut/*/*/ckpt_epoch_1.pth")))])
    assert metrics(tmp_path / "cut", "val")[-1] == metrics(tmp_path / "whole", "val")[-1]


def test_a_separator_is_kept_when_a_new_cell_makes_it_unclear(tmp_path):
    root, multi = write_table(tmp_path / "data", "file,tags", "{n}.jpg,{breed}|{size}"), {"DATA.MULTI_LABEL": True}
    train(root, tmp_path, HOLDOUT, multi, {"TRAIN.EPOCHS": 1})
    (root / "labels.csv").write_text((root / "labels.csv").read_text().replace("\n0.jpg,pug|S", "\n0.jpg,pug;S"))
    with pytest.raises(SystemExit, match="not clear what separates"):
        train(root, tmp_path / "new", HOLDOUT, multi)
    with pytest.raises(SystemExit, match="pug;S"):
        train(root, tmp_path, HOLDOUT, multi, {"TRAIN.EPOCHS": 2})


def test_a_reading_that_is_no_longer_possible_is_named(tmp_path, capsys):
    root = write_table(tmp_path / "data")
    train(root, tmp_path, HOLDOUT)
    write_table(root, "file,size", "{n}.jpg,{size}")
    with pytest.raises(SystemExit, match="other classes"):
        train(root, tmp_path, HOLDOUT)
    assert "train label columns: ['breed'] in the checkpoint, ['size'] now" in capsys.readouterr().out


def test_the_rules_hold_for_what_is_worked_out(small_set, tmp_path):
    with pytest.raises(ConfigError, match="whole number of patches"):
        with_values(tiny_config(small_set), {"DATA.IMG_SIZE": 50})
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    store = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    train(small_set / "train/ant", tmp_path, store, flags=["save-logits"])
    (tmp_path / "store/images_0.ids").unlink()  # As a released store, which serves only unlabelled runs.
    with pytest.raises(SystemExit, match=r"DATA.UNLABELLED = True \(worked out for this run\) and DISTILL.HARD_LABEL"):
        train(small_set / "train/ant", tmp_path, store, {"DISTILL.HARD_LABEL_WEIGHT": 0.5})
