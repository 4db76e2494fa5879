"""Oracles of the ops that add up terms."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, quantum, wide
from basalt_cert.numerics.oracles.reference import Reference, finite


def summing_error(how: Arithmetic, magnitude: Array, terms: int, grain: float) -> Array:
    """The worst error of `terms` multiples of `grain`, summed in any order.

    It is zero where every partial sum fits the accumulator. That is all that makes a probe exact:
    it is shown from the inputs, not taken from the probe's name.
    """
    accumulator = how.accumulator
    underflow = accumulator.tiny if how.flushes else accumulator.least
    error = how.summing(terms) * magnitude + terms * underflow * (magnitude > 0)
    if grain < underflow:
        return error
    return np.where(magnitude < min(grain / accumulator.u, accumulator.largest), 0.0, error)


def _within_range(how: Arithmetic, reference: Reference) -> Reference:
    """Leave unjudged the cells whose partial sums may overflow the declared accumulator."""
    return replace(reference, unjudged=reference.magnitude > how.accumulator.largest)


def summed(how: Arithmetic, x: Array, add: Callable[[Array], Array], terms: int) -> Reference:
    x = wide(x)
    slack = how.slack(x)
    magnitude = add(np.abs(finite(x)) + slack)
    roundoff = summing_error(how, magnitude, terms, quantum(x)) + add(slack)
    return _within_range(how, Reference(add(x), roundoff, magnitude, terms))


def reduce_sum(how: Arithmetic, x: Array) -> Reference:
    return summed(how, x, lambda terms: terms.sum(axis=-1), x.shape[-1])


def cumsum(how: Arithmetic, x: Array) -> Reference:
    return summed(how, x, lambda terms: terms.cumsum(axis=-1), x.shape[-1])


def all_reduce(how: Arithmetic, shards: Array) -> Reference:
    return summed(how, shards, lambda terms: np.broadcast_to(terms.sum(axis=0), terms.shape), len(shards))


def product(a: Array, b: Array) -> Array:
    """`a @ b`. A BLAS may skip zero terms, so special values take the plain loop."""
    if np.isfinite(a).all() and np.isfinite(b).all():
        return np.asarray(a @ b)
    return np.asarray(np.einsum("...ik,...kj->...ij", a, b))


def matmul(how: Arithmetic, a: Array, b: Array) -> Reference:
    a, b = wide(a), wide(b)
    terms = a.shape[-1]
    size_a, size_b = np.abs(finite(a)), np.abs(finite(b))
    magnitude = size_a @ size_b
    roundoff = summing_error(how, magnitude, terms, quantum(a) * quantum(b))
    slack_a, slack_b = how.slack(a), how.slack(b)
    if slack_a.any() or slack_b.any():
        moved = slack_a @ (size_b + slack_b) + size_a @ slack_b
        roundoff = roundoff + moved * (1 + how.summing(terms))
    reference = _within_range(how, Reference(product(a, b), roundoff, magnitude, terms))
    if how.behaviour.algorithm == "direct":
        return reference
    # A transform mixes all cells: its error follows the largest row and column, and a NaN goes anywhere.
    scale = np.linalg.norm(size_a, axis=-1).max() * np.linalg.norm(size_b, axis=-2).max()
    normwise = (how.summing(8 * terms + 64) + 16 * how.step) * scale + terms * how.floor
    spoiled = not np.isfinite(reference.value).all()
    return replace(reference, roundoff=roundoff + normwise, unjudged=reference.unjudged | spoiled)


def conv2d(how: Arithmetic, x: Array, w: Array) -> Reference:
    windows = sliding_window_view(x, w.shape[2:], axis=(2, 3)).transpose(0, 1, 4, 5, 2, 3)
    flat = matmul(how, w.reshape(len(w), -1), windows.reshape(len(x), w[0].size, -1))
    shape = (len(x), len(w), *windows.shape[-2:])
    return Reference(
        flat.value.reshape(shape),
        flat.roundoff.reshape(shape),
        flat.magnitude.reshape(shape),
        flat.terms,
        unjudged=np.reshape(flat.unjudged, shape),
    )
