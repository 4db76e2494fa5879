"""Rules for convolution and pooling, in any number of dimensions: sliding windows, and then a sum."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from basalt_cert.numerics.bounded.selection import unknown_where
from basalt_cert.numerics.bounded.sums import matmul, scattered
from basalt_cert.numerics.bounded.value import Bounded, joined, stored
from basalt_cert.numerics.formats import Array


@dataclass(frozen=True)
class Sliding:
    """How a window moves over the last axes of an array, with one entry for each of those axes."""

    size: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    overhang: Sequence[int] = ()  # more padding, at the far end only
    count: Sequence[int] = ()  # of the positions, where there is room for more than are used

    def of(self, x: Array, fill: float = 0) -> Array:
        """[..., *positions, *window]"""
        count = len(self.size)
        after = self.overhang or [0] * count
        if any(self.padding) or any(after):
            around = [(pad, pad + more) for pad, more in zip(self.padding, after, strict=True)]
            x = np.pad(x, [(0, 0)] * (x.ndim - count) + around, constant_values=fill)
        spans = [(size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation, strict=True)]
        views = sliding_window_view(x, spans, axis=tuple(range(-count, 0)))
        ends = [used * step for used, step in zip(self.count, self.stride, strict=False)]
        steps: list[Any] = [
            slice(None, end, step) for end, step in zip_longest(ends, (*self.stride, *self.dilation))
        ]
        return views[..., *steps]


def windows(x: Bounded, sliding: Sliding, fill: float) -> Bounded:
    """[..., *positions, window], with each window flat."""

    def cut(arrays: list[Array]) -> Array:
        views = sliding.of(arrays[0], arrays[1].item())
        return views.reshape(*views.shape[: -len(sliding.size)], -1)

    return joined(cut, [x, stored(fill, x.dtype)], x.dtype)


def columns(x: Array, sliding: Sliding, groups: int, fill: float = 0) -> tuple[Array, tuple[int, ...]]:
    """[B, C, ...] as [B, groups, terms, positions], and the shape of the positions."""
    count, views = len(sliding.size), sliding.of(x, fill)
    positions = views.shape[2 : 2 + count]
    views = np.moveaxis(views, range(2, 2 + count), range(-count, 0))
    return views.reshape(len(x), groups, -1, math.prod(positions)), positions


def convolve(x: Bounded, w: Bounded, sliding: Sliding, groups: int) -> Bounded:
    """[B, C, ...] correlated with [O, C / groups, ...]."""
    positions = sliding.of(x.value[:1, :1]).shape[2 : x.value.ndim]
    filters = w.moved(lambda array: array.reshape(groups, len(array) // groups, -1))
    flat = matmul(filters, x.moved(lambda array: columns(array, sliding, groups)[0]), x.dtype)
    result = flat.moved(lambda array: array.reshape(len(array), -1, *positions))
    if w.is_finite or not any(sliding.padding):
        return result
    # A kernel may skip the padding or multiply by its zeros, which differs for a weight that is not finite.
    overhangs = columns(np.zeros((1, 1, *x.shape[2:])), sliding, 1, fill=1)[0].any(2).reshape(positions)
    special = np.any(~np.isfinite(w.value), tuple(range(1, w.value.ndim)), keepdims=True)
    return unknown_where(result, np.squeeze(special, 1) & overhangs)


def convolve_transposed(
    x: Bounded, w: Bounded, sliding: Sliding, groups: int, shape: Sequence[int]
) -> Bounded:
    """The gradient of `convolve` in its image, which has `shape`. `x` stands for the result's gradient."""
    filters = w.moved(lambda array: array.reshape(groups, len(array) // groups, -1).swapaxes(1, 2))
    terms = matmul(filters, x.moved(lambda a: a.reshape(len(a), groups, a.shape[1] // groups, -1)), x.dtype)
    size = math.prod(shape)
    cells = columns(np.arange(size).reshape(shape), sliding, groups, fill=size)[0]
    return scattered(terms, cells, tuple(shape))


def filter_gradient(x: Bounded, dy: Bounded, sliding: Sliding, groups: int, shape: Sequence[int]) -> Bounded:
    """The gradient of `convolve` in its filter, which has `shape`."""

    def by_group(array: Array) -> Array:
        """[B, groups, rows, positions] as [groups, rows, B * positions]."""
        return np.moveaxis(array, 0, 2).reshape(*array.shape[1:3], -1)

    left = dy.moved(lambda a: by_group(a.reshape(len(a), groups, a.shape[1] // groups, -1)))
    right = x.moved(lambda array: by_group(columns(array, sliding, groups)[0]).swapaxes(1, 2))
    return matmul(left, right, x.dtype).moved(lambda array: array.reshape(shape))
