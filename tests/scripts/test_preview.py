"""`preview`."""

import numpy as np
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers.configs import tiny_config
from helpers.runs import run_args
from vitkiln.data import build_loader
from vitkiln.data.loading.preview import CAPTION, CELL, GAP
from vitkiln.main import main


def test_preview_shows_the_models_input(small_set, tmp_path):
    settings = {"DATA.IMG_SIZE": CELL, "AUG.REPROB": 1, "AUG.REMODE": "const", "DATA.MEAN_AND_STD_TYPE": "inception"}
    main(["preview", *run_args(small_set, tmp_path, settings)])
    (path,) = tmp_path.glob("*/*/preview.png")
    samples, _ = next(iter(build_loader(tiny_config(small_set, settings))[2]))
    tile = np.array(Image.open(path))[GAP + CAPTION // 2 :, GAP:][:CELL, :CELL]
    assert np.abs(tile - (samples[0].permute(1, 2, 0).numpy() + 1) * 127.5).max() < 0.51
    assert EventAccumulator(str(path.parent)).Reload().Tags()["images"] == ["train/first_batch"]
