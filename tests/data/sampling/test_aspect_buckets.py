"""Batches of rectangles, under `DATA.ASPECT_BUCKETS`."""

from collections import defaultdict

import numpy as np
import pytest
from PIL import Image

from helpers.configs import PLAIN, RESNET, tiny_config
from helpers.images import picture
from helpers.runs import metrics, run_args
from vitkiln.data import (
    build_loader,
    group_by_aspect,
)
from vitkiln.main import main

VAL = [(picture(0), 0)]


def test_grouping_by_aspect_loses_nothing():
    batches = list(group_by_aspect([0.5, 2, 1, 0.6, 1.1, 3, 0.4], float, 2, buckets=(2, 1, 0.5)))
    assert batches == [[0.5, 0.6], [1, 1.1], [2, 3], [0.4]]


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_bucketed_batches_are_rectangles_and_hold_every_image(small_set, mixing):
    settings = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet", "DATA.ASPECT_BUCKETS": [0.6, 1, 1.6]}
    dataset, val, loader, val_loader, _ = build_loader(
        tiny_config(small_set, settings, mixing, {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 2})
    )
    batches = list(loader)
    assert sorted(position for batch in batches for position in batch.positions.tolist()) == list(
        range(51 if mixing else 52)
    )
    assert {batch.samples.shape[2:] for batch in batches} == {(64, 40), (48, 48), (40, 64)}
    for images, own in ((dataset, batches[:-6] if mixing else []), (val, list(val_loader))):
        for batch in own:
            sizes = np.array([Image.open(images.name(index)).size for index in batch.ids.tolist()])
            nearest = np.abs(np.log(sizes[:, :1] / sizes[:, 1:] / [0.6, 1, 1.6])).argmin(1)
            assert set(nearest) == {[64, 48, 40].index(batch.samples.shape[2])}
    assert sorted(index for batch in val_loader for index in batch.ids.tolist()) == list(range(10))


def test_a_convolutional_model_trains_on_buckets(small_set, tmp_path):
    settings = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet", "DATA.ASPECT_BUCKETS": [0.6, 1, 1.6]}
    main(run_args(small_set, tmp_path, settings))
    assert [(line["step"], line["samples"]) for line in metrics(tmp_path, "val")] == [(7, 10), (14, 10)]


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_bucketed_steps_are_the_same_on_every_split(tmp_path, monkeypatch, mixing):
    settings = RESNET, mixing, {"DATA.ASPECT_BUCKETS": [0.6, 1, 1.6], "MODEL.NUM_CLASSES": 1}

    items = [(picture(number)[::4, ::4], 0) for number in range(24)]

    def counted(count, world, accumulation):
        """The positions that have weight in each step."""
        steps, split = (
            defaultdict(list),
            {"DATA.BATCH_SIZE": 8 // world // accumulation, "TRAIN.ACCUMULATION_STEPS": accumulation},
        )
        for rank in range(world):
            for module in ("sampling.samplers", "build"):
                monkeypatch.setattr(f"vitkiln.data.{module}.rank_and_world", lambda rank=rank: (rank, world))
            loader = build_loader(tiny_config("", *settings, split), items[:count], VAL)[2]
            batches = list(loader)
            assert (len(batches), min(len(batch.ids) for batch in batches) >= 2) == (len(loader), True)
            for batch in batches:
                steps[batch.step] += batch.positions.tolist() if batch.weights is None else []
        return {step: sorted(positions) for step, positions in steps.items()}

    for count in (16, 17, 19, 22):
        assert counted(count, 1, 1) == counted(count, 1, 4) == counted(count, 4, 1) == counted(count, 2, 2)
