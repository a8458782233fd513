import sys

import pytest

from helpers.configs import RESNET, words
from helpers.runs import train
from vitkiln.main import main


@pytest.fixture(scope="session")
def export():
    def run(weights, to, *flags, opts=None):
        keys = ["--opts", *words(opts)] if opts else []
        main(["export", "--resume", str(weights), "--to", str(to), *map(str, flags), *keys])
        return to

    return run


@pytest.fixture(scope="session")
def probed(tmp_path_factory):
    """Gives the checkpoint of a random backbone with a fitted head, whose outputs depend strongly on the image."""

    def run(data, *settings):
        train(data, output := tmp_path_factory.mktemp("probed"), *settings, flags=["probe"])
        return next(output.glob("*/*/ckpt_best.pth"))

    return run


@pytest.fixture(scope="session")
def resnet(small_set, probed):
    return probed(small_set, RESNET)


@pytest.fixture(scope="session")
def resnet_onnx(resnet, export, tmp_path_factory):
    """Tests must not change it."""
    return export(resnet, tmp_path_factory.mktemp("onnx") / "model.onnx")


@pytest.fixture(scope="session")
def openvino():
    """Compiles a model's bytes in a second runtime."""
    sys.modules["openvino_telemetry"] = None  # OpenVINO then takes a stub, which sends nothing.
    import openvino

    core = openvino.Core()
    return lambda model: core.compile_model(core.read_model(model), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
