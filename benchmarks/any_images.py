"""`distill/any_images.yaml` against LightlyTrain: one teacher and student, at equal epochs and at equal CPU time.

    python benchmarks/any_images.py IMAGENETTE PYTHON    # PYTHON is that of an environment with lightly-train

Each side's learning rate is tuned for k-NN on the first length, and kept for the others.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data import create_transform
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import subset
from benchmarks.trainers import ROOT, measure

TEACHER, STUDENT, SIZE = "vit_small_patch14_dinov2.lvd142m", "resnet10t", 84
OUR_FIRST_RATE, THEIR_FIRST_RATE = 4.8e-2, 2e-2  # Each trainer scales its own by the batch size.
Row = tuple[float, float, float]  # The k-NN and linear scores, and the CPU seconds.


@torch.no_grad()
def score(data: Path, pattern: str, folder: Path, _: str) -> list[float]:
    """Score the frozen features of the student that a run has left in its folder."""
    model = timm.create_model(STUDENT, num_classes=0).eval()
    weights = torch.load(next(folder.glob(pattern)), weights_only=True)["model"]
    model.load_state_dict({name: weights[name] for name in model.state_dict()})
    splits = []
    for split in ("train", "val"):
        images = ImageFolder(data / split, create_transform(SIZE, crop_pct=1, interpolation="bicubic"))
        splits.append((np.concatenate([model(batch) for batch, _ in DataLoader(images, 32)]), images.targets))
    heads = KNeighborsClassifier(20, metric="cosine"), make_pipeline(StandardScaler(), LogisticRegression(C=0.01))
    return [100 * head.fit(*splits[0]).score(*splits[1]) for head in heads]


def tuned(run: Callable[[float], Row], first: float) -> float:
    """Return a rate that scores better than a third of it and three times it."""
    rows, best = dict[int, Row](), 0
    while untried := [power for power in (best, best + 1, best - 1) if power not in rows]:
        rows[untried[0]] = run(first * 3.0 ** untried[0])
        best = max(rows, key=rows.__getitem__)
    return first * 3.0**best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("imagenette", type=Path)
    parser.add_argument("python", type=Path)
    parser.add_argument("--epochs", type=int, nargs="+", default=[3, 10])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("output/lightly"))
    args = parser.parse_args()
    output = args.output.resolve()
    halves = [len(list(folder.iterdir())) // 2 for folder in sorted((args.imagenette / "train").iterdir())]
    data, few = (
        subset(args.imagenette, output / "half", halves, 1000),
        subset(args.imagenette, output / "few", halves, 1),
    )
    teacher = output / "teacher.yaml"
    teacher.write_text(
        f"MODEL: {{TYPE: timm, TIMM: {{NAME: {TEACHER}, PRETRAINED: true}}}}\nDATA: {{IMG_SIZE: {SIZE}}}"
    )

    def our_command(command: str, settings: dict[str, Any]) -> list[Any]:
        keys = {"MODEL.TIMM.NAME": STUDENT, "MODEL.TIMM.PRETRAINED": False, "DATA.IMG_SIZE": SIZE, "SEED": args.seed}
        keys |= {"DISTILL.TEACHER": teacher, "DISTILL.TEACHER_LOGITS_PATH": output / "store", "DISTILL.SKIP_EVAL": True}
        keys |= {"DATA.NUM_WORKERS": 0, "ONLY_CPU": True, "AMP_ENABLE": False, "TEST.FREQ": 1000, "SAVE_FREQ": 1000}
        opts = [word for pair in (keys | settings).items() for word in pair]
        return [ROOT / "main.py", command, "--cfg", "distill/any_images.yaml", "--data-path", few, "--opts", *opts]

    def seconds_of_store(epochs: int) -> float:
        """Each stored epoch is saved by a command of its own, so that a short run pays only for those it uses."""
        commands = [our_command("save-logits", {"TRAIN.EPOCHS": 1 + count}) for count in range(min(epochs, 5))]
        return sum(measure(command, output, lambda *_: 0)[1] for command in commands)

    def ours(epochs: int, rate: float) -> Row:
        stored, command = (
            seconds_of_store(epochs),
            our_command("train", {"TRAIN.EPOCHS": epochs, "TRAIN.BASE_LR": rate}),
        )
        (knn, linear), seconds = measure(command, output, partial(score, data, "output/*/*/ckpt_epoch_*.pth"))
        return show("vitkiln", epochs, rate, (knn, linear, stored + seconds))

    def theirs(epochs: int, rate: float) -> Row:
        command = [
            ROOT / "benchmarks/lightly_trainer.py",
            few / "train",
            TEACHER,
            STUDENT,
            rate,
            SIZE,
            epochs,
            args.seed,
        ]
        (knn, linear), seconds = measure(command, output, partial(score, data, "student.pth"), args.python)
        return show("LightlyTrain", epochs, rate, (knn, linear, seconds))

    def show(trainer: str, epochs: int, rate: float, row: Row) -> Row:
        print(f"| {trainer} | {epochs} | {rate:.2g} | {row[0]:.1f} | {row[1]:.1f} | {row[2]:.0f} |", flush=True)
        return row

    print("| Trainer | Epochs | Rate | 20 neighbours | Linear | CPU s |\n|---|---|---|---|---|---|")
    our_rate = tuned(partial(ours, args.epochs[0]), OUR_FIRST_RATE)
    their_rate = tuned(partial(theirs, args.epochs[0]), THEIR_FIRST_RATE)
    for epochs in args.epochs:
        budget, (*_, seconds) = theirs(epochs, their_rate)[2], ours(epochs, our_rate)
        an_epoch, longer = (seconds - seconds_of_store(epochs)) / epochs, epochs
        while seconds_of_store(longer + 1) + an_epoch * (longer + 1) <= budget:
            longer += 1
        if longer > epochs:
            ours(longer, our_rate)


if __name__ == "__main__":
    main()
