"""Token dropping and the size schedule."""

import itertools
import math
from unittest.mock import MagicMock

import pytest
import torch.nn.functional as F
from torch import nn

from helpers.configs import NAFLEX, RESNET, SWIN, tiny_config
from helpers.runs import assert_same, checkpoint, metrics, train
from helpers.teachers import write_teacher
from vitkiln.data import build_loader
from vitkiln.data.build import build_shape_schedule
from vitkiln.data.sampling.plan import ShapeSchedule
from vitkiln.data.shapes import Patches, Square, frame_size, patch_grid
from vitkiln.engine import Classification
from vitkiln.main import main
from vitkiln.models import build_model

DROP = NAFLEX | {"DATA.NAFLEX.TRAIN_SEQ_LENS": [36], "DATA.NAFLEX.TOKEN_DROP": 0.5}
GROWING = {"TRAIN.SIZE_SCHEDULE": [0.5, 0.7, 1], "TRAIN.EPOCHS": 2}


@pytest.mark.parametrize("pool", ["avg", "map", "token"])
def test_a_dropped_batch_gives_the_logits_of_the_whole_one_with_those_patches_masked(small_set, pool, monkeypatch):
    settings = {"MODEL.NAFLEXVIT.GLOBAL_POOL": pool, "MODEL.NAFLEXVIT.REG_TOKENS": 2, "AUG.REPROB": 1}
    configs = [tiny_config(small_set, DROP, settings, {"DATA.NAFLEX.TOKEN_DROP": share}) for share in (0.5, 0)]
    dropped, whole = (next(iter(build_loader(config)[2])).samples for config in configs)
    assert dropped["patches"].shape[1] == 18 and dropped["patch_valid"].all()
    same_place = (whole["patch_coord"][:, :, None] == dropped["patch_coord"][:, None]).all(-1)
    kept = same_place.any(-1) & whole["patch_valid"]
    assert_same(whole["patches"].take_along_dim(same_place.int().argmax(1)[..., None], 1), dropped["patches"])
    assert len({tuple(row) for row in kept.tolist()}) == 8

    ours, timms = (build_model(config).eval() for config in configs)
    nn.init.normal_(ours.embeds.pos_embed)
    nn.init.normal_(ours.head.weight)
    timms.load_state_dict(ours.state_dict())
    expected = timms(whole | {"patch_valid": kept})
    monkeypatch.setattr(F, "scaled_dot_product_attention", attention := MagicMock(wraps=F.scaled_dot_product_attention))
    assert_same(ours(dropped), expected, atol=1e-4, rtol=1e-4)
    assert {call.kwargs.get("attn_mask") for call in attention.call_args_list} == {None}


def test_every_aspect_has_enough_patches_to_keep():
    for seq_len, share, aspect in itertools.product([7, 49, 128, 576], [0.01, 0.1, 0.9], [0.01, 0.6, 1, 1.3, 50]):
        shape = ShapeSchedule((1,), 1, 1, share).scaled(Patches(seq_len, 1), 1)
        assert shape.kept <= math.prod(frame_size(shape, aspect)) <= 1.5 * seq_len


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [24, 32, 48]),
        (RESNET, [24, 32, 48]),
        ({"MODEL.TYPE": "timm", "MODEL.TIMM.NAME": "test_vit", "DATA.IMG_SIZE": 64}, [32, 48, 64]),
        (NAFLEX | {"DATA.NAFLEX.TRAIN_SEQ_LENS": [36]}, [9, 18, 36]),
        (DROP, [4, 9, 18]),
    ],
)
def test_sizes_grow_in_steps_that_the_model_takes(small_set, settings, sizes):
    config, seen = tiny_config(small_set, settings, GROWING, {"DATA.BATCH_SIZE": 16}), []
    loader = build_loader(config)[2]
    model = build_model(config)
    for epoch in (0, 1):
        loader.sampler.set_epoch(epoch)
        for samples, _ in loader:
            seen.append(samples["patches"].shape[1] if isinstance(samples, dict) else samples.shape[-1])
            assert model(samples).shape == (16, 3)
    small, middle, full = sizes  # Steps start at 0, 16 and 32 of an epoch's 52 views.
    assert seen == [small, small, small, middle, middle, full]


def test_a_run_with_growing_sizes_and_dropped_tokens_resumes_exactly(small_set, tmp_path, monkeypatch):
    steps, train_step = itertools.count(1), Classification.train_step

    def interrupted(self, model, batch):
        if next(steps) == 12 + 6:
            raise KeyboardInterrupt
        return train_step(self, model, batch)

    monkeypatch.setattr(Classification, "train_step", interrupted)
    train(small_set, tmp_path / "whole", DROP, GROWING)
    with pytest.raises(SystemExit):
        train(small_set, tmp_path / "parts", DROP, GROWING, {"TRAIN.SAVE_STEPS": 5})
    train(small_set, tmp_path / "parts", DROP, GROWING)
    assert_same(*(checkpoint(tmp_path / run, "ckpt_epoch_1.pth")["model"] for run in ("whole", "parts")))
    main(["--eval", "--resume", str(next(tmp_path.glob("whole/*/*/ckpt_epoch_1.pth")))])
    assert metrics(tmp_path / "whole", "val")[-1] == pytest.approx(metrics(tmp_path / "whole", "val")[-2], abs=1e-4)


def test_a_model_of_one_size_is_refused_at_the_start(small_set, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot take the 32 of TRAIN\.SIZE_SCHEDULE"):
        train(small_set, tmp_path, SWIN, GROWING)


def test_one_store_serves_both(small_set, tmp_path):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    store = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    train(small_set, tmp_path / "out", store, flags=["save-logits"])
    plain, fewer = (
        [batch.teacher_logits for batch in build_loader(tiny_config(small_set, store, *settings))[2]]
        for settings in ([], [DROP, GROWING])
    )
    assert_same(plain, fewer)
    train(small_set, tmp_path / "out", store, DROP, GROWING)


def test_a_small_drop_keeps_a_square_image_nearly_square():
    assert patch_grid(1, 128, at_least=122) in ((11, 12), (12, 11))


def test_dinov2_from_transformers_grows_by_whole_patches():
    keys = {"MODEL.TYPE": "transformers", "MODEL.TRANSFORMERS.NAME": "facebook/dinov2-small", "DATA.IMG_SIZE": 224}
    assert build_shape_schedule(tiny_config("", keys)).scaled(Square(224), 0.7) == Square(154)
