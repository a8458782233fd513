"""Writes Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) as class folders of PNG files."""

import argparse
import gzip
import tempfile
from pathlib import Path

import cv2
import numpy as np
from torchvision.datasets import FashionMNIST


def write_folders(source: Path, target: Path) -> None:
    for split, prefix in (("train", "train"), ("val", "t10k")):
        pixels = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())[16:]
        labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())[8:]
        images = np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            folder = target / split / FashionMNIST.classes[label].split("/")[0].lower()
            folder.mkdir(parents=True, exist_ok=True)
            cv2.imencode(".png", image)[1].tofile(folder / f"{number:05}.png")
        print(f"Wrote {len(labels)} images to {target / split}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="the folder to write")
    parser.add_argument(
        "--source",
        type=Path,
        default=Path("/usr/share/datasets/fashion-mnist"),
        help="a folder with the four .gz files (default: Debian's dataset-fashion-mnist); downloaded if it is missing",
    )
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            source = args.source if args.source.is_dir() else Path(FashionMNIST(scratch, download=True).raw_folder)
            write_folders(source, args.target)
    except (OSError, RuntimeError) as error:
        parser.exit(1, f"Error: {error}\nPass --source a folder with Fashion-MNIST's four .gz files.\n")


if __name__ == "__main__":
    main()
