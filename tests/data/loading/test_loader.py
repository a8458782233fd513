import gc
import itertools
import json
import math
import multiprocessing
import os
import shutil
from multiprocessing.reduction import ForkingPickler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import constants
from timm.data.mixup import mixup_target
from timm.data.naflex_transforms import patchify_image
from torchvision import transforms

from helpers.configs import NAFLEX, PLAIN, tiny_config
from helpers.images import unpatch
from helpers.processes import launch
from helpers.programs.record_batches import record
from helpers.runs import assert_same, train
from vitkiln.data import DataError, build_loader
from vitkiln.data.build import build_loader_options
from vitkiln.data.shapes import patch_grid
from vitkiln.data.sources.decode import decode_region
from vitkiln.utils.shared_buffers import BufferPool

BICUBIC = transforms.InterpolationMode.BICUBIC
STATISTICS = {
    "default": (constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD),
    "inception": (constants.IMAGENET_INCEPTION_MEAN, constants.IMAGENET_INCEPTION_STD),
    "clip": (constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD),
}


def train_batches(root, *settings):
    return list(build_loader(tiny_config(root, *settings))[2])


def first_batch(root, *settings):
    return next(iter(build_loader(tiny_config(root, *settings))[2]))


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [transforms.Resize(54, BICUBIC), transforms.CenterCrop(48)]),
        ({"TEST.CROP": False, "DATA.MEAN_AND_STD_TYPE": "clip"}, [transforms.Resize((48, 48), BICUBIC)]),
        ({"DATA.IMG_SIZE": 32, "DATA.MEAN_AND_STD_TYPE": "inception"}, [transforms.Resize((32, 32), BICUBIC)]),
    ],
)
def test_evaluation_matches_torchvision(small_set, settings, steps):
    config = tiny_config(small_set, settings)
    _, dataset, _, loader, mixup_fn = build_loader(config)
    normalise = transforms.Normalize(*STATISTICS[config.DATA.MEAN_AND_STD_TYPE])
    reference = transforms.Compose([*steps, transforms.ToTensor(), normalise])
    theirs = torch.stack([reference(Image.open(path)) for path in sorted(small_set.glob("val/*/*"))])
    samples, targets = map(torch.cat, zip(*loader, strict=True))
    assert (samples - theirs).abs().max() < 2.1 / 255 / 0.224
    assert targets.tolist() == [0] * 4 + [1] * 3 + [2] * 3
    assert (config.MODEL.NUM_CLASSES, len(dataset), mixup_fn) == (3, 10, None)


def test_grey_half_precision_batches(small_set):
    settings = {"AUG.NO_AUG": True, "DATA.MEAN_AND_STD_TYPE": "inception"}
    colour = first_batch(small_set, settings).samples
    grey = first_batch(small_set, settings, {"DATA.IN_CHANS": 1, "DATA.IMG_DTYPE": "float16"}).samples
    assert (grey.dtype, grey.shape) == (torch.float16, (8, 1, 48, 48))
    assert (grey - transforms.Grayscale()(colour)).abs().max() < 0.01


def test_no_augmentation_is_the_centre_square_in_every_epoch(small_set):
    dataset, _, loader, _, _ = build_loader(tiny_config(small_set, {"AUG.NO_AUG": True}))
    steps = [transforms.Resize(48, BICUBIC), transforms.CenterCrop(48), transforms.ToTensor()]
    reference = transforms.Compose([*steps, transforms.Normalize(*STATISTICS["default"])])
    for epoch in (0, 1):
        loader.sampler.set_epoch(epoch)
        batch = next(iter(loader))
        theirs = torch.stack([reference(Image.open(dataset.name(index))) for index in batch.ids])
        assert (batch.samples - theirs).abs().mean() < 0.06
        assert batch.targets.tolist() == [index // 17 for index in batch.ids.tolist()]


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, {"AUG.CUTMIX": 0}) for mode in ("batch", "pair", "pair2", "elem")),
        ("batch", {"AUG.MIXUP": 0}),
        ("elem", {"AUG.MIXUP": 0}),
        ("pair", {"AUG.MIXUP": 0, "AUG.CUTMIX_MINMAX": [0.2, 0.8]}),
    ],
)
def test_targets_say_how_the_pixels_were_mixed(small_set, mode, kind):
    mixed = first_batch(small_set, {"AUG.REPROB": 0, "AUG.MIXUP_MODE": mode}, kind)
    own = first_batch(small_set, PLAIN).samples
    partner = own[[1, 0, 3, 2, 5, 4, 7, 6]]
    if "AUG.CUTMIX" in kind:
        weights = ((mixed.samples - partner) * (own - partner)).sum((1, 2, 3)) / ((own - partner) ** 2).sum((1, 2, 3))
        assert (mixed.samples - torch.lerp(partner, own, weights.view(-1, 1, 1, 1))).abs().max() < 0.012
    else:
        differ, kept = (own != partner).any(1), (mixed.samples == own).all(1)
        assert (kept | (mixed.samples == partner).all(1)).all()
        rows, columns = (differ & ~kept).any(2).sum(1), (differ & ~kept).any(1).sum(1)
        weights = 1 - rows * columns / 48**2
    for slot, weight in enumerate(weights):
        expected = mixup_target(mixed.labels[[slot, slot ^ 1]], 3, weight, smoothing=0.1)[0]
        assert mixed.targets[slot] == pytest.approx(expected, abs=2e-3)
    distinct = 1 + int((weights.sort().values.diff() > 1e-3).sum())
    assert distinct == {"batch": 1, "pair": 4, "pair2": 4, "elem": 8}[mode]


@pytest.mark.parametrize("layout", [{}, NAFLEX, {**NAFLEX, "AUG.REUNIT": "patch"}], ids=["square", "region", "patch"])
@pytest.mark.parametrize("mode", ["const", "rand", "pixel"])
def test_erasing(small_set, mode, layout):
    erased = first_batch(small_set, PLAIN, layout, {"AUG.REPROB": 1, "AUG.REMODE": mode}).samples
    whole = first_batch(small_set, PLAIN, layout).samples
    fills = []
    for slot in range(8):
        after, before = (unpatch(side, slot, 8) if layout else side[slot].permute(1, 2, 0) for side in (erased, whole))
        changed = (after != before).any(2)
        assert 0.01 < changed.float().mean() < 0.38
        if "AUG.REUNIT" in layout:
            assert set(torch.nn.functional.avg_pool2d(changed[None].float(), 8).unique().tolist()) == {0, 1}
        else:
            assert changed.sum() == changed.any(0).sum() * changed.any(1).sum()
        fills.append(after[changed])
    if layout:
        assert not erased["patch_valid"].all()
        assert not erased["patches"][~erased["patch_valid"]].any()
    if mode == "pixel":
        assert (torch.cat(fills).mean(), torch.cat(fills).std()) == pytest.approx((0, 1), abs=0.06)
        assert all(fill.std(0).min() > 0.5 for fill in fills)
    else:
        assert len(torch.cat(fills).unique(dim=0)) == {"const": 1, "rand": 8}[mode]
        assert torch.cat(fills).any() == (mode == "rand")


def test_patch_grids_fill_the_length_and_keep_the_aspect():
    assert [patch_grid(aspect, 256) for aspect in (1, 4, 1 / 16, 1e5)] == [(16, 16), (8, 32), (64, 4), (1, 256)]
    for aspect in np.geomspace(0.2, 5, 200):
        rows, columns = patch_grid(aspect, 576)
        assert 0.9 * 576 < rows * columns <= 576
        assert abs(math.log(columns / rows / aspect)) < 0.1


def test_naflex_evaluation_is_timms_patchify_of_the_whole_image(small_set):
    _, dataset, _, loader, _ = build_loader(tiny_config(small_set, NAFLEX, {"TEST.CROP": False}))
    samples, _ = next(iter(loader))
    assert samples["patches"].shape == (8, 36, 192)
    for slot in range(8):
        image = Image.open(dataset.name(slot))
        rows, columns = patch_grid(image.width / image.height, 36)
        tensor = transforms.ToTensor()(image.resize((columns * 8, rows * 8), Image.BICUBIC))
        patches, coord, _ = patchify_image(transforms.Normalize(*STATISTICS["default"])(tensor), (8, 8))
        valid = samples["patch_valid"][slot]
        assert torch.equal(samples["patch_coord"][slot][valid], coord)
        assert (samples["patches"][slot][valid] - patches).abs().max() < 0.04


def test_naflex_steps_vary_and_pairs_share_a_grid(small_set):
    settings = {"DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 8], "DATA.BATCH_SIZE": 2, "AUG.RATIO": [0.3, 3]}
    batches = train_batches(small_set, NAFLEX, settings)
    shapes = {tuple(batch.samples["patches"].shape) for batch in batches}
    assert shapes == {(count, length, size, size, 3) for count, length in ((2, 36), (4, 16)) for size in (4, 8)}
    assert all(torch.equal(batch.samples["patch_coord"][::2], batch.samples["patch_coord"][1::2]) for batch in batches)


def test_kept_batches_are_not_overwritten_and_the_global_generator_is_left_alone(small_set):
    state = torch.get_rng_state()
    kept = [
        (batch, batch.samples.clone()) for batch in build_loader(tiny_config(small_set, {"DATA.NUM_WORKERS": 2}))[2]
    ]
    assert len(kept) == 6
    assert all(torch.equal(batch.samples, copy) for batch, copy in kept)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("settings", "pattern"), [(PLAIN, "aaabbbcccddd"), ({}, "abababcdcdcd")])
@pytest.mark.usefixtures("no_inspection")
def test_repeats_are_different_views_of_one_decode(small_set, monkeypatch, settings, pattern):
    decodes = []
    monkeypatch.setattr(
        "vitkiln.data.datasets.images.decode_region", lambda *args: decodes.append(1) or decode_region(*args)
    )
    batches = train_batches(small_set, settings, {"AUG.REPEATS": 3, "DATA.BATCH_SIZE": 12})
    ids = batches[0].ids.tolist()
    assert [ids.index(each) for each in ids] == [pattern.index(each) for each in pattern]
    assert (len(batches), len(decodes), len(batches[0].samples.unique(dim=0))) == (4, 16, 12)


def test_an_odd_batch_cannot_be_mixed(small_set):
    with pytest.raises(DataError, match="BATCH_SIZE is 3"):
        build_loader(tiny_config(small_set, {"DATA.BATCH_SIZE": 3}))


def test_data_depends_only_on_its_seed_and_the_global_batch(small_set, tmp_path):
    recipes = [{"AUG.RECOUNT": 3}, {**NAFLEX, "DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 8], "AUG.MIXUP_MODE": "elem"}]
    expected = [record(small_set, recipe) for recipe in recipes]
    assert len(set(expected[0].values())) == 96
    for split in (
        {"DATA.NUM_WORKERS": 2, "DATA.START_METHOD": "fork", "SEED": 5},
        {"DATA.BATCH_SIZE": 2, "TRAIN.ACCUMULATION_STEPS": 4},
    ):
        assert [record(small_set, recipe | split) for recipe in recipes] == expected
    assert record(small_set, recipes[1] | {"DATA.NUM_WORKERS": 1, "DATA.START_METHOD": "spawn"}) == expected[1]
    assert not set(record(small_set, {"DATA.SEED": 1}).values()) & set(expected[0].values())

    cases = json.dumps([recipe | {"DATA.BATCH_SIZE": 4} for recipe in recipes])
    launch(small_set, tmp_path, cases, ranks=2, script="tests/helpers/programs/record_batches.py")
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for first, second, whole in zip(*ranks, expected, strict=True):
        assert not first.keys() & second.keys()
        assert first | second == whole


def test_reading_ahead_across_epochs_changes_no_batch(small_set):
    ahead, plain = (build_loader(tiny_config(small_set, NAFLEX, {"DATA.NUM_WORKERS": count}))[2] for count in (2, 0))
    # In order, the same epoch again, a jump, a pass that is broken off, and a start in the middle.
    for epoch, position, steps in [
        (0, 0, None),
        (1, 0, None),
        (1, 0, None),
        (5, 0, None),
        (6, 0, 2),
        (7, 0, None),
        (8, 16, None),
        (9, 0, None),
    ]:
        passes = []
        for loader in (ahead, plain):
            loader.sampler.set_epoch(epoch, position)
            passes.append(list(map(tuple, itertools.islice(loader, steps))))
        assert_same(*passes)
        assert ahead.state_dict() == plain.state_dict()
    assert ahead.sampler.passes < plain.sampler.passes


@pytest.mark.parametrize(("cores", "ranks", "workers"), [(2, 1, 2), (2, 8, 1), (96, 8, 11), (256, 1, 32)])
def test_auto_workers_share_the_cores(monkeypatch, cores, ranks, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert build_loader_options(tiny_config("", {"DATA.NUM_WORKERS": "auto"})).workers == workers


def test_a_workers_buffer_is_used_again_only_when_no_view_of_it_is_left(small_set):
    settings = {"DATA.BATCH_SIZE": 2}
    expected = [raw["samples"].values[1] for raw in build_loader(tiny_config(small_set, settings))[2].loader]
    loader = build_loader(tiny_config(small_set, settings, {"DATA.NUM_WORKERS": 1}))[2].loader
    kept = [raw["samples"].values[1] if number % 3 == 0 else None for number, raw in enumerate(loader)]
    assert_same(kept[::3], expected[::3])

    pool = BufferPool()
    first = pool.take(10)
    borrowed = ForkingPickler.loads(ForkingPickler.dumps(pool.lend(first)))[2:]
    assert pool.take(10).data_ptr() != first.data_ptr()
    del borrowed
    assert pool.take(10).data_ptr() == first.data_ptr()


def test_too_little_shared_memory_is_found_at_the_start(small_set, tmp_path, monkeypatch):
    """Three batches of 8 for training and two for validation, of 48 by 48 pixels, on each of 8 ranks: 2.2 MB."""
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2_000_000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    for flags in ([], ["--dry-run"]):
        with pytest.raises(SystemExit, match=r"about 2\.2 MB of shared memory.*--shm-size"):
            train(small_set, tmp_path, {"DATA.NUM_WORKERS": 1}, flags=flags)


def test_a_second_iterator_takes_nothing_from_the_first(small_set):
    for loader in build_loader(tiny_config(small_set, {"DATA.NUM_WORKERS": 1, "DATA.BATCH_SIZE": 4}))[2:4]:
        expected, seen = [batch.ids.tolist() for batch in loader], []
        for number, batch in enumerate(loader):
            seen.append(batch.ids.tolist())
            if number == 1:
                assert next(iter(loader)).ids.tolist() == expected[0]
        assert seen == expected == [batch.ids.tolist() for batch in loader]


def test_a_dropped_loader_ends_its_workers_at_once(small_set):
    """In a reference cycle they would live until a collection, in which torch waits five seconds for each."""
    loader = build_loader(tiny_config(small_set, {"DATA.NUM_WORKERS": 1}))[2]
    before = set(multiprocessing.active_children())
    gc.disable()
    try:
        assert len(list(loader)) == len(loader)
        (worker,) = set(multiprocessing.active_children()) - before
        del loader
        assert not worker.is_alive()
    finally:
        gc.enable()
