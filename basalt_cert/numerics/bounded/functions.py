"""Rules for the math functions. Their limits are OpenCL's, on every platform."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from basalt_cert.numerics.bounded.arithmetic import divide, multiply, reciprocal, subtract, whole
from basalt_cert.numerics.bounded.value import Bounded, computed, doubt, either, step_of, total, trace, used
from basalt_cert.numerics.formats import FLOAT32, FORMATS, Array, finite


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


def apply(name: str, x: Bounded, dtype: str) -> Bounded:
    function, argument = FUNCTIONS[name], x.value.astype(np.float64, copy=False)
    value, error = function.true(argument), used(x)
    if function.exponential:
        error = total(error, (2 if x.stored else 4) * FLOAT32.u * x.extent)
    size, result = np.abs(finite(value)), replace(x, dtype=dtype)
    own = size * _relative(result, function.ulps) + function.ulps[0] * result.format.least
    if function.near_one:
        own = own + 4 * (FLOAT32.u if x.stored else step_of(x))
    if name == "sigmoid":  # 1 / (1 + exp(-x)) is zero once the exponential overflows.
        own = own + np.where(size * result.format.largest < 2, size, 0)
    if error is None:
        return computed(name, value, dtype, own, x.nan_ok)
    moved = function.slope * error if function.slope else _between(function.true, argument, value, error)
    if name == "sqrt" and not x.stored:  # What is a sum of squares stays above zero, whatever its error.
        moved = np.where(np.isnan(moved) & (argument >= 0), np.sqrt(error + argument), moved)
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
    drift = (doubt(exponent) + 8 * FLOAT32.u * exponent.size) * np.abs(finite(np.log(np.abs(base))))
    own = size * (np.expm1(drift) + _relative(replace(x, dtype=dtype), (16, 4)))
    moved = _between(lambda moved_base: moved_base**times, base, value, doubt(x))
    return computed("power", value, dtype, own + moved * np.exp(drift), either(x.nan_ok, exponent.nan_ok))


def tangent(x: Bounded, dtype: str) -> Bounded:
    return divide(apply("sin", x, dtype), apply("cos", x, dtype), dtype)


def angle(y: Bounded, x: Bounded, dtype: str) -> Bounded:
    """atan2, which jumps at the origin and across the negative axis."""
    value, moved = np.arctan2(y.value, x.value), np.hypot(doubt(y), doubt(x))
    turned = np.where(moved > 0, np.arcsin(moved / np.hypot(y.size, x.size)), 0.0)
    # The sign of a computed zero is not followed, and it decides the side too.
    may_jump = (x.value <= doubt(x)) & (y.size <= doubt(y)) & ((moved > 0) | (not (x.stored and y.stored)))
    result = replace(x, dtype=dtype)
    own = np.abs(finite(value)) * _relative(result, (6, 2)) + 6 * result.format.least
    error = np.where(may_jump, np.inf, own + turned)
    return computed("atan2", value, dtype, error, either(y.nan_ok, x.nan_ok))


def whole_quotient(rounding: Callable[[Array], Array], a: Bounded, b: Bounded, dtype: str) -> Bounded:
    return to_whole_number(rounding, divide(a, b, dtype), dtype)


def remainder(rounding: Callable[[Array], Array], a: Bounded, b: Bounded, dtype: str) -> Bounded:
    """Of real numbers. Some kernels find it exactly, and others in this way."""
    rest = subtract(a, multiply(whole_quotient(rounding, a, b, dtype), b, dtype), dtype)
    return replace(rest, error=np.where(np.isinf(b.value), np.inf, rest.errors))


# Of real numbers, the functions that integers have too. NumPy and ATen give them the same names.
DIVISIONS = {
    "floor_divide": partial(whole_quotient, np.floor),
    "remainder": partial(remainder, np.floor),
    "fmod": partial(remainder, np.trunc),
}


def to_whole_number(function: Callable[[Array], Array], x: Bounded, dtype: str) -> Bounded:
    """Round, floor and their kin. A value within its error of a boundary may go either way."""
    if not x.is_real:
        return x
    value, error = function(x.value), used(x)
    moved = None if error is None else _between(function, x.value, value, error)
    return computed("round", value, dtype, moved, x.nan_ok, grain=1.0)
