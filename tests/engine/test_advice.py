"""Warnings about a run that is allowed, but probably not what its user wants."""

import re

import pytest
from PIL import Image

from helpers.configs import SGD
from helpers.images import write_folders
from helpers.runs import train


def test_a_chosen_crop_that_misses_most_of_each_image_gets_a_warning_whose_advice_ends_it(tmp_path, capsys):
    data = write_folders(tmp_path / "data")
    for path in data.rglob("*.jpg"):
        Image.open(path).resize((160, 40)).save(path)
    train(data, tmp_path / "a", SGD, {"TEST.CROP": True})
    advice = re.search(r"keeps only 19% of the typical image.*--opts (.*)", capsys.readouterr().out)[1].split()
    train(data, tmp_path / "b", SGD, dict(zip(advice[::2], advice[1::2], strict=True)))
    assert "crop keeps" not in capsys.readouterr().out


@pytest.mark.parametrize(("wait", "warnings"), [(0.5, 1), (0.1, 0)])
def test_a_starved_model_is_reported_once(small_set, tmp_path, monkeypatch, capsys, wait, warnings):
    monkeypatch.setattr("vitkiln.utils.meters.Stopwatch.lap", lambda _: (1.0, wait))
    train(small_set, tmp_path)
    assert capsys.readouterr().out.count("Raise DATA.NUM_WORKERS") == warnings
