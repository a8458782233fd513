"""`embed`, against `predict`."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from helpers.configs import NAFLEX
from helpers.processes import launch
from helpers.runs import checkpoint, train
from vitkiln.main import main


def embed(weights, folder, to):
    return ["embed", "--resume", str(weights), str(folder), "--to", str(to), "--batch-size", "8"]


def test_features_are_the_input_of_the_head_in_predicts_order_on_any_number_of_ranks(small_set, tmp_path, capsys):
    train(small_set, tmp_path, NAFLEX, {"TRAIN.EPOCHS": 1})
    weights, folder = (
        next(tmp_path.glob("*/*/ckpt_best.pth")),
        small_set / "train/ant",
    )  # Its 17 images give one rank a batch more than the other.
    main(embed(weights, folder, tmp_path / "one.npz"))
    launch(*embed(weights, folder, tmp_path / "two.npz"), ranks=2)
    capsys.readouterr()
    main(["predict", "--resume", str(weights), str(folder), "--format", "json"])
    predicted = json.loads(capsys.readouterr().out)

    one, two = np.load(tmp_path / "one.npz"), np.load(tmp_path / "two.npz")
    assert one["names"].tolist() == two["names"].tolist() == [result["file"] for result in predicted]
    np.testing.assert_allclose(one["embeddings"], two["embeddings"], atol=1e-5)
    state = checkpoint(tmp_path, "ckpt_best.pth")["model"]
    logits = F.linear(torch.from_numpy(one["embeddings"]), state["head.weight"], state["head.bias"])
    expected = [result["top"][0]["probability"] for result in predicted]
    assert logits.softmax(1).amax(1).tolist() == pytest.approx(expected, abs=1e-4)
