"""What each release wrote, from synthetic images: stopped runs, stores, a probe, exports and loader states."""

import json
import re
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch

from helpers.runs import metrics
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.engine import load
from vitkiln.engine.training import trainer
from vitkiln.main import main

FIXTURES = Path(__file__).parents[1] / "formats/releases"
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(FIXTURES.glob("*/expected.json"))}


def cases_with(key):
    return [(release, name) for release, cases in EXPECTED.items() for name, case in cases.items() if key in case]


@pytest.fixture(scope="module")
def shared_copy(tmp_path_factory):
    return shutil.copytree(FIXTURES, tmp_path_factory.mktemp("shared") / "releases")


@pytest.fixture(autouse=True)
def among_the_fixtures(shared_copy, monkeypatch):
    """The tests share the images, and so their indexes. Each restores the runs and stores that it uses."""
    monkeypatch.chdir(shared_copy)


@pytest.fixture
def own_copy(among_the_fixtures, tmp_path, monkeypatch):
    """For tests that change the images."""
    monkeypatch.chdir(shutil.copytree(FIXTURES, tmp_path / "releases"))


def restored(*parts):
    """Return a folder of the fixtures, as its release wrote it."""
    shutil.rmtree(folder := Path(*parts))
    return shutil.copytree(FIXTURES / folder, folder)


def file_name(location):
    return re.search(r"[^/ ]+\.(png|jpg|avif)", location)[0]


def labels_by_name(dataset):
    found = {}
    for index in range(len(dataset)):
        label = dataset.label(index)
        if dataset.target.lists_labels:
            label = sorted(dataset.classes[tag] for tag in label)
        else:
            label = dataset.classes[label] if dataset.labelled else None
        name = file_name(dataset.name(index))
        found[name] = [found[name], label] if name in found else label
    return found


@pytest.fixture
def resolved(monkeypatch):
    """The runs that training has put together."""
    runs, resolve = [], trainer.resolve_for_training
    monkeypatch.setattr(trainer, "resolve_for_training", lambda *args: runs.append(resolve(*args)) or runs[-1])
    return runs


def assert_has_split(run, case):
    if not run.config.DATA.FACTORY:
        assert (labels_by_name(run.train_set), labels_by_name(run.val_set)) == (case["train"], case["val"])
    assert (run.classes, len(run.val_set)) == (case["classes"], case["val_line"]["samples"])


def contents_of(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize(("release", "name"), cases_with("stopped_after"))
def test_a_stopped_run_ends_with_its_own_images_and_labels(release, name, resolved):
    case, output = EXPECTED[release][name], restored(release, "out", name)
    if "save" in case:
        restored(release, name)
    before = metrics(output, "train")
    main(case["command"].split())
    lines, line = metrics(output, "train"), metrics(output, "val")[-1]
    assert lines[: case["stopped_after"]] == before and len(lines) == case["step"]
    assert line["loss"] == pytest.approx(case["val_line"]["loss"], abs=3e-3)
    if name == "holdout":  # The others only open their data again, which takes less than another epoch.
        next(output.rglob("ckpt_epoch_2.pth")).unlink()
    main(case["command"].split())  # This time from a checkpoint of today's format.
    assert len(resolved) == 2 and metrics(output, "val")[-1]["loss"] == line["loss"]
    for run in resolved:
        assert_has_split(run, case)


@pytest.mark.parametrize(("release", "name"), cases_with("student"))
def test_a_new_student_takes_the_stores_split_and_writes_nothing_to_it(release, name, resolved):
    case = EXPECTED[release][name]
    before = contents_of(restored(release, name))
    main(case["student"].split())
    assert_has_split(resolved[0], case)
    assert before and contents_of(Path(release, name)) == before


@pytest.mark.parametrize(("release", "name"), cases_with("save"))
def test_save_logits_finds_nothing_to_add(release, name, capsys):
    restored(release, name)
    main(EXPECTED[release][name]["save"].split())
    said = capsys.readouterr().out
    assert "0 added and 0 dropped" in said and "already saved" in said and not re.search(r"saved \d+ views", said)


@pytest.mark.parametrize(("release", "name"), cases_with("run_val_line"))
def test_an_export_scores_its_runs_holdout(release, name):
    case = EXPECTED[release][name]
    keys = {"DATA.VAL_HOLDOUT": 0.25, "DATA.NUM_WORKERS": 0}
    cfg = None if case["path"].endswith(".onnx") else case["config"]
    line = load(case["path"], keys, cfg=cfg).evaluate(case["data_path"])
    expected = case.get("val_line") or case["run_val_line"]
    assert line["samples"] == len(case["val"]) and line["loss"] == pytest.approx(expected["loss"], abs=0.02)


def test_a_probe_scores_its_holdout_in_moved_data_and_in_a_pack(own_copy):
    case = EXPECTED["67210da"]["probe"]
    probe = load(case["path"], {"DATA.NUM_WORKERS": 0})
    assert probe.evaluate(Path(case["data_path"]).rename("moved"))["loss"] == pytest.approx(
        case["val_line"]["loss"], abs=1e-3
    )
    assert probe.evaluate("67210da/pack")["samples"] == len(case["val"])


@pytest.mark.parametrize("release", EXPECTED)
def test_no_new_score_counts_what_a_released_run_was_trained_on(release, tmp_path, capsys):
    """Its own validation has copies of training images, and a new holdout is another than its own."""
    case, weights = EXPECTED[release]["copies"], next(restored(release, "out/copies").rglob("*.pth"))
    leaked = {scored for _, scored in case["copies"]}
    with suppress(SystemExit):
        main(["--eval", "--resume", str(weights), "--output", str(tmp_path)])
    said = capsys.readouterr().out + "".join(path.read_text() for path in tmp_path.rglob("log*"))
    assert f"were trained on {len(leaked)} of the {len(case['val'])} validation images" in said
    weights = next(restored(release, "out/holdout").rglob("ckpt_step*.pth"))
    with pytest.raises(SystemExit, match=r"were trained on .* Too few are left"):
        main(["--cfg", f"{release}/holdout.yaml", "--pretrained", str(weights), "--output", str(tmp_path / "new")])
    main(["export", "--resume", str(weights), "--to", str(tmp_path / "exported")])
    line = load(tmp_path / "exported", {"DATA.NUM_WORKERS": 0}).evaluate("data/folders")
    assert line["samples"] == len(EXPECTED[release]["holdout"]["val"])


@pytest.mark.parametrize("release", EXPECTED)
@pytest.mark.parametrize("is_passed", [True, False])
def test_a_loader_state_brings_its_split(release, is_passed):
    saved = json.loads(Path(release, "loader_state.json").read_text())
    train, val, loader, val_loader, _ = build_loader(
        load_config(saved["config"]), state=saved["state"] if is_passed else None
    )
    loader.load_state_dict(saved["state"])
    assert [[file_name(train.name(index)) for index in batch.ids.tolist()] for batch in loader] == saved["remaining"]
    assert labels_by_name(val) == EXPECTED[release]["holdout"]["val"]
    assert sum(len(batch.ids) for batch in val_loader) == len(val)


@pytest.mark.parametrize("path", ["data/folders", "moved"])
def test_a_holdout_by_position_is_not_guessed_for_changed_data(own_copy, path):
    weights = next(Path("028f589/out/holdout").rglob("ckpt_step*.pth"))
    next(Path("data/folders/train").rglob("*.png")).unlink()
    with pytest.raises(SystemExit, match="held out its images by their position"):
        main(["--eval", "--resume", str(weights), "--data-path", str(Path("data/folders").rename(path))])


@pytest.mark.parametrize("release", ["373250c", "67210da"])
def test_a_released_runs_checksums_find_its_images_under_new_names_among_new_ones(own_copy, release):
    weights = next(Path(release, "out/holdout").rglob("ckpt_step*.pth"))
    for number, file in enumerate(sorted(Path("data/folders/train").rglob("*.png"))):
        file.with_name(f"new{number}.png").write_bytes(file.read_bytes() + b"\0")
        file.rename(file.with_name(f"renamed{number}.png"))
    case = EXPECTED[release]["holdout"]
    assert load(weights, {"DATA.NUM_WORKERS": 0}).evaluate()["samples"] == len(case["train"]) + 2 * len(case["val"])


def test_a_released_run_notices_an_overwritten_image(own_copy):
    case = EXPECTED["67210da"]["holdout"]
    first, second = (next(Path("data/folders").rglob(name)) for name in list(case["train"])[:2])
    first.write_bytes(second.read_bytes() + b"\0")
    with pytest.raises(SystemExit, match=f"1 of {len(case['train'])} images have changed, such as .*{first.name}"):
        main(case["command"].split())
    assert torch.load(next(Path("67210da/out/holdout").rglob("ckpt_step*")))["format_version"] == 1
