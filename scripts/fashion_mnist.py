"""Writes Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as class folders of PNG files.

With --multi-label it writes a synthetic set instead: two to four garments on each image, with a table of their classes.
"""

import argparse
import gzip
import tempfile
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

SPLITS = {"train": "train", "val": "t10k"}
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle boot"]


def read_split(source: Path, split: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    pixels = gzip.decompress((source / f"{SPLITS[split]}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / f"{SPLITS[split]}-labels-idx1-ubyte.gz").read_bytes())[8:]
    return np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28), np.frombuffer(labels, np.uint8)


def write_folders(source: Path, target: Path) -> None:
    for split in SPLITS:
        images, labels = read_split(source, split)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            folder = target / split / CLASSES[label]
            folder.mkdir(parents=True, exist_ok=True)
            cv2.imencode(".png", image)[1].tofile(folder / f"{number:05}.png")
        print(f"Wrote {len(labels)} images to {target / split}")


def write_collages(source: Path, target: Path) -> None:
    """Write the multi-label set. Each garment is used at most once, in a random quarter of its image."""
    rng = np.random.default_rng(0)
    for split in SPLITS:
        images, labels = read_split(source, split)
        (target / split).mkdir(parents=True, exist_ok=True)
        rows, first = ["file,labels"], 0
        while (last := first + int(rng.integers(2, 5))) <= len(images):
            quarters = np.zeros((4, 28, 28), np.uint8)
            quarters[rng.permutation(4)[: last - first]] = images[first:last]
            collage = quarters.reshape(2, 2, 28, 28).swapaxes(1, 2).reshape(56, 56)
            cv2.imencode(".png", collage)[1].tofile(target / split / f"{first:05}.png")
            rows.append(f"{first:05}.png,{'|'.join(sorted({CLASSES[label] for label in labels[first:last]}))}")
            first = last
        (target / f"{split}.csv").write_text("\n".join(rows) + "\n")
        print(f"Wrote {len(rows) - 1} synthetic images to {target / split}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="the folder to write")
    parser.add_argument(
        "--source",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="a folder with the four .gz files (default: Debian's dataset-fashion-mnist); downloaded if it is missing",
    )
    parser.add_argument("--multi-label", action="store_true", help="write the synthetic multi-label set")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = args.source
            if not source.is_dir():
                from torchvision.datasets import FashionMNIST

                source = Path(FashionMNIST(scratch, download=True).raw_folder)
            (write_collages if args.multi_label else write_folders)(source, args.target)
    except (OSError, RuntimeError) as error:
        parser.exit(1, f"Error: {error}\nPass --source a folder with Fashion-MNIST's four .gz files.\n")


if __name__ == "__main__":
    main()
