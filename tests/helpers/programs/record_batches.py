"""Run as one rank: writes a hash of each training sample, for several loaders."""

import hashlib
import json
import sys
from pathlib import Path

from helpers.configs import tiny_config
from vitkiln.data import build_loader
from vitkiln.utils.distributed import process_group, rank


def record(root, settings):
    loader = build_loader(tiny_config(root, settings))[2]
    seen = {}
    for epoch in (0, 1):
        loader.sampler.set_epoch(epoch)
        for batch in loader:
            inputs = batch.samples.values() if isinstance(batch.samples, dict) else [batch.samples]
            for slot, position in enumerate(batch.positions.tolist()):
                parts = [tensor[slot].numpy().tobytes() for tensor in (*inputs, batch.targets, batch.ids)]
                seen[f"{epoch}/{batch.step.start}/{position}"] = hashlib.sha1(b"".join(parts)).hexdigest()
    return seen


if __name__ == "__main__":
    root, output, cases = sys.argv[1:]
    with process_group(only_cpu=True):
        Path(output, f"{rank()}.json").write_text(json.dumps([record(root, case) for case in json.loads(cases)]))
