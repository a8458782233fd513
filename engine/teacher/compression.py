"""Fitting the projection that compresses a teacher's patches, before a store's first record is written."""

from typing import Any

import numpy as np
import torch
from yacs.config import CfgNode

from vitkiln.data.augment.recipe import build_recipe
from vitkiln.data.build import build_sweep_loader
from vitkiln.data.datasets.images import Images
from vitkiln.data.store.outputs import PATCHES
from vitkiln.data.store.patches import Projection, patch_record_type, projection_hash, sample_tokens
from vitkiln.engine.inference.evaluate import checked_finite
from vitkiln.engine.teacher.model import Teacher
from vitkiln.utils.distributed import gather_on_first_rank, rank
from vitkiln.utils.log import log

VIEWS, _TOKENS_A_VIEW = 512, 64
_HELD_OUT_SHARE = 1 / 8


def patch_settings(config: CfgNode, teacher: Teacher) -> dict[str, Any]:
    """For the manifest. A teacher may have fewer tokens or values than the config asks for."""
    width = teacher.widths[PATCHES]
    return {
        "tokens": min(config.DISTILL.PATCH_TOKENS, teacher.token_count),
        "components": min(config.DISTILL.PATCH_COMPONENTS, width),
        "width": width,
    }


def fit_projection(config: CfgNode, teacher: Teacher, train: Images) -> tuple[dict[str, Any], bytes]:
    """On the first rank, the manifest's `patches` and the projection's file. It is scored on other views."""
    recipe, epoch, settings = build_recipe(config), config.TRAIN.START_EPOCH, patch_settings(config, teacher)
    order = recipe.epoch_order(train)
    loader = build_sweep_loader(train, recipe, teacher.config, [])
    loader.sampler.set_views(epoch, *order.views(epoch).at(np.arange(min(VIEWS, order.length))))
    by_position: dict[int, Any] = {}
    for batch, outputs in teacher.run_over(loader, "fitting the compression"):
        features, positions = checked_finite(outputs[PATCHES], batch, train, "teacher"), batch.positions.cpu().numpy()
        sample = sample_tokens(features, min(_TOKENS_A_VIEW, teacher.token_count), epoch, positions)
        by_position.update(zip(positions.tolist(), sample.tokens.float().cpu().numpy(), strict=True))
    by_position = {
        position: each for of_rank in gather_on_first_rank(by_position) if of_rank for position, each in of_rank.items()
    }
    if rank() != 0:
        return {}, b""
    tokens = torch.from_numpy(np.stack([by_position[position] for position in sorted(by_position)]))
    held_out = max(1, int(_HELD_OUT_SHARE * len(tokens)))
    projection = Projection.fit(tokens[: max(1, len(tokens) - held_out)].flatten(0, 1), settings["components"])
    contents = projection.to_bytes()
    return settings | {"projection": projection_hash(contents)} | projection.measure(
        tokens[-held_out:].flatten(0, 1)
    ), contents


def log_compression(patches: dict[str, Any]) -> None:
    size = patch_record_type(patches["tokens"], patches["components"]).itemsize
    log.info(
        f"Patches: {size:,} bytes a view, for {patches['tokens']} tokens of {patches['components']} components. They "
        f"keep {patches['variance kept']:.1%} of the variance of the {patches['width']} features, at a cosine of "
        f"{patches['cosine']:.3f}"
    )
