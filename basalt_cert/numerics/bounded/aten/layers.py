"""ATen's reductions, products and norms."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import functions, moments, selection, stable, sums, triangular
from basalt_cert.numerics.bounded.aten.calls import RULES, Call, rule
from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.tracked import Tracked
from basalt_cert.numerics.bounded.value import Bounded, along_last, error_array, stored, working
from basalt_cert.numerics.formats import Array


def _axes(x: Bounded, dim: Any) -> sums.Axes:
    """To ATen an empty list means every axis."""
    return None if dim is None or dim == [] or not x.shape else dim if isinstance(dim, int) else tuple(dim)


def _reduce(reduce: Any, call: Call, x: Bounded, dim: Any = None, keepdim: bool = False, **_: Any) -> Any:
    return reduce(x, _axes(x, dim), keepdim, call.dtype)


def _extreme(largest: bool, call: Call, x: Bounded, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Bounded):
        return selection.extreme(largest, x, dim, call.dtype)
    x = cast(x, "bool") if call.op.overloadpacket.__name__ in ("any", "all") else x
    found = selection.extreme_along(cast(x, call.dtype), _axes(x, dim), largest, keepdim)
    return (
        (found, selection.position_of_extreme(x, dim, largest, keepdim)) if len(call.tensors) > 1 else found
    )


def _position(
    largest: bool, call: Call, x: Bounded, dim: int | None = None, keepdim: bool = False
) -> Bounded:
    flat = x.moved(np.ravel) if dim is None else x
    return selection.position_of_extreme(flat, dim or 0, largest, keepdim)


def _prod(x: Bounded, axis: sums.Axes, keepdims: bool, dtype: str) -> Bounded:
    return sums.multiplied_out(
        lambda v: v.prod(axis, keepdims=keepdims), x, sums.length_along(x.shape, axis), dtype
    )


def _rowwise(rule: Any, call: Call, x: Bounded, dim: int, *_: Any) -> Bounded:
    return along_last(rule, cast(x, call.dtype), dim)


RULES |= {name: partial(_extreme, True) for name in ("max", "amax", "any")}
RULES |= {name: partial(_extreme, False) for name in ("min", "amin", "all")}
RULES |= {
    "sum": partial(_reduce, sums.reduce_sum),
    "mean": partial(_reduce, sums.mean),
    "prod": partial(_reduce, _prod),
    "logsumexp": partial(_reduce, lambda x, axis, keep, _: along_last(stable.logsumexp, x, axis, keep)),
    "argmax": partial(_position, True),
    "argmin": partial(_position, False),
    "cumsum": lambda call, x, dim, **_: sums.cumsum(x, dim, call.dtype),
    "cumprod": lambda call, x, dim, **_: sums.multiplied_out(
        lambda v: v.cumprod(dim), x, x.shape[dim], call.dtype
    ),
    "logcumsumexp": partial(_rowwise, stable.logcumsumexp),
    **dict.fromkeys(("_softmax", "_safe_softmax"), partial(_rowwise, stable.softmax)),
    "_log_softmax": partial(_rowwise, stable.log_softmax),
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "_int_mm"), lambda call, a, b: sums.matmul(a, b, call.dtype)),
}


@rule("addmm", "baddbmm", "addmv")
def _addmm(call: Call, bias: Bounded, a: Bounded, b: Bounded, beta: float = 1, alpha: float = 1) -> Any:
    product, alpha, beta = Tracked(sums.matmul(a, b, call.dtype)), call.number(alpha), call.number(beta)
    product = product if alpha == 1 else product * alpha
    return (product + (Tracked(bias) if beta == 1 else Tracked(bias) * beta) if beta else product).bounded


@rule("linalg_solve_triangular")
def _solve_triangular(
    call: Call, a: Bounded, b: Bounded, upper: bool, left: bool = True, unitriangular: bool = False
) -> Bounded:
    def as_lower(array: Array) -> Array:
        """As for a lower triangle on the left. It is its own inverse."""
        return np.flip(array if left else array.mT, (-2, -1) if upper == left else ())

    return triangular.solved(a.moved(as_lower), b.moved(as_lower), unitriangular).moved(as_lower)


@rule("sort")
def _sort(
    call: Call, x: Bounded, dim: int = -1, descending: bool = False, **_: Any
) -> tuple[Bounded, Bounded]:
    return selection.sorted_values(x, dim, descending), selection.order(x, dim, descending)


@rule("topk")
def _topk(call: Call, x: Bounded, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    places = np.arange(k) if sorted else selection.in_open_order(k)
    return [part.moved(lambda array: np.take(array, places, dim)) for part in _sort(call, x, dim, largest)]


@rule("cummax", "cummin")
def _running_extreme(call: Call, x: Bounded, dim: int) -> Any:
    pick = np.maximum if "max" in call.op.__name__ else np.minimum
    values = selection.ranked("cummax", lambda v: pick.accumulate(v, dim), x, x.shape[dim])
    # Of cells that may tie, any may be named. The latest that may is the furthest from the earliest.
    places = np.indices(x.shape)[dim] if x.shape else np.array(0)
    may_lead = ~(np.abs(x.value * 1.0 - values.value) > error_array(x) + error_array(values))
    latest = np.maximum.accumulate(np.where(may_lead, places, 0), dim)
    rises = np.abs(np.diff(values.value * 1.0, axis=dim, prepend=np.inf)) > 2 * error_array(values)
    earliest = np.maximum.accumulate(np.where(rises, places, 0), dim)
    return values, Bounded(latest, "int64", (latest - earliest) * 1.0, stored=True)


@rule("var", "std", "var_mean", "std_mean")
def _spread(call: Call, x: Bounded, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    name, axes = call.op.overloadpacket.__name__, _axes(x, dim)
    spread = along_last(
        partial(moments.variance, correction=1 if correction is None else correction), x, axes, keepdim
    )
    spread = functions.apply("sqrt", spread, call.dtype) if "std" in name else spread
    return (spread, sums.mean(x, axes, keepdim, call.dtype)) if "mean" in name else spread


@rule("linalg_vector_norm")
def _vector_norm(
    call: Call, x: Bounded, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    size, axes = Tracked(cast(selection.absolute(x), working().name)), _axes(x, dim)
    if ord == 0:
        return sums.reduce_sum(cast(cast(x, "bool"), working().name), axes, keepdim, working().name)
    if math.isinf(ord):
        return selection.extreme_along(size.bounded, axes, ord > 0, keepdim)
    return ((size**ord).sum(axes, keepdims=keepdim) ** (1 / ord)).bounded


@rule("_softmax_backward_data")
def _softmax_gradient(call: Call, dy: Bounded, p: Bounded, dim: int, _: Any) -> Bounded:
    def last(array: Array) -> Array:
        return np.swapaxes(array, dim, -1)

    return stable.softmax_gradient(p.moved(last), dy.moved(last)).moved(last)


def _normalised(
    call: Call, rows: Bounded, weight: Bounded | None, bias: Bounded | None, eps: float, centred: bool = True
) -> list[Bounded]:
    """The result, the means and the scales, from rows against which the weight and bias broadcast."""
    weight, bias = weight or stored(1, rows.dtype), bias or stored(0, rows.dtype)
    result = moments.norm(rows, weight, bias, eps, centred)
    saved = [sums.mean(cast(rows, working().name), -1, True, working().name)] * centred
    parts = [result, *saved, moments.inverse_deviation(rows, eps, centred)]
    return [
        part.moved(lambda array, shape=tensor.shape: array.reshape(shape))  # type: ignore[misc]
        for part, tensor in zip(parts, call.tensors, strict=False)
    ]


def _flat(x: Bounded | None) -> Bounded | None:
    return x and x.moved(np.ravel)


@rule("native_layer_norm")
def _layer_norm(call: Call, x: Bounded, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    return _normalised(
        call, x.moved(lambda a: a.reshape(-1, math.prod(shape))), _flat(weight), _flat(bias), eps
    )


@rule("_fused_rms_norm")
def _rms_norm(call: Call, x: Bounded, shape: Sequence[int], weight: Any, eps: float | None) -> Any:
    rows = x.moved(lambda array: array.reshape(-1, math.prod(shape)))
    return _normalised(call, rows, _flat(weight), None, 2.0**-23 if eps is None else eps, centred=False)


@rule("native_group_norm")
def _group_norm(
    call: Call,
    x: Bounded,
    weight: Any,
    bias: Any,
    batch: int,
    channels: int,
    cells: int,
    groups: int,
    eps: float,
) -> Any:
    weight, bias = (
        each and each.moved(lambda a: np.repeat(a, cells).reshape(groups, -1)) for each in (weight, bias)
    )
    return _normalised(call, x.moved(lambda array: array.reshape(batch, groups, -1)), weight, bias, eps)


@rule("native_batch_norm")
def _batch_norm(
    call: Call,
    x: Bounded,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    _: float,
    eps: float,
) -> Any:
    def column(each: Bounded | None, ndim: int) -> Any:
        return each and each.moved(lambda array: array.reshape(-1, *[1] * (ndim - 1)))

    if not training:
        centre, spread, gain, shift = (
            Tracked(cast(column(each or stored(fill, x.dtype), x.value.ndim - 1), x.dtype))
            for each, fill in ((mean, 0), (variance, 1), (weight, 1), (bias, 0))
        )
        result = ((Tracked(x) - centre) * (spread + eps) ** -0.5 * gain + shift).bounded
        return result, result, result  # The other two are empty.
    rows = x.moved(lambda array: array.swapaxes(0, 1).reshape(array.shape[1], -1))
    result, *saved = _normalised(call, rows, column(weight, 2), column(bias, 2), eps)
    return result.moved(lambda a: a.reshape(a.shape[1], len(a), *a.shape[2:]).swapaxes(0, 1)), *saved
