import io
import json
import math
import shutil
import struct
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from helpers.configs import NAFLEX, PLAIN, tiny_config
from helpers.images import decode_top, picture, write_folders
from helpers.processes import launch
from helpers.runs import metrics, run_args
from vitkiln.data import DataError, build_loader
from vitkiln.data.loading.preview import CAPTION, CELL, GAP
from vitkiln.data.shapes import Box, Region
from vitkiln.data.sources.decode import decode
from vitkiln.data.sources.jpeg import decode_plain_jpeg
from vitkiln.main import main

RGB = Image.fromarray(picture(0, 64, 80))


def saved(image, format, **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "format"),
    [("CMYK", "JPEG"), ("L", "JPEG"), ("P", "PNG"), ("RGBA", "PNG"), ("LA", "PNG"), ("1", "PNG"), ("RGB", "WEBP"),
     ("RGBA", "WEBP"), ("RGB", "BMP"), ("P", "GIF"), ("RGB", "TIFF"), ("RGB", "PPM")],
)  # fmt: skip
def test_colour_modes_and_formats_decode_as_in_pillow(mode, format):
    data = saved(RGB.convert(mode), format)
    assert np.abs(decode(data).astype(int) - np.array(Image.open(io.BytesIO(data)).convert("RGB"))).max() <= 2


def test_a_png_with_large_metadata():
    notes = PngInfo()
    notes.add_text("xmp", "x" * 3_000_000, zip=True)
    assert (decode(saved(RGB, "PNG", pnginfo=notes)) == np.array(RGB)).all()


@pytest.mark.parametrize(
    "options", [{"subsampling": 0}, {"subsampling": 2}, {"restart_marker_rows": 1}, {"progressive": True}]
)
def test_decoding_only_the_top_gives_the_same_rows(options):
    for image in (RGB, RGB.convert("L"), RGB.convert("CMYK")):
        data = saved(image, "JPEG", **options)
        for rows in range(1, 65):
            assert np.array_equal(decode_top(data, rows / 64), decode(data)[:rows])
    with pytest.raises(DataError, match="cut short"):
        decode_top(saved(RGB, "JPEG", **options)[:-200], 0.1)


def test_batches_do_not_depend_on_that_shortcut(small_set, monkeypatch):
    shortcuts = []
    monkeypatch.setattr(
        "vitkiln.data.sources.decode.decode_plain_jpeg",
        lambda *args: shortcuts.append(decode_plain_jpeg(*args)) or shortcuts[-1],
    )
    loader = build_loader(tiny_config(small_set))[2]
    shortcuts.clear()
    fast = list(map(tuple, loader))
    assert sum(each is not None for each in shortcuts) == 48
    monkeypatch.setattr("vitkiln.data.sources.decode.decode_plain_jpeg", lambda *_: None)
    torch.testing.assert_close(fast, list(map(tuple, build_loader(tiny_config(small_set))[2])), rtol=0, atol=0)


def test_sixteen_bit_grey_is_scaled():
    grey = np.array(RGB.convert("L"))
    assert (decode(saved(Image.fromarray(grey.astype(np.uint16) * 257), "PNG")) == grey[..., None]).all()


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_may_lack_its_end_marker_and_no_more(progressive):
    data = saved(RGB, "JPEG", quality=95, progressive=progressive)
    for cut in (1, 2):
        assert (decode(data[:-cut]) == decode(data)).all()
    for cut in (20, 200, len(data) // 2, len(data) - 30):
        with pytest.raises(DataError):
            decode(data[:-cut])


def test_the_pixel_limit_is_checked_before_decoding():
    data = saved(RGB, "PNG")
    header = b"IHDR" + struct.pack(">2I", 20_000, 10_000) + data[24:29]
    with pytest.raises(DataError, match="limit of 178,956,970 pixels"):
        decode(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


def test_exif_orientation(outside_data, tmp_path):
    (tmp_path / "val").mkdir()
    (tmp_path / "val/scene").symlink_to(outside_data / "exif")
    for applied in (True, False):
        dataset = build_loader(tiny_config(tmp_path, {"EVAL_MODE": True, "DATA.APPLY_EXIF": applied}))[1]
        assert len(dataset) == 8
        for index, (image, _) in enumerate(dataset):
            theirs = Image.open(dataset.name(index))
            assert (dataset.sample(index, lambda _: Region(Box(), math.inf, math.inf)).image == image).all()
            assert dataset.aspect(index) == image.shape[1] / image.shape[0]
            assert (
                np.abs(image.astype(int) - np.array(ImageOps.exif_transpose(theirs) if applied else theirs)).max() <= 2
            )


@pytest.mark.parametrize("settings", [{}, NAFLEX, {**NAFLEX, "AUG.CROP_FOLLOWS_ASPECT": True}, {"AUG.NO_AUG": True}])
def test_extreme_shapes(tmp_path, settings):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        for number, size in enumerate([(1, 1), (10000, 20), (20, 10000), (1, 300)] * 2):
            dpi = (72, 72) if split == "train" else (96, 96)  # So that the splits share no file.
            Image.new("RGB", size, (200, 100, 0)).save(tmp_path / split / f"a/{number}.JPEG", "PNG", dpi=dpi)
    loader, val_loader = build_loader(tiny_config(tmp_path, settings))[2:4]
    for epoch in range(10):
        loader.sampler.set_epoch(epoch)
        assert [len(batch.ids) for batch in loader] == [8]
    ((samples, _),) = val_loader
    pixels = samples["patches"][samples["patch_valid"]] if isinstance(samples, dict) else samples.permute(0, 2, 3, 1)
    assert pixels.reshape(-1, 3).unique(dim=0).tolist() == [pytest.approx([1.307, -0.285, -1.804], abs=1e-3)]


@pytest.fixture
def broken(tmp_path):
    root = write_folders(tmp_path / "data", train=8)
    (root / "train/ant/ant_001.jpg").write_bytes(b"not an image")
    (root / "train/cat/cat_005.jpg").write_bytes(saved(RGB, "JPEG")[:900])
    return root


def test_a_bad_image_stops_the_run_and_is_named_without_a_traceback(broken):
    with pytest.raises(DataError, match=r"^Cannot read .*\.jpg: it is.*MAX_BAD_IMAGES") as caught:
        list(build_loader(tiny_config(broken, {"DATA.NUM_WORKERS": 1}))[2])
    assert "Traceback" not in str(caught.value)
    with pytest.raises(DataError, match=r"(?s)More unreadable images than.*ant_001"):
        list(build_loader(tiny_config(broken, {"DATA.MAX_BAD_IMAGES": 1}))[2])
    (broken / "val/bee/0.jpg").touch()
    with pytest.raises(DataError, match=r"val/bee/0\.jpg: it is empty"):
        list(build_loader(tiny_config(broken, {"DATA.MAX_BAD_IMAGES": 9}))[3])


@pytest.mark.parametrize("mixing", [PLAIN, {}])
def test_under_a_budget_a_bad_image_has_no_gradient_and_is_not_mixed_in(broken, mixing):
    for batch in build_loader(tiny_config(broken, mixing, {"DATA.MAX_BAD_IMAGES": 2, "MODEL.LABEL_SMOOTHING": 0}))[2]:
        logits = torch.linspace(0, 1, 24).view(8, 3).requires_grad_()
        F.cross_entropy(logits, batch.targets).backward()
        bad = [index in (1, 21) for index in batch.ids.tolist()]
        assert (logits.grad == 0).all(1).tolist() == bad
        for slot in np.flatnonzero(bad) if not mixing else []:
            assert bad[slot ^ 1] or batch.targets[slot ^ 1, batch.labels[slot ^ 1]] == 1


def test_ranks_keep_the_same_steps_and_list_bad_images(broken, tmp_path):
    launch(*run_args(broken, tmp_path / "out", {"DATA.MAX_BAD_IMAGES": 2, "DATA.BATCH_SIZE": 2}), ranks=2)
    assert [line["step"] for line in metrics(tmp_path / "out", "val")] == [6, 12]
    first, second = next(tmp_path.glob("out/*/*/bad_images.txt")).read_text().splitlines()
    assert "ant_001.jpg" in first
    assert "cat_005.jpg" in second


def test_check_data(broken, small_set, tmp_path, capsys):
    main(["check-data", "--data-path", str(small_set), "--output", str(tmp_path / "good")])
    report = json.loads(next(tmp_path.glob("good/*/*/check_data.json")).read_text())
    widths = [Image.open(path).width for path in small_set.glob("train/*/*")]
    assert report["val"]["classes"] == {"ant": 4, "bee": 3, "cat": 3}
    assert [report["train"]["width"][share] for share in ("0", "50", "100")] == [
        min(widths),
        np.median(widths),
        max(widths),
    ]
    with pytest.raises(SystemExit, match="Bad files: 2"):
        main(["check-data", *run_args(broken, tmp_path / "bad")])
    printed = capsys.readouterr().out
    assert "ant_001.jpg: it is not an image" in printed
    assert "cat_005.jpg: it is damaged or cut short" in printed


def test_check_data_says_how_to_check_a_folder_without_labels(small_set, tmp_path, capsys):
    shutil.copytree(small_set / "val/ant", tmp_path / "flat")
    command = ["check-data", "--data-path", str(tmp_path / "flat"), "--output", str(tmp_path / "out")]
    with pytest.raises(SystemExit, match=r"add --opts DATA\.UNLABELLED true"):
        main(command)
    main([*command, "--opts", "DATA.UNLABELLED", "true"])
    assert "Every image decodes." in capsys.readouterr().out


def test_preview_shows_the_models_input(small_set, tmp_path):
    settings = {"DATA.IMG_SIZE": CELL, "AUG.REPROB": 1, "AUG.REMODE": "const", "DATA.MEAN_AND_STD_TYPE": "inception"}
    main(["preview", *run_args(small_set, tmp_path, settings)])
    (path,) = tmp_path.glob("*/*/preview.png")
    samples, _ = next(iter(build_loader(tiny_config(small_set, settings))[2]))
    tile = np.array(Image.open(path))[GAP + CAPTION // 2 :, GAP:][:CELL, :CELL]
    assert np.abs(tile - (samples[0].permute(1, 2, 0).numpy() + 1) * 127.5).max() < 0.51
    assert EventAccumulator(str(path.parent)).Reload().Tags()["images"] == ["train/first_batch"]
