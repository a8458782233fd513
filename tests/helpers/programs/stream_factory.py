"""Streams for `DATA.FACTORY`. Each item's number goes to a file as it is handed over."""

import os

from helpers.images import picture
from vitkiln.data import map_dataset

SIZES = (3, 11, 6, 20)  # One shard for each of two workers on two ranks.


def uneven(config):
    def train(shard):
        assert shard.parts == len(SIZES)
        for number in range(SIZES[shard.number]):
            yield 100 * shard.number + number

    def load(number):
        with open(os.path.join(config.OUTPUT, f"read_{number // 100}"), "a") as file:
            file.write(f"{number}\n")
        return picture(number), number % 3

    def val(shard):
        return ((picture(number), number % 3) for number in range(SIZES[shard.number] // 4))

    return map_dataset(train, load), val
