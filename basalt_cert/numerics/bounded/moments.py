"""Rules for variance and the norms, along the last axis. They admit two passes and Welford's update."""

from dataclasses import dataclass

import numpy as np

from basalt_cert.numerics.bounded.stable import row_any, row_operand
from basalt_cert.numerics.bounded.value import Bounded, computed, either, error_array, trace, working
from basalt_cert.numerics.formats import Array, finite


@dataclass(frozen=True)
class _Estimate:
    value: Array
    error: Array


def _row_mean(x: Array) -> Array:
    return np.asarray(x.sum(axis=-1, keepdims=True) / x.shape[-1])


def _deviations(x: Bounded, error: Array, centred: bool) -> _Estimate:
    if not centred:
        return _Estimate(x.value, error)
    mean_error = trace().how.summing(x.shape[-1] + 4) * _row_mean(x.size) + _row_mean(error)
    # x * r - mean * r, a common way to normalise, rounds at the size of x and not of the deviation.
    return _Estimate(x.value - _row_mean(x.value), mean_error + error + 4 * working().u * x.size)


def _mean_square(deviations: _Estimate) -> _Estimate:
    """Sound for the stable algorithms, and far too tight for E[x^2] - E[x]^2."""
    how, value = trace().how, _row_mean(deviations.value**2)
    shift = np.sqrt(_row_mean(deviations.error**2))
    moved = 3 * np.sqrt(finite(value)) * shift + shift**2
    relative = how.summing(deviations.value.shape[-1] + 8) + 4 * how.step
    error = moved + (finite(value) + moved) * relative + 2 * how.floor
    # Squared deviations that overflow float32 are not judged.
    overflows = finite(value) * deviations.value.shape[-1] > working().largest
    return _Estimate(value, np.where(overflows, np.inf, error))


def variance(x: Bounded, correction: float = 0) -> Bounded:
    """The last axis is kept, with one cell."""
    error, unknown, nan_ok = row_operand(x)
    spread, count = _mean_square(_deviations(x, error, centred=True)), x.shape[-1]
    infinite = row_any(np.isinf(x.value)) & ~row_any(np.isnan(x.value))
    if count <= correction:  # 0 / 0, on which libraries differ
        return computed("variance", spread.value * np.nan, x.dtype, np.inf)
    factor = count / (count - correction)
    value = np.where(infinite, np.inf, spread.value * factor)
    error = (spread.error + trace().how.declared_error("reciprocal") * finite(spread.value)) * factor
    return computed("variance", value, x.dtype, error + unknown, either(nan_ok, infinite))


def _normalised(x: Bounded, error: Array, eps: float, centred: bool) -> tuple[_Estimate, _Estimate]:
    """Each row over its root mean square, and the factor that did it."""
    how, deviations = trace().how, _deviations(x, error, centred)
    spread = _mean_square(deviations)
    scale = (spread.value + eps) ** -0.5
    most = (np.maximum(spread.value - spread.error, 0) + eps) ** -0.5
    most = np.where(np.isinf(spread.error), np.inf, np.where(np.isnan(most), 0.0, most))
    # Adding eps, a root (3 ULP) and a division (2.5 ULP).
    declared = how.declared_error("sqrt", "rsqrt") + how.declared_error("reciprocal")
    scale_error = most - finite(scale) + most * (12 * working().u + 2 * how.step + declared)
    size = np.abs(finite(deviations.value))
    error = deviations.error * (most + scale_error) + size * (scale_error + 2 * how.step * most) + how.floor
    return _Estimate(deviations.value * scale, error), _Estimate(scale, scale_error)


def norm(x: Bounded, weight: Bounded, bias: Bounded, eps: float, centred: bool) -> Bounded:
    """Layer norm if `centred`, and otherwise RMS norm. `weight` and `bias` broadcast against `x`."""
    how, (error, unknown, nan_ok) = trace().how, row_operand(x)
    unit, _ = _normalised(x, error, eps, centred)
    size = np.abs(finite(unit.value))
    magnitude = size * weight.size + bias.size
    roundoff = unit.error * weight.size * (1 + 2 * how.step) + (size + unit.error) * error_array(weight)
    roundoff += error_array(bias) + 2 * how.step * magnitude + how.floor
    if not (x.is_finite and weight.is_finite):
        # Where the normalised value may have either sign, so may its product with an infinite weight.
        unknown = np.where(np.isinf(weight.value) & (np.abs(unit.value) <= unit.error), np.inf, unknown)
        nan_ok = either(nan_ok, row_any(np.isinf(x.value)) | np.isinf(weight.value))
    value = unit.value * weight.value + bias.value
    nan_ok = either(nan_ok, weight.nan_ok, bias.nan_ok)
    return computed("norm", value, x.dtype, roundoff + unknown, nan_ok, magnitude=magnitude)


def inverse_deviation(x: Bounded, eps: float, centred: bool) -> Bounded:
    """The factor by which a norm scales each row, which a framework saves for the backward pass."""
    error, unknown, nan_ok = row_operand(x)
    scale = _normalised(x, error, eps, centred)[1]
    nan_ok = either(nan_ok, row_any(np.isinf(x.value)))
    return computed("norm", scale.value, x.dtype, scale.error + unknown, nan_ok)


def norm_gradients(
    x: Bounded, weight: Bounded, eps: float, dy: Bounded, centred: bool
) -> tuple[Bounded, Bounded]:
    """In a matrix `x` and in the weight. They hold for the closed forms and for automatic differentiation."""
    how, (error, unknown, nan_ok) = trace().how, row_operand(x)
    unit, scale = _normalised(x, error, eps, centred)
    size, g, rows = np.abs(unit.value), dy.value * weight.value, len(x.value)
    g_error = error_array(dy) * weight.size + dy.size * error_array(weight)
    # The mean may be saved for the backward pass in the dtype.
    unit_error = unit.error + centred * how.step * np.abs(_row_mean(x.value)) * scale.value
    along = _row_mean(np.abs(g) * size)
    along_error = _row_mean(np.abs(g) * unit_error + g_error * size)
    magnitude = np.abs(g) + centred * (_row_mean(np.abs(g)) + along) + size * along
    relative = how.summing(2 * x.shape[-1] + 16) + 8 * how.step
    error = relative * magnitude + unit_error * (along + along_error) + (size + centred) * along_error
    error += g_error + centred * _row_mean(g_error)
    dx = scale.value * (g - centred * _row_mean(g) - unit.value * _row_mean(g * unit.value))
    dx_error = (scale.value + scale.error) * error + 3 * scale.error * magnitude + 4 * how.floor + unknown

    trace().reductions.append(("sum", rows))
    dweight, terms = (dy.value * unit.value).sum(axis=0), (dy.size * (size + unit_error)).sum(axis=0)
    dweight_error = (dy.size * unit_error + error_array(dy) * size + unknown).sum(axis=0) + rows * how.floor
    dweight_error += (how.summing(rows + 4) + 3 * how.step) * terms
    return (
        computed("norm_gradient", dx, x.dtype, dx_error, nan_ok, magnitude=finite(scale.value * magnitude)),
        computed("norm_gradient", dweight, weight.dtype, dweight_error, magnitude=finite(terms), terms=rows),
    )
