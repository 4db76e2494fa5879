"""Rules that compare values and choose among them. What lies within its error of a tie may go either way."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.sums import length_along
from basalt_cert.numerics.bounded.value import (
    Bounded,
    Undecided,
    computed,
    either,
    error_after_rounding,
    error_array,
    joined,
    settled,
    total,
    trace,
)
from basalt_cert.numerics.formats import Array, finite


def compare(
    relation: Callable[[Array, Array], Array], a: Bounded, b: Bounded, at_rest: bool = False
) -> Bounded:
    """`at_rest` says that an exact tie is no kink, as for the zeros that a ReLU gives."""
    error = total(error_after_rounding(a), error_after_rounding(b))
    trace().has_tested_nan |= not (a.is_finite and b.is_finite)
    unsure = None
    if error is not None:
        unsure = (error > 0) & (np.isinf(error) | (np.abs(a.value * 1.0 - b.value) <= error))
    if trace().ties_are_open and a.is_real and not at_rest:
        unsure = either(unsure, a.value == b.value)
    unsure = either(unsure, a.nan_ok, b.nan_ok)
    return computed("compare", relation(a.value, b.value), "bool", unsure, stored=True)


def classify(test: Callable[[Array], Array], x: Bounded) -> Bounded:
    """isnan, isinf and isfinite."""
    trace().has_tested_nan = True
    error = error_after_rounding(x)
    unsure = either(None if error is None else np.isinf(error), x.nan_ok)
    return computed("classify", test(x.value), "bool", unsure, stored=True)


def decided(x: Bounded) -> Array:
    """The values, for a reference that lets them steer its control flow or its shapes."""
    if x.nan_ok is not None or (x.error is not None and x.error.any()):
        raise Undecided
    return x.value


def _as_selected(x: Bounded) -> Bounded:
    """Rounding keeps order, so it need not be charged before a choice. Declared narrow inputs are."""
    how = trace().how
    if not (x.stored and x.is_real and how.operands != how.inputs):
        return x
    # A flushed value may be zero and nothing else, which the judge sees to.
    return replace(x, error=x.errors + np.where(how.inputs.is_subnormal(x.value), 0.0, how.slack(x.value)))


def _chosen(name: str, picks_a: Array, a: Bounded, b: Bounded, dtype: str) -> Bounded:
    picked = joined(lambda arrays: np.where(picks_a, *arrays), [a, b], dtype)
    trace().steps.append((name, picked.value.size))
    return replace(picked, value=picked.value.astype(np.float64, copy=False)) if picked.is_real else picked


def where(condition: Bounded, a: Bounded, b: Bounded, dtype: str) -> Bounded:
    a, b = _as_selected(a), _as_selected(b)
    picked = _chosen("where", condition.value, a, b, dtype)
    if not ((a.is_finite and b.is_finite) or trace().has_tested_nan):  # A kernel may mask by multiplying.
        hidden = [each.value if each.value.ndim else 0.0 for each in (b, a)]  # not a constant NaN
        hides_nan = np.isnan(np.where(condition.value, *hidden))
        picked = replace(picked, nan_ok=_flags(picked, picked.nan_ok, hides_nan if hides_nan.any() else None))
    if condition.error is None or not condition.error.any():
        return picked
    apart = (
        np.where(a.value == b.value, 0.0, np.abs(a.value * 1.0 - b.value)) + error_array(a) + error_array(b)
    )
    return replace(picked, error=settled(np.where(condition.error > 0, apart, picked.errors), picked.shape))


def _spread(reduce: Callable[[Array], Array], x: Bounded, value: Array) -> Array | None:
    """The error of a result that rises with every cell of `x`."""
    if x.error is None:
        return None
    ends = np.maximum(reduce(x.value + x.error) - value, value - reduce(x.value - x.error))
    return np.where(np.isfinite(value) | np.isinf(x.error).any(), ends, 0.0)


def extreme(larger: bool, a: Bounded, b: Bounded, dtype: str, drops_nan: bool = False) -> Bounded:
    """maximum and minimum; with `drops_nan`, fmax and fmin."""
    a, b = _as_selected(a), _as_selected(b)
    wins = a.value >= b.value if larger else a.value <= b.value
    picked = _chosen("extreme", wins | np.isnan((b if drops_nan else a).value), a, b, dtype)
    # Terms cannot be regrouped across a choice, so what follows rounds at the size of the result.
    picked = replace(picked, magnitude=None, terms=1)
    if a.error is None and b.error is None:
        return picked
    pick = np.maximum if larger else np.minimum
    high, low = (pick(a.value + sign * a.errors, b.value + sign * b.errors) for sign in (1, -1))
    error = np.where(np.isfinite(picked.value), np.maximum(high - picked.value, picked.value - low), 0.0)
    error = np.where(np.isinf(a.errors + b.errors), np.inf, error)
    return replace(picked, error=settled(error, picked.shape), nan_ok=_flags(picked, a.nan_ok, b.nan_ok))


def _flags(like: Bounded, *flags: Array | None) -> Array | None:
    combined = either(*flags)
    return None if combined is None else np.broadcast_to(combined, like.shape)


def absolute(x: Bounded) -> Bounded:
    return replace(x, value=np.abs(x.value))


def sign(x: Bounded) -> Bounded:
    error = error_after_rounding(x)
    unsure = None if error is None else 2.0 * ((error > 0) & (x.size <= error))
    # NumPy's sign of NaN is NaN, and PyTorch's is 0.
    unsure = total(unsure, None if x.is_finite else np.where(np.isnan(x.value), np.inf, 0.0))
    return computed("sign", np.sign(x.value), x.dtype, unsure, x.nan_ok, stored=True)


def sign_bit(x: Bounded) -> Bounded:
    """That of a computed zero is not followed, and neither is that of a NaN."""
    unsure = np.isnan(x.value) | ((x.size <= error_array(x)) & ~np.isinf(x.value) & (not x.stored))
    return computed("classify", np.signbit(x.value), "bool", either(unsure, x.nan_ok), stored=True)


def ranked(name: str, reduce: Callable[[Array], Array], x: Bounded, length: int) -> Bounded:
    """A maximum, a minimum, a running one, or the sorted values, over `length` cells."""
    x = _as_selected(x)
    value = np.asarray(reduce(x.value))
    trace().reductions.append(("order", length))

    def anywhere(flags: Array) -> Array:
        return np.asarray(reduce(flags * 1.0) + reduce(flags * -1.0) * -1.0 > 0)

    error = _spread(reduce, x, value)
    if x.error is not None and np.isinf(x.error).any():
        error = np.where(anywhere(np.isinf(x.error)), np.inf, finite(np.asarray(error)))
    nan_ok = None if x.nan_ok is None else anywhere(x.nan_ok)
    return computed(name, value, x.dtype, error, nan_ok, stored=x.stored, grain=x.grain)


def order(x: Bounded, axis: int, descending: bool) -> Bounded:
    """argsort. Cells that may trade places may have any index between the lowest and highest of theirs."""
    keys = np.moveaxis(x.value * 1.0, axis, -1) * (-1 if descending else 1)
    errors, length = np.moveaxis(error_array(x), axis, -1), keys.shape[-1]
    index = np.argsort(keys, -1, kind="stable")
    keys, errors = np.take_along_axis(keys, index, -1), np.take_along_axis(errors, index, -1)
    highest_before = np.maximum.accumulate(keys + errors, -1)[..., :-1]
    lowest_after = np.minimum.accumulate((keys - errors)[..., ::-1], -1)[..., ::-1][..., 1:]
    # NaN has no place in an order, so a row that holds one is left open.
    tied = ~(highest_before < lowest_after)
    starts = np.concatenate([np.ones((*keys.shape[:-1], 1), bool), ~tied], -1).ravel()
    runs, firsts = starts.cumsum() - 1, np.flatnonzero(starts)
    low, high = (
        end.reduceat(index.ravel(), firsts)[runs].reshape(index.shape) for end in (np.minimum, np.maximum)
    )
    trace().reductions.append(("order", length))
    error = np.moveaxis(np.maximum(high - index, index - low), -1, axis)
    return computed("argsort", np.moveaxis(index, -1, axis), "int64", error, stored=True)


def sorted_values(x: Bounded, axis: int, descending: bool) -> Bounded:
    def arranged(values: Array) -> Array:
        rising = np.sort(values, axis)
        return np.flip(rising, axis) if descending else rising

    return ranked("sort", arranged, x, x.shape[axis])


def in_open_order(*lengths: int) -> Array:
    """The places in runs of these lengths, each run in one of the orders that a kernel may give it."""
    trace().has_open_order = True
    runs = np.split(np.arange(sum(lengths)), np.cumsum(lengths))
    return np.concatenate([np.roll(run, trace().turn) for run in runs])


def position_of_extreme(x: Bounded, axis: int, largest: bool, keepdims: bool) -> Bounded:
    return order(x, axis, largest).moved(lambda index: np.take(index, [0] if keepdims else 0, axis))


def indexed(x: Bounded, pick: Callable[[Array, list[Any]], Any], indices: list[Bounded]) -> Bounded:
    """Cells of `x` chosen by arrays of indices. One reached through a doubtful index is not judged."""
    places = [decided(index) if index.dtype == "bool" else index.value for index in indices]
    picked = x.moved(lambda array: pick(array, places))
    trace().steps.append(("index", picked.value.size))
    if all(index.error is None or not index.error.any() for index in indices):
        return picked
    # Moving just the doubtful indices shows which cells they reach.
    labels = np.arange(x.value.size).reshape(x.shape)
    moved = [
        np.where(index.errors > 0, np.where(place > 0, place - 1, -1), place)
        for index, place in zip(indices, places, strict=True)
    ]
    unsure = pick(labels, moved) != pick(labels, places)
    return replace(picked, error=np.where(unsure, np.inf, picked.errors))


def unknown_where(x: Bounded, unsure: Array | np.bool_) -> Bounded:
    return replace(x, error=np.where(unsure, np.inf, x.errors)) if unsure.any() else x


def extreme_along(x: Bounded, axis: int | tuple[int, ...] | None, largest: bool, keepdims: bool) -> Bounded:
    def reduce(values: Array) -> Array:
        return np.asarray((np.max if largest else np.min)(values, axis, keepdims=keepdims))

    return ranked("max", reduce, x, length_along(x.shape, axis))
