"""Rules for the math functions. Their limits are OpenCL's, on every platform."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from basalt_cert.numerics.bounded.arithmetic import divide, division_error, multiply, reciprocal, whole
from basalt_cert.numerics.bounded.value import (
    Bounded,
    computed,
    either,
    error_after_rounding,
    error_array,
    step_of,
    total,
    trace,
    working,
)
from basalt_cert.numerics.formats import FLOAT32, FORMATS, VAST, Array, finite


def _cell_by_cell(function: Callable[[float], float]) -> Callable[[Array], Array]:
    return lambda x: np.fromiter(map(function, np.ravel(x).tolist()), np.float64).reshape(np.shape(x))


erf, erfc = _cell_by_cell(math.erf), _cell_by_cell(math.erfc)


@dataclass(frozen=True)
class Function:
    true: Callable[[Array], Array]
    ulps: tuple[int, int]  # in float32, and in 16 bits
    slope: float = 0.0  # the steepest that it gets; 0 for one that is monotonic, whose two ends are tried
    exponential: bool = False  # it may be computed as exp2(x * log2(e)), which rounds its argument
    near_one: bool = False  # it may be computed through a number near 1, whose rounding error it inherits


_VANISHING = 1 / VAST
_FAR_TAIL = 2.0**-28  # A sigmoid's argument may be clamped from -20 on.
EXP_ULPS, ERF_ULPS = (3, 2), (16, 4)
FUNCTIONS = {
    "exp": Function(np.exp, EXP_ULPS, exponential=True),
    "exp2": Function(np.exp2, EXP_ULPS, exponential=True),
    "expm1": Function(np.expm1, EXP_ULPS, exponential=True, near_one=True),
    "log": Function(np.log, (3, 2)),
    "log2": Function(np.log2, (3, 2)),
    "log10": Function(np.log10, (3, 2)),
    "log1p": Function(np.log1p, (3, 2), near_one=True),
    "sqrt": Function(np.sqrt, (3, 1)),
    "rsqrt": Function(lambda x: 1 / np.sqrt(x), (6, 2)),  # a root and a division
    "cbrt": Function(np.cbrt, (2, 2)),
    "sigmoid": Function(lambda x: np.exp(-np.logaddexp(0, -x)), (7, 4), exponential=True),  # exp, add, divide
    "tanh": Function(np.tanh, (5, 2), near_one=True),
    "sinh": Function(np.sinh, (4, 2), exponential=True, near_one=True),
    "cosh": Function(np.cosh, (4, 2), exponential=True),
    "sin": Function(np.sin, (4, 2), slope=1),
    "cos": Function(np.cos, (4, 2), slope=1),
    "arcsin": Function(np.arcsin, (4, 2)),
    "arccos": Function(np.arccos, (4, 2)),
    "arctan": Function(np.arctan, (5, 2)),
    "arcsinh": Function(np.arcsinh, (4, 2), near_one=True),
    "arccosh": Function(np.arccosh, (4, 2), near_one=True),
    "arctanh": Function(np.arctanh, (5, 2), near_one=True),
    "erf": Function(erf, ERF_ULPS),
    "erfc": Function(erfc, ERF_ULPS, near_one=True),
}


def _between(function: Callable[[Array], Array], x: Array, value: Array, error: Array) -> Array:
    """How far a monotonic function moves when its argument does."""
    ends = np.maximum(np.abs(function(x + error) - value), np.abs(function(x - error) - value))
    moved = np.where(np.isfinite(x) & (error > 0), ends, 0.0)
    # Well outside the domain the result is NaN for certain.
    outside = np.isnan(function(x + error)) & np.isnan(function(x - error))
    return np.where(np.isinf(error), np.inf, np.where(outside, 0.0, moved))


def _relative(x: Bounded, ulps: tuple[int, int]) -> float:
    how = trace().how
    return max(how.function(*ulps), 2 * x.format.u * ulps[x.format.bits < FLOAT32.bits])


def _within_float64(value: Array, argument: Array) -> Array:
    """Past float64's range a vast or tiny number stands in, so that later steps know it for an overflow."""
    size = np.abs(value)
    if size.size and size.min() > _VANISHING and size.max() < VAST:
        return value
    beyond = np.isfinite(argument) & (np.abs(argument) > 1)
    return np.where(beyond, np.copysign(size.clip(_VANISHING, VAST), value), value)


def apply(name: str, x: Bounded, dtype: str) -> Bounded:
    function, argument = FUNCTIONS[name], x.value.astype(np.float64, copy=False)
    value, error = function.true(argument), error_after_rounding(x)
    if function.exponential:
        value = _within_float64(value, argument)
        error = total(error, (2 if x.stored else 4) * working().u * x.extent)
    size, result = np.abs(finite(value)), replace(x, dtype=dtype)
    declared = trace().how.declared_error(name, *["exp"] if name == "sigmoid" else [])
    own = size * max(_relative(result, function.ulps), declared) + function.ulps[0] * result.format.least
    if function.near_one:
        own = own + 4 * (working().u if x.stored else step_of(x))
    if name == "sigmoid":
        own = own + np.where(size < _FAR_TAIL, _FAR_TAIL, 0)
    if error is None:
        return computed(name, value, dtype, own, x.nan_ok)
    moved = function.slope * error if function.slope else _between(function.true, argument, value, error)
    if name == "sqrt" and not x.stored:  # What is a sum of squares stays above zero, whatever its error.
        moved = np.where(np.isnan(moved) & (argument >= 0), np.sqrt(error + argument), moved)
    moved = np.where(size == VAST, np.where(np.abs(argument) - error > 100, 0.0, np.inf), moved)
    overflows = np.isinf(value) & np.isfinite(function.true(argument - error))
    return computed(name, value, dtype, own + np.where(np.isinf(value) & ~overflows, 0, moved), x.nan_ok)


def power(x: Bounded, exponent: Bounded, dtype: str) -> Bounded:
    if dtype not in FORMATS:
        return whole("power", np.power, dtype, x, exponent)
    fixed = exponent.value.item() if exponent.value.ndim == 0 and exponent.error is None else None
    if fixed in (0.5, -0.5):
        return apply("sqrt" if fixed > 0 else "rsqrt", x, dtype)
    if fixed in (1, 2, 3, 4, -1, -2):
        result = x
        for _ in range(abs(int(fixed)) - 1):
            result = multiply(result, x, dtype)
        return result if fixed > 0 else reciprocal(result, dtype)
    base, times = x.value.astype(np.float64), exponent.value
    value = base**times
    size = np.abs(finite(value))
    # As exp2(y * log2(x)), whose exponent is rounded.
    drift = (error_array(exponent) + 8 * working().u * exponent.size) * np.abs(finite(np.log(np.abs(base))))
    own = size * (np.expm1(drift) + _relative(replace(x, dtype=dtype), (16, 4)))
    moved = _between(lambda moved_base: moved_base**times, base, value, error_array(x))
    return computed("power", value, dtype, own + moved * np.exp(drift), either(x.nan_ok, exponent.nan_ok))


def tangent(x: Bounded, dtype: str) -> Bounded:
    return divide(apply("sin", x, dtype), apply("cos", x, dtype), dtype)


def angle(y: Bounded, x: Bounded, dtype: str) -> Bounded:
    """atan2, which jumps at the origin and across the negative axis."""
    value, moved = np.arctan2(y.value, x.value), np.hypot(error_array(y), error_array(x))
    turned = np.where(moved > 0, np.arcsin(moved / np.hypot(y.size, x.size)), 0.0)
    # The sign of a computed zero is not followed, and it decides the side too.
    may_jump = (
        (x.value <= error_array(x))
        & (y.size <= error_array(y))
        & ((moved > 0) | (not (x.stored and y.stored)))
    )
    result = replace(x, dtype=dtype)
    own = np.abs(finite(value)) * _relative(result, (6, 2)) + 6 * result.format.least
    error = np.where(may_jump, np.inf, own + turned)
    return computed("atan2", value, dtype, error, either(y.nan_ok, x.nan_ok))


def whole_quotient(rounding: Callable[[Array], Array], a: Bounded, b: Bounded, dtype: str) -> Bounded:
    """A division that is then rounded, so that a quotient next to a whole number may go either way."""
    return to_whole_number(rounding, divide(a, b, dtype), dtype)


def _quotient_doubt(rounding: Callable[[Array], Array], a: Bounded, b: Bounded) -> Array:
    """By how much the errors of the operands may move their whole quotient. Exact ones cannot."""
    error_a, error_b, quotient = error_array(a), error_array(b), a.value / b.value.astype(np.float64)
    moved = (error_a + np.abs(quotient) * error_b) / np.maximum(np.abs(b.value) - error_b, 0)
    return np.where(error_a + error_b > 0, _between(rounding, quotient, rounding(quotient), moved), 0.0)


def floor_divide(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    """Exact, as long as the working format can tell the quotient from its neighbours."""
    value = np.floor_divide(a.value.astype(np.float64), b.value)
    slack = division_error() * np.abs(finite(value))
    error = np.where(slack < 0.5, 0.0, slack + 1) + _quotient_doubt(np.floor, a, b)
    # Libraries differ on whether Inf // 2 is Inf or NaN.
    error = np.where(np.isinf(a.value) & ~np.isnan(b.value), np.inf, error)
    return computed("floor_divide", value, dtype, error, either(a.nan_ok, b.nan_ok), grain=1.0)


def _rest(
    function: np.ufunc, rounding: Callable[[Array], Array], a: Bounded, b: Bounded, dtype: str
) -> Bounded:
    """The remainder of two exact numbers is exact. `a - floor(a / b) * b` is not."""
    value, turns = function(a.value.astype(np.float64), b.value), np.abs(finite(rounding(a.value / b.value)))
    jumps = _quotient_doubt(rounding, a, b)
    error = error_array(a) + (turns + jumps) * error_array(b) + jumps * b.size
    return computed("remainder", value, dtype, error, either(a.nan_ok, b.nan_ok))


# Of real numbers, the functions that integers have too. NumPy and ATen give them the same names.
DIVISIONS: dict[str, Callable[[Bounded, Bounded, str], Bounded]] = {
    "floor_divide": floor_divide,
    "remainder": partial(_rest, np.remainder, np.floor),
    "fmod": partial(_rest, np.fmod, np.trunc),
}


def to_whole_number(function: Callable[[Array], Array], x: Bounded, dtype: str) -> Bounded:
    """Round, floor and their kin. A value within its error of a boundary may go either way."""
    if not x.is_real:
        return x
    value, error = function(x.value), error_after_rounding(x)
    moved = None if error is None else _between(function, x.value, value, error)
    return computed("round", value, dtype, moved, x.nan_ok, grain=1.0)
