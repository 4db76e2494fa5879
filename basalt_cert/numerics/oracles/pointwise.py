"""Oracles of the ops that treat each value on its own."""

import math
from dataclasses import replace

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import E4M3, FLOAT32, FORMATS, FP8_DTYPES, Array, wide
from basalt_cert.numerics.oracles import sums
from basalt_cert.numerics.oracles.reference import Question, Reference, exactly, finite

EXP_ULPS = (3, 2)  # OpenCL's limits for float and for half
ERF_ULPS = (16, 4)
GELU_SLOPE = 1.13  # the steepest that GELU gets


def erfc(x: Array) -> Array:
    return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


def _narrowing(how: Arithmetic, x: Array) -> Array:
    """Slack without flushing. A flushed value may be zero and nothing else, which the judge sees to."""
    return np.where(how.inputs.is_subnormal(x), 0.0, how.slack(x))


def relu(how: Arithmetic, x: Array) -> Reference:
    value = np.maximum(wide(x), 0)
    return replace(exactly(value), roundoff=_narrowing(how, value))


def reduce_max(how: Arithmetic, x: Array) -> Reference:
    value = wide(x).max(axis=-1)
    return replace(exactly(value), roundoff=_narrowing(how, value))


def exp(how: Arithmetic, x: Array) -> Reference:
    x = wide(x)
    value = np.exp(x)
    # exp2(x * log2(e)) rounds the constant and the product.
    argument_error = 2 * FLOAT32.u * np.abs(finite(x)) + how.slack(x)
    relative = np.expm1(np.minimum(argument_error, 1)) + how.function(*EXP_ULPS)
    return Reference(value, finite(value) * relative + EXP_ULPS[0] * how.inputs.least, value)


def _gelu(how: Arithmetic, x: Array, error: Array) -> Reference:
    """GELU of `x`, known to within `error`. The bound is absolute, since 1 + erf cancels below zero."""
    value = np.where(x == -np.inf, 0.0, x * erfc(-x / math.sqrt(2)) / 2)
    size = np.abs(finite(x)) + error
    own = size * (how.function(*ERF_ULPS) / 4 + 4 * how.step) + 2 * how.inputs.least
    return Reference(value, GELU_SLOPE * error + own, size, nan_ok=np.isinf(x))


def gelu(how: Arithmetic, x: Array) -> Reference:
    x = wide(x)
    return _gelu(how, x, _narrowing(how, x))


def linear_gelu(how: Arithmetic, a: Array, b: Array, bias: Array) -> Reference:
    # The bias is one more term of the sum, which may start from it.
    linear = sums.matmul(how, np.column_stack([wide(a), np.ones(len(a))]), np.vstack([wide(b), wide(bias)]))
    # The unfused steps round the product, and then the sum with the bias, to the dtype.
    steps = how.step * (2 * (np.abs(finite(linear.value)) + linear.roundoff) + np.abs(finite(wide(bias))))
    activated = _gelu(how, linear.value, linear.roundoff + steps + how.floor)
    return replace(activated, magnitude=linear.magnitude, terms=linear.terms, unjudged=linear.unjudged)


def cast(how: Arithmetic, x: Array, dtype: str) -> Reference:
    target, x = FORMATS[dtype], wide(x)
    rounded = target.round(x)
    beyond = np.abs(rounded) > target.largest

    def overflowing_to(limit: float) -> Reference:
        reference = exactly(np.where(beyond, np.copysign(limit, x), rounded))
        return replace(reference, roundoff=np.where(how.inputs.is_subnormal(x), how.slack(x), 0.0))

    if dtype not in FP8_DTYPES or not beyond.any():
        return overflowing_to(np.inf)
    special = "nan" if target == E4M3 else "inf"  # e4m3fn has no Inf
    usual = overflowing_to(float(special))
    # Converters that saturate finite values differ on whether Inf saturates too.
    saturated = replace(overflowing_to(target.largest), unjudged=np.isinf(x))
    answers: dict[str, Reference | None] = {special: usual, "saturate": saturated}
    return replace(usual, question=Question(f"fp8_overflow.{dtype}", answers))
