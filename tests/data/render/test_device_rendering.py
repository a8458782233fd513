"""`DATA.RENDER: device`, run on the CPU, against the workers' pixels. Differences are in levels of 255."""

import logging
import random

import numpy as np
import pytest
import torch
from PIL import Image

from helpers.configs import NAFLEX, PLAIN, RESNET, tiny_config
from helpers.images import picture, write_broken_folders, write_folders
from helpers.runs import assert_same, checkpoint, metrics, train
from helpers.teachers import write_teacher
from vitkiln.data import BatchPart, build_loader
from vitkiln.data.build import build_train_loader
from vitkiln.data.render import choice, device_ops
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.utils.errors import DataError

DEVICE, WORKERS, CPU = {"DATA.RENDER": "device"}, {"DATA.RENDER": "workers"}, torch.device("cpu")
JITTER = {"AUG.AUTO_AUGMENT": "3a", "AUG.GRAYSCALE_PROB": 0.3, "AUG.GAUSSIAN_BLUR_PROB": 0.5, "AUG.VFLIP": 0.5}
CASES = {
    "squares": {},
    "each with its own mix": {"AUG.MIXUP_MODE": "elem", "AUG.MIXUP_PROB": 0.7, "AUG.REPROB": 1, "AUG.RECOUNT": 3},
    "jitter and blur": JITTER | {"DATA.INTERPOLATION": "random"},
    "AutoAugment": {"AUG.AUTO_AUGMENT": "original", "DATA.INTERPOLATION": "bilinear", "TEST.CROP_PCT": 1.2},
    "small images": {"DATA.IMG_SIZE": 32, "AUG.VFLIP": 0.5},
    "worker's resize": {"DATA.IMG_SIZE": 24, "TEST.CROP_PCT": 0.9},
    "NaFlex": NAFLEX | {"AUG.AUTO_AUGMENT": "rand-m9-n4-p1", "AUG.REPROB": 1},
    "NaFlex with jitter": NAFLEX | JITTER | {"DATA.NAFLEX.PATCH_SIZE_CHOICES": [4, 8], "TEST.CROP_BORDER": 3},
    "filled": NAFLEX | {"DATA.NAFLEX.FILL": True, "AUG.REPROB": 1, "AUG.REUNIT": "patch"},
    "growing and dropping": NAFLEX | {"DATA.NAFLEX.TOKEN_DROP": 0.3, "TRAIN.SIZE_SCHEDULE": [0.7, 0.8, 1]},
    "buckets": RESNET | {"DATA.ASPECT_BUCKETS": [0.5, 1, 2]},
    "grey": {"DATA.IN_CHANS": 1, "TEST.CROP_MODE": "border"},
    "repeats": {"AUG.REPEATS": 3, "TEST.CROP_MODE": "border", "TEST.CROP_BORDER": 2},
    "cache": {"DATA.DECODED_CACHE": 55, "TEST.CROP_MODE": "squash"},
    "cache with repeats": NAFLEX | {"DATA.DECODED_CACHE": 55, "AUG.REPEATS": 2, "AUG.CROP_FOLLOWS_ASPECT": True},
}


@pytest.fixture(scope="module")
def awkward_set(tmp_path_factory):
    """Among usual images it has grey ones, single pixels, strips and large ones."""
    root, rng = write_folders(tmp_path_factory.mktemp("awkward"), train=9, val=3), random.Random(0)
    for number, size in enumerate([(1, 1), (2, 3), (9, 700), (650, 21), (40, 260), (400, 520), (61, 61)] * 2):
        image = Image.fromarray(picture(number, *size)).convert("L" if size == (61, 61) else "RGB")
        image.save(root / ("train" if number < 7 else "val") / rng.choice(["ant", "bee"]) / f"{number}.png")
    return root


def gaps(first, second):
    """Return the mean difference of each image. All but the pixels must be equal."""
    if isinstance(first, dict):
        assert_same(*({name: value for name, value in each.items() if name != "patches"} for each in (first, second)))
        first, second = first["patches"], second["patches"]
    assert (first.shape, first.dtype) == (second.shape, second.dtype)
    return ((first.cpu() - second.cpu()).abs().flatten(1).mean(1) * 255 * 0.229).tolist()


def assert_alike(by_device, by_workers, field="samples"):
    found = []
    for ours, theirs in zip(by_device, by_workers, strict=True):
        assert_same((ours.ids, ours.targets), (theirs.ids, theirs.targets))
        found += gaps(getattr(ours, field), getattr(theirs, field))
    # Equalising an image of a few pixels magnifies any rounding, for its partner too.
    assert np.median(found) < 0.5 and np.quantile(found, 0.9) < 1.2 and sum(gap > 3 for gap in found) <= 2, found


def both_ways(root, *settings, **options):
    return [build_loader(tiny_config(root, *settings, way), **options)[2:4] for way in (DEVICE, WORKERS)]


@pytest.mark.parametrize("only_cpu", [True, pytest.param(False, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_training_and_evaluation_show_the_same_views(awkward_set, case, only_cpu):
    by_device, by_workers = both_ways(awkward_set, CASES[case], {"ONLY_CPU": only_cpu, "TEST.CROP": True})
    assert [loader.rendered_by for loader in (*by_device, *by_workers)] == ["device"] * 2 + ["workers"] * 2
    for loaders in zip(by_device, by_workers, strict=True):
        assert_alike(*loaders)


def test_a_decoded_pack_is_sent_unconverted(awkward_set, tmp_path):
    main(["pack", "--data-path", str(awkward_set), "--to", str(tmp_path / "packed"), "--decoded", "--short-side", "51"])
    by_device, by_workers = both_ways(tmp_path / "packed", {"DATA.NUM_WORKERS": 1})
    for ours, theirs in zip(by_device, by_workers, strict=True):
        assert_alike(ours, theirs)
        assert next(iter(ours.loader))["samples"].renderings["samples"].values.parts[0].colour_rows.size


def test_unreadable_images_and_autocast_and_parts_of_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr("vitkiln.data.render.crops._PIXELS_AT_ONCE", 3 * 48 * 48)
    by_device, by_workers = both_ways(write_broken_folders(tmp_path), {"DATA.MAX_BAD_IMAGES": 2})
    with torch.autocast("cpu"):
        assert_alike(by_device[0], by_workers[0])


def bytes_sent(loader):
    return sum(len(fields["samples"].values) - 3 * (3 * 64 + 4) for fields in loader.loader)  # Less the margin.


def test_a_teacher_and_repeated_views_take_the_same_copy(small_set):
    teacher = tiny_config(small_set, NAFLEX, {"DATA.MEAN_AND_STD_TYPE": "clip"})
    by_device, by_workers = both_ways(small_set, {"DATA.IMG_SIZE": 64}, teacher=teacher)
    assert_alike(by_device[0], by_workers[0], "teacher_samples")
    assert bytes_sent(by_device[0]) == bytes_sent(both_ways(small_set, {"DATA.IMG_SIZE": 64})[0][0])
    repeated = both_ways(small_set, {"AUG.REPEATS": 4, "DATA.IMG_SIZE": 64})[0][0]
    distinct = [index for batch in repeated for index in set(batch.ids.tolist())]
    assert bytes_sent(repeated) == sum(repeated.dataset[index][0].size for index in distinct)


def test_an_image_does_not_depend_on_its_batch(small_set):
    def views(size):
        settings = {"DATA.BATCH_SIZE": size, "AUG.MIXUP_MODE": "pair", "DATA.NAFLEX.TRAIN_SEQ_LENS": [36]}
        loader = build_loader(tiny_config(small_set, DEVICE, NAFLEX, settings))[2]
        return torch.cat([batch.samples["patches"] for batch in loader])[:48]

    assert max(gaps(views(2), views(48))) < 0.02


def test_large_and_long_images_take_no_more_room(tmp_path):
    sizes = [(1500, 1200), (30, 6000), (6000, 30), (140, 140)]
    images = [(picture(number, *sizes[number % 4]), number % 2) for number in range(8)]
    config = tiny_config(
        "", DEVICE, NAFLEX, PLAIN, {"AUG.CROP_FOLLOWS_ASPECT": True, "DATA.NAFLEX.TRAIN_SEQ_LENS": [36]}
    )
    for loader in build_loader(config, images, [(image[::-1].copy(), label) for image, label in images])[2:4]:
        (fields,) = loader.loader
        (part,) = fields["samples"].renderings["samples"].values.parts
        assert max(part.height, part.width) <= 2 * 48 and part.widest <= 3 * 48
        assert len(fields["samples"].values) <= 8 * 2.5 * 3 * 48 * 64


def test_a_part_that_looks_at_the_image_gets_rgb(small_set):
    class Brightness(BatchPart):
        def keep(self, sample):
            return sample.image.mean()

        def fields(self, request, kept):
            return {"brightness": np.array(kept)}

    configs = [tiny_config(small_set, way, {"DATA.DECODED_CACHE": 48}) for way in (DEVICE, WORKERS)]
    loaders = [build_train_loader(config, build_loader(config)[0], extra_parts=[Brightness()]) for config in configs]
    assert_alike(*loaders)
    assert_same(*([batch.extras for batch in loader] for loader in loaders))


@pytest.fixture
def decide(monkeypatch, caplog):
    """What `auto` makes of an accelerator, for which the CPU stands in."""
    compare = choice.largest_difference
    monkeypatch.setattr(choice, "largest_difference", lambda _: compare(CPU))
    caplog.set_level(logging.INFO, "vitkiln")
    choice._auto.cache_clear()
    yield lambda name="bicubic": choice.renders_on_device("auto", torch.device("cuda"), (name,))
    choice._auto.cache_clear()


def test_auto_takes_an_accelerator_that_renders_alike(decide, caplog):
    assert decide() and "rendered on cuda" in caplog.text
    assert not decide("lanczos") and "only workers can resize with lanczos" in caplog.text
    assert not choice.renders_on_device("auto", CPU, ("bicubic",))
    with pytest.raises(DataError, match="only workers can resize with hamming"):
        choice.renders_on_device("device", CPU, ("bicubic", "hamming"))


@pytest.mark.parametrize("broken", ["_look_up", "_color", "_sharpen", "_blur", "_warp", "_mix", "_fill"])
def test_auto_notices_any_step_that_does_nothing(decide, caplog, monkeypatch, broken):
    monkeypatch.setattr(device_ops, broken, lambda frames, *_: frames)
    assert not decide() and "differs from theirs" in caplog.text


def test_auto_notices_a_missing_kernel(decide, caplog, monkeypatch):
    def missing(*_, **__):
        raise NotImplementedError("aten::_embedding_bag is not implemented")

    monkeypatch.setattr("torch.nn.functional.embedding_bag", missing)
    assert not decide() and "_embedding_bag is not implemented" in caplog.text


@pytest.mark.gpu
def test_auto_takes_a_real_gpu():
    assert not choice.why_not_on(torch.device("cuda"), ("bicubic",))


def test_auto_leaves_it_to_the_workers_if_crops_do_not_fit_in_shared_memory(small_set, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("vitkiln.data.loading.loader.renders_on_device", lambda *_: True)
    monkeypatch.setattr("vitkiln.data.loading.loader.buffer_bytes", lambda *_: 1 << 60)
    train(small_set, tmp_path, {"TRAIN.EPOCHS": 1, "DATA.NUM_WORKERS": 1})
    assert checkpoint(tmp_path, "ckpt_epoch_0.pth")["rendered_by"] == "workers"
    assert "crops take more room" in capsys.readouterr().out


def test_a_run_resumes_exactly_and_predicts_as_the_workers_do(small_set, tmp_path):
    settings = DEVICE | NAFLEX | {"DATA.NAFLEX.FILL": True, "DATA.BATCH_SIZE": 12}
    train(small_set, tmp_path, settings, {"DATA.NUM_WORKERS": 2})
    whole = checkpoint(tmp_path, "ckpt_epoch_1.pth")
    (last,) = tmp_path.glob("*/*/ckpt_epoch_1.pth")
    last.unlink()
    train(small_set, tmp_path, settings)
    assert_same(checkpoint(tmp_path, "ckpt_epoch_1.pth")["model"], whole["model"])
    assert whole["rendered_by"] == "device"
    ours, theirs = (load(last, way).predict(small_set / "val") for way in (DEVICE, WORKERS))
    assert 0 < np.abs(ours - theirs).max() < 0.005


@pytest.mark.parametrize(("saved", "used"), [(DEVICE, WORKERS), (WORKERS, DEVICE)])
def test_a_store_saved_either_way_serves_the_other(small_set, tmp_path, saved, used, capsys):
    write_teacher(tmp_path, ["ant", "bee", "cat"])
    store = {"DISTILL.TEACHER": tmp_path / "teacher.yaml", "DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store"}
    for command, way in (("save-logits", saved), ("check-logits", used), ("train", used)):
        train(small_set, tmp_path / "out", store, way, {"TRAIN.EPOCHS": 1}, flags=[command])
    assert "The store matches the teacher." in capsys.readouterr().out
    assert len(metrics(tmp_path / "out", "val")) == 1


def test_a_dry_run_times_both(small_set, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("vitkiln.engine.training.step_timer.MOST_STEPS", 2)
    calls, resample = [], device_ops.resample
    monkeypatch.setattr("vitkiln.data.render.device.resample", lambda *args: calls.append(1) or resample(*args))
    train(small_set, tmp_path, flags=["--dry-run"])
    lines = [line.split(":")[0].strip() for line in capsys.readouterr().out.splitlines() if " ms, data wait" in line]
    assert lines == ["workers", "device"] and len(calls) > 4
