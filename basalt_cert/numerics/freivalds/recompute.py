"""Recomputes rows in float64, where the arrays live, and holds each cell to the contracts' bound."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, finite
from basalt_cert.numerics.freivalds.screen import Product

# By whether that is on the host. Each block makes the host wait for a GPU several times.
_BLOCK_ELEMENTS = {True: 1 << 22, False: 1 << 26}


@dataclass(frozen=True)
class Recomputed:
    wrong: Array  # the positions of the cells that break the bound
    widest_pass: float  # the largest error among those that do not
    is_telling: bool  # False if a row is far off, though inside the bound


def recomputed_blocks(product: Product, suspects: Array) -> Iterator[Recomputed]:
    for batch in map(tuple, np.argwhere(suspects.any(axis=-1))):
        one, rows = _member(product, batch), np.flatnonzero(suspects[batch])
        terms, columns = one.b.shape
        side = min(2048, max(1, _BLOCK_ELEMENTS[one.library.device(one.b) == "cpu"] // max(terms, 1)))
        for some in np.split(rows, range(side, len(rows), side)):
            picks = product.library.beside(one.c, some)
            for start in range(0, columns, side):
                observed, expected, bound, noise = _recomputed(one, picks, slice(start, start + side))
                passes = _within(product, observed, expected, bound)
                found = np.argwhere(~passes)
                wrong = np.column_stack(
                    [np.tile(batch, (len(found), 1)), some[found[:, 0]], start + found[:, 1]]
                )
                fits = passes & (np.abs(expected) < product.how.inputs.largest)
                errors = np.where(
                    fits, np.nan_to_num(np.abs(observed - expected), nan=np.inf, posinf=np.inf), 0
                )
                yield Recomputed(wrong, float(errors.max(initial=0)), not _swamps(errors, expected, noise))


def _swamps(errors: Array, expected: Array, noise: Array) -> bool:
    """An error as large as a row's results settles nothing, unless they cancel and it is mere noise."""
    far_off = np.maximum(np.abs(finite(expected)).mean(-1) / 2, noise.mean(-1))
    return bool(np.isinf(errors).any() or (errors.mean(-1) > far_off).any())


def widest_bound(product: Product) -> float:
    """At least the bound of every cell: by Cauchy's inequality, from the longest row and column."""
    library, terms = product.library, product.b.shape[-2]

    def longest(x: Any, axis: int) -> float:
        squares = library.host(library.sum_of_squares(x, axis)).astype(np.float64)
        if not (np.isfinite(squares).all() and squares.max(initial=0) > FLOAT32.tiny / FLOAT32.u):
            numbers = library.xp.nan_to_num(library.cast(x, "float64"), posinf=0.0, neginf=0.0)
            squares = library.host((numbers * numbers).sum(axis))
        return math.sqrt(squares.max(initial=0) * (1 + 2 * terms * FLOAT32.u))

    row, column = longest(product.a, -1), longest(product.b, -2)
    bias = 0.0 if product.bias is None else longest(product.bias[..., None], -1)
    magnitude = np.asarray([row * column])
    moved = _moved(product.how, magnitude, math.sqrt(terms) * (row + column))
    if product.bias is not None:
        moved = moved + product.how.inputs.ulp(magnitude)
    return float(_bound(product.how, magnitude + bias, magnitude + bias, moved, terms + 1)[0])


def _moved(how: Arithmetic, magnitude: Array, sums: Any) -> Array:
    """By what the declarations let happen to the inputs. `sums` are those of a cell's row and column."""
    narrows = how.operands != how.inputs
    lost = max(how.inputs.tiny if how.flushes else 0.0, how.operands.least) if how.flushes or narrows else 0.0
    return np.asarray(narrows * ((1 + 2 * how.operands.u) ** 2 - 1) * magnitude + lost * sums)


def _bound(how: Arithmetic, size: Array, magnitude: Array, moved: Array, terms: int) -> Array:
    # Products that underflow may be flushed: whether they are is for C-PRC-03 to say, not for this check.
    lost = max(FLOAT32.tiny, how.underflow(how.accumulator))
    roundoff = how.summing(terms) * (magnitude + moved) + moved + terms * lost * (magnitude > 0)
    underflow = np.where((size - roundoff < how.inputs.tiny) & (magnitude > 0), how.inputs.tiny, 0.0)
    bound = roundoff + how.inputs.ulp(size + roundoff) * (magnitude > 0) + underflow
    # Where a partial sum may overflow, an honest kernel may give anything.
    return np.where(magnitude > how.accumulator.largest, np.inf, bound)


def _member(product: Product, batch: tuple[int, ...]) -> Product:
    def pick(x: Any, shape: tuple[int, ...]) -> Any:
        return product.library.xp.broadcast_to(x, (*product.c.shape[:-2], *shape[-2:]))[
            tuple(map(int, batch))
        ]

    a, b, c = (pick(x, x.shape) for x in (product.a, product.b, product.c))
    return replace(product, a=a, b=b, c=c, bias=None if product.bias is None else pick(product.bias, c.shape))


def _recomputed(one: Product, rows: Any, columns: slice) -> tuple[Array, Array, Array, Array]:
    """What c holds there, what it should hold, and how far apart the two may be: at worst, and as noise."""
    library, how, terms = one.library, one.how, one.b.shape[0]

    def wide(x: Any) -> Any:
        return library.cast(x, "float64")

    a, b = wide(one.a[rows]), wide(one.b[:, columns])
    size_a, size_b = (library.xp.nan_to_num(abs(x), posinf=0.0) for x in (a, b))
    expected, magnitude = library.host(a @ b), library.host(size_a @ size_b)
    moved = _moved(how, magnitude, library.host(size_a.sum(1))[:, None] + library.host(size_b.sum(0)))
    rounding = np.maximum(how.inputs.ulp(finite(expected)), how.underflow(how.inputs))
    if one.bias is not None:  # One more term, and the product may be rounded before it is added.
        bias = library.host(wide(one.bias[:, columns][rows]))
        moved += how.inputs.ulp(np.abs(expected) + how.summing(terms) * magnitude)
        expected, magnitude, terms = (
            expected + bias,
            magnitude + np.nan_to_num(np.abs(bias), posinf=0.0),
            terms + 1,
        )
    bound = _bound(how, np.nan_to_num(np.abs(expected), posinf=0.0), magnitude, moved, terms)
    # Roundings of random sign add up as a square root. An error as large as a mean term is never noise.
    # The product's own rounding happens once, so it stays whole, even where a bias cancels the product.
    noise = np.minimum(bound / math.sqrt(max(terms, 1)), magnitude / max(terms, 1)) + rounding
    return library.host(wide(one.c[:, columns][rows])), expected, bound, noise


def _within(product: Product, observed: Array, expected: Array, bound: Array) -> Array:
    overflowed = np.isinf(observed) & (np.sign(observed) * expected + bound >= product.how.inputs.overflow)
    alike = (observed == expected) | (np.isnan(observed) & np.isnan(expected))
    return np.asarray(alike | overflowed | (np.abs(observed - expected) <= bound) | np.isinf(bound))
