"""A kernel seen as a machine that adds up rows of terms."""

from collections.abc import Mapping, Sequence

import numpy as np

from basalt_cert.numerics.formats import FORMATS, Array, name_of, wide
from basalt_cert.ops.model import Args
from basalt_cert.worker.protocol import Call
from basalt_cert.worker.remote import RemoteStack

# One shape throughout, since libraries switch paths by size; large enough to leave their paths for tiny ones.
ROWS, TERMS, COLUMNS = 128, 128, 32


class Unanswered(Exception):
    """The kernel declined, raised or returned the wrong shape, so there is nothing to measure."""


def answer(stack: RemoteStack, op: str, args: Args, shape: tuple[int, ...]) -> Array:
    results = stack.call(Call(op, args)).results
    if [(each.dtype, each.shape) for each in results] != [(name_of(args[0].dtype), shape)]:
        raise Unanswered
    return results[0].array()


class Adder:
    def __init__(self, stack: RemoteStack, op: str, dtype: str) -> None:
        self._stack, self._op, self.format = stack, op, FORMATS[dtype]
        self.multiplies = op == "matmul"

    def sums(self, rows: Sequence[Mapping[int, float]], factors: Array | float = 1.0) -> Array:
        """Each row gives its terms by position; the rest are zero. A product multiplies them by `factors`."""
        terms = np.zeros((-(-len(rows) // ROWS) * ROWS, TERMS))
        for row, given in zip(terms, rows, strict=False):
            row[list(given)] = list(given.values())
        return np.concatenate([self.dense(part, factors) for part in np.split(terms, len(terms) // ROWS)])[
            : len(rows)
        ]

    def dense(self, terms: Array, factors: Array | float = 1.0) -> Array:
        args = [terms, np.ones((TERMS, COLUMNS)) * np.reshape(factors, (-1, 1))][: 1 + self.multiplies]
        shape = (len(terms), COLUMNS)[: 1 + self.multiplies]
        sums = wide(answer(self._stack, self._op, tuple(map(self.format.store, args)), shape))
        return sums[:, 0] if self.multiplies else sums
