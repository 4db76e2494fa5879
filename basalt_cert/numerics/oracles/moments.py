"""Oracles of variance and the norms."""

from dataclasses import dataclass

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, wide
from basalt_cert.numerics.oracles.reference import Reference, finite


@dataclass(frozen=True)
class Estimate:
    value: Array
    error: Array


def row_mean(x: Array) -> Array:
    return np.asarray(x.mean(axis=-1, keepdims=True))


def _deviations(how: Arithmetic, x: Array, centred: bool) -> Estimate:
    slack = how.slack(x)
    if not centred:
        return Estimate(x, slack)
    size = np.abs(finite(x))
    mean_error = how.summing(x.shape[-1] + 4) * row_mean(size) + row_mean(slack)
    # x * r - mean * r, a common way to normalise, rounds at the size of x and not of the deviation.
    return Estimate(x - row_mean(x), mean_error + slack + 4 * FLOAT32.u * size)


def _mean_square(how: Arithmetic, deviations: Estimate) -> Estimate:
    """Sound for two passes and for Welford's update, and far too tight for E[x^2] - E[x]^2."""
    value = row_mean(deviations.value**2)
    shift = np.sqrt(row_mean(deviations.error**2))
    moved = 3 * np.sqrt(finite(value)) * shift + shift**2
    relative = how.summing(deviations.value.shape[-1] + 8) + 4 * how.step
    return Estimate(value, moved + (finite(value) + moved) * relative + 2 * how.floor)


def variance(how: Arithmetic, x: Array) -> Reference:
    x = wide(x)
    spread = _mean_square(how, _deviations(how, x, centred=True))
    infinite = np.asarray(np.isinf(x).any(axis=-1) & ~np.isnan(x).any(axis=-1))
    value = np.where(infinite, np.inf, spread.value[:, 0])
    return Reference(value, spread.error[:, 0], finite(value), x.shape[-1], nan_ok=infinite)


def normalised(how: Arithmetic, x: Array, eps: float, centred: bool) -> tuple[Estimate, Estimate]:
    """Each row over its root mean square, and the factor that did it."""
    deviations = _deviations(how, x, centred)
    spread = _mean_square(how, deviations)
    scale = (spread.value + eps) ** -0.5
    most = finite((np.maximum(spread.value - spread.error, 0) + eps) ** -0.5)
    # Adding eps, a root (3 ULP) and a division (2.5 ULP).
    scale_error = most - finite(scale) + most * (12 * FLOAT32.u + 2 * how.step)
    size = np.abs(finite(deviations.value))
    error = deviations.error * (most + scale_error) + size * (scale_error + 2 * how.step * most) + how.floor
    return Estimate(deviations.value * scale, error), Estimate(scale, scale_error)


def _affine(how: Arithmetic, x: Array, unit: Estimate, weight: Array, bias: Array) -> Reference:
    gain, offset = np.abs(finite(weight)), np.abs(finite(bias))
    magnitude = np.abs(finite(unit.value)) * gain + offset
    roundoff = (
        unit.error * gain * (1 + 2 * how.step)
        + (np.abs(finite(unit.value)) + unit.error) * how.slack(weight)
        + how.slack(bias)
        + 2 * how.step * magnitude
        + how.floor
    )
    infinite_row = np.isinf(x).any(axis=-1, keepdims=True)
    # Where the normalised value may have either sign, so may its product with an infinite weight.
    any_sign = np.isinf(weight) & (np.abs(unit.value) <= unit.error)
    value = unit.value * weight + bias
    return Reference(value, roundoff, magnitude, x.shape[-1], infinite_row | np.isinf(weight), any_sign)


def layernorm(how: Arithmetic, x: Array, weight: Array, bias: Array, eps: float) -> Reference:
    unit, _ = normalised(how, wide(x), eps, centred=True)
    return _affine(how, wide(x), unit, wide(weight), wide(bias))


def rmsnorm(how: Arithmetic, x: Array, weight: Array, eps: float) -> Reference:
    unit, _ = normalised(how, wide(x), eps, centred=False)
    return _affine(how, wide(x), unit, wide(weight), np.zeros(len(weight)))
