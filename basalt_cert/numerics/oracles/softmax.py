"""Oracles of the ops built on exp(x - max)."""

from dataclasses import dataclass, replace

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, wide
from basalt_cert.numerics.oracles.pointwise import EXP_ULPS
from basalt_cert.numerics.oracles.reference import Question, Reference, finite
from basalt_cert.numerics.oracles.sums import product

# An online softmax may rescale its sums at every term: an exp (3 ULP, so 6u), a product and a sum.
ROUNDINGS_PER_TERM = 8


@dataclass(frozen=True)
class Weights:
    """exp(x - max) along the last axis, and how low and high an honest kernel may get each."""

    peak: Array
    exact: Array
    low: Array
    high: Array


def weights(how: Arithmetic, x: Array, error: Array) -> Weights:
    peak = np.where(np.isfinite(x), x, -np.inf).max(axis=-1, keepdims=True)
    gap = x - finite(peak)
    # The difference may be rounded to the dtype, and exp2 scales both x and the peak in float32.
    drift = (
        error
        + how.step * np.abs(finite(gap))
        + 4 * FLOAT32.u * (np.abs(finite(x)) + np.abs(finite(peak)))
        + how.function(*EXP_ULPS)
    )
    return Weights(finite(peak), np.exp(gap), np.exp(gap - drift), np.exp(np.minimum(gap + drift, 600)))


def row_total(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True))


def _any(x: Array, axis: int = -1) -> Array:
    return np.asarray(x.any(axis=axis, keepdims=True))


def probabilities(how: Arithmetic, x: Array, error: Array) -> tuple[Array, Array]:
    """Softmax of `x`, whose entries are known to within `error`, and the bound on each result."""
    w = weights(how, x, error)
    value = w.exact / row_total(w.exact)
    most = w.high / (w.high + np.maximum(row_total(w.low) - w.low, 0))
    least = w.low / (w.low + np.maximum(row_total(w.high) - w.high, 0))
    # After the sum: its rounding, a reciprocal (2.5 ULP) and a product.
    relative = how.summing(ROUNDINGS_PER_TERM * x.shape[-1] + 5) + 3 * how.step
    bound = np.maximum(most - value, value - least) + most * relative + 4 * how.floor
    return value, np.where(x == -np.inf, 0.0, finite(bound))


def softmax(how: Arithmetic, x: Array) -> Reference:
    x = wide(x)
    value, roundoff = probabilities(how, x, how.slack(x))
    return Reference(
        value,
        roundoff,
        finite(value),
        x.shape[-1],
        nan_ok=_any(x == np.inf),
        unjudged=~_any(x != -np.inf),
    )


def logsumexp(how: Arithmetic, x: Array) -> Reference:
    x = wide(x)
    w = weights(how, x, how.slack(x))
    log_total = np.log(row_total(w.exact))
    drift = np.maximum(np.log(row_total(w.high)) - log_total, log_total - np.log(row_total(w.low)))
    # A chain of log-add-exp rounds a running result, which is about as large as the final one.
    size = np.abs(w.peak) + np.abs(log_total)
    summing = how.summing(ROUNDINGS_PER_TERM * x.shape[-1]) + how.step + how.summing(x.shape[-1] + 4) * size
    roundoff = drift + summing + (how.function(*EXP_ULPS) + how.step) * np.abs(log_total) + how.floor
    value = (w.peak + log_total)[:, 0]
    return Reference(value, finite(roundoff)[:, 0], finite(size)[:, 0], x.shape[-1], nan_ok=np.isinf(value))


def scores(how: Arithmetic, q: Array, k: Array, attends: Array) -> tuple[Array, Array]:
    """Scaled and masked q.k, and its bound. The scale and the result may be rounded to the dtype."""
    keys, depth = k.swapaxes(1, 2), q.shape[-1]
    size_q, size_k = np.abs(finite(q)), np.abs(finite(keys))
    error = (how.summing(depth + 4) + 4 * how.step) * (size_q @ size_k)
    error += (how.slack(q) + how.floor) @ size_k + size_q @ how.slack(keys)
    scale = depth**-0.5
    return np.where(attends, product(q, keys) * scale, -np.inf), np.where(attends, error * scale, 0.0)


def attention(how: Arithmetic, q: Array, k: Array, v: Array, mask: Array | None) -> Reference:
    q, k, v = wide(q), wide(k), wide(v)
    keys = k.shape[1]
    attends = np.ones((q.shape[1], keys), bool) if mask is None else mask
    logits, logit_error = scores(how, q, k, attends)
    p, p_error = probabilities(how, logits, logit_error)

    size = np.abs(finite(v))
    magnitude = finite(p) @ size
    relative = how.summing(ROUNDINGS_PER_TERM * keys) + 2 * how.step
    roundoff = (p_error @ size + finite(p) @ how.slack(v)) * (1 + relative) + magnitude * relative
    roundoff += (keys + 1) * (how.accumulator.tiny if how.flushes else how.accumulator.least)

    seen = _any(~np.isfinite(v)) & _any(attends.T)
    value = product(p, np.where(seen, v, finite(v)))
    infinite = _any(np.isinf(logits) & attends)
    no_peak = np.isinf(logits.max(axis=-1, keepdims=True))
    special_key = _any(~np.isfinite(k) | ~np.isfinite(v))
    hides_special = _any(special_key.swapaxes(1, 2) & ~attends)
    nan_ok = infinite | _any(np.isinf(v), axis=1)
    plain = Reference(value, roundoff, magnitude, keys, nan_ok, unjudged=no_peak | hides_special)

    empty = ~_any(attends)
    if empty.any():
        return replace(plain, question=_masked_row_question(plain, empty, v, relative))
    if hides_special.any():
        ignored = replace(plain, unjudged=no_peak)
        question = Question("masked_special", {"ignored": ignored, "leaks": plain}, judged=False)
        return replace(plain, question=question)
    return plain


def _masked_row_question(plain: Reference, empty: Array, v: Array, relative: float) -> Question:
    def filled(value: Array | float, roundoff: Array | float) -> Reference:
        return replace(
            plain,
            value=np.where(empty, value, plain.value),
            roundoff=np.where(empty, roundoff, plain.roundoff),
            unjudged=plain.unjudged & ~empty,
        )

    mean = filled(v.mean(axis=1, keepdims=True), 3 * relative * np.abs(v).mean(axis=1, keepdims=True))
    return Question("masked_row", {"zero": filled(0.0, 0.0), "nan": filled(np.nan, 0.0), "mean": mean})
