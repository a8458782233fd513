"""Models, tasks and data sets as users write them, for `MODEL.FACTORY`, `TRAIN.TASK` and `DATA.FACTORY`."""

import os
import time

import numpy as np
import timm
import torch
import torch.nn.functional as F
from timm.models import register_model
from torch import nn

from helpers.images import picture
from vitkiln.data import BatchPart
from vitkiln.engine import Classification, PerImage, Task


class Awkward(nn.Module):
    """All that a plain module may do and timm's do not."""

    def __init__(self, classes):
        super().__init__()
        self.module = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.BatchNorm2d(4), nn.Dropout(0.1))  # Named as DDP's is.
        self.lazy = nn.LazyLinear(8)
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight = self.first.weight
        self.unused = nn.Linear(2, 2)
        self.out = nn.Linear(8, classes)

        self.register_buffer("noise", torch.rand(8), persistent=False)

    def train(self, mode=True):
        super().train(mode)  # It forgets to return itself.

    def features(self, images):
        x = self.module(images)
        return self.second(self.first(self.lazy(x.view(x.size(0), -1))).tanh())

    def forward(self, images):
        return self.out(self.features(images) + self.noise)


def awkward(config):
    return Awkward(config.MODEL.NUM_CLASSES)


class Linear(nn.Module):
    def __init__(self, classes):
        super().__init__()
        self.body, self.unused, self.out = nn.Linear(3, 8), nn.Linear(2, 2), nn.Linear(8, classes)

    def features(self, samples):
        if isinstance(samples, dict):
            return self.body(
                samples["patches"].unflatten(2, (-1, 3)).mean(2).sum(1) / samples["patch_valid"].sum(1, True)
            )
        return self.body(samples.mean((2, 3)))

    def forward(self, samples):
        return self.out(self.features(samples))


def linear(config):
    return Linear(config.MODEL.NUM_CLASSES)


def too_wide(config):
    return Linear(5)


@register_model
def registered_linear(pretrained=False, num_classes=1000, **_):
    return Linear(num_classes)


def timms_own(config):
    return timm.create_model("test_resnet", num_classes=config.MODEL.NUM_CLASSES)


def timms_with_new_head(config):
    model = timm.create_model("test_resnet")
    model.fc = nn.Sequential(nn.Linear(model.num_features, 7), nn.Linear(7, config.MODEL.NUM_CLASSES))
    return model


class Widths(BatchPart):
    def keep(self, sample):
        return sample.image.shape[1]

    def fields(self, request, kept):
        return {"width": np.array(kept, np.float32) / 100}


class Regression(Task):
    """Predicts each image's width. It never calls `forward`, and runs the model twice."""

    best_metric = ("mae", "min")

    def batch_parts(self, dataset, training):
        return [Widths()]

    def train_step(self, model, batch):
        first, second = (model.out(model.features(batch.samples))[:, 0] for _ in range(2))
        return {"loss": ((first + second) / 2 - batch.extras["width"]).square().sum(), "one": len(first)}

    def eval_step(self, model, batch):
        errors = (model(batch.samples)[:, 0] - batch.extras["width"]).abs()
        return {"mae": errors.sum(), "errors": PerImage(errors), "counts": F.one_hot(batch.labels, 3).sum(0)}

    def metrics(self, totals, samples):
        median, ants = totals["errors"].median(), totals["counts"][0]
        return super().metrics(totals, samples) | {"median": median, "ants": ants, "last": totals["errors"][-1]}


class AgainstTeacher(Task):
    def train_step(self, model, batch):
        return {"loss": (model(batch.samples).softmax(1) - batch.teacher_logits.softmax(1)).square().sum()}


class Returning(Classification):
    """Returns what `CUSTOM.result` names."""

    def __init__(self, config):
        self.result = config.CUSTOM.result

    def train_step(self, model, batch):
        loss = model(batch.samples).square()
        results = {
            "tensor": loss.sum(),
            "no loss": {"cost": loss.sum()},
            "vector": {"loss": loss},
            "detached": {"loss": loss.sum().item()},
            "reserved": {"loss": loss.sum(), "lr": 1},
        }
        return results[self.result]


def fail_in(place, config):
    if place == config.CUSTOM.place:
        raise {"reset": ConnectionResetError, "stop": StopIteration, "peer": RuntimeError}[config.CUSTOM.error](
            "one reset by peer"
        )


class FailingSet:
    def __init__(self, config):
        self.config = config

    def __len__(self):
        return 16

    def __getitem__(self, index):
        if index == 7:
            fail_in("item", self.config)
        return picture(index), index % 2


def failing_data(config):
    def stream(shard):
        yield from [(picture(0), 0)] * 3
        fail_in("stream", config)

    fail_in("data factory", config)
    return FailingSet(config), stream


def failing_model(config):
    fail_in("model factory", config)
    model = linear(config)
    model.register_forward_hook(lambda module, *_: fail_in("training" if module.training else "evaluation", config))
    return model


def failing_task(config):
    fail_in("task factory", config)
    return Classification()


def slow_on_rank_1(config):
    """It opens its data late, as when building an index, and gets stuck in validation."""
    delay = 5 * int(os.environ["RANK"])
    time.sleep(delay)

    def val(shard):
        time.sleep(2 * delay)
        yield picture(0), 0

    return [(picture(0), 0)] * 16, val


class WithState(Linear):
    def __init__(self, config):
        super().__init__(config.MODEL.NUM_CLASSES)
        self.state = {"mean": np.mean([1.0]) if config.CUSTOM.numpy else 1.0}

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class UnsummedEvaluation(Classification):
    def eval_step(self, model, batch):
        return {"acc1": model(batch.samples)[:, 0]}


class WithProjection(Classification):
    """Its loss and its evaluation both go through a layer that the model does not have."""

    def own_modules(self, model):
        self.projection = nn.Sequential(nn.Linear(3, 3), nn.Dropout(self.dropout))
        return {"projection": self.projection}

    def __init__(self, config):
        super().__init__()
        self.dropout = config.CUSTOM.get("dropout", 0)

    def train_step(self, model, batch):
        return {"loss": self.loss(self.projection(model(batch.samples)), batch)}

    def eval_step(self, model, batch):
        return super().eval_step(lambda samples: self.projection(model(samples)), batch)
