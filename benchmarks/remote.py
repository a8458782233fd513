"""A packed set in a bucket whose every request takes 30 ms longer, beside its local copy and `webdataset`.

python benchmarks/remote.py PHOTOS    # class folders of JPEGs. It needs SeaweedFS's `weed` and curl.
"""

import argparse
import importlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing import get_context
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]  # So that it also runs as a plain script.

DELAY, IMAGES, BATCH, WORKERS, WARM_UP, MEASURED = 0.03, 6144, 64, 2, 8, 48


def vitkilns(data: str, gigabytes: str) -> Iterator[Any]:
    from vitkiln.config import load_config
    from vitkiln.data import build_loader

    opts = {"DATA.DATA_PATH": data, "DATA.BATCH_SIZE": BATCH, "DATA.NUM_WORKERS": WORKERS, "ONLY_CPU": True}
    opts |= {"DATA.REMOTE_CACHE_GB": gigabytes, "DATA.NAFLEX.ENABLED": False}
    loader = build_loader(load_config("vit_naflex.yaml", [word for pair in opts.items() for word in pair]))[2]
    assert loader is not None
    return iter(loader)


def webdatasets(*urls: str) -> Iterator[Any]:
    """With timm's transform for the same recipe, and without its Mixup."""
    import webdataset
    from timm.data import create_transform

    from benchmarks.peers import AUGMENT

    transform = create_transform(224, is_training=True, interpolation="bicubic", **AUGMENT)
    samples = webdataset.WebDataset(list(urls), shardshuffle=len(urls)).shuffle(1000).decode("pil")
    batches = samples.to_tuple("jpg;jpeg", "cls").map_tuple(transform, None).batched(BATCH)
    yield from webdataset.WebLoader(batches, batch_size=None, num_workers=WORKERS)


def measure(kind: str, *arguments: str) -> None:
    """In a process of its own. The clock starts once the libraries are imported."""
    from benchmarks.timing import cpu_seconds  # It imports timm and vitkiln.

    began = time.perf_counter()
    batches = webdatasets(*arguments) if kind == "webdataset" else vitkilns(*arguments)
    next(batches)
    first = time.perf_counter() - began
    for _ in itertools.islice(batches, WARM_UP):
        pass
    cpu, wall = cpu_seconds(), time.perf_counter()
    images = BATCH * sum(1 for _ in itertools.islice(batches, MEASURED))
    print(json.dumps([first, images / (cpu_seconds() - cpu), images / (time.perf_counter() - wall)]), flush=True)
    for mirror in importlib.import_module("vitkiln.utils.storage.places")._session.mirrors():
        mirror.copies.wait()  # For the next turn.


def serve_proxy(upstream: int, ports: Any) -> None:
    proxy = importlib.import_module("helpers.bucket").Proxy(upstream)
    proxy.fault = lambda *_: DELAY
    ports.put(proxy.port)
    time.sleep(1e6)


def main() -> None:
    from benchmarks.timing import repeat_photos

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--turns", type=int, default=3)
    args, bucket = parser.parse_args(), importlib.import_module("helpers.bucket")
    with tempfile.TemporaryDirectory() as name, bucket.seaweed(Path(tempfile.mkdtemp(dir=name))) as port:
        scratch, context = Path(name), get_context("spawn")
        context.Process(target=serve_proxy, args=(port, ports := context.Queue()), daemon=True).start()
        proxy = ports.get()
        os.environ.update(bucket.environment_for(proxy), VITKILN_CACHE=str(scratch / "cache"))
        photos, packed = repeat_photos(args.photos, scratch / "photos", IMAGES), scratch / "packed"
        pack = [sys.executable, ROOT / "main.py", "pack", "--data-path", photos, "--to", packed, "--output", scratch]
        subprocess.run(list(map(str, pack)), check=True, stdout=sys.stderr)
        url, signer = bucket.upload(bucket.independent_client(port), packed, "packed"), bucket.independent_client(proxy)
        keys = [
            {"Bucket": "tests", "Key": f"packed/train/{shard.name}"} for shard in sorted(packed.glob("train/*.tar"))
        ]
        shards = [f"pipe:curl -s '{signer.generate_presigned_url('get_object', key)}'" for key in keys]
        contenders = {
            "Local": ["vitkiln", str(packed), "0"],
            "Bucket, no cache": ["vitkiln", url, "0"],
            "Bucket, cached": ["vitkiln", url, "100"],
            "`webdataset`, from the bucket": ["webdataset", *shards],
        }

        def run(name: str, turn: int) -> list[float]:
            """Each starts on an empty machine, except the one that is to find its copies."""
            cache = scratch / f"cache-{len(name)}-{0 if 'cached' in name else turn}"
            command = [sys.executable, __file__, "measure", *contenders[name]]
            printed = subprocess.check_output(command, env=os.environ | {"VITKILN_CACHE": str(cache)})
            return list(json.loads(printed.splitlines()[-1]))

        run("Bucket, cached", 0)
        turns = [{name: run(name, turn) for name in contenders} for turn in range(args.turns)]
    print("| Data | First batch, s | Images a CPU second | Share of local | Images/s |\n|---|---|---|---|---|")
    for name in contenders:
        first, by_cpu, by_clock = map(statistics.median, zip(*(turn[name] for turn in turns), strict=True))
        shares = sorted(turn[name][1] / turn["Local"][1] for turn in turns)
        share = f"{statistics.median(shares):.0%} ({shares[0]:.0%} to {shares[-1]:.0%})"
        print(f"| {name} | {first:.1f} | {by_cpu:.0f} | {share} | {by_clock:.0f} |")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(*sys.argv[2:])
    else:
        main()
