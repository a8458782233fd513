"""`predict --uncertain`."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.calibrated import probe, write_tinted
from helpers.configs import RESNET
from helpers.images import picture
from vitkiln.data.datasets.custom import GivenImages
from vitkiln.data.sources.decode import Decoding
from vitkiln.data.splits.record import SplitRecord
from vitkiln.engine import load
from vitkiln.engine.audit.uncertain import worth_labelling
from vitkiln.main import main


@pytest.mark.parametrize("has_doubts", [True, False])
def test_the_picks_are_not_all_of_the_most_uncertain_kind(tmp_path, has_doubts):
    for number in range(100):
        Image.fromarray(picture(number, 40, 40)).save(tmp_path / f"{number:02}.png")
    # In falling order of doubt, the images are 14 of one kind, then 6 of a second, and then all of a third.
    kinds = torch.tensor([0] * 14 + [1] * 6 + [2] * 80)
    embeddings = torch.eye(8)[kinds] + 0.01 * torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
    doubts = -torch.arange(100.0) if has_doubts else None
    picks = worth_labelling(GivenImages(tmp_path, Decoding()), [*range(100)], doubts, embeddings, SplitRecord().rows, 4)
    assert len(set(picks)) == 4
    assert (
        set(kinds[picks].tolist()) == {0, 1} and picks == sorted(picks)
        if has_doubts
        else len(set(kinds[picks].tolist())) > 1
    )


def test_the_command_lists_uncertain_photos_without_copies_or_labelled_ones(tmp_path, capsys):
    data, pool = write_tinted(tmp_path / "data", 15, 5), write_tinted(tmp_path / "pool", 0, 30, first_seed=500)
    predictor = load(run := probe(data, tmp_path / "out", RESNET))
    leads = dict(zip(predictor.names(pool), np.diff(np.sort(predictor.predict(pool)))[:, -1], strict=True))
    hardest = min(leads, key=leads.get)
    for number in range(8):
        shutil.copy(hardest, pool / f"same{number}.png")
        Image.open(hardest).resize((60 + number,) * 2).save(pool / f"larger{number}.png")
    shutil.copytree(data, pool / "labelled")

    def listed(count):
        capsys.readouterr()
        main(["predict", "--resume", str(run), str(pool), "--uncertain", str(count), "--format", "json"])
        return [each["file"] for each in json.loads(capsys.readouterr().out)]

    files = listed(6)
    assert len(files) == 6 and max(leads.get(file, 0) for file in files) < np.median(list(leads.values()))
    for files in (files, everything := listed(500)):  # noqa: B020
        assert sum(file == hardest or file not in leads for file in files) <= 1
    assert len(everything) == 90
