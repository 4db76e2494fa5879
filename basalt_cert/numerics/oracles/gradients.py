"""Oracles of backward passes. Each takes the op's arguments and then `dy`, the gradient of its result.

The result is the gradients of all real operands, flattened and joined. The bounds hold for the closed
forms and for automatic differentiation of the forward formulas.
"""

from collections.abc import Callable

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, wide
from basalt_cert.numerics.oracles import indexing, sums
from basalt_cert.numerics.oracles.moments import normalised, row_mean
from basalt_cert.numerics.oracles.reference import Reference
from basalt_cert.numerics.oracles.softmax import ROUNDINGS_PER_TERM, probabilities, row_total, scores


def _joined(*parts: Reference) -> Reference:
    def join(field: Callable[[Reference], Array | bool]) -> Array:
        return np.concatenate([np.broadcast_to(field(part), part.value.shape).ravel() for part in parts])

    value, roundoff, magnitude = (
        join(lambda p: p.value),
        join(lambda p: p.roundoff),
        join(lambda p: p.magnitude),
    )
    return Reference(
        value, roundoff, magnitude, max(p.terms for p in parts), unjudged=join(lambda p: p.unjudged)
    )


def matmul(how: Arithmetic, a: Array, b: Array, dy: Array) -> Reference:
    return _joined(sums.matmul(how, dy, b.T), sums.matmul(how, a.T, dy))


def gather(how: Arithmetic, table: Array, index: Array, dy: Array) -> Reference:
    return _joined(indexing.scatter_add(how, dy, index, len(table)))


def _through_softmax(
    how: Arithmetic, p: Array, p_error: Array, g: Array, size: Array, terms: int
) -> Reference:
    """p * (g - sum(p * g)), where `size` is the magnitude of g and `terms` counts the additions in it."""
    summing = how.summing(ROUNDINGS_PER_TERM * p.shape[-1] + terms + 8)
    relative = summing + 6 * how.step
    centre = row_total(p * size)
    error = p_error * (size + centre) + (p + p_error) * (
        relative * (size + centre) + row_total(p_error * size)
    )
    # Differentiating through the maximum sends it a sum that should cancel to zero. An online softmax
    # has many running maxima, so any cell may get one.
    error += 2 * centre * np.where(p == p.max(axis=-1, keepdims=True), relative, summing) + 4 * how.floor
    return Reference(p * (g - row_total(p * g)), error, p * (size + centre), p.shape[-1])


def softmax(how: Arithmetic, x: Array, dy: Array) -> Reference:
    x, dy = wide(x), wide(dy)
    return _joined(_through_softmax(how, *probabilities(how, x, how.slack(x)), dy, np.abs(dy), 0))


def _product(how: Arithmetic, left: Array, left_error: Array, right: Array) -> Reference:
    terms, size = left.shape[-1], np.abs(right)
    magnitude = (np.abs(left) + left_error) @ size
    roundoff = left_error @ size + (how.summing(terms + 8) + 4 * how.step) * magnitude + 4 * how.floor
    return Reference(left @ right, roundoff, magnitude, terms)


def attention(how: Arithmetic, q: Array, k: Array, v: Array, mask: Array | None, dy: Array) -> Reference:
    q, k, v, dy = map(wide, (q, k, v, dy))
    attends = np.ones((q.shape[1], k.shape[1]), bool) if mask is None else mask
    logits, logit_error = scores(how, q, k, attends)
    p, p_error = probabilities(how, logits, logit_error)
    # Flash attention recomputes p as exp(score - logsumexp), whose errors no division takes out again.
    drift = 2 * logit_error.max(axis=-1, keepdims=True) + 8 * FLOAT32.u * np.abs(
        logits.max(axis=-1, keepdims=True)
    )
    p_error += (p + p_error) * np.expm1(np.minimum(drift, 50))
    values = v.swapaxes(1, 2)
    ds = _through_softmax(how, p, p_error, dy @ values, np.abs(dy) @ np.abs(values), q.shape[-1])
    ds_error, scale = np.where(attends, ds.roundoff, 0.0), q.shape[-1] ** -0.5
    return _joined(
        _product(how, ds.value, ds_error, k * scale),
        _product(how, ds.value.swapaxes(1, 2), ds_error.swapaxes(1, 2), q * scale),
        _product(how, p.swapaxes(1, 2), p_error.swapaxes(1, 2), dy),
    )


def _norm(how: Arithmetic, x: Array, weight: Array, eps: float, dy: Array, centred: bool) -> list[Reference]:
    unit, scale = normalised(how, x, eps, centred)
    size, g = np.abs(unit.value), dy * weight
    # The mean may be saved for the backward pass in the dtype.
    unit_error = unit.error + centred * how.step * np.abs(row_mean(x)) * scale.value
    along, along_error = row_mean(np.abs(g) * size), row_mean(np.abs(g) * unit_error)
    magnitude = np.abs(g) + centred * (row_mean(np.abs(g)) + along) + size * along
    relative = how.summing(2 * x.shape[-1] + 16) + 8 * how.step
    error = relative * magnitude + unit_error * (along + along_error) + (size + centred) * along_error
    dx = scale.value * (g - centred * row_mean(g) - unit.value * row_mean(g * unit.value))
    dx_error = (scale.value + scale.error) * error + 3 * scale.error * magnitude + 4 * how.floor

    weight_magnitude = (np.abs(dy) * (size + unit_error)).sum(axis=0)
    weight_error = (np.abs(dy) * unit_error).sum(axis=0) + (
        how.summing(len(x) + 4) + 3 * how.step
    ) * weight_magnitude
    return [
        Reference(dx, dx_error, scale.value * magnitude, x.shape[-1]),
        Reference((dy * unit.value).sum(axis=0), weight_error + len(x) * how.floor, weight_magnitude, len(x)),
    ]


def layernorm(how: Arithmetic, x: Array, weight: Array, bias: Array, eps: float, dy: Array) -> Reference:
    return _joined(
        *_norm(how, wide(x), wide(weight), eps, wide(dy), centred=True), sums.reduce_sum(how, dy.T)
    )


def rmsnorm(how: Arithmetic, x: Array, weight: Array, eps: float, dy: Array) -> Reference:
    return _joined(*_norm(how, wide(x), wide(weight), eps, wide(dy), centred=False))
