"""The one way to judge a call that is too large for its limits to be worked out in every cell.

A plain run in float64 screens all cells. Then a sample, which is a valid call by itself, is judged in full.
It holds the slices that the screen finds furthest off, and others that change with the seed.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice, product

import numpy as np

from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import Array, finite, quantum, wide
from basalt_cert.numerics.freivalds.arrays import Library
from basalt_cert.numerics.freivalds.screen import Product, screen, screen_exactly
from basalt_cert.ops.model import Args
from basalt_cert.ops.references import replays, run_plain
from basalt_cert.trials.limits import Standard

SAMPLE_CELLS = 1 << 17  # what to aim for, in the largest array of a sample
_MOST_TRIES = 12  # to cut the arguments along one axis of the result
_CORNER = 16
_BLOCK_CELLS = 1 << 22


@dataclass(frozen=True)
class Sample:
    args: Args
    results: Sequence[Array]
    picks: Sequence[Mapping[int, Array]] = field(default_factory=list)  # by result and axis, what was kept

    def whole_cell(self, result: int, cell: tuple[int, ...]) -> tuple[int, ...]:
        picks = self.picks[result] if self.picks else {}
        return tuple(int(picks[axis][place]) if axis in picks else place for axis, place in enumerate(cell))


def true_results(standard: Standard, args: Args) -> list[Array]:
    """A reference that holds weights of its own, or casts, runs in float64 only as a replay."""
    with standard.blaming():
        if standard.op.holds_tensors:
            return replays(standard.op, standard.how, args, 0).truth
        return run_plain(standard.op, args, "float64")


def sample_of(
    standard: Standard, args: Args, results: Sequence[Array], truth: Sequence[Array], seed: str
) -> Sample:
    """Cuts along the axes on which results are independent. A run on cut arguments shows which."""
    results, truth, draws = list(results), list(truth), Draws(seed)
    picks: list[dict[int, Array]] = [{} for _ in results]
    suspicion = [_suspicion(*pair) for pair in zip(results, truth, strict=True)]
    for axis in sorted(range(truth[0].ndim), key=lambda axis: (axis > 0, -truth[0].shape[axis])):
        largest = max(np.size(each) for each in (*args, *truth))
        length = truth[0].shape[axis]
        count = max(length * SAMPLE_CELLS // largest, 3 if largest > 8 * length * SAMPLE_CELLS else 8)
        if 2 * count > length:
            continue
        kept = _slices_to_keep(suspicion, axis, count, draws)
        for cut in islice(_cuts(args, truth[0].shape, axis, kept), _MOST_TRIES):
            if (axes := _axes_that_were_cut(standard, cut, truth, kept)) is not None:
                args = cut
                for place, along in axes.items():
                    picks[place][along] = kept
                    for arrays in (results, truth, suspicion):
                        arrays[place] = arrays[place].take(kept, along)
                break
    return Sample(args, results, picks)


def _suspicion(result: Array, truth: Array) -> Array:
    """How far off each cell is, beside its own size and the usual one. A wrong NaN or Inf is the furthest."""
    true = truth.astype(np.float64, copy=False)
    off = np.abs(wide(result) - true)
    if is_special := not np.isfinite(off.max(initial=0)):
        agreed = (result == true) | (np.isnan(wide(result)) & np.isnan(true))
    size = np.abs(finite(true))
    size += size.mean() / 4 + np.finfo(np.float64).tiny
    off /= size
    return np.asarray(np.where(agreed, 0, np.nan_to_num(off, nan=1e30, posinf=1e30)) if is_special else off)


def _slices_to_keep(suspicion: Sequence[Array], axis: int, count: int, draws: Draws) -> Array:
    length, kept = suspicion[0].shape[axis], []
    for each in (each for each in suspicion if each.shape[axis : axis + 1] == (length,) and each.size):
        others = tuple(other for other in range(each.ndim) if other != axis)
        for scores in (each.max(others), each.mean(others)):
            kept += list(np.argsort(-scores, kind="stable")[: max(count // 6, 1)])
    ends = [0, length - 1] if count > 4 else []
    return np.unique([*kept, *ends, *draws.integers((max(count - len(kept), 1),), 0, length)])


def _cuts(args: Args, shape: tuple[int, ...], axis: int, kept: Array) -> Iterator[Args]:
    """Ways to cut the arguments along axes that may stand for that one of the result, the likeliest first."""
    length = shape[axis]

    def options(arg: object) -> list[tuple[int, int | None]]:
        """Each with how unlikely it is. A shorter axis may be shared by several, as grouped heads are."""
        sizes = arg.shape if isinstance(arg, np.ndarray) else ()
        found: list[tuple[int, int | None]] = []
        for own, size in enumerate(sizes):
            is_aligned = own - len(sizes) == axis - len(shape)
            if size == length:
                found.append((0 if is_aligned else 1, own))
            elif is_aligned and len(sizes) == len(shape) > 2 and size > 1 and length % size == 0:
                found.append((1, own))
        return [*found, (1 if found else 0, None)]

    ways = islice(product(*map(options, args)), 4096)
    for way in sorted(ways, key=lambda way: sum(cost for cost, _ in way)):
        if any(own is not None for _, own in way):
            yield tuple(
                arg if own is None else arg.take(kept * arg.shape[own] // length, own)
                for arg, (_, own) in zip(args, way, strict=True)
            )


def _axes_that_were_cut(
    standard: Standard, cut: Args, truth: Sequence[Array], kept: Array
) -> dict[int, int] | None:
    """By result, if the reference gives just those slices of its results for the cut arguments."""
    with suppress(Exception):  # Most wrong cuts give shapes that do not fit.
        axes: dict[int, int] = {}
        for place, (part, whole) in enumerate(zip(true_results(standard, cut), truth, strict=True)):
            changed = [
                n for n, sizes in enumerate(zip(part.shape, whole.shape, strict=True)) if len(set(sizes)) > 1
            ]
            axes |= {place: changed[0]} if changed else {}
            wanted = wide(whole.take(kept, changed[0]) if changed else whole)
            close = 1e-9 * np.abs(finite(wanted)).max(initial=0)
            if part.shape != wanted.shape or not np.allclose(wide(part), wanted, 1e-9, close, equal_nan=True):
                return None
        return axes if 0 in axes else None
    return None


def blocks_of_product(standard: Standard, a: Array, b: Array, c: Array) -> Iterator[Sample]:
    """For a contract whose screen is Freivalds' check: one corner, and then the rows that it suspects."""

    def block(rows: Array, start: int, width: int) -> Sample:
        columns = np.arange(start, min(start + width, b.shape[1]))
        return Sample((a[rows], b[:, columns]), [c[np.ix_(rows, columns)]], [{0: rows, 1: columns}])

    corner = block(np.arange(min(_CORNER, len(a))), 0, _CORNER)
    yield corner
    rows = np.flatnonzero(_suspect_rows(standard, corner.args, a, b, c))
    side = max(1, min(1024, _BLOCK_CELLS // len(b)))
    for first, start in product(range(0, len(rows), side), range(0, b.shape[1], side)):
        yield block(rows[first : first + side], start, side)


def _suspect_rows(standard: Standard, corner: Args, a: Array, b: Array, c: Array) -> Array:
    generator, how, [reference] = np.random.default_rng(), standard.how, standard.expect(corner)
    # The corner is only a hint. If it misleads, more rows are suspected, and the oracle clears them.
    odd = 2 * reference.value + 1
    if reference.roundoff.any() or (how.inputs.round(odd) != odd).any():
        return screen(Product(Library(), how, a, b, c), generator).suspects
    return screen_exactly(a, b, c, math.prod(quantum(wide(each)) for each in corner), generator)
