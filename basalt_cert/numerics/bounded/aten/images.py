"""ATen's convolutions, pools and resizings, and their gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import arithmetic, selection, sums, windows
from basalt_cert.numerics.bounded.aten.calls import Call, rule
from basalt_cert.numerics.bounded.value import Bounded, constant, joined, stored, working
from basalt_cert.numerics.formats import Array


def _each(values: Sequence[int] | int, count: int) -> list[int]:
    return [int(value) for value in np.broadcast_to(values, count)]


def _sliding(size: Sequence[int], stride: Any, padding: Any, dilation: Any) -> windows.Sliding:
    return windows.Sliding(
        size, *(_each(values, len(size)) for values in (stride or size, padding, dilation))
    )


@rule("convolution")
def _convolution(
    call: Call,
    x: Bounded,
    w: Bounded,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    _: Any,
    groups: int,
) -> Bounded:
    sliding = _sliding(w.shape[2:], stride, padding, dilation)
    if transposed:
        result = windows.convolve_transposed(x, w, replace(sliding, count=x.shape[2:]), groups, call.shape)
    else:
        result = windows.convolve(x, w, sliding, groups)
    if bias is None:
        return result
    return arithmetic.add(result, bias.moved(lambda a: a.reshape(-1, *[1] * len(sliding.size))), call.dtype)


@rule("convolution_backward")
def _convolution_gradients(
    call: Call,
    dy: Bounded,
    x: Bounded,
    w: Bounded,
    _: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    *rest: Any,
) -> Any:
    sliding, groups = _sliding(w.shape[2:], stride, padding, dilation), rest[1]
    if transposed:
        sliding = replace(sliding, count=x.shape[2:])
        dx, dw = (
            windows.convolve(dy, w, sliding, groups),
            windows.filter_gradient(dy, x, sliding, groups, w.shape),
        )
    else:
        dx = windows.convolve_transposed(dy, w, sliding, groups, x.shape)
        dw = windows.filter_gradient(x, dy, sliding, groups, w.shape)
    return dx, dw, sums.reduce_sum(dy, (0, *range(2, dy.value.ndim)), False, dy.dtype)


def _pool(
    call: Call,
    given: Sequence[int],
    pooled: Sequence[int],
    size: Any,
    stride: Any,
    padding: Any,
    dilation: Any = 1,
) -> windows.Sliding:
    count = 3 if "3d" in call.op.__name__ else 2
    plain = _sliding(_each(size, count), stride, padding, dilation)
    # With ceil_mode the last window may hang over the padding.
    axes = zip(
        pooled[-count:],
        given[-count:],
        plain.size,
        plain.stride,
        plain.padding,
        plain.dilation,
        strict=True,
    )
    overhang = [
        max(0, (out - 1) * step + (k - 1) * gap + 1 - length - 2 * pad)
        for out, length, k, step, pad, gap in axes
    ]
    return windows.Sliding(plain.size, plain.stride, plain.padding, plain.dilation, overhang)


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    call: Call, x: Bounded, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, *_: Any
) -> Any:
    sliding = _pool(call, x.shape, call.shape, size, stride, padding, dilation)
    return _largest(x, len(sliding.size), lambda image, fill: windows.windows(image, sliding, fill))


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(call: Call, x: Bounded, sizes: Sequence[int]) -> Any:
    count = len(sizes)
    # For each axis, the places of each window's cells. A short window ends in -1, which reaches the fill.
    spans = (_spans(*pair) for pair in zip(x.shape[-count:], sizes, strict=True))
    places = [np.array(list(zip_longest(*each, fillvalue=-1))).T for each in spans]
    grids: list[Any] = [
        np.expand_dims(each, np.delete(range(2 * count), [n, n + count]).tolist())
        for n, each in enumerate(places)
    ]

    def cut(arrays: list[Array]) -> Array:
        padded = np.pad(
            arrays[0], [(0, 0)] * (x.value.ndim - count) + [(0, 1)] * count, constant_values=arrays[1]
        )
        return np.asarray(padded[..., *grids].reshape(*call.shape, -1))

    return _largest(
        x, count, lambda image, fill: joined(cut, [image, stored(fill, image.dtype)], image.dtype)
    )


def _largest(
    x: Bounded, axes: int, in_windows: Callable[[Bounded, float], Bounded]
) -> tuple[Bounded, Bounded]:
    """The largest cell of each window, and its place in the image, which has so many axes."""
    image, cut = x.shape[-axes:], in_windows(x, -np.inf)
    cells = in_windows(stored(np.broadcast_to(np.arange(math.prod(image)).reshape(image), x.shape)), 0)
    place = selection.position_of_extreme(cut, -1, True, True)
    index = selection.indexed(cells, lambda array, at: np.take_along_axis(array, at[0], -1)[..., 0], [place])
    return selection.extreme_along(cut, -1, True, False), index


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
@rule("adaptive_max_pool2d_backward", "adaptive_max_pool3d_backward")
def _max_pool_gradient(call: Call, dy: Bounded, x: Bounded, *args: Any) -> Bounded:
    index, count = args[-1], 3 if "3d" in call.op.__name__ else 2
    planes = np.arange(math.prod(x.shape[:-count])).reshape(*x.shape[:-count], *[1] * count)
    result = sums.scattered(dy, planes * math.prod(x.shape[-count:]) + index.value, x.shape)
    return selection.unknown_where(result, (index.errors > 0).any(tuple(range(-count, 0)), keepdims=True))


def _window_counts(
    image: Sequence[int], sliding: windows.Sliding, padded: bool = True, divisor: Any = None
) -> Bounded:
    """What an average pool divides each window by."""
    counted = np.pad(np.ones(image), [(pad, pad) for pad in sliding.padding], constant_values=padded)
    inside = replace(sliding, padding=[0] * counted.ndim)
    return constant(divisor or inside.of(counted).sum(tuple(range(-counted.ndim, 0))), working().name)


@rule("avg_pool2d", "avg_pool3d")
def _avg_pool(
    call: Call, x: Bounded, size: Any, stride: Any = (), padding: Any = 0, ceil: bool = False, *counting: Any
) -> Bounded:
    sliding = _pool(call, x.shape, call.shape, size, stride, padding)
    totals = sums.reduce_sum(windows.windows(x, sliding, 0), -1, False, working().name)
    counts = _window_counts(x.shape[-len(sliding.size) :], sliding, *counting)
    return arithmetic.divide(totals, counts, working().name)


@rule("avg_pool2d_backward", "avg_pool3d_backward")
def _avg_pool_gradient(
    call: Call, dy: Bounded, x: Bounded, size: Any, stride: Any, padding: Any, ceil: bool, *counting: Any
) -> Bounded:
    sliding = _pool(call, x.shape, dy.shape, size, stride, padding)
    counts = _window_counts(x.shape[-len(sliding.size) :], sliding, *counting)
    cells = sliding.of(np.arange(x.value.size).reshape(x.shape), x.value.size)
    cells = cells.reshape(*dy.shape, -1)
    shares = arithmetic.divide(dy, counts, dy.dtype)
    return sums.scattered(shares.moved(lambda a: np.broadcast_to(a[..., None], cells.shape)), cells, x.shape)


def _spans(length: int, size: int) -> list[range]:
    """The windows of an adaptive pool along one axis."""
    return [range(n * length // size, -(-(n + 1) * length // size)) for n in range(size)]


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def _adaptive_avg_pool(call: Call, x: Bounded, sizes: Sequence[int]) -> Bounded:
    for axis, size in enumerate(sizes, start=-len(sizes)):
        pieces = [x.moved(partial(np.take, indices=span, axis=axis)) for span in _spans(x.shape[axis], size)]
        means = [sums.mean(piece, axis, True, working().name) for piece in pieces]
        x = joined(partial(np.concatenate, axis=axis), means, working().name)
    return x


@rule("_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward")
def _adaptive_avg_pool_gradient(call: Call, dy: Bounded, x: Bounded) -> Bounded:
    for axis in range(-3 if "3d" in call.op.__name__ else -2, 0):
        spans = _spans(x.shape[axis], dy.shape[axis])
        lengths = np.array([len(span) for span in spans]).reshape(-1, *[1] * (-1 - axis))
        shares = arithmetic.divide(dy, constant(lengths, working().name), dy.dtype)
        shape = (*dy.shape[:axis], x.shape[axis], *dy.shape[axis:][1:])
        cells = np.arange(math.prod(shape)).reshape(shape).take(np.concatenate(spans), axis)
        dy = sums.scattered(
            shares.moved(partial(np.repeat, repeats=lengths.ravel(), axis=axis)), cells, shape
        )
    return dy


@rule("upsample_linear1d_backward", "upsample_bilinear2d_backward", "upsample_trilinear3d_backward")
def _interpolation_gradient(
    call: Call, dy: Bounded, _: Any, sizes: Sequence[int], align_corners: bool, *scales: float | None
) -> Bounded:
    for axis, scale in zip_longest(range(2, len(sizes)), scales):
        given, made = sizes[axis], dy.shape[axis]
        if align_corners:
            source = np.arange(made) * (given - 1) / max(made - 1, 1)
        else:
            source = np.maximum((np.arange(made) + 0.5) / (scale or made / given) - 0.5, 0)
        # The place is worked out in float32, so a little may go to the cells beside its two neighbours.
        taps, drift = np.floor(source)[:, None] + np.arange(-1, 3), 4 * working().u * (source[:, None] + 1)
        nearness = 1 - np.abs(source[:, None] - taps)
        cell, tap = np.nonzero(nearness > -drift)
        weights = Bounded(np.maximum(nearness, 0)[cell, tap], working().name, drift[cell, 0])
        shares = arithmetic.multiply(
            dy.moved(partial(np.take, indices=cell, axis=axis)),
            weights.moved(partial(np.expand_dims, axis=tuple(range(1, len(sizes) - axis)))),
            dy.dtype,
        )
        shape = (*dy.shape[:axis], given, *dy.shape[axis + 1 :])
        targets = np.clip(taps[cell, tap], 0, given - 1).astype(int)
        dy = sums.scattered(shares, np.arange(math.prod(shape)).reshape(shape).take(targets, axis), shape)
    return dy
