"""The `freivalds` oracle: picks the blocks of a large product that the float64 oracle has to judge."""

from collections.abc import Iterator

import numpy as np

from basalt_cert.judge.bounds import Standard
from basalt_cert.numerics.formats import Array, quantum, wide
from basalt_cert.numerics.freivalds.arrays import Library
from basalt_cert.numerics.freivalds.screen import Product, screen, screen_exactly
from basalt_cert.ops.model import Args

_CORNER = 16
_BLOCK_ELEMENTS = 1 << 22


def corner(args: Args) -> Args:
    """A sample that shows whether the case is sharp, and whether it is exact."""
    a, b = args
    return a[:_CORNER], b[:, :_CORNER]


def shape(args: Args) -> tuple[int, ...]:
    a, b = args
    return len(a), b.shape[1]


def blocks_to_judge(standard: Standard, a: Array, b: Array, c: Array) -> Iterator[tuple[Array, slice]]:
    """Rows and columns: the corner, so that there is always a residual to report, and then the suspects."""
    yield np.arange(min(_CORNER, len(a))), slice(0, _CORNER)
    rows, side = np.flatnonzero(_suspects(standard, a, b, c)), max(1, min(1024, _BLOCK_ELEMENTS // len(b)))
    for first in range(0, len(rows), side):
        for start in range(0, b.shape[1], side):
            yield rows[first : first + side], slice(start, start + side)


def _suspects(standard: Standard, a: Array, b: Array, c: Array) -> Array:
    generator, sample = np.random.default_rng(), corner((a, b))
    how, [reference] = standard.how, standard.expect(sample)
    # The corner is only a hint. If it misleads, more rows are suspected, and the oracle clears them.
    if (
        reference.roundoff.any()
        or (how.inputs.round(2 * reference.value + 1) != 2 * reference.value + 1).any()
    ):
        return screen(Product(Library(), how, a, b, c), generator).suspects
    return screen_exactly(a, b, c, quantum(wide(sample[0])) * quantum(wide(sample[1])), generator)
