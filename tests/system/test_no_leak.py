"""A data set is edited at random between the steps of a project, and no step may score an image that was trained on.

The count does not rest on vitkiln's ids or records. Each picture has a number drawn into its pixels, which survives
every edit, and the test reads that from each image that a loader hands to a model.
"""

import random
import shutil
from contextlib import suppress

import numpy as np
import pytest
from PIL import Image

from helpers.configs import SGD
from helpers.images import picture, write_folders
from helpers.runs import metrics, run_args, train
from vitkiln.data.loading.loader import Loader, TrainLoader
from vitkiln.engine import load
from vitkiln.main import main

CLASSES, BITS = ("ant", "bee", "cat"), 10


def number_in(pixels):
    """The top quarter has a black or white stripe for each bit."""
    height, width = pixels.shape[:2]
    return sum(int(pixels[height // 8, int((bit + 0.5) * width / BITS), 0] > 127) << bit for bit in range(BITS))


class Data:
    def __init__(self, root, rng, splits):
        self.root, self.rng, self.splits, self.made, self.gets_resized = root, rng, splits, 0, False
        for _ in range(150):
            self.add()

    def files(self):
        return sorted(path for path in self.root.rglob("*") if path.is_file())

    def place(self, name, label=None):
        split = self.rng.choices(self.splits, [3, 1][: len(self.splits)])[0]
        (folder := self.root / split / (label or self.rng.choice(CLASSES))).mkdir(parents=True, exist_ok=True)
        return folder / name

    def new_name(self, file):
        """Only an image's bytes or its name can tell it again, so those of a resized set keep their names."""
        return file.name if self.gets_resized else f"{self.rng.getrandbits(40):x}{file.suffix}"

    def add(self):
        self.made += 1
        pixels = picture(self.made, 60, 60)
        pixels[:15] = np.repeat([255 * (self.made >> bit & 1) for bit in range(BITS)], 6)[:, None]
        Image.fromarray(pixels).save(self.place(f"{self.rng.getrandbits(40):x}.png"))

    def copy(self):
        file = self.rng.choice(self.files())
        with suppress(shutil.SameFileError):
            shutil.copy(file, self.place(self.new_name(file)))

    def move(self):
        file = self.rng.choice(self.files())
        file.rename(self.place(self.new_name(file), file.parent.name))

    def relabel(self):
        file = self.rng.choice(self.files())
        file.rename(file.parent.with_name(self.rng.choice(CLASSES)) / file.name)

    def delete(self):
        self.rng.choice(self.files()).unlink()

    def resize(self):
        side, suffix = self.rng.choice([40, 50, 80]), self.rng.choice([".png", ".jpg"])
        for file in self.files():
            resized = Image.open(file).resize((side, side))
            file.unlink()
            resized.save(file.with_suffix(suffix), quality=95)

    def edit(self, resizes):
        if resizes:
            self.resize()
        for _ in range(self.rng.randrange(25)):
            self.rng.choice([self.add, self.copy, self.move, self.relabel, self.delete])()
        if self.rng.random() < 0.5:
            self.root = self.root.rename(self.root.with_name(f"data{self.rng.getrandbits(20)}"))


@pytest.fixture
def shown(monkeypatch):
    """The numbers of the pictures that were trained on, and of those that were scored."""
    numbers, iterate = {"trained": set(), "scored": set()}, Loader.__iter__

    def watched(loader):
        for batch in iterate(loader):
            if isinstance(loader, TrainLoader) or type(loader.sampler).__name__ == "EvalSampler":
                found = {number_in(loader.dataset[index][0]) for index in batch.ids.tolist()}
                numbers["trained" if isinstance(loader, TrainLoader) else "scored"] |= found
            yield batch

    monkeypatch.setattr(Loader, "__iter__", watched)
    return numbers


@pytest.mark.parametrize("seed", range(4))
def test_no_scored_image_was_trained_on(tmp_path, shown, seed):
    rng, has_holdout = random.Random(seed), seed % 2
    data = Data(tmp_path / "data", rng, ["train"] if has_holdout else ["train", "val"])
    data.gets_resized = seed % 4 > 1
    settings = SGD | {"AUG.NO_AUG": True, "DATA.BATCH_SIZE": 32, "DATA.VAL_HOLDOUT": 0.3 * has_holdout}
    taught, scores = {}, []  # For each file of weights, all that went into it.

    def step(arguments, *sources):
        """Returns what the step's model has learned from, or None if vitkiln refused."""
        data.edit(resizes=data.gets_resized and rng.random() < 0.3)
        shown["trained"].clear(), shown["scored"].clear()
        try:
            main(list(map(str, arguments())))
        except SystemExit as refusal:
            assert "trained on" in str(refusal)
            return None
        learned = shown["trained"].union(*(taught[source] for source in sources))
        assert shown["scored"] and not shown["scored"] & learned
        scores.append(len(shown["scored"]))
        return learned

    def train_on(name, keys, *sources):
        if learned := step(lambda: run_args(data.root, tmp_path / name, settings, keys), *sources):
            taught[next((tmp_path / name).rglob("ckpt_best.pth"))] = learned

    train_on("first", {})
    start = rng.choice(list(taught))
    train_on("tuned", {"MODEL.PRETRAINED": start}, start)
    teacher = rng.choice(list(taught))
    store = {"DISTILL.TEACHER_LOGITS_PATH": tmp_path / "store", "DISTILL.SAVE_MISSING": True} if seed % 3 else {}
    train_on("student", {"DISTILL.TEACHER": teacher} | store, teacher)
    exported = list(taught)[-1]
    main(["export", "--resume", str(exported), "--to", str(tmp_path / "export")])
    taught[tmp_path / "export"] = taught[exported]
    for weights in taught:
        flags = ["--eval", "--resume", weights, "--output", tmp_path / "scored", "--only-cpu"]
        step(lambda flags=flags: [*flags, "--data-path", data.root, "--opts", "DATA.NUM_WORKERS", 0], weights)
    assert len(scores) >= 3


def test_new_images_of_a_group_that_was_trained_on_are_not_scored(tmp_path):
    data = write_folders(tmp_path / "data", train=12, val=0) / "train"
    train(data, tmp_path / "out", SGD, {"DATA.VAL_HOLDOUT": 0.3, "DATA.GROUP_PATTERN": r"_(\d+)"})
    for number, file in enumerate(sorted(data.rglob("*.jpg"))):
        Image.fromarray(picture([9, number])).save(file.with_stem(f"{file.stem}_again"))
    scored = load(tmp_path / "out/naflexvit/default").evaluate()["samples"]
    assert scored == 2 * metrics(tmp_path / "out", "val")[0]["samples"]


def test_an_exports_sketch_gives_the_holdout_of_many_small_classes(tmp_path):
    data = write_folders(tmp_path / "data", train=4, val=0, classes=[f"c{number}" for number in range(120)]) / "train"
    train(data, tmp_path / "out", SGD, {"DATA.VAL_HOLDOUT": 0.1, "DATA.BATCH_SIZE": 64, "AUG.NO_AUG": True})
    main(["export", "--resume", str(tmp_path / "out/naflexvit/default"), "--to", str(tmp_path / "export")])
    line, own = load(tmp_path / "export", {"DATA.NUM_WORKERS": 0}).evaluate(data), metrics(tmp_path / "out", "val")[0]
    assert line["samples"] == own["samples"] >= 120 and line["loss"] == pytest.approx(own["loss"], abs=1e-4)
