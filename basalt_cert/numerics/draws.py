"""Random numbers that have the same bits on every machine and NumPy version.

NumPy freezes the raw stream of a bit generator but not its distributions, so these are built from
Philox words with arithmetic that IEEE 754 defines exactly.
"""

import hashlib
import math

import numpy as np

from basalt_cert.numerics.formats import Array

Shape = tuple[int, ...]


class Draws:
    def __init__(self, label: str) -> None:
        self._philox = np.random.Philox(int.from_bytes(hashlib.sha256(label.encode()).digest()[:16]))

    def words(self, shape: Shape) -> Array:
        return np.asarray(self._philox.random_raw(math.prod(shape))).reshape(shape)

    def integers(self, shape: Shape, low: int, high: int) -> Array:
        """From `low` up to, but not including, `high`."""
        return np.asarray((self.words(shape) % np.uint64(high - low)).astype(np.int64) + low)

    def uniform(self, shape: Shape, low: float, high: float) -> Array:
        return np.asarray((self.words(shape) >> np.uint64(11)) * 2.0**-53 * (high - low) + low)

    def normal(self, shape: Shape) -> Array:
        """Bell-shaped with mean 0 and variance 1: three uniforms cut from one word, so within +-3."""
        words = self.words(shape).view(np.int64)
        total = (words >> 32) + ((words << 32 >> 48) + (words << 48 >> 48) << 16)
        return np.asarray(total * 2.0**-31)

    def signs(self, shape: Shape) -> Array:
        return np.copysign(1.0, self.words(shape).view(np.int64))

    def order(self, shape: Shape) -> Array:
        """An independent permutation along the last axis of each row."""
        return np.argsort(self.words(shape), axis=-1)  # Words of 64 bits do not tie.

    def shuffled(self, rows: Array) -> Array:
        return np.take_along_axis(rows, self.order(rows.shape), axis=-1)
