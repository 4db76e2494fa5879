"""New values for an example's tensor, which its callers might have made too.

What the example shows of a tensor stays true: its sign and range, its zeros and infinities, and which of its
cells are equal. One that is ordered, normalised or discrete may carry a meaning, and keeps its values.
"""

from enum import Enum, auto

import numpy as np

from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import FORMATS, Array, finite, is_real, name_of, wide

_FEW = 16  # distinct values
_SEEN = 1 << 16  # cells, of a large tensor


class Nature(Enum):
    KEPT = auto()
    ZEROS = auto()  # as a state or a cache starts
    CONSTANT = auto()  # as a weight starts
    ONE_SIDED = auto()  # or with zeros, infinities or copies among its cells
    FREE = auto()  # It may hold any values, hostile ones too.


def nature_of(array: Array) -> Nature:
    if not is_real(array) or not array.size or array.itemsize == 1:
        return Nature.KEPT
    x = wide(array)
    values = np.unique(finite(x.ravel()[:_SEEN]))
    if x.min() == x.max():
        return Nature.KEPT if not np.isfinite(x.min()) else Nature.CONSTANT if x.min() else Nature.ZEROS
    is_discrete = (values == np.rint(values)).all() or (np.abs(np.frexp(values)[0]) == 0.5).all()
    if is_discrete or len(values) <= min(_FEW, x.size // 4) or _is_ordered(x) or _is_normalised(x, array):
        return Nature.KEPT
    has_pattern = not np.isfinite(x).all() or np.count_nonzero(x == 0) > x.size / 100 or _has_copies(x)
    return Nature.FREE if x.min() < 0 < x.max() and not has_pattern else Nature.ONE_SIDED


def _is_ordered(x: Array) -> bool:
    """Nearly every step along an axis goes one way, as in running sums that start anew in each chunk."""
    steps = (np.diff(finite(x), axis=axis) for axis, size in enumerate(x.shape) if size > 2)
    return any(each.size > 6 and max((each > 0).mean(), (each < 0).mean()) > 0.85 for each in steps)


def _is_normalised(x: Array, stored: Array) -> bool:
    """Its rows are probabilities, their logarithms, or vectors of length one."""
    tolerance = 8 * FORMATS[name_of(stored.dtype)].u + 1e-5
    with np.errstate(all="ignore"):
        totals = (each.sum(axis) for each in (x, x * x, np.exp(x)) for axis in range(x.ndim))
        return any((np.abs(total - 1) < tolerance).all() for total in totals)


def _has_copies(x: Array) -> bool:
    """Such as the two halves of a rotary table, heads that were repeated, or a symmetric matrix."""
    for axis, size in enumerate(x.shape):
        if size > 1 and any(np.array_equal(x.take(0, axis), x.take(other, axis)) for other in (1, size // 2)):
            return True
    return x.ndim > 1 and x.shape[-1] == x.shape[-2] > 1 and np.array_equal(x, x.swapaxes(-1, -2))


def new_values(array: Array, nature: Nature, draws: Draws) -> Array:
    if nature is Nature.KEPT or not array.size:
        return array
    x, format = wide(array), FORMATS[name_of(array.dtype)]
    if nature is Nature.ZEROS:
        new = draws.normal(x.shape)
    elif nature is Nature.CONSTANT:  # A lone whole number, such as a count of steps, stays whole.
        is_count = x.size == 1 and x.item() == np.rint(x.item())
        new = x * (2.0 if is_count else draws.uniform(x.shape, 0.5, 1))
    else:
        new = _resampled(x, nature, draws)
    return np.asarray(format.store(np.where(format.is_subnormal(new), x, new)))


def _resampled(x: Array, nature: Nature, draws: Draws) -> Array:
    """From its own distribution. Unless it is free, cells that were equal get the same new value."""
    is_open = np.isfinite(x) & (x != 0)
    ranked = np.sort(x[is_open])
    if not ranked.size:
        return x
    count, places = x.size, np.arange(x.size)
    if nature is not Nature.FREE:
        distinct, places = np.unique(x, return_inverse=True)
        count = len(distinct)
    drawn = np.interp(draws.uniform((count,), 0, len(ranked) - 1), np.arange(len(ranked)), ranked)
    return np.where(is_open, drawn[places].reshape(x.shape), x)
