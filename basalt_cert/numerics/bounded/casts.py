"""The rule for changing a value's dtype."""

from dataclasses import replace

import numpy as np

from basalt_cert.numerics.bounded.arithmetic import whole
from basalt_cert.numerics.bounded.functions import to_whole_number
from basalt_cert.numerics.bounded.selection import compare
from basalt_cert.numerics.bounded.value import (
    Bounded,
    NoRule,
    computed,
    constant,
    error_array,
    settled,
    total,
    trace,
)
from basalt_cert.numerics.formats import FORMATS, FP8_DTYPES, Array, Format, storage


def cast(x: Bounded, dtype: str) -> Bounded:
    if dtype == x.dtype:
        return x
    if dtype == "bool":
        return compare(np.not_equal, x, constant(0, x.dtype))
    if dtype not in FORMATS:
        return _to_integer(x, dtype)
    if not x.is_real:
        return Bounded(x.value.astype(np.float64), dtype, x.error, grain=1.0)
    if dtype in FP8_DTYPES:
        return _quantised(x, FORMATS[dtype])
    target = replace(x, dtype=dtype).format
    if x.stored and (x.dtype in FP8_DTYPES or target.bits >= max(x.format.bits, 24) or target == x.format):
        return replace(x, dtype=dtype)
    if x.stored and x.error is None:
        return _rounded_input(x, target)
    # It may first have been rounded in the dtype that it leaves. The rounding to `dtype` is charged on use.
    leaves = x.format
    inexact = (x.errors > 0) | (leaves.round(x.value) != x.value)
    rounding = np.where(inexact & np.isfinite(x.value), leaves.ulp(x.size + x.errors) / 2, 0.0)
    rounding = np.where(x.size + x.errors > leaves.largest, np.inf, rounding)
    return replace(
        x, dtype=dtype, error=settled(total(x.error, rounding), x.shape), stored=False, grain=x.divisor
    )


def _nearest(values: Array, target: Format) -> Array:
    rounded = target.round(values)
    return np.where(np.abs(rounded) > target.largest, np.copysign(np.inf, values), rounded)


def _rounded_input(x: Bounded, target: Format) -> Bounded:
    """Nearest, ties to even. It does not count as stored: a fused kernel may go on with it unrounded."""
    how, value = trace().how, _nearest(x.value, target)
    flushed = np.where(how.inputs.is_subnormal(x.value), how.slack(x.value), 0.0) if how.flushes else None
    return computed("cast", value, target.name, flushed, grain=x.divisor if (value == x.value).all() else 0.0)


def _quantised(x: Bounded, target: Format) -> Bounded:
    error, value = error_array(x), target.round(x.value)
    ends = np.maximum(target.round(x.value + error) - value, value - target.round(x.value - error))
    # Past the largest number some converters saturate, and others give NaN or Inf.
    beyond = np.abs(target.round(np.abs(x.value) + error)) > target.largest
    error = np.where(beyond, np.inf, np.where(np.isnan(x.value), 0.0, ends))
    return computed("cast", value, target.name, error, x.nan_ok, stored=True)


def _to_integer(x: Bounded, dtype: str) -> Bounded:
    if storage(dtype).kind not in "iu":
        raise NoRule(f"a cast to {dtype}")
    if not x.is_real:
        return replace(whole("cast", lambda value: value.astype(np.int64), dtype, x), error=x.error)
    cut = x if x.grain >= 1 else to_whole_number(np.trunc, x, x.dtype)
    limits = np.iinfo(storage(dtype))
    # What NaN, or a number out of range, becomes is up to the hardware.
    defined = (cut.value >= limits.min) & (cut.value <= limits.max)
    error = np.where(defined if x.nan_ok is None else defined & ~x.nan_ok, cut.errors, np.inf)
    return computed("cast", np.where(defined, cut.value, 0).astype(np.int64), dtype, error, stored=True)
