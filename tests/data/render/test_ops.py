"""Each pixel operation of both renderers against the one that timm uses. Tolerances are in levels of 255."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from timm.data import auto_augment
from torchvision.transforms import functional as reference

from helpers.configs import tiny_config
from helpers.images import picture
from vitkiln.data import build_loader
from vitkiln.data.augment.policy import Op, op_at_level
from vitkiln.data.augment.views import View
from vitkiln.data.render.canvas import InputFormat, Normalisation
from vitkiln.data.render.crops import CropBuffer, DeviceCanvas
from vitkiln.data.render.device import render
from vitkiln.data.render.frames import EvalCrop, eval_frame, render_frame, resize, training_frame
from vitkiln.data.shapes import FILL, Box, Rectangle, Square

IMAGE = picture(0, 224, 224)

# Name: the largest difference anywhere, and the mean difference. Warps differ at the edge of the filled area, and
# our translation is by whole pixels.
EXACT, ROUNDING, RESAMPLED = (0, 0), (1, 0.8), (255, 1.0)
TOLERANCES = {
    **dict.fromkeys(["Equalize", "Invert", "SolarizeAdd", "Solarize", "SolarizeIncreasing"], EXACT),
    **dict.fromkeys(["Posterize", "PosterizeIncreasing", "PosterizeOriginal"], EXACT),
    **dict.fromkeys(["AutoContrast", "Brightness", "BrightnessIncreasing", "Contrast", "ContrastIncreasing"], ROUNDING),
    **dict.fromkeys(["Color", "ColorIncreasing", "Desaturate", "Sharpness", "SharpnessIncreasing"], (2, 0.8)),
    **dict.fromkeys(["Rotate", "ShearX", "ShearY"], RESAMPLED),
    **dict.fromkeys(["TranslateXRel", "TranslateYRel"], (255, 1.5)),
    "GaussianBlur": (8, 1.0),
}


class Coin:
    def __init__(self, heads):
        self.chance = lambda _: heads


def by_device(frame):
    shape = Rectangle(*frame.size)
    buffer = CropBuffer(1, [Square(2000)], False, None)  # With so much room, no crop is left to the worker.
    canvas = DeviceCanvas(1, shape, InputFormat(Normalisation.named()), buffer)
    canvas.draw(0, [frame])
    return render(buffer.finish({"": canvas.finish()}), torch.as_tensor)[""].values[0].numpy()


@pytest.fixture(params=[render_frame, by_device])
def renderer(request):
    return request.param


@pytest.fixture
def render_view(renderer):
    return lambda image, view, *size_and_filter: renderer(training_frame(image, view.crop, view, *size_and_filter))


@pytest.fixture
def apply_op(render_view):
    return lambda image, *op: render_view(image, View(Box(), ops=(Op(*op),)), *image.shape[:2], "bicubic")


def difference(ours, theirs):
    return np.abs(ours.astype(int) - np.array(theirs))


@pytest.mark.parametrize("name", TOLERANCES)
def test_operation_matches_timm(name, monkeypatch, apply_op):
    for magnitude in (0, 3, 9, 10):
        for positive in (True, False):
            monkeypatch.setattr(
                auto_augment, "_randomly_negate", lambda value, keep=positive: value if keep else -value
            )
            theirs = auto_augment.AugmentOp(name, 1.0, magnitude, {"img_mean": FILL, "interpolation": Image.BICUBIC})
            op, value = op_at_level(name, magnitude / 10, Coin(positive))
            source = IMAGE.copy()
            gap = difference(
                apply_op(source, op, value / 224 if op == "blur" else value), theirs(Image.fromarray(IMAGE))
            )
            assert gap.max() <= TOLERANCES[name][0]
            assert gap.mean() <= TOLERANCES[name][1]
            assert (source == IMAGE).all()


@pytest.mark.parametrize("name", ["autocontrast", "equalize"])
def test_histogram_operations_on_flat_and_tiny_images(name, apply_op):
    for image in (np.full((30, 30, 3), 9, np.uint8), picture(1, 4, 4), picture(1, 1, 1)):
        theirs = {"autocontrast": auto_augment.auto_contrast, "equalize": auto_augment.equalize}[name]
        assert difference(apply_op(image, name, 0), theirs(Image.fromarray(image))).max() <= 1


def test_blur_and_greyscale_match_torchvision(apply_op):
    pil = Image.fromarray(IMAGE)
    for sigma in (0.1, 0.9, 2.0):
        assert difference(apply_op(IMAGE, "blur", sigma / 224), reference.gaussian_blur(pil, 23, sigma)).max() <= 1
    assert difference(apply_op(IMAGE, "color", 0), reference.rgb_to_grayscale(pil, 3)).max() <= 1


@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos", "hamming"])
def test_resize_antialiases_as_pillow_does(interpolation):
    noise = np.random.default_rng(0).integers(0, 256, (300, 410, 3), dtype=np.uint8)
    for height, width in ((64, 48), (224, 224), (500, 410)):
        theirs = Image.fromarray(noise).resize((width, height), Image.Resampling[interpolation.upper()])
        assert difference(resize(noise, height, width, interpolation), theirs).max() <= 2


@pytest.mark.parametrize(("hflip", "vflip"), [(False, False), (True, False), (False, True), (True, True)])
def test_crop_and_flips_match_torchvision(hflip, vflip, render_view):
    image = picture(2, 100, 200)
    theirs = reference.resized_crop(
        Image.fromarray(image), 20, 50, 60, 100, [64, 64], reference.InterpolationMode.BICUBIC
    )
    theirs = reference.hflip(theirs) if hflip else theirs
    theirs = reference.vflip(theirs) if vflip else theirs
    view = View(Box(0.25, 0.2, 0.5, 0.6), hflip=hflip, vflip=vflip)
    assert difference(render_view(image, view, 64, 64, "bicubic"), theirs).max() <= 1


def test_small_image_shift_is_pad_and_crop(render_view):
    image = picture(3, 32, 32)
    theirs = reference.crop(reference.pad(torch.from_numpy(image).permute(2, 0, 1), 4), 1, 8, 32, 32).permute(1, 2, 0)
    assert (render_view(image, View(Box(), shift=(4 / 32, -3 / 32)), 32, 32, "bicubic") == theirs.numpy()).all()


@pytest.mark.parametrize("shape", [(375, 500), (500, 333), (100, 257)])
def test_evaluation_crop_matches_torchvision(shape, renderer):
    image = picture(4, *shape)
    theirs = reference.center_crop(
        reference.resize(Image.fromarray(image), 256, reference.InterpolationMode.BICUBIC), 224
    )
    assert difference(renderer(eval_frame(image, shape, Square(224), EvalCrop(), "bicubic")), theirs).max() <= 1


@pytest.mark.parametrize(
    "op", [("rotate", 27), ("shear_x", 0.3), ("shear_y", -0.3), ("translate_y", 0.4), ("blur", 0.02)]
)
def test_a_view_shows_the_same_content_at_any_size(op, render_view):
    view = View(Box(0.1, 0.1, 0.8, 0.7), ops=(Op(*op),))
    square, wide = render_view(IMAGE, view, 160, 160, "bicubic"), render_view(IMAGE, view, 80, 240, "bicubic")
    assert difference(resize(square, 40, 40, "bilinear"), resize(wide, 40, 40, "bilinear")).mean() < 1


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("pct", "border"), [(0.95, 0), (1.0, 5), (0.7, 0), (1.15, 0)])
@pytest.mark.parametrize("way", ["workers", "device"])
def test_evaluation_modes_match_timm(mode, pct, border, way):
    settings = {"TEST.CROP_PCT": pct, "TEST.CROP_MODE": mode, "TEST.CROP_BORDER": border, "TEST.IMG_SIZE": 56}
    settings |= {"DATA.MEAN": [0.2, 0.4, 0.6], "DATA.STD": 0.5, "EVAL_MODE": True, "DATA.RENDER": way}
    images = [Image.fromarray(picture(seed, *shape)) for seed, shape in enumerate([(75, 100), (131, 60), (40, 41)])]
    ((ours, _),) = build_loader(tiny_config("", settings), None, [(image, 0) for image in images])[3]
    options = {"crop_pct": pct, "crop_mode": mode, "crop_border_pixels": border, "interpolation": "bicubic"}
    transform = timm.data.create_transform(56, mean=(0.2, 0.4, 0.6), std=(0.5,) * 3, **options)
    assert (ours - torch.stack(list(map(transform, images)))).abs().max() < 2.1 / 255 / 0.5
