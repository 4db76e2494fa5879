"""NumPy's functions that need no rule of their own, since they can be written as calls of others."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.selection import in_open_order
from basalt_cert.numerics.bounded.sums import Axes
from basalt_cert.numerics.bounded.tracked import FUNCTIONS, UFUNCS, Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, NoRule


def _norm(x: Any, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Any:
    if ord not in (None, 1, 2) or (ord and not isinstance(axis, int) and x.ndim > 1):
        raise NoRule(f"numpy.linalg.norm with ord={ord}")
    return abs(x).sum(axis, keepdims=keepdims) if ord == 1 else np.sqrt((x * x).sum(axis, keepdims=keepdims))


def _clip(a: Any, a_min: Any = None, a_max: Any = None, min: Any = None, max: Any = None) -> Any:
    for limit, pick in ((a_min, np.maximum), (min, np.maximum), (a_max, np.minimum), (max, np.minimum)):
        a = a if limit is None else pick(a, limit)
    return a


def _round(a: Any, decimals: int = 0) -> Any:
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


def _nan_to_num(x: Any, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None) -> Any:
    top = as_bounded(x).format.largest
    x = np.where(np.isnan(x), nan, x)
    return np.where(
        x == np.inf,
        top if posinf is None else posinf,
        np.where(x == -np.inf, -top if neginf is None else neginf, x),
    )


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


def _diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    edge = np.take(a, [0], axis)
    before, after = (
        [] if end is None else [end if np.ndim(end) else np.full(edge.shape, end)]
        for end in (prepend, append)
    )
    a = np.concatenate([*before, a, *after], axis)
    for _ in range(n):
        a = np.take(a, range(1, a.shape[axis]), axis) - np.take(a, range(a.shape[axis] - 1), axis)
    return a


def _average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if np.shape(weights) != np.shape(a):
        weights = np.moveaxis(np.reshape(weights, (-1, *[1] * (np.ndim(a) - 1))), 0, axis)
    return (a * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)


def _quantile(a: Any, q: float, axis: int | None = None, *, keepdims: bool = False) -> Any:
    if np.ndim(q) or isinstance(axis, tuple):
        raise NoRule("several quantiles at once, or one over several axes")
    a, axis = (a.ravel(), 0) if axis is None else (a, axis)
    place, share = divmod(float(q) * (a.shape[axis] - 1), 1)
    ordered = np.sort(a, axis)
    found = np.take(ordered, [int(place)], axis)
    if share:
        found = found + (np.take(ordered, [int(place) + 1], axis) - found) * share
    found = np.where(np.isnan(a).any(axis, keepdims=True), np.nan, found)
    return found if keepdims else found.squeeze(axis)


def _nansum(a: Any, *args: Any, **options: Any) -> Any:
    return np.sum(np.where(np.isnan(a), 0, a), *args, **options)


def _nan_extreme(pick: Any, never: float, a: Any, axis: Axes = None, *, keepdims: bool = False) -> Any:
    found = pick(np.where(np.isnan(a), never, a), axis, keepdims=keepdims)
    return np.where(np.isnan(a).all(axis, keepdims=keepdims), np.nan, found)


def _correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if len(v) > len(a):
        raise NoRule("a filter that is longer than its signal")
    reach = len(v) - 1
    ends = {"valid": (0, 0), "same": (reach - reach // 2, reach // 2), "full": (reach, reach)}[mode]
    return np.lib.stride_tricks.sliding_window_view(np.pad(a, ends), len(v)) @ v


def _searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    values = np.expand_dims(v, -1)
    return (~(values <= a if side == "left" else values < a)).sum(-1)


def _partition(sort: Callable[..., Any], a: Any, kth: Any, axis: int = -1) -> Any:
    fixed = np.unique(np.mod(kth, a.shape[axis]))
    lengths = np.diff(np.union1d(fixed, fixed + 1), prepend=0, append=a.shape[axis])
    return np.take(sort(a, axis), in_open_order(*lengths), axis)


def _kron(a: Any, b: Any) -> Any:
    if np.ndim(a) != np.ndim(b):
        raise NoRule("numpy.kron of arrays with unlike numbers of axes")
    products = np.expand_dims(a, tuple(range(1, 2 * a.ndim, 2))) * np.expand_dims(
        b, tuple(range(0, 2 * a.ndim, 2))
    )
    return products.reshape(np.multiply(a.shape, b.shape))


def _on_tracked(function: Callable[..., Any], *args: Any) -> Bounded:
    *operands, dtype = args
    return as_bounded(function(*map(Tracked, operands)).astype(dtype))


_CELLWISE: dict[str, Callable[..., Any]] = {
    "hypot": lambda a, b: np.where(np.isinf(a) | np.isinf(b), np.inf, np.sqrt(a * a + b * b)),
    "copysign": lambda a, b: np.where(np.signbit(b), -abs(a), abs(a)),
    "heaviside": lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    "float_power": np.power,
    "ldexp": lambda x, exponent: x * np.exp2(exponent),
    "vecdot": lambda a, b: np.einsum("...i,...i", a, b),
}
UFUNCS |= {name: partial(_on_tracked, function) for name, function in _CELLWISE.items()}
FUNCTIONS |= {
    "norm": _norm,
    "clip": _clip,
    **dict.fromkeys(("round", "around"), _round),
    "nan_to_num": _nan_to_num,
    "select": _select,
    "diff": _diff,
    "average": _average,
    "quantile": _quantile,
    "percentile": lambda a, q, *args, **options: _quantile(a, q / 100, *args, **options),
    "median": lambda a, *args, **options: _quantile(a, 0.5, *args, **options),
    "nansum": _nansum,
    "nanmean": lambda a, *args, **options: (
        _nansum(a, *args, **options) / np.sum(~np.isnan(a), *args, **options).astype(a.dtype)
    ),
    "nanmax": partial(_nan_extreme, np.max, -np.inf),
    "nanmin": partial(_nan_extreme, np.min, np.inf),
    "ptp": lambda a, *args, **options: np.max(a, *args, **options) - np.min(a, *args, **options),
    "correlate": _correlate,
    "convolve": lambda a, v, mode="full": _correlate(a, v[::-1], mode),
    "searchsorted": _searchsorted,
    "outer": lambda a, b: np.reshape(a, (-1, 1)) * np.reshape(b, (1, -1)),
    "inner": lambda a, b: np.tensordot(a, b, (-1, -1)),
    "trace": lambda a, *args, **options: np.diagonal(a, *args, **options).sum(-1),
    "append": lambda arr, values, axis: np.concatenate([arr, values], axis),
    "count_nonzero": lambda a, *args, **options: (a != 0).sum(*args, **options),
    "isneginf": lambda x: x == -np.inf,
    "isposinf": lambda x: x == np.inf,
    "partition": partial(_partition, np.sort),
    "argpartition": partial(_partition, np.argsort),
    "kron": _kron,
}
