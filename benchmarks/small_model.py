"""From a folder of photos to a small model: `probe`, `audit`, a student from five labels a class, and INT8.

python benchmarks/small_model.py FLOWERS    # a folder with train/ and val/, of class folders
"""

import argparse
import csv
import random
import re
import shutil
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import Run, execute_all, mean_and_each, seeded
from vitkiln.engine import load

BACKBONE, BACKBONE_SIZE = "transformers:facebook/dinov2-small", {"DATA.IMG_SIZE": 168}
STUDENT = {"DATA.IMG_SIZE": 96, "TRAIN.EPOCHS": 4, "TEST.FREQ": 100, "SAVE_FREQ": 100}
MOBILE = STUDENT | {"MODEL.TIMM.NAME": "mobilenetv3_small_100.lamb_in1k"}
WRONG_SHARE, COPIES, LABELS_A_CLASS = 0.05, 20, 5


def linked(target: Path, photos: Path, train: dict[Path, str]) -> Path:
    """A data set with the photos' validation split, and each of `train` in the class that is given for it."""
    if not target.exists():
        shutil.copytree(photos / "val", target / "val", copy_function=lambda file, link: Path(link).symlink_to(file))
        for file, label in train.items():
            (target / "train" / label).mkdir(parents=True, exist_ok=True)
            (target / "train" / label / f"{file.parent.name}_{file.name}").symlink_to(file)
    return target


def with_wrong_labels(labels: dict[Path, str], count: int, generator: random.Random) -> dict[Path, str]:
    classes = set(labels.values())
    wrong = generator.sample(list(labels), count)
    return labels | {file: generator.choice(sorted(classes - {labels[file]})) for file in wrong}


def top1(runs: list[Run]) -> str:
    return mean_and_each([run.lines("val")[-1]["acc1"] for run in runs])


def probe(photos: Path, labels: dict[Path, str], output: Path, seeds: range, common: dict[str, Any]) -> None:
    data = linked(output / "ten_wrong", photos, with_wrong_labels(labels, 10, random.Random(0)))
    runs = [Run(BACKBONE, photos, output, BACKBONE_SIZE | common | seeded(seed), "probe") for seed in seeds]
    execute_all([replace(runs[0], data=data)])
    began = time.perf_counter()
    execute_all(runs[:1])
    seconds = time.perf_counter() - began
    execute_all(runs[1:])
    ran = sum(map(int, re.findall(r"(\d+) to run", (runs[0].folder / "log_rank0.txt").read_text())))
    print(f"probe: {top1(runs)}. After ten corrected labels it ran {ran} images, and took {seconds:.0f} s.\n")


def audit(photos: Path, labels: dict[Path, str], output: Path, seeds: range, common: dict[str, Any]) -> None:
    runs = []
    for seed in seeds:
        generator = random.Random(seed)
        data = linked(
            output / f"faults{seed}", photos, with_wrong_labels(labels, round(WRONG_SHARE * len(labels)), generator)
        )
        for file in generator.sample(list(labels), COPIES):
            image, scale = Image.open(file), generator.uniform(0.5, 0.9)
            small = image.resize((round(scale * image.width), round(scale * image.height)))
            small.save(data / "val" / labels[file] / f"copy_{file.parent.name}_{file.name}", quality=75)
        runs.append(
            Run(BACKBONE, data, output, BACKBONE_SIZE | common | seeded(seed), "audit", ("--to", f"{data}_audit"))
        )
    execute_all(runs)
    print("| Seed | Wrong labels in the first 7.5% of rows | Copies listed | Other pairs listed |\n|---|---|---|---|")
    for seed, run in enumerate(runs):
        rows, pairs = (
            list(csv.DictReader(Path(run.flags[1], name).read_text().splitlines()))
            for name in ("labels.csv", "duplicates.csv")
        )
        names = [Path(row["name"]) for row in rows]
        is_wrong = [name.parts[-3] == "train" and not name.name.startswith(name.parent.name) for name in names]
        copies = sum(Path(pair["name"]).name == f"copy_{Path(pair['other']).name}" for pair in pairs)
        found = sum(is_wrong[: int(0.075 * len(rows))])
        print(f"| {seed} | {found} of {sum(is_wrong)} | {copies} of {COPIES} | {len(pairs) - copies} |")


def few_labels(photos: Path, labels: dict[Path, str], output: Path, seeds: range, common: dict[str, Any]) -> list[Run]:
    """Returns the students."""
    teachers, students, with_all, with_few = [], [], [], []
    for seed in seeds:
        generator, settings = random.Random(seed), common | seeded(seed)
        by_class = [[file for file in labels if labels[file] == name] for name in sorted(set(labels.values()))]
        few = {file: labels[file] for files in by_class for file in generator.sample(files, LABELS_A_CLASS)}
        data = linked(output / f"few{seed}", photos, few)
        teachers.append(teacher := Run(BACKBONE, data, output, BACKBONE_SIZE | settings, "probe"))
        execute_all([teacher])
        taught = {"DISTILL.TEACHER": teacher.folder / "ckpt_best.pth", "DATA.UNLABELLED_PATH": photos / "train"}
        students.append(
            Run("distill/small_model.yaml", data, output, STUDENT | settings | taught | {"DISTILL.SKIP_EVAL": True})
        )
        with_all.append(Run("finetune.yaml", photos, output, STUDENT | settings))
        with_few.append(
            Run("finetune.yaml", data, output, STUDENT | settings | {"DATA.BATCH_SIZE": 12, "TRAIN.EPOCHS": 30})
        )
    execute_all([*students, *with_all, *with_few])
    print("\n| Model | Top-1 |\n|---|---|")
    rows = {
        "The probe, from few labels": teachers,
        "Its student": students,
        "All labels": with_all,
        "Few labels": with_few,
    }
    print("\n".join(f"| {name} | {top1(runs)} |" for name, runs in rows.items()))
    return students


def int8(runs: list[Run]) -> None:
    print("\n| Model | Float top-1 | INT8 top-1 | Share of the float weights' size |\n|---|---|---|---|")
    for run in runs:
        checkpoint, to = run.folder / "ckpt_best.pth", run.folder / "int8.onnx"
        exact, float32 = load(checkpoint, {"AMP_DTYPE": "auto"}), run.settings | {"AMP_DTYPE": "auto"}
        try:
            flags = ("--resume", str(checkpoint), "--to", str(to), "--int8", "--with-preprocessing")
            replace(run, command="export", flags=flags, settings=float32).execute()
            size = to.stat().st_size / sum(4 * parameter.numel() for parameter in exact.model.parameters())
            result = f"{load(to).evaluate(run.data)['acc1']:.1f} | {size:.0%}"
        except SystemExit as error:
            result = f"refused: {error} | "
        print(f"| {exact.config.MODEL.NAME} | {exact.evaluate()['acc1']:.1f} | {result} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--bfloat16", action="store_true", help="for DINOv2 and ResNet-18, on a CPU that has it")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--output", type=Path, default=Path("output/small_model"))
    args = parser.parse_args()
    photos, output, seeds = args.photos.resolve(), args.output.resolve(), range(args.seeds)
    labels = {file: file.parent.name for file in sorted(photos.glob("train/*/*"))}
    common = {"AMP_DTYPE": "bfloat16"} if args.bfloat16 else {}
    probe(photos, labels, output, seeds, common)
    audit(photos, labels, output, seeds, common)
    students = few_labels(photos, labels, output, seeds, common)
    execute_all(mobile := [Run("finetune.yaml", photos, output, MOBILE | seeded(seed)) for seed in seeds])
    int8([*students, *mobile])


if __name__ == "__main__":
    main()
