"""Under default settings the model gets to see the image, and a run keeps what its images decided."""

import io
import json
import logging
import shutil

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, PngImagePlugin

from helpers.configs import PLAIN, ROOT, tiny_config, words
from helpers.images import picture, write_folders
from helpers.layouts import tar_bytes
from helpers.regression_data import REGRESSION, write_table
from helpers.runs import checkpoint, metrics, run_args, train
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.data.datasets.custom import CustomImages, GivenImages
from vitkiln.data.inspection import Thumbnail, mirror_confuses
from vitkiln.data.labels.base import Unlabelled
from vitkiln.data.labels.class_names import imagenet_wnids
from vitkiln.data.sources.decode import Decoding, decode
from vitkiln.data.sources.levels import bits_used
from vitkiln.data.sources.source import Source
from vitkiln.engine import load
from vitkiln.main import main
from vitkiln.utils.errors import DataError

WHITE, BLACK, GREY = [255] * 3, [0] * 3, [128] * 3
AUTO = Decoding(background="auto", white_level="auto")
SIDE = 48


def folders(root, draw, classes=("a", "b"), train=16, val=4):
    rng = np.random.default_rng(0)
    for split, count in (("train", train), ("val", val)):
        for label, name in enumerate(classes):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                pixels = draw(label, rng)
                order = [2, 1, 0, 3][: pixels.shape[2]] if pixels.ndim == 3 else slice(None)
                cv2.imwrite(str(root / split / name / f"{split}{number}.png"), pixels[..., order])
    return root


def stripes(label, rng):
    across = np.repeat(((np.arange(SIDE) + rng.integers(8)) // 4 % 2)[:, None], SIDE, 1)
    return across.T if label else across


def drawing(ink):
    def draw(label, rng):
        alpha = stripes(label, rng) * rng.integers(230, 256, (SIDE, SIDE))
        return np.dstack([np.full((SIDE, SIDE, 3), ink[label]), alpha]).astype(np.uint8)

    return draw


def deep(bits, channels=()):
    def draw(label, rng):
        levels = (0.3 + 0.6 * stripes(label, rng)) * 2**bits + rng.integers(0, 9, (SIDE, SIDE))
        return np.dstack([levels] * 3).astype(np.uint16) if channels else levels.astype(np.uint16)

    return draw


def ramps(label, rng):
    levels = (np.arange(SIDE) + rng.integers(12)) % 12 * 20
    return (levels[:: 1 if label else -1][None, :, None] + rng.integers(0, 25, (SIDE, SIDE, 3))).astype(np.uint8)


def marked_at_the_ends(height, width):
    def draw(label, rng):
        pixels = rng.integers(120, 136, (SIDE, max(height, width), 3)).astype(np.uint8)
        pixels[:, :10] = pixels[:, -10:] = 255 * label
        return pixels if width > height else pixels.swapaxes(0, 1)

    return draw


def chosen(root, *settings):
    config = tiny_config(root, *settings)
    return config, *build_loader(config)[:4]


def saved_config(output):
    return yaml.safe_load(next(output.glob("*/*/config.yaml")).read_text())


@pytest.mark.parametrize(("ink", "ground"), [((0, 0), WHITE), ((255, 240), BLACK), ((0, 255), GREY)])
def test_drawings_get_a_ground_on_which_all_of_them_show(tmp_path, ink, ground):
    config, train_set, val_set, *_ = chosen(folders(tmp_path, drawing(ink)))
    assert ground == config.DATA.BACKGROUND
    for image, _ in (train_set[0], train_set[-1], val_set[0], val_set[-1]):
        assert np.ptp(image) > 110 and (image == ground).all(2).mean() == 0.5


def test_an_alpha_channel_that_hides_everything_is_dropped(tmp_path):
    def draw(label, rng):
        return np.dstack([picture(rng.integers(1 << 30), SIDE, SIDE), np.zeros((SIDE, SIDE), np.uint8)])

    config, train_set, *_ = chosen(folders(tmp_path, draw))
    assert config.DATA.BACKGROUND is None
    assert np.array_equal(train_set[0][0], np.array(Image.open(train_set.name(0)))[..., :3])


@pytest.mark.parametrize(("bits", "channels"), [(10, ()), (11, (3,)), (12, ()), (14, (3,)), (16, ())])
def test_the_white_level_is_that_of_the_whole_set(tmp_path, bits, channels):
    root = folders(tmp_path, deep(bits, channels))
    dark = np.full((SIDE, SIDE), 2**bits // 8, np.uint16)
    dark[0, 0] = 65535  # A stuck pixel.
    cv2.imwrite(str(root / "train/a/a_dark.png"), dark)
    config, train_set, *_ = chosen(root)
    assert 2**bits - 1 == config.DATA.WHITE_LEVEL
    assert np.median(train_set[0][0]) == 32
    assert np.percentile(train_set[-1][0], [0, 100]) == pytest.approx((77, 231), abs=2)


def test_each_image_of_the_sample_is_read_once(tmp_path, monkeypatch):
    chosen(root := folders(tmp_path, deep(12)))  # This reads them for their ids.
    reads, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda source, index: reads.append(index) or read(source, index))
    assert chosen(root)[0].DATA.WHITE_LEVEL == 4095 and sorted(reads) == list(range(32))


def test_an_image_far_above_the_white_level_is_refused_and_not_white():
    encoded = cv2.imencode(".png", deep(16)(0, np.random.default_rng(0)))[1].tobytes()
    with pytest.raises(DataError, match="above the white level of 4095"):
        decode(encoded, Decoding(white_level=4095))


def test_a_users_own_pil_images_are_inspected_too(tmp_path):
    root = folders(tmp_path, deep(12, (3,)))
    items = [(Image.open(path), "ab".index(path.parent.name)) for path in sorted(root.glob("train/*/*"))]
    items[0][0].load()
    config = tiny_config("", {"MODEL.NUM_CLASSES": 2})
    train_set = build_loader(config, items, items[:2])[0]
    assert config.DATA.WHITE_LEVEL == 4095
    assert train_set[0][0].max() == train_set[1][0].max() == 230


def awkward_files():
    rng, photo, exif = np.random.default_rng(0), Image.fromarray(picture(0, 40, 56)), Image.Exif()
    exif[0x112] = 6
    ink, grey = Image.fromarray(drawing((0,))(0, rng)), deep(12)(0, rng)
    notes = PngImagePlugin.PngInfo()
    notes.add_text("notes", "some")
    by_pillow = {
        "turned.jpg": (photo, {"exif": exif}),
        "turned.png": (photo, {"exif": exif}),
        "turned.tif": (photo, {"exif": exif}),
        "turned.webp": (photo, {"exif": exif, "lossless": True}),
        "cmyk.jpg": (photo.convert("CMYK"), {}),
        "ink.png": (ink, {"pnginfo": notes}),
        "ink.tif": (ink, {}),
        "ink.gif": (ink, {}),
        "keyed.png": (photo.convert("L"), {"transparency": 100}),
        "deep.png": (Image.fromarray(grey), {}),
        "deep_keyed.png": (Image.fromarray(grey), {"transparency": int(grey[0, 0])}),
        "deep.tif": (Image.fromarray(grey), {}),
        "deep_inverted.tif": (Image.fromarray(grey), {"tiffinfo": {0x106: 0}}),
        "wide_integers.tif": (Image.fromarray(grey.astype(np.int32)), {}),
        "floats.tif": (Image.fromarray(grey.astype(np.float32) / 4095), {}),
    }
    for name, (image, options) in by_pillow.items():
        image.save(file := io.BytesIO(), Image.registered_extensions()[name[name.index(".") :]], **options)
        yield pytest.param(file.getvalue(), id=name)
    colours = deep(12, (3,))(0, rng)
    for suffix in (".png", ".tif"):
        yield pytest.param(cv2.imencode(suffix, colours)[1].tobytes(), id=f"deep_colours{suffix}")
    with_alpha = np.dstack([colours, stripes(1, rng) * 65535]).astype(np.uint16)
    yield pytest.param(cv2.imencode(".png", with_alpha)[1].tobytes(), id="deep_ink.png")
    yield pytest.param(b"P5 48 48 4095\n" + grey.astype(">u2").tobytes(), id="own_maximum.pgm")


@pytest.mark.parametrize("decoding", [AUTO, Decoding(True, (9, 99, 199), 4095.0)], ids=["auto", "set"])
@pytest.mark.parametrize("encoded", list(awkward_files()))
def test_a_path_and_the_same_file_as_a_pil_image_give_the_same_pixels(tmp_path, encoded, decoding):
    (path := tmp_path / "image").write_bytes(encoded)
    (loaded := Image.open(path)).load()
    given = GivenImages([path, Image.open(path), Image.open(io.BytesIO(encoded)), loaded], decoding)
    own = CustomImages([Image.open(path), loaded], [], decoding, Unlabelled())
    expected = given[0][0].astype(int)
    assert np.array_equal(given[1][0], expected) and np.array_equal(given[2][0], expected)
    for pixels, _ in (given[3], own[0], own[1]):  # Pillow has decoded these, and rounds CMYK otherwise.
        assert np.abs(pixels - expected).max() <= 2


def test_an_edited_pil_image_is_not_read_from_its_file(tmp_path):
    cv2.imwrite(str(path := tmp_path / "deep.png"), deep(16, (3,))(0, np.random.default_rng(0)))
    (image := Image.open(path)).paste((1, 2, 3), (0, 0, 4, 4))
    assert GivenImages(image, AUTO)[0][0][0, 0].tolist() == [1, 2, 3]


def test_a_transparent_png_with_a_large_profile_loads():
    ink = Image.fromarray(drawing((0,))(0, np.random.default_rng(0)))
    ink.save(file := io.BytesIO(), "PNG", icc_profile=bytes(3 << 20))
    assert decode(file.getvalue(), AUTO).max() == 255


@pytest.fixture(scope="module")
def sideways(tmp_path_factory):
    """Photos on their sides, in three of ImageNet's classes and in all of them."""
    exif = Image.Exif()
    exif[0x112] = 6
    Image.fromarray(picture(0, 12, 16)).save(file := io.BytesIO(), "JPEG", exif=exif)
    roots = []
    for wnids in (imagenet_wnids()[:3], imagenet_wnids()):
        roots.append(root := tmp_path_factory.mktemp("sideways"))
        for split in ("train", "val"):  # Bytes after the end make each file another image.
            files = {f"{wnid}/{split}.jpg": file.getvalue() + f"{split} {wnid}".encode() for wnid in wnids}
            (root / f"{split}.tar").write_bytes(tar_bytes(files))
    return roots, file.getvalue()


@pytest.mark.parametrize("recipe", ["vit_naflex.yaml", "swin/swin_tiny.yaml", "finetune.yaml"])
def test_photos_are_turned_upright_by_every_recipe_unless_they_are_imagenet(sideways, recipe):
    roots, photo = sideways
    for root, shape, value in zip(roots, [(16, 12, 3), (12, 16, 3)], [True, "auto"], strict=True):
        config = load_config(ROOT / "configs" / recipe, words({"DATA.DATA_PATH": root, "ONLY_CPU": True}))
        train_set, val_set, *_ = build_loader(config)
        assert (train_set[0][0].shape, val_set[0][0].shape, value) == (shape, shape, config.DATA.APPLY_EXIF)
        assert GivenImages(photo, Decoding.from_config(config))[0][0].shape == (16, 12, 3)


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        ((16 * SIDE // 9, SIDE), {}),
        ((SIDE, 3 * SIDE), {"AUG.NO_AUG": True}),
        ((SIDE, 3 * SIDE), {"AUG.CROP_FOLLOWS_ASPECT": True}),
    ],
)
def test_wide_and_tall_images_are_used_whole(tmp_path, size, settings):
    plain = PLAIN | {"AUG.AUTO_AUGMENT": "none", "AUG.COLOR_JITTER": 0, "AUG.SCALE": [0.98, 1]}
    *_, loader, val_loader = chosen(folders(tmp_path, marked_at_the_ends(*size)), plain, settings)
    for batch in (next(iter(loader)), next(iter(val_loader))):
        assert (batch.samples[:, 0, 0, 0].abs() > 1.5).all() and (batch.samples[:, 0, -1, -1].abs() > 1.5).all()


@pytest.mark.parametrize("setting", [{"TEST.CROP": True}, {"TEST.CROP_PCT": 0.9}, {"AUG.RATIO": [1, 1]}])
def test_a_crop_that_the_user_asks_for_stays(tmp_path, setting):
    config, *_ = chosen(folders(tmp_path, marked_at_the_ends(SIDE, 3 * SIDE)), setting)
    assert config.TEST.CROP and not config.AUG.CROP_FOLLOWS_ASPECT


def test_ordinary_photos_keep_their_crops_and_flips(outside_data):
    config, *_ = chosen(outside_data / "flowers")
    assert (config.TEST.CROP, config.AUG.CROP_FOLLOWS_ASPECT, config.AUG.HFLIP) == (True, False, 0.5)


def test_mirrored_classes_are_not_flipped(tmp_path):
    assert chosen(root := folders(tmp_path / "ramps", ramps))[0].AUG.HFLIP == 0
    assert chosen(root, {"AUG.HFLIP": 0.5})[0].AUG.HFLIP == 0.5
    assert chosen(write_folders(tmp_path / "hands", classes=("Left hand", "foot", "right hand")))[0].AUG.HFLIP == 0
    assert chosen(folders(tmp_path / "stripes", drawing((0, 0))))[0].AUG.HFLIP == 0.5


@pytest.mark.parametrize("recipe", ["vit_naflex.yaml", "finetune.yaml", "regression.yaml"])
def test_regression_sees_the_image_as_it_is_under_any_recipe(tmp_path, recipe):
    keys = {"DATA.DATA_PATH": write_table(tmp_path), "ONLY_CPU": True, "AUG.COLOR_JITTER": 0.1}
    build_loader(config := load_config(ROOT / "configs" / recipe, words(REGRESSION, keys)))
    aug = config.AUG
    assert (aug.HFLIP, aug.MIXUP, aug.REPROB, aug.AUTO_AUGMENT, aug.SCALE[0]) == (0, 0, 0, "none", 0.9)
    assert (aug.CROP_FOLLOWS_ASPECT, config.TEST.CROP, aug.COLOR_JITTER) == (True, False, 0.1)


def test_streets_are_told_from_their_mirror_images(outside_data):
    files = sorted((outside_data / "camvid/images/train").iterdir())[::5]
    small = [cv2.resize(cv2.imread(str(file)), (64, 64), interpolation=cv2.INTER_AREA) for file in files]
    assert mirror_confuses(
        [Thumbnail(cv2.flip(each, 1) if n % 2 else each, 1, str(n % 2)) for n, each in enumerate(small)]
    )


def test_a_run_carries_its_choices_into_a_resume_predict_eval_and_an_export(tmp_path, capsys):
    def draw(label, rng):
        return np.tile(ramps(label, rng), (1, 2, 1)).astype(np.uint16) * 16

    root, output = folders(tmp_path / "data", draw), tmp_path / "out"
    train(root, output, {"TRAIN.EPOCHS": 1})
    train(root, output)
    assert "are now left to the recipe" not in capsys.readouterr().out
    config = saved_config(output)
    assert (config["DATA"]["WHITE_LEVEL"], config["AUG"]["HFLIP"], config["TEST"]["CROP"]) == (4095, 0, False)

    last = next(output.glob("*/*/ckpt_epoch_1.pth"))
    main(["export", "--resume", str(last), "--to", str(tmp_path / "export")])
    dark = draw(0, np.random.default_rng(1)) // 8  # Alone, it would pass for a 9-bit image.
    cv2.imwrite(str(tmp_path / "dark.png"), dark)
    expected = load(last).predict((dark[..., ::-1] * (255 / 4095)).round().astype(np.uint8))
    for weights in (last, tmp_path / "export"):
        assert load(weights).predict(tmp_path / "dark.png") == pytest.approx(expected, abs=1e-5)
        assert load(weights).evaluate(root)["loss"] == pytest.approx(metrics(output, "val")[-1]["loss"], abs=1e-5)


def test_a_store_decides_for_its_students(tmp_path):
    root = folders(tmp_path / "data", drawing((0, 0)))
    train(root, tmp_path / "teacher", {"DATA.BACKGROUND": "red", "TRAIN.EPOCHS": 1})
    keys = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store", "TRAIN.EPOCHS": 1}
    teacher = {"DISTILL.TEACHER": next(tmp_path.glob("teacher/*/*/ckpt_best.pth")), "AUG.HFLIP": 0.25}
    main(["save-logits", *run_args(root, tmp_path / "saving", keys, teacher)])
    train(root, tmp_path / "student", keys)
    config = yaml.safe_load(checkpoint(tmp_path / "student", "ckpt_best.pth")["config"])
    assert (config["DATA"]["BACKGROUND"], config["AUG"]["HFLIP"]) == ([255, 0, 0], 0.25)
    assert (config["AUG"]["MIXUP_MODE"], config["DISTILL"]["LOGITS_TOPK"]) == ("pair", 2)


def test_a_shrunk_pack_shows_its_drawings_and_records_their_ground(tmp_path, caplog):
    root = folders(tmp_path / "data", drawing((255, 255)))
    main(["pack", "--data-path", str(root), "--to", str(tmp_path / "packed"), "--short-side", "40"])
    assert json.loads((tmp_path / "packed/val/pack.json").read_text())["background"] == BLACK
    config, train_set, *_ = chosen(tmp_path / "packed")
    assert config.DATA.BACKGROUND == BLACK and np.ptp(train_set[0][0]) > 200
    logging.getLogger("vitkiln").propagate = True  # The command has turned it off.
    chosen(tmp_path / "packed", {"DATA.BACKGROUND": "white"})
    assert "was shrunk with DATA.BACKGROUND [0, 0, 0], which cannot be undone" in caplog.text


def test_hot_pixels_do_not_set_the_depth_and_bright_spots_do():
    values = deep(10)(0, np.random.default_rng(0))
    values[5, 5], values[20, 9] = 65534, 16000
    assert bits_used(values) == 10
    values[30:33, 30:33] = 4000
    assert bits_used(values) == 12


def test_negative_samples_are_refused_and_not_clipped(tmp_path):
    for split in ("train", "val"):
        for name, level in (("air", -800), ("fat", -200)):
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(4):
                values = np.full((SIDE, SIDE), level + number + 9 * len(split), np.int32)
                values[:9] = 1000
                Image.fromarray(values).save(tmp_path / split / name / f"{number}.tif")
    with pytest.raises(DataError, match="samples run from -7"):
        chosen(tmp_path)[1][0]


def test_a_mask_of_small_numbers_in_the_alpha_channel_is_dropped(tmp_path):
    def draw(label, rng):
        return np.dstack([picture(rng.integers(1 << 30), SIDE, SIDE), stripes(0, rng).astype(np.uint8)])

    assert chosen(folders(tmp_path, draw))[0].DATA.BACKGROUND is None


def test_one_deep_image_among_photos_decides_only_for_itself(tmp_path):
    cv2.imwrite(str(write_folders(tmp_path, train=6) / "train/ant/a.png"), deep(12)(0, np.random.default_rng(0)))
    config, train_set, *_ = chosen(tmp_path)
    assert (config.DATA.WHITE_LEVEL, train_set[0][0].max()) == ("auto", 230)


def dim_and_bright(label, rng):
    return (rng.integers(0, 40, (SIDE, SIDE)) + (900, 3600)[label]).astype(np.uint16)


def test_predict_and_eval_choose_alike_what_the_weights_left_open(small_set, tmp_path):
    train(small_set, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    root = folders(tmp_path / "data", dim_and_bright, classes=("ant", "bee"))
    predictor = load(next(tmp_path.glob("out/*/*")))
    expected = load(next(tmp_path.glob("out/*/*")), {"DATA.WHITE_LEVEL": 4095}).predict(root / "val")
    assert np.array_equal(predictor.predict(root / "val"), expected)
    loss = -np.log(expected[np.arange(8), np.arange(8) // 4]).mean()
    assert predictor.evaluate(root)["loss"] == pytest.approx(loss, abs=1e-4)


def test_evaluation_in_a_loop_of_ones_own_takes_trainings_white_level(tmp_path):
    shutil.rmtree(folders(tmp_path, dim_and_bright) / "val/b")
    assert chosen(tmp_path, {"EVAL_MODE": True})[0].DATA.WHITE_LEVEL == 4095


def test_a_stream_is_judged_by_its_validation_images(tmp_path):
    root = folders(tmp_path, lambda label, rng: np.tile(dim_and_bright(label, rng), (1, 3)))
    items = [(path, "ab".index(path.parent.name)) for path in sorted(root.glob("*/*/*"))]
    config = tiny_config("", {"MODEL.NUM_CLASSES": 2, "DATA.STREAM.SAMPLES": 16})
    build_loader(config, lambda: iter(items), lambda: iter(items))
    assert (config.DATA.WHITE_LEVEL, config.TEST.CROP) == (4095, False)


def test_a_saved_config_chooses_anew_for_other_data_and_continues_its_moved_run(tmp_path):
    first = folders(tmp_path / "first", deep(10))
    train(first, tmp_path / "out", {"TRAIN.EPOCHS": 1})
    run = next(tmp_path.glob("out/*/*")).rename(tmp_path / "moved")
    other = folders(tmp_path / "other", lambda label, rng: np.tile(ramps(label, rng), (1, 2, 1)) * np.uint16(16))
    main(["--cfg", str(run / "config.yaml"), "--data-path", str(other), "--output", str(tmp_path / "new")])
    main(["probe", "--resume", str(run), "--data-path", str(other), "--output", str(tmp_path / "probe")])
    for output in ("new", "probe"):
        config = saved_config(tmp_path / output)
        assert (config["DATA"]["WHITE_LEVEL"], config["TEST"]["CROP"]) == (4095, False)
    assert saved_config(tmp_path / "new")["AUG"]["HFLIP"] == 0

    main(["--cfg", str(run / "config.yaml"), "--opts", "TRAIN.EPOCHS", "2"])
    assert (run / "ckpt_epoch_1.pth").exists() and not list(tmp_path.glob("out/*/*"))


def test_pixels_that_a_teacher_or_a_model_may_not_know_are_refused(tmp_path):
    root, once = folders(tmp_path / "data", deep(12)), {"TRAIN.EPOCHS": 1}
    train(root, tmp_path / "out", once, {"DATA.WHITE_LEVEL": "none"})
    run = next(tmp_path.glob("out/*/*"))
    with pytest.raises(SystemExit, match=r"add --opts DATA\.WHITE_LEVEL none"):
        train(root, tmp_path / "student", once, {"DISTILL.TEACHER": run})
    main(["pack", "--data-path", str(root), "--to", str(tmp_path / "packed"), "--short-side", "40"])
    with pytest.raises(DataError, match=r"shrunk with DATA\.WHITE_LEVEL 4095"):
        load(run).evaluate(tmp_path / "packed")
