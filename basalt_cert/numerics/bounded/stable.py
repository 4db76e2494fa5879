"""Rules for the ops that have a stable algorithm and a naive one. Step by step, both would pass."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.functions import ERF_ULPS, EXP_ULPS, erfc
from basalt_cert.numerics.bounded.value import (
    Bounded,
    along_last,
    computed,
    either,
    error_array,
    joined,
    stored,
    trace,
    working,
)
from basalt_cert.numerics.formats import Array, finite

# An online softmax may rescale its sums at every term: an exp (3 ULP, so 6u), a product and a sum.
ROUNDINGS_PER_TERM = 8
GELU_SLOPE = 1.13  # the steepest that GELU gets


def row_total(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def row_any(x: Array) -> Array:
    return np.asarray(x.any(axis=-1, keepdims=True))


def row_operand(x: Bounded) -> tuple[Array, Array, Any]:
    """The error of each cell; what to add to rows in which one is unknown; and the rows that may be NaN."""
    error = error_array(x)
    trace().reductions.append(("sum", x.shape[-1]))
    unknown = np.where(row_any(np.isinf(error)), np.inf, 0.0)
    return finite(error), unknown, None if x.nan_ok is None else row_any(x.nan_ok)


@dataclass(frozen=True)
class Weights:
    """exp(x - max) along the last axis, and how low and high an honest kernel may get each."""

    peak: Array
    exact: Array
    low: Array
    high: Array

    def summing(self, more: int = 0) -> Array:
        """The relative error of each row's sum. Terms that are exactly zero round nothing."""
        how = trace().how
        terms = row_total(self.high > 0)
        return np.asarray(
            np.expm1(np.minimum((ROUNDINGS_PER_TERM * terms + more) * math.log1p(how.summing(1)), 100))
        )


def _weights(x: Array, error: Array) -> Weights:
    how = trace().how
    peak = finite(np.where(np.isfinite(x), x, -np.inf).max(axis=-1, keepdims=True))
    gap = x - peak
    # The difference may be rounded to the dtype, and exp2 scales both x and the peak in float32.
    drift = error + how.step * np.abs(finite(gap)) + 4 * working().u * (np.abs(finite(x)) + np.abs(peak))
    drift += how.function(*EXP_ULPS, "exp")
    return Weights(peak, np.exp(gap), np.exp(gap - drift), np.exp(np.minimum(gap + drift, 600)))


def probabilities(x: Array, error: Array) -> tuple[Array, Array]:
    """Softmax of `x`, whose entries are known to within `error`, and the bound on each result."""
    how, w = trace().how, _weights(x, error)
    value = w.exact / row_total(w.exact)
    most = np.where(w.high > 0, w.high / (w.high + np.maximum(row_total(w.low) - w.low, 0)), 0.0)
    others = np.maximum(row_total(w.high) - w.high, 0)
    least = w.low / (w.low + others)
    if not (w.low[w.exact == 1]).all():
        # The largest logit has weight 1 however wrong it is, so long as no other can overtake it.
        least = np.where((row_total(w.high > 0) == 1) & (w.exact == 1), 1.0, least)
    # After the sum: its rounding, a reciprocal (2.5 ULP) and a product.
    relative = w.summing(5) + 3 * how.step + how.declared_error("reciprocal")
    # In exp(x - logsumexp(x)), the logarithm rounds at the size of the peak, or is lost beside it.
    relative = relative + np.minimum(working().u * np.abs(w.peak), finite(np.log(row_total(w.exact))))
    bound = np.maximum(most - value, value - least) + most * relative + 4 * how.floor
    return value, np.where(x == -np.inf, 0.0, np.where(np.isnan(bound), 1.0, bound))


def softmax(x: Bounded) -> Bounded:
    error, unknown, nan_ok = row_operand(x)
    value, bound = probabilities(x.value, error)
    if not x.is_finite:
        unknown = np.where(row_any(x.value != -np.inf), unknown, np.inf)
        nan_ok = either(nan_ok, row_any(x.value == np.inf))
    return computed("softmax", value, x.dtype, bound + unknown, nan_ok)


def _log_total(x: Bounded) -> tuple[Array, Array, Array, Any]:
    """Each row's peak, the logarithm of its sum of weights, the error of their sum, and where NaN may be."""
    how, (error, unknown, nan_ok) = trace().how, row_operand(x)
    w = _weights(x.value, error)
    log_total = np.log(row_total(w.exact))
    drift = np.maximum(np.log(row_total(w.high)) - log_total, log_total - np.log(row_total(w.low)))
    # A chain of log-add-exp rounds a running result, which is about as large as the final one.
    size = np.abs(w.peak) + np.abs(log_total)
    summing = w.summing() + how.step + how.summing(x.shape[-1] + 4) * size
    roundoff = drift + summing + (how.function(*EXP_ULPS, "log") + how.step) * np.abs(log_total) + how.floor
    roundoff = np.where(np.isfinite(log_total), roundoff, 0.0) + unknown
    return w.peak, log_total, roundoff, either(nan_ok, np.isinf(log_total))


def logsumexp(x: Bounded) -> Bounded:
    """The last axis is kept, with one cell."""
    peak, log_total, error, nan_ok = _log_total(x)
    return computed("logsumexp", peak + log_total, x.dtype, error, nan_ok)


def logcumsumexp(x: Bounded) -> Bounded:
    """Each result as a chain of log-add-exp gives it, or a sum below the running maximum."""
    # Its gradient hides terms behind the dtype's lowest number. They weigh nothing, even if they overflow.
    hidden = np.isfinite(x.value) & (x.value < -x.format.largest / 2)
    x = joined(lambda arrays: np.where(hidden, *arrays), [stored(-np.inf, x.dtype), x], x.dtype)
    how, (error, unknown, nan_ok), length = trace().how, row_operand(x), x.shape[-1]
    value, high, low = (np.logaddexp.accumulate(x.value + shift, -1) for shift in (0, error, -error))
    summing = how.summing(length + 4) * (ROUNDINGS_PER_TERM + np.abs(value))
    own = summing + (how.function(*EXP_ULPS, "log") + 2 * how.step) * (1 + math.log(length)) + how.floor
    error = np.where(np.isfinite(value), np.maximum(high - value, value - low) + own, 0.0) + unknown
    error = np.where(np.isinf(value) & row_any(hidden), np.inf, error)
    return computed("logcumsumexp", value, x.dtype, error, either(nan_ok, np.isinf(value)))


def log_softmax(x: Bounded) -> Bounded:
    peak, log_total, error, nan_ok = _log_total(x)
    value, step = x.value - peak - log_total, trace().how.step
    # Either x - max, or the log-sum-exp in float32, is rounded on the way.
    own = step * np.abs(finite(x.value - peak)) + 2 * working().u * np.abs(finite(peak + log_total))
    error = np.where(np.isinf(log_total), np.inf, error + own + error_array(x))
    return computed("log_softmax", value, x.dtype, error, nan_ok)


def softmax_gradient(p: Bounded, g: Bounded) -> Bounded:
    """p * (g - sum(p * g)). The bound also holds for differentiating softmax's steps one by one."""
    how = trace().how
    (p_error, unknown_p, nan_p), (g_error, unknown_g, nan_g) = row_operand(p), row_operand(g)
    size, summing = g.extent, how.summing(ROUNDINGS_PER_TERM * p.shape[-1] + g.terms + 8)
    relative = summing + 6 * how.step + 2 * how.declared_error("reciprocal")
    centre = row_total(p.size * size)
    moved = relative * (size + centre) + row_total(p_error * size) + g_error + row_total(p.size * g_error)
    error = p_error * (size + centre) + (p.size + p_error) * moved
    # Differentiating through the maximum sends it a sum that should cancel to zero. An online softmax
    # has many running maxima, so any cell may get one.
    at_peak = p.size == p.size.max(axis=-1, keepdims=True)
    error += 2 * centre * np.where(at_peak, relative, summing) + 4 * how.floor
    value = p.value * (g.value - row_total(p.value * g.value))
    special = np.where(row_any(np.isinf(g.value)), np.inf, 0.0)
    return computed(
        "softmax_gradient", value, p.dtype, error + unknown_p + unknown_g + special, either(nan_p, nan_g)
    )


def _gated(name: str, x: Bounded, gate: Array, function: str) -> Bounded:
    """GELU in either form. The bound is absolute, since 1 + erf and 1 + tanh cancel below zero."""
    how, error = trace().how, error_array(x)
    if x.stored:  # A flushed value may be zero and nothing else, which the judge sees to.
        error = np.where(how.inputs.is_subnormal(x.value), x.errors, error)
    gate_error = max(how.function(*ERF_ULPS) / 4, how.declared_error(function) / 2)
    own = (x.size + error) * (gate_error + 4 * how.step) + 2 * how.inputs.least
    value = np.where(x.value == -np.inf, 0.0, x.value * gate)
    return computed(name, value, x.dtype, GELU_SLOPE * error + own, either(x.nan_ok, np.isinf(x.value)))


def gelu(x: Bounded) -> Bounded:
    return _gated("gelu", x, erfc(-x.value / math.sqrt(2)) / 2, "erf")


def gelu_tanh(x: Bounded) -> Bounded:
    gate = 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (x.value + 0.044715 * x.value**3)))
    return _gated("gelu_tanh", x, gate, "tanh")


def logaddexp(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    pair = joined(lambda arrays: np.stack(np.broadcast_arrays(*arrays), -1), [a, b], dtype)
    return along_last(logsumexp, pair, -1, keepdims=False)
