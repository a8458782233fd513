"""The command `throughput`."""

from types import SimpleNamespace

from helpers.configs import NAFLEX
from helpers.runs import train
from vitkiln.engine.device import place_model


def test_the_rate_is_that_of_the_models_passes(small_set, tmp_path, capsys, monkeypatch):
    """On a clock that only the model advances, a pass of 8 images takes a quarter of a second."""
    now = [0.0]

    def place_slow_model(*args, **options):
        model = place_model(*args, **options)
        model.register_forward_hook(lambda *_: now.append(now[-1] + 0.25))
        return model

    monkeypatch.setattr("vitkiln.scripts.throughput.place_model", place_slow_model)
    monkeypatch.setattr("vitkiln.scripts.throughput.time", SimpleNamespace(perf_counter=lambda: now[-1]))
    train(small_set, tmp_path, NAFLEX, flags=["--throughput"])
    assert "throughput 32.0 images/s per process, at batch size 8" in capsys.readouterr().out
