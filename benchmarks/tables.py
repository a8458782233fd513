"""Time and memory to index a synthetic CSV of a million rows, and of ten times that, beside Python's `csv` alone.

python benchmarks/tables.py [ROWS...]
"""

import collections
import csv
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it also runs as a plain script.

from vitkiln.data.labels.one_class import OneClass
from vitkiln.data.sources.layouts import Finder
from vitkiln.data.sources.source import open_source


def make_images(folder: Path, count: int) -> None:
    """Empty files for the rows to name. The folders are links to one, since millions of files take long to make."""
    (folder / "files").mkdir()
    for number in range(1000):
        (folder / f"files/{number:08}.jpg").touch()
    (folder / "images").mkdir()
    for first in range(0, count, 1000):
        (folder / f"images/{first // 1000}").symlink_to(folder / "files")


def measure(rows: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["VITKILN_CACHE"], table = f"{folder}/cache", Path(folder, "train.csv")
        make_images(Path(folder), rows)
        with open(table, "w") as file:
            file.write("file,label\n")
            file.writelines(f"{row // 1000}/{row % 1000:08}.jpg,class {row % 1000}\n" for row in range(rows))

        start = time.process_time()
        with open(table, newline="") as file:
            collections.deque(csv.reader(file), 0)
        parsed, memory = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        source = open_source(Finder(OneClass()).as_split(table, "train"))
        seconds, memory = time.process_time() - parsed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory
    return f"| {len(source):,} | {seconds:.1f} | {seconds / (parsed - start):.0f} | {memory / 1000:.0f} |"


if __name__ == "__main__":
    print("| Rows | CPU seconds | Ratio to `csv.reader` | Peak memory added, MB |\n|---|---|---|---|")
    for count in map(int, sys.argv[1:] or (1_000_000, 10_000_000)):
        with ProcessPoolExecutor(1, get_context("fork")) as pool:  # A new process, for its own peak.
            print(pool.submit(measure, count).result(), flush=True)
