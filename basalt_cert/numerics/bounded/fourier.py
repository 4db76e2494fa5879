"""The rule for Fourier transforms. A complex array has its two parts along a last axis."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from basalt_cert.numerics.bounded.value import Bounded, computed, either, error_array, trace
from basalt_cert.numerics.formats import Array, finite

_ROUNDINGS_PER_STAGE = 16  # a complex product and a sum, in each of the three passes of Bluestein's method


def transformed(
    transform: Callable[[Array], Array], x: Bounded, axes: Sequence[int], length: int, gain: float
) -> Bounded:
    """`transform` takes complex numbers, and multiplies none by more than `gain`. `x` may have one part.

    An FFT mixes all cells of a signal, so each result may err by a share of the whole signal's size. The
    share covers a plain sum of `length` terms too.
    """
    how, stages = trace().how, math.ceil(math.log2(length + 1))
    trace().reductions.append(("sum", length))
    signal = (finite(x.value) * [1, 1j][: x.shape[-1]]).sum(-1)
    spectrum = transform(signal)
    value = np.stack([spectrum.real, spectrum.imag][: 1 + np.iscomplexobj(spectrum)], -1)

    def whole(cells: Array) -> Array:
        return np.asarray(cells.sum((*axes, -1), keepdims=True))

    moved = whole(error_array(x))
    size = whole(x.extent) + moved
    relative = how.summing(length + _ROUNDINGS_PER_STAGE * stages) + 2 * stages * how.step
    error = gain * (moved + relative * size) + length * how.floor * (size > 0)
    # Where a NaN, an Inf or an overflow goes depends on the algorithm.
    spoiled = (whole(either(~np.isfinite(x.value), x.nan_ok)) > 0) | (size > x.format.largest)
    return computed("fourier", value, x.dtype, np.where(spoiled, np.inf, error))
