"""The command `throughput`."""

import re
from types import SimpleNamespace

import pytest
import timm
import torch

from helpers.configs import NAFLEX, RESNET
from helpers.runs import train
from vitkiln.main import main
from vitkiln.scripts import throughput


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    for name in ("WARMUP_SECONDS", "MEASURE_SECONDS"):
        monkeypatch.setattr(throughput, name, 0.01)


def table(capsys):
    header, *rows = (re.split(r"  +", line) for line in capsys.readouterr().out.splitlines())
    return header, rows


def test_the_times_are_those_of_the_models_passes(small_set, tmp_path, capsys, monkeypatch):
    """On a clock that only the model advances, a pass takes a quarter of a second."""
    now, create_model = [0.0], throughput.create_model

    def create_slow_model(*args):
        model = create_model(*args)
        model.register_forward_hook(lambda *_: now.append(now[-1] + 0.25))
        return model

    monkeypatch.setattr(throughput, "create_model", create_slow_model)
    monkeypatch.setattr(throughput, "time", SimpleNamespace(perf_counter=lambda: now[-1]))
    train(small_set, tmp_path, NAFLEX, flags=["--throughput"])
    header, (row,) = table(capsys)
    assert header[4:] == ["ms alone", "ms an image in 8", "images/s"]
    assert (row[1], row[4:]) == ("36 patches", ["250.00", "31.25", "32.0"])


def test_names_need_neither_data_nor_a_download(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: pytest.fail("It loads weights."))
    main(["throughput", "test_resnet", "timm:test_vit", "--batch-size", "2"])
    for name, row in zip(("test_resnet", "test_vit"), table(capsys)[1], strict=True):
        count = sum(map(torch.numel, timm.create_model(name).parameters()))
        assert row[1:4] == ["160 pixels", f"{count:,}", f"{4 * count / 1e6:.1f}"]
    assert not list(tmp_path.iterdir())


def test_a_recipe_is_measured_and_not_its_demo(capsys):
    main(["throughput", "--cfg", "vit_naflex.yaml", "--batch-size", "1", "--opts", "MODEL.NAFLEXVIT.DEPTH", "1"])
    assert "demo" not in table(capsys)[1][0][0]


def test_a_run_its_onnx_file_and_another_programs(small_set, tmp_path, capsys):
    train(small_set, tmp_path, RESNET, {"TRAIN.EPOCHS": 1})
    (run,), ours, theirs = tmp_path.glob("*/default"), tmp_path / "ours.onnx", tmp_path / "theirs.onnx"
    main(["export", "--resume", str(run), "--to", str(ours), "--with-preprocessing"])
    torch.onnx.export(torch.nn.Conv2d(1, 2, 3).eval(), (torch.zeros(4, 1, 9, 7),), theirs, verbose=False)
    capsys.readouterr()
    main(["throughput", str(run), str(ours), str(theirs)])
    rows = table(capsys)[1]
    assert [row[1] for row in rows] == ["48 pixels", "48 pixels", "1 x 9 x 7"]
    assert rows[1][2] == f"{ours.stat().st_size / 1e6:.1f}" and all(float(row[-1]) > 0 for row in rows)
