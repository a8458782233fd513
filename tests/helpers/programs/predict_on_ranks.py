"""Each rank predicts every other image of a folder: predict_on_ranks.py WEIGHTS IMAGES OUTPUT."""

import sys

import numpy as np

from vitkiln.engine import load
from vitkiln.utils.distributed import process_group, rank

if __name__ == "__main__":
    weights, images, output = sys.argv[1:]
    with process_group(only_cpu=True):
        predictor = load(weights)
        np.save(f"{output}/{rank()}.npy", predictor.predict(predictor.names(images)[rank() :: 2]))
