"""Opening a store: what it refuses, what a student may change, and replaying its epochs."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import vitkiln.data.sources.decode
from helpers.configs import NAFLEX, tiny_config
from vitkiln.config import SCHEMA
from vitkiln.data import DataError, DistillDataset, build_loader
from vitkiln.data.augment.views import Recipe
from vitkiln.data.render import ops
from vitkiln.data.sampling.plan import epoch_content


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (
            {"AUG.AUTO_AUGMENT": "rand-m5-mstd0.5-inc1"},
            "rand-m9-mstd0.5-inc1 in the store, rand-m5-mstd0.5-inc1 in this run",
        ),
        ({"DATA.SEED": 1}, "DATA.SEED: 0 in the store, 1 in this run"),
        ({"AUG.MIXUP_MODE": "elem"}, "pair in the store, elem in this run"),
        ({"AUG.MIXUP": 0, "AUG.CUTMIX": 0}, "AUG.MIXUP: 0.8 in the store, off in this run"),
        ({"AUG.SCALE": [0.5, 1]}, "AUG.SCALE"),
        ({"AUG.NO_AUG": True}, "AUG.NO_AUG"),
        ({"TRAIN.EPOCHS": 3}, "2 complete epochs and lacks 1"),
    ],
)
def test_other_views_are_refused(original, settings, message):
    with pytest.raises(DataError, match=message):
        original.loader(settings)


def test_what_a_student_may_change(original):
    def outputs(*settings):
        pairs = [
            zip(batch.positions.tolist(), batch.teacher_logits.tolist(), strict=True)
            for batch in original.loader(*settings)
        ]
        return dict(pair for each in pairs for pair in each)

    changes = {
        "DATA.IMG_SIZE": 32,
        "DATA.MEAN_AND_STD_TYPE": "inception",
        "SEED": 9,
        "DATA.BATCH_SIZE": 4,
        "DATA.IN_CHANS": 1,
    }
    harmless = {"AUG.COLOR_JITTER": 0.1, "AUG.AUTO_AUGMENT": "rand-inc1-m9-mstd0.5", "DATA.NUM_WORKERS": 1}
    assert outputs().items() <= outputs(changes, harmless).items()
    assert original.loader(changes).batches.renderer == original.loader().batches.renderer


def test_a_store_that_a_program_assigns_is_mixed_by_pairs(original):
    config = tiny_config(original.data)
    config.defrost()
    config.DISTILL.TEACHER_LOGITS_PATH = str(original.store)
    assigned, loaded = next(iter(build_loader(config)[2])), next(iter(original.loader()))
    assert torch.equal(assigned.samples, loaded.samples)


def test_every_stage_that_a_key_names_is_a_recipes():
    stages = Recipe.from_config(tiny_config("unused")).stages()
    assert {key.view for key in SCHEMA.keys.values() if key.view} == stages.keys()


def test_an_image_replaced_in_a_large_set_is_refused_when_it_is_used(saved, monkeypatch):
    path = sorted(saved.data.glob("train/*/*"))[epoch_content(21, 0, 0)[-1]]
    Image.open(path).transpose(Image.FLIP_LEFT_RIGHT).save(path)
    monkeypatch.setattr("vitkiln.data.store.stored_images.MOST_READ", 1)
    loader = saved.loader({"DATA.BATCH_SIZE": 2})
    with pytest.raises(DataError, match=f"{path.name} is not the image that the teacher saw.*run save-logits"):
        list(loader)


def test_drift_is_noticed_and_one_level_is_tolerated(original, monkeypatch):
    def nudged(function):
        def call(*args, **kwargs):
            image = function(*args, **kwargs)
            return (image + np.random.default_rng(0).integers(-1, 2, image.shape)).clip(0, 255).astype(np.uint8)

        return call

    monkeypatch.setattr(vitkiln.data.sources.decode, "_decode_any", nudged(vitkiln.data.sources.decode._decode_any))
    monkeypatch.setattr("vitkiln.data.render.frames.resize", nudged(vitkiln.data.render.frames.resize))
    for module in ("render.frames", "store.probes"):
        monkeypatch.setattr(f"vitkiln.data.{module}.apply_op", nudged(ops.apply_op))
    assert len(original.loader()) == 2
    decode, brightness = vitkiln.data.sources.decode._decode_any, ops.TABLES["brightness"]
    for target, drifted, message in [
        (
            "vitkiln.data.sources.decode._decode_any",
            lambda *args: decode(*args)[..., ::-1].copy(),
            "decoding and resizing",
        ),
        (
            "vitkiln.data.render.ops.TABLES",
            ops.TABLES | {"brightness": lambda factor: brightness(factor * 1.2)},
            "brightness",
        ),
        ("vitkiln.data.render.canvas.mix_frames", lambda own, partner, *_: partner, "view"),
        ("vitkiln.data.augment.views.ERASE_AREA", (0.02, 0.3), "the random draws differ"),
    ]:
        with monkeypatch.context() as patch, pytest.raises(DataError, match=f"rendered differently.*{message}"):
            patch.setattr(target, drifted)
            original.loader()


def test_damaged_and_newer_stores(saved):
    with open(saved.store / "epoch_1.logits", "r+b") as file:
        file.truncate(100)
    with pytest.raises(DataError, match="has 100 bytes, not 374"):
        saved.loader()
    manifest = saved.store / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(DataError, match="format 99"):
        saved.loader()


def test_reused_epochs_hold_the_same_views_in_a_fresh_order(original):
    loader = original.loader({"TRAIN.EPOCHS": 9, "DISTILL.REUSE_EPOCHS": True, "DATA.BATCH_SIZE": 2})

    def epoch(number):
        loader.sampler.set_epoch(number)
        return [(batch.samples.sum().item(), batch.teacher_logits.tolist()) for batch in loader]

    stored, again, once_more = epoch(1), epoch(3), epoch(5)
    assert sorted(stored) == sorted(again) == sorted(once_more)
    assert stored != again != once_more


def test_repeated_views_are_stored_and_replays_that_never_show_many_images_are_refused(saved):
    repeats = {"AUG.REPEATS": 3}
    with pytest.raises(DataError, match="REPEATS: off in the store, 3 in this run"):
        saved.loader(repeats)
    shutil.rmtree(saved.store)
    saved.save(repeats)
    saved.run("check-logits", NAFLEX, repeats, {"DATA.BATCH_SIZE": 2, "DISTILL.CHECK_TOLERANCE": 1e-4})
    batch = next(iter(saved.loader(repeats)))
    assert batch.ids[0] == batch.ids[2]
    assert not torch.equal(batch.teacher_logits[0], batch.teacher_logits[2])

    sampler, shown = saved.loader(repeats, {"DATA.BATCH_SIZE": 2}).sampler, set()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        shown |= {index for request in sampler for index in request.ids.tolist()}
    with pytest.raises(DataError, match=rf"\({21 - len(shown)}\) are never shown"):
        saved.loader(repeats, {"DISTILL.REUSE_EPOCHS": True, "TRAIN.EPOCHS": 6})


def test_the_public_wrapper_gives_the_loaders_views(original):
    config = original.config()
    dataset, _, loader, _, _ = build_loader(config)
    wrapped = DistillDataset(dataset, config)
    plain = DataLoader(wrapped, 8, num_workers=1, persistent_workers=True)
    for epoch in (0, 1):
        wrapped.set_epoch(epoch)
        loader.sampler.set_epoch(epoch)
        for batch, theirs in zip(loader, plain, strict=False):
            torch.testing.assert_close([*batch, batch.teacher_logits], theirs)
