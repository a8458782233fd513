"""Students of DINOv2's patches, stored and online, judged by segmenting CamVid with a linear probe.

    python benchmarks/patches.py compression CAMVID PHOTOS    # how much of the features each setting keeps
    python benchmarks/patches.py students CAMVID              # mIoU, and a picture of the features
    python benchmarks/patches.py speed CAMVID                 # a step, beside one without a teacher

CAMVID has images/<split>/ and masks/<split>/. PHOTOS is any folder of varied photos.
"""

import argparse
import json
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import Run, execute_all, mean_and_each
from vitkiln.config import load_config
from vitkiln.data import build_loader
from vitkiln.data.store.outputs import PATCHES
from vitkiln.data.store.patches import Projection, patch_record_type
from vitkiln.engine import load
from vitkiln.models.outputs import outputs_of

TEACHER, TEACHER_SIZE, RECIPE = "transformers:facebook/dinov2-small", 168, "distill/patches.yaml"
STUDENT = {"MODEL.FACTORY": "benchmarks.patches:six_layers", "MODEL.TIMM.PRETRAINED": False, "MODEL.NAME": "six_layers"}
STUDENT |= {"DATA.IMG_SIZE": 128, "DATA.SEED": 0, "TRAIN.EPOCHS": 24, "TEST.FREQ": 100, "SAVE_FREQ": 100}
CLASSES, PROBED_SIZE = 11, (224, 294)


class SixLayers(nn.Module):
    """Small enough to train a dozen times on a CPU. Its stride is 16."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        widths, strides = (3, 24, 48, 96, 96, 192, 192), (2, 2, 2, 1, 2, 1)
        self.layers = nn.Sequential()
        for before, after, stride in zip(widths, widths[1:], strides, strict=False):
            self.layers.extend([nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()])
        self.head = nn.Linear(widths[-1], outputs)

    def forward_features(self, images: torch.Tensor) -> torch.Tensor:
        features: torch.Tensor = self.layers(images)
        return features

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        outputs: torch.Tensor = self.head(self.forward_features(images).mean((2, 3)))
        return outputs


def six_layers(config: Any) -> nn.Module:
    return SixLayers(config.MODEL.NUM_CLASSES)


@torch.no_grad()
def compression(folders: list[Path]) -> None:
    """Fitted to the recipe's views of three quarters of the photos, and scored on those of the others."""
    teacher, columns = load(TEACHER, {"DATA.IMG_SIZE": TEACHER_SIZE}).model, []
    for folder in folders:
        settings = ["DATA.DATA_PATH", str(folder), "DATA.IMG_SIZE", str(TEACHER_SIZE), "DISTILL.TEACHER", TEACHER]
        loader = build_loader(load_config(RECIPE, [*settings, "DATA.NUM_WORKERS", "0", "DISTILL.SAVE_MISSING", "0"]))[2]
        assert loader is not None
        tokens = torch.cat([outputs_of(teacher, batch.samples, [PATCHES], 0)[PATCHES].tokens for batch in loader])
        fitted, scored = (part.flatten(0, 1) for part in tokens.tensor_split([3 * len(tokens) // 4]))
        columns.append({count: Projection.fit(fitted, count).measure(scored) for count in (32, 64, 128, 192, 256, 384)})
    print(f"| Components | Bytes a token | {' | '.join(map(str, folders))} |\n|{'---|' * (2 + len(folders))}")
    for count in columns[0]:
        cells = (f"{column[count]['variance kept']:.0%}, cosine {column[count]['cosine']:.2f}" for column in columns)
        print(f"| {count} | {patch_record_type(1, count).itemsize - 4} | {' | '.join(cells)} |")


@torch.no_grad()
def feature_maps(model: nn.Module, files: list[Path], size: tuple[int, int] = PROBED_SIZE) -> torch.Tensor:
    """`[images, width, rows, columns]`, of whole photos."""
    mean, std, maps = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225]), []
    for file in files:
        pixels = torch.from_numpy(np.array(Image.open(file).resize(size[::-1], Image.Resampling.BICUBIC)))
        features = outputs_of(model, ((pixels / 255 - mean) / std).permute(2, 0, 1)[None], [PATCHES], 0)[PATCHES]
        maps.append(features.tokens[0].T.unflatten(1, (len(features.places[0, :, 0].unique()), -1)))
    return torch.stack(maps)


def mean_iou(model: nn.Module, camvid: Path) -> float:
    """A linear layer on the frozen map learns each cell's share of the classes. It is scored on every pixel."""
    sides = []
    for split in ("train", "val"):
        files = sorted((camvid / "images" / split).iterdir())
        masks = [np.array(Image.open(next((camvid / "masks" / split).glob(f"{file.stem}.*")))) for file in files]
        sides.append((feature_maps(model.eval(), files), torch.from_numpy(np.stack(masks))))
    (train, train_masks), (val, val_masks) = sides
    mean, std = train.mean((0, 2, 3), keepdim=True), train.std((0, 2, 3), keepdim=True) + 1e-6
    rows = ((train - mean) / std).permute(0, 2, 3, 1).flatten(0, 2)
    each_class = (F.adaptive_avg_pool2d((train_masks == label).float(), train.shape[2:]) for label in range(CLASSES))  # type: ignore[arg-type]
    shares, probe = torch.stack(list(each_class), 3).flatten(0, 2), nn.Linear(rows.shape[1], CLASSES)
    nn.init.zeros_(probe.weight)
    nn.init.zeros_(probe.bias)
    optimizer = torch.optim.LBFGS(probe.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> torch.Tensor:
        optimizer.zero_grad()
        (value := F.cross_entropy(probe(rows), shares) + 1e-4 * probe.weight.square().sum()).backward()
        return value

    optimizer.step(loss)
    logits = probe(((val - mean) / std).permute(0, 2, 3, 1)).permute(0, 3, 1, 2).detach()
    confusion = torch.zeros(CLASSES, CLASSES)
    for of_image, mask in zip(logits, val_masks.long(), strict=True):
        predicted = F.interpolate(of_image[None], mask.shape, mode="bilinear")[0].argmax(0)
        confusion += (CLASSES * mask + predicted)[mask < CLASSES].bincount(minlength=CLASSES**2).view(CLASSES, -1)
    return 100 * float((confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).mean())


def draw(models: list[nn.Module], files: list[Path], path: Path) -> None:
    """A row of photos, and for each model one of its first three principal components as red, green and blue."""
    size = (336, 448)
    rows = [np.hstack([np.array(Image.open(file).resize(size[::-1])) for file in files])]
    first = None
    for model in models:
        maps = F.interpolate(F.normalize(feature_maps(model, files, size), dim=1), (24, 32), mode="bilinear")
        tokens = maps.permute(0, 2, 3, 1).flatten(0, 2)
        tokens = tokens - tokens.mean(0)
        colours = torch.linalg.svd(tokens, full_matrices=False).U[:, :3]
        if first is None:
            first = colours
        else:  # Components have no fixed order or sign, so rotate them to be most like the first model's.
            left, _, right = torch.linalg.svd(colours.T @ first)
            colours = colours @ left @ right
        pixels = (128 + 60 * colours / colours.std()).clamp(0, 255).byte().view(len(files), 24, 32, 3)
        rows.append(np.hstack(list(pixels.numpy())).repeat(14, 0).repeat(14, 1))
    Image.fromarray(np.vstack(rows)).reduce(2).save(path)


def _stored_run(camvid: Path, output: Path, precision: str) -> Run:
    model = {"TYPE": "transformers", "TRANSFORMERS": {"NAME": TEACHER.partition(":")[2]}}
    (teacher := output / "teacher.yaml").write_text(json.dumps({"MODEL": model, "DATA": {"IMG_SIZE": TEACHER_SIZE}}))
    store = {"DISTILL.TEACHER": teacher, "DISTILL.TEACHER_LOGITS_PATH": output / "store", "DISTILL.STORED_EPOCHS": 0}
    run = Run(RECIPE, camvid / "images", output, STUDENT | store | {"AMP_DTYPE": precision})
    execute_all([replace(run, command="save-logits")])
    return run


def students(camvid: Path, output: Path, precision: str, seeds: range) -> None:
    stored = _stored_run(camvid, output, precision)
    kinds = {
        "The pooled embedding, stored": {"DISTILL.TARGET": "embedding", "DISTILL.LOSS_WEIGHTS": []},
        "And patches, stored": {},
        "And all patches, online": {"DISTILL.TEACHER_LOGITS_PATH": "none", "DISTILL.SAVE_MISSING": False},
    }
    runs = {
        name: [replace(stored, settings=stored.settings | settings | {"SEED": seed}) for seed in seeds]  # type: ignore[operator]
        for name, settings in kinds.items()
    }
    execute_all(run for of_kind in reversed(runs.values()) for run in of_kind)

    def model_of(run: Run) -> nn.Module:
        return load(next(run.folder.glob("ckpt_epoch_*.pth")), {"MODEL.FACTORY": STUDENT["MODEL.FACTORY"]}).model

    teacher = load(TEACHER).model
    views = STUDENT["TRAIN.EPOCHS"] * len(list((camvid / "images/train").iterdir()))  # type: ignore[operator]
    print(
        f"The store takes {sum(file.stat().st_size for file in output.glob('store/epoch_*')) / views:.0f} bytes a view."
    )
    print(f"| Model | mIoU |\n|---|---|\n| The teacher | {mean_iou(teacher, camvid):.1f} |")
    for name, of_kind in runs.items():
        print(f"| {name} | {mean_and_each([mean_iou(model_of(run), camvid) for run in of_kind])} |")
    models = [teacher, *(model_of(of_kind[0]) for of_kind in list(runs.values())[1::-1])]
    draw(models, sorted((camvid / "images/val").iterdir())[::30], output / "features.png")


def speed(camvid: Path, output: Path, precision: str, turns: int = 5) -> None:
    """Whole runs of three epochs in turns, loading included. Without a teacher, a photo's class is its video."""
    stored = _stored_run(camvid, output, precision)
    for file in (camvid / "images/train").iterdir():
        for split in ("train", "val"):
            (link := output / "videos" / split / file.name[:6] / file.name).parent.mkdir(parents=True, exist_ok=True)
            if not link.is_symlink():
                link.symlink_to(file)
    without = {name: value for name, value in stored.settings.items() if not name.startswith("DISTILL.")}
    without |= {"DISTILL.TARGET": "logits", "DISTILL.LOSS_WEIGHTS": [], "DISTILL.SAVE_MISSING": False}
    without |= {"DISTILL.TEACHER": "none", "DISTILL.ENABLED": False}
    plain, ratios = Run(RECIPE, output / "videos", output, without | {"DATA.UNLABELLED": False}), []
    for _ in range(turns):
        short = {"TRAIN.EPOCHS": 3, "SEED": time.time_ns() % 10**9}
        pair = [replace(run, settings=run.settings | short) for run in (plain, stored)]
        for run in pair:
            execute_all([run])
        rates = [statistics.mean(line["images_per_s"] for line in run.lines("train") if line["epoch"]) for run in pair]
        ratios.append(rates[0] / rates[1])
    spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
    print(f"A step takes {statistics.median(ratios):.2f} times one without a teacher ({spread}).")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["compression", "students", "speed"])
    parser.add_argument("camvid", type=Path)
    parser.add_argument("photos", type=Path, nargs="*")
    parser.add_argument("--bfloat16", action="store_true", help="on a CPU that has it")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/patches"))
    args = parser.parse_args()
    camvid, output, precision = args.camvid.resolve(), args.output.resolve(), "bfloat16" if args.bfloat16 else "auto"
    output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    if args.part == "compression":
        compression([camvid / "images/train", *args.photos])
    elif args.part == "students":
        students(camvid, output, precision, range(args.seeds))
    else:
        speed(camvid, output, precision)


if __name__ == "__main__":
    main()
