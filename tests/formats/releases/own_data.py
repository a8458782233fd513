"""Factories for the runs and exports that name their own code."""

from pathlib import Path

from PIL import Image
from torch import nn


class Photos:
    classes = ("ant", "bee", "cat")

    def __init__(self):
        self.files = sorted(Path("data/folders/train").glob("*/*.png"))

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        file = self.files[index]
        with Image.open(file) as image:
            return image.convert("RGB"), self.classes.index(file.parent.name)


def data(config):
    return Photos(), None


def model(config):
    layers = nn.Conv2d(3, 8, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, config.MODEL.NUM_CLASSES))
