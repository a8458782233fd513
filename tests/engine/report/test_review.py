"""Correcting labels on `audit`'s page, in a browser."""

import csv
import os
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.after_training import correct_a_tenth
from helpers import regression_data
from helpers.calibrated import write_tinted
from helpers.configs import RESNET, open_datasets, tiny_config
from helpers.images import picture
from helpers.runs import run_args
from vitkiln.engine.probe import fitting
from vitkiln.main import main

pytestmark = pytest.mark.reports


@pytest.fixture
def audit(tmp_path, open_page, monkeypatch):
    monkeypatch.setattr(fitting, "_PENALTIES", [1.0])

    def opened(data, *settings):
        main(["audit", "--to", str(tmp_path / "audit"), *run_args(data, tmp_path / "out", RESNET, *settings)])
        return open_page(tmp_path / "audit/report.html")

    return opened


@pytest.fixture
def data(tmp_path):
    """Five red images are among the blue ones, and one green image has a twin."""
    root = write_tinted(tmp_path / "data", 25, 6)
    for number, name in enumerate(["a.png", '=b, "c".png', "d.png", "e.png", "f.png"]):
        (root / f"train/red/trainred{number}.png").rename(root / "train/blue" / name)
    Image.fromarray(picture(1, 96, 96)).save(root / "train/green/twin.png")
    Image.fromarray(picture(1, 96, 96)).resize((80, 80)).save(root / "val/green/twin.png")
    return root


def card(page, name, among="#labels"):
    return page.locator(f"{among} .card").filter(has=page.get_by_text(name, exact=True)).first


def save(page, path):
    with page.expect_download() as download:
        page.get_by_role("button", name="Save corrections.csv").click()
    assert download.value.suggested_filename == "corrections.csv"
    download.value.save_as(path)
    return dict(list(csv.reader(path.read_text().splitlines()))[1:])


def labels_under(data, corrections, *settings):
    splits = open_datasets(tiny_config(data, {"DATA.CORRECTIONS": corrections}, *settings), trains=True)
    return {str(Path(each.name(n)).relative_to(data)): each.label(n) for each in splits for n in range(len(each))}


def test_choices_by_mouse_and_keys_survive_a_reload_and_are_saved(data, audit, tmp_path):
    page, odd = audit(data), 'train/blue/=b, "c".png'
    card(page, "train/blue/a.png").get_by_role("button", name="Accept").click()
    card(page, "train/blue/d.png").get_by_role("button", name="Drop").click()
    card(page, "train/blue/e.png").get_by_role("button", name="Keep").click()
    card(page, "val/green/twin.png", "#pairs").get_by_role("button", name="Drop").click()
    card(page, odd).focus()
    page.keyboard.type("cpurple\n")
    assert card(page, odd).get_attribute("data-state") == "open"
    card(page, odd).locator("input").fill("green")
    page.keyboard.press("Enter")
    card(page, "train/blue/f.png").focus()
    for key in ("d", "ArrowLeft", "u", "c", "r", "e", "d", "Escape", "Control+d"):
        page.keyboard.press(key)
    page.reload()
    page.keyboard.press("d")  # With no card in focus, this decides nothing.
    states = [card(page, f"train/blue/{name}.png").get_attribute("data-state") for name in "adef"]
    assert states == ["changed", "dropped", "kept", "open"] and "5 of" in page.inner_text("#progress")
    expected = {"train/blue/a.png": "red", "train/blue/d.png": "", odd: "green", "val/green/twin.png": ""}
    file = tmp_path / "corrections.csv"
    assert save(page, file) == expected
    labels = labels_under(data, file)
    assert [labels.get(name) for name in (*expected, "train/blue/e.png", "train/green/twin.png")] == [
        2,
        None,
        1,
        None,
        0,
        1,
    ]

    page = audit(data, {"DATA.CORRECTIONS": file})
    assert not card(page, "train/blue/d.png").count() and page.inner_text("#progress").startswith("0 of")
    for name in (odd, "train/blue/f.png"):
        card(page, name).get_by_role("button", name="Accept").click()
    assert save(page, file) == expected | {odd: "red", "train/blue/f.png": "red"}


def test_a_name_that_is_not_utf8(data, audit, tmp_path):
    odd = (data / "train/blue/a.png").rename(data / "train/blue" / os.fsdecode(b"\xff\xfe.png"))
    page = audit(data)
    for button in page.locator("#labels").get_by_role("button", name="Accept").all():
        button.click()
    save(page, tmp_path / "corrections.csv")
    assert labels_under(data, tmp_path / "corrections.csv")[str(odd.relative_to(data))] == 2


def test_tags(data, audit, tmp_path):
    page = audit(data, multi := {"DATA.MULTI_LABEL": True})
    for name, typed in (("a", "red | green"), ("d", "[]")):
        card(page, f"train/blue/{name}.png").get_by_role("button", name="Change").click()
        page.locator("input:visible").fill(typed)
        page.keyboard.press("Enter")
    save(page, tmp_path / "corrections.csv")
    labels = labels_under(data, tmp_path / "corrections.csv", multi)
    assert (labels["train/blue/a.png"], labels["train/blue/d.png"]) == ((1, 2), ())


def test_numbers(audit, tmp_path):
    def row(name, year, tilt):
        return f"{name},{year + 300 * (name == '3.png')},{tilt}"

    data = regression_data.write_table(tmp_path / "data", row=row)
    page = audit(data, regression_data.REGRESSION)
    card(page, "train/3.png").get_by_role("button", name="Change").click()
    page.locator("input:visible").fill("-1.5|2")
    page.keyboard.press("Enter")
    assert save(page, tmp_path / "corrections.csv") == {"train/3.png": "'-1.5|2"}
    assert labels_under(data, tmp_path / "corrections.csv", regression_data.REGRESSION)["train/3.png"].tolist() == [
        -1.5,
        2,
    ]


def test_a_tenth_of_the_flowers_labels_are_put_right(outside_data, needs_chromium, tmp_path, monkeypatch):
    monkeypatch.setattr("vitkiln.scripts.audit.find_duplicates", lambda *_: {})  # That would take most of the time.
    figures = correct_a_tenth(outside_data / "flowers", tmp_path, "timm:mobilenetv3_small_100.lamb_in1k", seed=0)
    assert figures["images run"] == 0 and figures["corrected"] > 0.9 * figures["wrong"]
    assert figures["wrong top-1"] + 5 < figures["clean top-1"] == pytest.approx(figures["corrected top-1"], abs=1.5)
