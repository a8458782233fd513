"""Training a tiny model in this process, and reading what its run wrote."""

import json
from pathlib import Path

import torch

from helpers.configs import TINY, words
from vitkiln.main import main


def run_args(root, output, *settings):
    return ["--cfg", TINY, "--data-path", str(root), "--output", str(output), "--opts", *words({"SEED": 0}, *settings)]


def metrics(output, split):
    (path,) = Path(output).glob("*/*/metrics.jsonl")
    return [line for line in map(json.loads, path.read_text().splitlines()) if line["split"] == split]


def checkpoint(output, name):
    (path,) = Path(output).glob(f"*/*/{name}")
    return torch.load(path, weights_only=True)


def train(root, output, *settings, flags=()):
    main([*flags, *run_args(root, output, *settings)])


def assert_same(first, second, **tolerance):
    torch.testing.assert_close(first, second, **(tolerance or {"rtol": 0, "atol": 0}))
