"""The loader's speed from a tar and from a zip, as a ratio to the same photos in folders."""

import argparse
import shutil
import statistics
import sys
import tarfile
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from benchmarks.peers import Job
from benchmarks.timing import compare, ours, rate_of_epoch, repeat_photos, spread


def write_layouts(photos: Path, scratch: Path, count: int) -> dict[str, Path]:
    repeat_photos(photos, scratch / "links", count)
    roots = {name: scratch / name for name in ("Folders", "Tar", "Zip, stored", "Zip, deflated")}
    train = shutil.copytree(scratch / "links/train", roots["Folders"] / "train")
    for root in roots.values():
        root.mkdir(exist_ok=True)
        (root / "val").symlink_to(train)
    with tarfile.open(roots["Tar"] / "train.tar", "w") as tar:
        tar.add(train, "train")
    for name, method in (("Zip, stored", zipfile.ZIP_STORED), ("Zip, deflated", zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(roots[name] / "train.zip", "w", method) as archive:
            for path in train.glob("*/*"):
                archive.write(path, path.relative_to(train))
    return roots


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--images", type=int, default=1536)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        roots = write_layouts(args.photos, Path(scratch), args.images)
        loaders = {name: ours(Job(root, batch=32, workers=2)) for name, root in roots.items()}
        rates = compare({name: partial(rate_of_epoch, loader) for name, loader in loaders.items()}, args.rounds)
    print("| Layout | Images a CPU second | Ratio |\n|---|---|---|")
    for name, turns in rates.items():
        print(f"| {name} | {spread(turns)} | {statistics.median(turns) / statistics.median(rates['Folders']):.2f} |")


if __name__ == "__main__":
    main()
