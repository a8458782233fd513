"""A run's steps on a GPU that is not there. Its tensors have a shape, a type and a device, but no values.

So a tensor that was left on the CPU is an error, and so is reading a value on the host. CUDA's autocast rules apply.
It does not run backward, streams, the float16 scaler, DDP or compile, and misses waits in copies to the GPU.
"""

from contextlib import suppress

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode

from vitkiln.engine.inference import evaluate
from vitkiln.engine.training.faults import NonFiniteGuard
from vitkiln.engine.training.loop import Loop
from vitkiln.engine.training.trainer import prepared_run
from vitkiln.models.weights.read import WeightsReader
from vitkiln.utils.torch_internals import tree_leaves

CUDA = torch.device("cuda", 0)
ON_GPU = {"ONLY_CPU": False, "DATA.PIN_MEMORY": False, "DATA.BATCH_SIZE": 18, "DISTILL.SKIP_EVAL": True}
_HOST_READS = (torch.Tensor.cpu, torch.Tensor.numpy, torch.Tensor.__format__)
_MOVES = (torch.Tensor.to, torch.Tensor.copy_, torch.Tensor.__getitem__)  # Their result may be on another device.


class FakeGpu(TorchFunctionMode):
    """Only calls that involve the GPU run under `FakeTensorMode`. The loader needs real values on the CPU."""

    def __init__(self):
        super().__init__()
        self._fake = FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_function__(self, func, types, args=(), kwargs=None):
        leaves = tree_leaves((args, kwargs))
        if not any(
            isinstance(each, FakeTensor) or (isinstance(each, torch.device) and each == CUDA) for each in leaves
        ):
            return func(*args, **kwargs or {})
        if func in _HOST_READS:
            raise RuntimeError(f"{func.__name__} would wait for the GPU")
        with self._fake:
            result = func(*args, **kwargs or {})
        if func in _MOVES and result.device != CUDA and not (kwargs or {}).get("non_blocking"):
            raise RuntimeError(f"{func.__name__} would wait for the GPU")
        return result


class _Evaluated(Exception):
    pass


def steps_on_fake_gpu(config, monkeypatch):
    """Sets a run up as `train` does, trains an epoch and evaluates. Returns the types of the layers' outputs.

    Backward needs a real device, so each gradient is left as an empty tensor. The optimiser steps on those.
    """
    types = set()

    def backward(loss):
        assert loss.device == CUDA and loss.requires_grad and loss.dtype == torch.float32
        for parameter in state.parameters():
            parameter.grad = torch.empty_like(parameter)

    def stop(_):
        raise _Evaluated

    monkeypatch.setattr("torch.cuda.is_bf16_supported", lambda **_: True)
    monkeypatch.setattr("torch.cuda.amp.common.amp_definitely_not_available", lambda: False)
    monkeypatch.delattr("torch.cuda.Stream")
    monkeypatch.setattr("torch.__future__._overwrite_module_params_on_conversion", True)
    monkeypatch.setattr("torch.accelerator.current_accelerator", lambda *_, **__: CUDA)
    monkeypatch.setattr("vitkiln.data.build.default_device", lambda: CUDA)
    monkeypatch.setattr("torch.autograd.backward", backward)
    # These read values on purpose: at the start, after an error, at a log line, and at the end of an evaluation.
    monkeypatch.setattr("vitkiln.data.render.choice.largest_difference", lambda _: 0)
    monkeypatch.setattr("vitkiln.engine.teacher.model.identity_of", lambda _: {})
    monkeypatch.setattr("vitkiln.engine.teacher.members._test_outputs", lambda *_: "")
    for module in ("training.loop", "inference.evaluate"):  # Reading the ids would hide a step's own error.
        monkeypatch.setattr(f"vitkiln.engine.{module}.describe_batch", lambda *_: "")
    monkeypatch.setattr(Loop, "_report", lambda *_: "")
    monkeypatch.setattr(NonFiniteGuard, "review", lambda _: None)
    monkeypatch.setattr(evaluate._Collector, "take_totals", stop)

    with FakeGpu(), prepared_run(config, CUDA, WeightsReader()) as run:
        state = run.loop.state
        assert state.loader.rendered_by == config.DATA.RENDER.replace("auto", "device")
        # The model has been built for CUDA. The optimiser must not find one, or it would ask for its stream.
        monkeypatch.setattr("torch.accelerator.current_accelerator", lambda *_, **__: None)
        for layer in state.model.modules():
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
                layer.register_forward_hook(lambda _, __, output: types.add(output.dtype))
        run.loop.train_epoch(None, lambda _: None)
        assert state.step and state.optimizer.defaults["fused"] and state.optimizer.state
        with suppress(_Evaluated):
            run.validation.score(state)
    return types
