"""Predicts the radius of a Gaussian blur that was applied to real photos, and checks the scores with scikit-learn.

python benchmarks/regression.py FLOWERS    # a folder with train/ and val/
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageFilter
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.runs import Run, execute_all, fashion_arguments, seeded

TRAINING = {"MODEL.TIMM.NAME": "mobilenetv3_small_100.lamb_in1k", "DATA.IMG_SIZE": 112, "TRAIN.EPOCHS": 4}
SCORES = {"mae": mean_absolute_error, "rmse": root_mean_squared_error, "r2": r2_score}


def write_blurred(photos: Path, target: Path) -> Path:
    """Each photo once, with a radius between 0 and 3 pixels."""
    generator = random.Random(0)
    for split in () if (target / "val.csv").exists() else ("train", "val"):
        (target / split).mkdir(parents=True, exist_ok=True)
        rows = ["file,radius"]
        for path in sorted((photos / split).glob("*/*.jpg")):
            name, radius = f"{path.parent.name}_{path.name}", round(generator.uniform(0, 3), 3)
            Image.open(path).filter(ImageFilter.GaussianBlur(radius)).save(target / split / name, quality=92)
            rows.append(f"{name},{radius}")
        (target / f"{split}.csv").write_text("\n".join(rows) + "\n")
    return target


def main() -> None:
    args = fashion_arguments(__doc__, "regression")
    data = write_blurred(args.data, args.output / "blurred")
    for command in ("train", "evaluate"):
        runs = [Run("regression.yaml", data, args.output, TRAINING | seeded(n), command) for n in range(args.seeds)]
        execute_all(runs)
    print("| Seed | MAE | RMSE | R² | Largest difference from scikit-learn |\n|---|---|---|---|---|")
    for seed, run in enumerate(runs):
        line, rows = run.lines("val")[-1], list(csv.DictReader((run.folder / "predictions.csv").open()))
        true, predicted = ([float(row[title]) for row in rows] for title in ("radius", "predicted radius"))
        gap = max(abs(line[name] - score(true, predicted)) for name, score in SCORES.items())
        print(f"| {seed} | {line['mae']:.3f} | {line['rmse']:.3f} | {line['r2']:.3f} | {gap:.0e} |")


if __name__ == "__main__":
    main()
