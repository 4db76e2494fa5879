"""Functions that NumPy lacks, for references. They work on plain arrays and on error-carrying ones alike.

On plain float32 arrays each is a stable implementation, and so is part of Good. All work along the last axis.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import functions, moments, stable, sums, windows
from basalt_cert.numerics.bounded.tracked import Tracked, tracked
from basalt_cert.numerics.bounded.value import Bounded, stored
from basalt_cert.numerics.spread.arrays import Replayed, compound

Function = Callable[..., Any]
_TOO_LONG_FOR_A_LOOP = 1 << 26  # multiplications


def bounded_by(rule: Function, cancels: bool = False) -> Callable[[Function], Function]:
    """Make a function of plain arrays a primitive: on error-carrying ones, `rule` takes its place.

    A replay takes its steps as they stand, unless it `cancels` in the formula that kernels usually have.
    """

    def primitive(plain: Function) -> Function:
        @wraps(plain)
        def dispatch(*args: Any) -> Any:
            if cancels and isinstance(args[0], Replayed):
                return compound(plain, args[0])
            if not isinstance(args[0], Tracked):
                return plain(*args)
            return tracked(rule(*(arg.bounded if isinstance(arg, Tracked) else arg for arg in args)))

        return dispatch

    return primitive


@bounded_by(lambda a, b: sums.matmul(a, b, a.dtype))
def dot(a: Any, b: Any) -> Any:
    """`a @ b` by NumPy's own loop, so that Good does not rest on a BLAS that is under test."""
    if isinstance(a, Replayed):
        return a @ b
    if a.size * b.shape[-1] > _TOO_LONG_FOR_A_LOOP:
        return sums.product(a, b)
    return np.einsum("...ik,...kj->...ij", a, b)


@bounded_by(lambda x: functions.apply("sigmoid", x, x.dtype))
def sigmoid(x: Any) -> Any:
    small = np.exp(-np.abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


@bounded_by(lambda x: functions.apply("rsqrt", x, x.dtype))
def rsqrt(x: Any) -> Any:
    return 1 / np.sqrt(x)


@bounded_by(stable.gelu, cancels=True)
def gelu(x: Any) -> Any:
    return x * functions.erfc(x * x.dtype.type(-(0.5**0.5))).astype(x.dtype) / 2


@bounded_by(stable.gelu_tanh, cancels=True)
def gelu_tanh(x: Any) -> Any:
    return x * sigmoid((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


@bounded_by(stable.softmax)
def softmax(x: Any) -> Any:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


@bounded_by(stable.log_softmax)
def log_softmax(x: Any) -> Any:
    gaps = x - x.max(axis=-1, keepdims=True)
    return gaps - np.log(np.exp(gaps).sum(axis=-1, keepdims=True))


@bounded_by(lambda x: stable.logsumexp(x).moved(lambda column: column[..., 0]))
def logsumexp(x: Any) -> Any:
    peak = x.max(axis=-1)
    return peak + np.log(np.exp(x - peak[..., None]).sum(axis=-1))


@bounded_by(stable.softmax_gradient)
def softmax_gradient(p: Any, dy: Any) -> Any:
    return p * (dy - (p * dy).sum(axis=-1, keepdims=True))


def _norm(x: Bounded, weight: Bounded, bias: Bounded | None, eps: float, centred: bool) -> Bounded:
    return moments.norm(x, weight, bias or stored(0.0, x.dtype), eps, centred)


def _unit(x: Any, eps: float, centred: bool) -> tuple[Any, Any]:
    deviations = x - x.mean(axis=-1, keepdims=True) if centred else x
    scale = 1 / np.sqrt((deviations * deviations).mean(axis=-1, keepdims=True) + eps)
    return deviations * scale, scale


@bounded_by(_norm)
def norm(x: Any, weight: Any, bias: Any, eps: float, centred: bool) -> Any:
    """Layer norm if `centred`, and otherwise RMS norm. `bias` may be None."""
    scaled = _unit(x, eps, centred)[0] * weight
    return scaled if bias is None else scaled + bias


@bounded_by(moments.norm_gradients)
def norm_gradients(x: Any, weight: Any, eps: float, dy: Any, centred: bool) -> Any:
    (unit, scale), g = _unit(x, eps, centred), dy * weight
    dx = scale * (g - unit * (g * unit).mean(axis=-1, keepdims=True))
    return dx - dx.mean(axis=-1, keepdims=True) if centred else dx, (dy * unit).sum(axis=0)


@bounded_by(windows.convolve)
def convolve(x: Any, w: Any, sliding: windows.Sliding, groups: int) -> Any:
    columns, positions = windows.columns(x, sliding, groups)
    return dot(w.reshape(groups, len(w) // groups, -1), columns).reshape(len(x), len(w), *positions)


@bounded_by(windows.convolve_transposed)
def convolve_transposed(x: Any, w: Any, sliding: windows.Sliding, groups: int, shape: tuple[int, ...]) -> Any:
    filters = w.reshape(groups, len(w) // groups, -1).mT
    terms = dot(filters, x.reshape(len(x), groups, x.shape[1] // groups, -1))
    size = math.prod(shape)
    cells = windows.columns(np.arange(size).reshape(shape), sliding, groups, fill=size)[0]
    return scattered(terms, cells, shape)


@bounded_by(windows.filter_gradient)
def filter_gradient(x: Any, dy: Any, sliding: windows.Sliding, groups: int, shape: tuple[int, ...]) -> Any:
    grouped = dy.reshape(len(dy), groups, dy.shape[1] // groups, -1)
    return dot(grouped, windows.columns(x, sliding, groups)[0].mT).sum(axis=0).reshape(shape)


@bounded_by(sums.scattered)
def scattered(x: Any, cells: Any, shape: tuple[int, ...]) -> Any:
    size = math.prod(shape)
    return np.bincount(cells.ravel(), x.ravel(), size)[:size].reshape(shape).astype(x.dtype)


@bounded_by(windows.windows)
def flat_windows(x: Any, sliding: windows.Sliding, fill: float) -> Any:
    views = sliding.of(x, fill)
    return views.reshape(*views.shape[: -len(sliding.size)], -1)
