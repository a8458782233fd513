"""`main.py`, with a loss that is not finite on the second rank alone."""

import itertools
import os

import torch

from vitkiln.engine.tasks.classification import Classification
from vitkiln.main import main

CALL, steps = Classification.train_step, itertools.count(1)


def poisoned(self, model, batch):
    step = next(steps) if os.environ["RANK"] == "1" else 0
    if step in (5, 6):
        batch.samples[0, 0, 0, 0] = torch.nan
    sums = CALL(self, model, batch)
    return {"loss": sums["loss"] + torch.inf} if step == 2 else sums  # Its gradient is finite.


if __name__ == "__main__":
    Classification.train_step = poisoned
    main()
