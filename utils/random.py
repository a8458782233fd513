"""Random numbers that are a pure function of a key, and stay the same in every release.

Stored teacher outputs are only valid for the views they were computed on, so nothing here uses the methods of
NumPy's or torch's generators, which may change. BLAKE2b and Philox's raw stream are fixed by their specifications.
"""

import math
import struct
from bisect import bisect_right
from collections.abc import Sequence
from hashlib import blake2b
from itertools import accumulate
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

# Raise this with any change to what a key draws, or to how a draw becomes a view.
DRAWS_VERSION = 1

_NORMAL = NormalDist()
_unpack_block = struct.Struct("<8Q").unpack


class KeyedRng:
    """Random numbers for one purpose at one place in a run, such as `KeyedRng("crop", seed, epoch, position)`.

    Each purpose has its own stream, so changing one augmentation leaves the others' draws alone.
    """

    def __init__(self, purpose: str, *place: int) -> None:
        self._key = purpose.encode() + struct.pack(f"<{len(place)}q", *place)
        self._blocks = 0
        self._words: list[int] = []

    def _word(self) -> int:
        if not self._words:
            self._words = list(_unpack_block(blake2b(self._key + self._blocks.to_bytes(8, "little")).digest()))
            self._blocks += 1
        return self._words.pop()

    def uniform(self, low: float = 0.0, high: float = 1.0) -> float:
        """Draw between the bounds. By default it is never exactly 0 or 1, so a logarithm is safe."""
        return low + (high - low) * ((self._word() >> 12) + 0.5) * 2.0**-52

    def log_uniform(self, low: float, high: float) -> float:
        return math.exp(self.uniform(math.log(low), math.log(high)))

    def chance(self, probability: float) -> bool:
        return self.uniform() < probability

    def below(self, count: int) -> int:
        """Draw an integer from 0 to `count - 1`."""
        return self._word() * count >> 64

    def weighted(self, weights: Sequence[float]) -> int:
        """Draw an index into `weights`, in proportion to them."""
        edges = list(accumulate(weights))
        return bisect_right(edges, self.uniform(0, edges[-1]))

    def normal(self, mean: float = 0.0, deviation: float = 1.0) -> float:
        return mean + deviation * _NORMAL.inv_cdf(self.uniform())

    def beta(self, alpha: float) -> float:
        """Draw from Beta(alpha, alpha), by way of two gamma draws."""
        gap = self._log_gamma(alpha) - self._log_gamma(alpha)
        return (1 + math.tanh(gap / 2)) / 2

    def _log_gamma(self, shape: float) -> float:
        """Draw a gamma variate by Marsaglia and Tsang's method, in logarithms because a small shape underflows."""
        if shape < 1:
            return self._log_gamma(shape + 1) + math.log(self.uniform()) / shape
        d = shape - 1 / 3
        while True:
            x = self.normal()
            v = (1 + x / math.sqrt(9 * d)) ** 3
            if v > 0 and math.log(self.uniform()) < x * x / 2 + d - d * v + d * math.log(v):
                return math.log(d * v)

    def words(self, count: int) -> NDArray[np.uint64]:
        """Draw many 64-bit words at once."""
        return np.random.Philox(key=self._word() << 64 | self._word()).random_raw(count)

    def permutation(self, count: int) -> NDArray[np.int64]:
        # Put each index in the low bits of its random key, and sort the keys. That is several times faster than an
        # argsort, and since no two keys are equal, the result cannot depend on the sorting algorithm.
        mask = np.uint64((1 << count.bit_length()) - 1)
        keys = self.words(count)
        keys &= ~mask
        keys |= np.arange(count, dtype=np.uint64)
        keys.sort()
        keys &= mask
        return keys.view(np.int64)
