"""What the replays of one result allow: in each cell, in each part of it, and in the whole.

With z as a cell's error over its spread, a result fails if
- a cell is off by more than six roundings of the result and twelve times the rest of its spread;
- the root mean square of z, over a part of n cells, passes 4 + 12 / sqrt(n); or
- a part's gain, the weighted slope of its errors against the truth, passes three roundings of the result
  and 6 + 10 / sqrt(n) times the deviation of the replays' own gains.
The parts are the whole, each slice along each axis, and each row.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, Format, finite
from basalt_cert.numerics.spread.rounding import RMS, row_size, scale_of_rows

ENOUGH_REPLAYS = 8  # With fewer, a cell's spread is also read from its row's.
_ROW_FLOOR = 16  # roundings in the working format, at the size of the row: room for another formula
_LEAST_GAIN = 64  # roundings in the working format
Axes = tuple[int, ...]


def _parts(shape: tuple[int, ...]) -> list[Axes]:
    """For each way to divide a result, the axes along which one part runs."""
    long = [axis for axis, size in enumerate(shape) if size > 1]
    slices = [tuple(other for other in long if other != axis) for axis in long]
    return [axes for axes in dict.fromkeys([tuple(long), *slices, tuple(long[-1:])]) if axes]


def deviation(truth: Array, replays: Sequence[Array]) -> Array:
    """The root mean square of each cell's errors. It is NaN or Inf where a replay is."""
    squares = np.zeros(truth.shape)
    for replay in replays:
        squares += np.square(replay - truth)
    found = np.sqrt(squares / max(len(replays), 1))
    if 0 < len(replays) < ENOUGH_REPLAYS:
        size = np.abs(finite(truth)) + row_size(truth)
        return np.asarray(np.maximum(found, 0.4 * row_size(found / size) * size))
    return np.asarray(found)


@dataclass(frozen=True)
class Excess:
    ratio: float  # of what was seen to its limit; above 1 is a violation
    cell: tuple[int, ...] = ()  # the worst in the part that is furthest out


@dataclass(frozen=True)
class Spread:
    value: Array  # zero in the cells that are left open
    weight: Array  # one over each cell's spread; zero in those cells
    cell_limit: Array
    gain_limits: tuple[Array, ...]  # for each way to divide it

    @property
    def least_gain(self) -> float:
        if not self.gain_limits:  # A single cell, such as a loss, has no parts.
            return float((self.cell_limit / np.abs(self.value)).min(initial=math.inf))
        return min(float(limits.min()) for limits in self.gain_limits)

    def excess(self, observed: Array) -> Excess:
        """NaN and Inf are for the worst-case limits to judge."""
        errors = finite(observed - self.value)
        z, signal = errors * self.weight, self.value * self.weight
        by_cell = np.abs(errors) / self.cell_limit
        worst, where = float(by_cell.max(initial=0)), by_cell
        squares, slopes, powers, is_judged = z * z, z * signal, signal * signal, self.weight > 0
        for axes, gain_limits in zip(_parts(z.shape), self.gain_limits, strict=True):
            count = np.maximum(is_judged.sum(axes, keepdims=True), 1)
            noise = np.sqrt(squares.sum(axes, keepdims=True) / count) / (4 + 12 / np.sqrt(count))
            gain = finite(
                np.abs(slopes.sum(axes, keepdims=True)) / powers.sum(axes, keepdims=True) / gain_limits
            )
            if (found := float((ratios := np.maximum(noise, gain)).max(initial=0))) > worst:
                worst, where = found, np.where(ratios == found, squares, 0) if found > 1 else where
        return Excess(worst, tuple(map(int, np.unravel_index(where.argmax(), z.shape))) if worst > 1 else ())


def least_gain(how: Arithmetic, result: Format) -> float:
    """No spread tells a smaller one from honest rounding, which may be towards zero."""
    return max(3 * result.u, 3 * how.step, _LEAST_GAIN * how.working.u)


@np.errstate(all="ignore")
def spread_of(
    truth: Array, replays: Sequence[Array], how: Arithmetic, result: Format, is_open: Array | bool = False
) -> Spread:
    """With no replays, it is the least spread that any reference has."""
    found = deviation(truth, replays)
    is_open = is_open | ~np.isfinite(found + truth)
    value = np.where(is_open, 0.0, truth)
    own = result.u * np.abs(value) + result.tiny * (how.flushes or result.u)
    floor = _ROW_FLOOR * how.working.u * scale_of_rows(value) + how.working.tiny
    inner = np.sqrt(np.maximum(found**2 - (RMS * own) ** 2, 0) + floor**2)
    weight = np.where(is_open, 0.0, 1 / np.sqrt(inner**2 + (RMS * own) ** 2))
    signal, gain_limits = value * weight, []
    slopes = [finite(replay - truth) * weight * signal for replay in replays]
    for axes in _parts(value.shape):
        power = (signal * signal).sum(axes, keepdims=True)
        seen = sum(np.square(each.sum(axes, keepdims=True)) for each in slopes) / max(len(slopes), 1)
        count = np.maximum((weight > 0).sum(axes, keepdims=True), 1)
        gain_deviation = np.where(power > 0, np.sqrt(np.maximum(seen, power)) / power, np.inf)
        gain_limits.append(least_gain(how, result) + (6 + 10 / np.sqrt(count)) * gain_deviation)
    return Spread(value, weight, np.where(is_open, np.inf, 6 * own + 12 * inner), tuple(gain_limits))
