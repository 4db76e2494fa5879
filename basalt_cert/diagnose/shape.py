"""What wrong values look like: how far off they are, where they lie, and whether a gain or an offset fits."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from basalt_cert.judge.findings import Miss
from basalt_cert.judge.results import Shape, rounded
from basalt_cert.numerics.formats import Array, finite, wide

_PICTURE_ROWS, _PICTURE_COLUMNS = 16, 48
_MOST_RUNS = 4  # of wrong rows or columns that are named
_CLOSER = 4  # What a gain or an offset leaves of the error is so many times smaller.


def rms(x: Array) -> float:
    largest = float(np.abs(x).max(initial=0))
    return largest * math.sqrt(np.square(x / largest).mean()) if largest else 0.0


@dataclass(frozen=True)
class Line:
    """The result as `gain` times the truth, plus `offset`."""

    gain: float = 1.0
    offset: float = 0.0

    def is_like(self, other: "Line") -> bool:
        """Gains near 1 are told apart by their distance from it, and those near 0 by their size."""
        own, others = ([each.gain - 1, each.gain, each.offset] for each in (self, other))
        return bool(np.allclose(own, others, 0.2, 0))

    def leaves(self, observed: Array, true: Array) -> float:
        """The share of the error that it does not explain."""
        usable = np.isfinite(observed - true)
        error = rms((observed - true)[usable])
        return rms((observed - (self.gain * true + self.offset))[usable]) / error if error else math.inf


def best_line(observed: Array, true: Array) -> Line | None:
    """A plain gain or a plain offset, if one of them explains most of the error."""
    usable = np.isfinite(observed - true)
    y, t = observed[usable], true[usable]
    if not (y.any() and t.any()):
        return None
    scale = np.abs(t).max()
    lines = (
        Line(gain=float((y / scale) @ (t / scale) / ((t / scale) @ (t / scale)))),
        Line(offset=float((y - t).mean())),
    )
    best = min(lines, key=lambda line: line.leaves(y, t))
    return best if best.leaves(y, t) < 1 / _CLOSER else None


def percent(share: float) -> str:
    """Such as 8%, 0.004% or 777 times its size."""
    if share >= 10:
        return f"{share:.3g} times its size"
    return (
        f"{np.format_float_positional(float(f'{100 * share:.2g}'), trim='-')}%"
        if share >= 1e-9
        else f"{share:.1g} of its size"
    )


def gain_in_words(gain: float) -> str:
    if 0.5 <= gain < 2:
        return f"{percent(abs(gain - 1))} too {'large' if gain > 1 else 'small'}"
    return f"{gain:.3g} times the right one"


@np.errstate(all="ignore")
def shape_of(miss: Miss) -> Shape:
    """It holds shares and places, and no value of the inputs or the results."""
    observed, true, wrong = wide(miss.observed), miss.true, miss.is_wrong
    where, picture = _where(miss), _picture(wrong)
    cells = f"{int(wrong.sum()):,} of {wrong.size:,} cells{' of a sample' if miss.picks else ''}"
    if not np.isfinite((observed - true)[wrong]).all():
        size = f"The result is wrong in {cells}, with a NaN or an Inf too many or too few."
        return Shape(
            looks_like="special", error="inf", explained=0.0, size=size, where=where, picture=picture
        )
    is_slight = rms(finite(observed - true)) < 2 * rms(finite(miss.explained))  # over the whole result
    is_local = bool(where) or wrong.mean() < 0.05 or (is_slight and not wrong.all())
    counted = wrong if is_local else np.isfinite(observed - true) & np.isfinite(miss.explained)
    scale = max(rms(true[counted]), rms(finite(true)) / 100) or rms(observed[counted]) or 1.0
    error, explained = rms((observed - true)[counted]) / scale, rms(finite(miss.explained[counted])) / scale
    line = best_line(observed[counted], true[counted]) if np.unique(true[counted]).size > 2 else None
    looks: Literal["gain", "offset", "noise", "region"]
    if line and not line.offset:
        looks, off = "gain", gain_in_words(line.gain)
    elif line:
        looks, off = "offset", f"shifted by {percent(error)}"
    else:
        looks, off = "noise", f"off by {percent(error)}"
    if not error:  # Whole numbers that float64 cannot tell apart.
        off = "off in its last digits"
    rounding = f"rounding explains {percent(explained)}" if explained else "nothing rounds here"
    return Shape(
        looks_like="region" if is_local and wrong.size > 1 else looks,
        error=rounded(error, 2),
        explained=rounded(explained, 2),
        size=f"The result is {off}{f' in {cells}' if is_local else ''}; {rounding}.",
        where=where,
        picture=picture,
    )


def _where(miss: Miss) -> str:
    """The places along each axis to which the wrong cells keep, if chance would hardly leave them so."""
    wrong, named = miss.is_wrong, []
    names = {wrong.ndim - 2: "row", wrong.ndim - 1: "column"} if wrong.ndim > 1 else {0: "cell"}
    for axis, length in enumerate(wrong.shape):
        places = np.flatnonzero(wrong.any(tuple(other for other in range(wrong.ndim) if other != axis)))
        by_chance = math.comb(length, min(len(places), 3)) * (len(places) / length) ** int(wrong.sum())
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        if len(places) == length or len(runs) > _MOST_RUNS or (by_chance > 0.01 and wrong.sum() > 1):
            continue
        whole = miss.picks.get(axis, np.arange(length))
        spans = (
            f"{whole[run[0]]} to {whole[run[-1]]}" if len(run) > 1 else f"{whole[run[0]]}" for run in runs
        )
        noun = names.get(axis, "place") + ("s" if len(places) > 1 else "")
        named.append(f"{noun} {', '.join(spans)}{'' if axis in names else f' of axis {axis}'}")
    return f"Wrong in {' and '.join(named)}." if named else ""


def _picture(wrong: Array) -> tuple[str, ...]:
    """The last axis runs across, and all others down. A patch with any wrong cell is at least a 1."""
    grid = np.atleast_1d(wrong).reshape(-1, wrong.shape[-1] if wrong.ndim else 1) * 1.0
    if grid.size < 4:
        return ()
    for axis, most in enumerate((_PICTURE_ROWS, _PICTURE_COLUMNS)):
        length = grid.shape[axis]
        starts = np.arange(min(length, most)) * length // min(length, most)
        grid = np.add.reduceat(grid, starts, axis) / np.expand_dims(np.diff(starts, append=length), 1 - axis)
    return tuple("".join(map(str, row)) for row in np.ceil(9 * grid - 1e-9).astype(int))
