"""Configs of models small enough for tests, and settings that many tests add to them."""

from pathlib import Path

from vitkiln.config import load_config
from vitkiln.data.splits.opening import Purpose, open_data_path
from vitkiln.data.splits.spec import DataSpec

ROOT = Path(__file__).resolve().parents[2]
TINY = str(ROOT / "tests" / "tiny.yaml")
NAFLEX = {"DATA.NAFLEX.ENABLED": True}
PLAIN = {"AUG.MIXUP": 0, "AUG.CUTMIX": 0, "AUG.REPROB": 0}


SGD = {"TRAIN.OPTIMIZER.NAME": "sgd", "TRAIN.BASE_LR": 3, "MODEL.DROP_PATH_RATE": 0, "TRAIN.EPOCHS": 1}


RESNET = {"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_resnet"}


TINY_VIT = {"MODEL.TYPE": "tiny_vit", "DATA.IMG_SIZE": 64, "MODEL.TINY_VIT.EMBED_DIMS": [8, 16, 16, 32],
            "MODEL.TINY_VIT.NUM_HEADS": [1, 2, 2, 4], "MODEL.TINY_VIT.DEPTHS": [1, 1, 2, 1]}  # fmt: skip


SWIN, SWINV2 = (
    {"MODEL.TYPE": kind.lower(), "DATA.IMG_SIZE": 64, f"MODEL.{kind}.EMBED_DIM": 12, f"MODEL.{kind}.WINDOW_SIZE": 4}
    for kind in ("SWIN", "SWINV2")
)


def words(*settings):
    return [str(word) for group in settings for pair in group.items() for word in pair]


def tiny_config(root, *settings):
    return load_config(TINY, words({"DATA.DATA_PATH": root}, *settings))


def open_datasets(config, trains, split="val"):
    """Return the training set and the set to score of a config's data path."""
    return open_data_path(DataSpec.from_config(config), Purpose.TRAIN if trains else Purpose.SCORE, split)
