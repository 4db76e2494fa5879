"""Recomputes rows in float64, where the arrays live, and holds each cell to the contracts' bound."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import FLOAT32, Array
from basalt_cert.numerics.freivalds.screen import Product

_BLOCK_ELEMENTS = 1 << 22
_SAMPLED = 16


def wrong_cells(product: Product, suspects: Array) -> Iterator[Array]:
    """The positions of the cells that break the bound, a block at a time."""
    for batch in map(tuple, np.argwhere(suspects.any(axis=-1))):
        one, rows = _member(product, batch), np.flatnonzero(suspects[batch])
        terms, columns = one.b.shape
        side = min(2048, max(1, _BLOCK_ELEMENTS // max(terms, 1)))
        for some in np.split(rows, range(side, len(rows), side)):
            picks = product.library.beside(one.c, some)
            for start in range(0, columns, side):
                observed, expected, bound = _recomputed(one, picks, slice(start, start + side))
                found = np.argwhere(~_within(product, observed, expected, bound))
                yield np.column_stack(
                    [np.tile(batch, (len(found), 1)), some[found[:, 0]], start + found[:, 1]]
                )


def sampled_bound(product: Product) -> float:
    """The widest bound among a few cells."""
    one = _member(product, (0,) * (product.c.ndim - 2))
    rows, columns = (slice(None, None, -(-size // _SAMPLED)) for size in one.c.shape)
    bound = _recomputed(one, rows, columns)[2]
    return float(bound.max(where=np.isfinite(bound), initial=0))


def _member(product: Product, batch: tuple[int, ...]) -> Product:
    def pick(x: Any, shape: tuple[int, ...]) -> Any:
        return product.library.xp.broadcast_to(x, (*product.c.shape[:-2], *shape[-2:]))[
            tuple(map(int, batch))
        ]

    a, b, c = (pick(x, x.shape) for x in (product.a, product.b, product.c))
    return replace(product, a=a, b=b, c=c, bias=None if product.bias is None else pick(product.bias, c.shape))


def _recomputed(one: Product, rows: Any, columns: slice) -> tuple[Array, Array, Array]:
    """What c holds there, what it should hold, and how far apart the two may honestly be."""
    library, how, terms = one.library, one.how, one.b.shape[0]

    def wide(x: Any) -> Any:
        return library.cast(x, "float64")

    a, b = wide(one.a[rows]), wide(one.b[:, columns])
    size_a, size_b = (library.xp.nan_to_num(abs(x), posinf=0.0) for x in (a, b))
    expected, magnitude = library.host(a @ b), library.host(size_a @ size_b)
    moved = np.zeros(expected.shape)  # by what the declarations let happen to the inputs
    if how.operands != how.inputs:
        moved += ((1 + 2 * how.operands.u) ** 2 - 1) * magnitude
    if how.flushes or how.operands != how.inputs:
        lost = max(how.inputs.tiny if how.flushes else 0.0, how.operands.least)
        moved += lost * (library.host(size_a.sum(1))[:, None] + library.host(size_b.sum(0)))
    if one.bias is not None:  # One more term, and the product may be rounded before it is added.
        bias = library.host(wide(one.bias[:, columns][rows]))
        moved += how.inputs.ulp(np.abs(expected) + how.summing(terms) * magnitude)
        expected, magnitude, terms = (
            expected + bias,
            magnitude + np.nan_to_num(np.abs(bias), posinf=0.0),
            terms + 1,
        )
    # Products that underflow may be flushed: whether they are is for C-PRC-03 to say, not for this check.
    roundoff = how.summing(terms) * (magnitude + moved) + moved + terms * FLOAT32.tiny * (magnitude > 0)
    size = np.nan_to_num(np.abs(expected), posinf=0.0)
    underflow = np.where((size - roundoff < how.inputs.tiny) & (magnitude > 0), how.inputs.tiny, 0.0)
    bound = roundoff + how.inputs.ulp(size + roundoff) * (magnitude > 0) + underflow
    may_overflow = magnitude > how.accumulator.largest
    return library.host(wide(one.c[:, columns][rows])), expected, np.where(may_overflow, np.inf, bound)


def _within(product: Product, observed: Array, expected: Array, bound: Array) -> Array:
    overflowed = np.isinf(observed) & (np.sign(observed) * expected + bound >= product.how.inputs.overflow)
    alike = (observed == expected) | (np.isnan(observed) & np.isnan(expected))
    return np.asarray(alike | overflowed | (np.abs(observed - expected) <= bound) | np.isinf(bound))
