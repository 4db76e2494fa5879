"""Convolution with all its parameters, pooling and the group norm, on [B, C, H, W]."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.tracked import Tracked
from basalt_cert.numerics.bounded.value import stored
from basalt_cert.numerics.bounded.windows import Sliding
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.numerics.primitives import (
    convolve,
    convolve_transposed,
    filter_gradient,
    flat_windows,
    norm,
    norm_gradients,
    scattered,
)
from basalt_cert.ops.axes import Allowed, Sizes
from basalt_cert.ops.drafts import Draft
from basalt_cert.ops.expected import Expected, expected_of
from basalt_cert.ops.model import Variant
from basalt_cert.ops.shipped.define import Define, gradient_of, shipped, size_of

_IMAGE = "[B, C, H, W]"
_SIDES = {"H": (3, 7, 14, 32), "W": (3, 8, 14, 33, 56)}


def _sliding(size: tuple[int, ...], stride: int, padding: int, dilation: int = 1) -> Sliding:
    return Sliding(size, (stride,) * 2, (padding,) * 2, (dilation,) * 2)


def _positions(sizes: Sizes, given: Variant, size: tuple[int, ...]) -> list[int]:
    spans = ((each - 1) * given.get("dilation", 1) + 1 for each in size)
    return [
        (sizes[axis] + 2 * given["padding"] - span) // given["stride"] + 1
        for axis, span in zip("HW", spans, strict=True)
    ]


def _filters_that_fit(sizes: dict[str, int]) -> dict[str, int]:
    filters = {side: min(sizes[side], sizes[side.upper()]) for side in "hw"}
    return sizes | filters | {"O": sizes["O"] + -sizes["O"] % sizes["groups"]}


@shipped(
    {
        "x": _IMAGE,
        "w": "[O, C/groups, h, w]",
        "bias": "[O]",
        "stride": [1, 2],
        "padding": [1, 0, 2],
        "dilation": [1, 2],
        "groups": size_of("groups"),
    },
    {"B": 2, "C": 4, "H": 3, "W": 4, "O": 4, "groups": 1, "h": 2, "w": 2},
    long_axis="C",
    rows="B",
    width="O",
    traits="reduces sums accumulates",
    largest="B C*h*w+O H-h+5 W-w+5",
    batch="B",
    fitted=_filters_that_fit,
    suits=lambda sizes, given: min(_positions(sizes, given, (sizes["h"], sizes["w"]))) > 0,
    paths=({"groups": 4},),  # depthwise
    real_sizes={
        **{"B": (1, 2), "C": (1, 3, 16, 64), "O": (1, 8, 64), "groups": (1, 2, 32)},
        **_SIDES,
        **dict.fromkeys("hw", (1, 3, 7)),
    },
)
def conv(x: Any, w: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    return convolve(x, w, _sliding(w.shape[2:], stride, padding, dilation), groups) + bias[:, None, None]


@gradient_of(conv, lambda d: (d.sizes["B"], d.sizes["O"], *_positions(d.sizes, d.variant, d.shape("w")[2:])))
def conv_backward(
    x: Any, w: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int, dy: Any
) -> Any:
    sliding = _sliding(w.shape[2:], stride, padding, dilation)
    dx = convolve_transposed(dy, w, sliding, groups, x.shape)
    return dx, filter_gradient(x, dy, sliding, groups, w.shape), dy.sum(axis=(0, 2, 3))


def _pool(**more: Any) -> Define:
    return shipped(
        {"x": _IMAGE, "size": [3, 2], "stride": [2, 1], "padding": [1, 0]},
        {"B": 2, "C": 2, "H": 4, "W": 8},
        long_axis="W",
        rows="C",
        width="H",
        largest="B C H+2 W+2 9",
        batch="C",
        homogeneous={"x": 1},
        allowed=dict.fromkeys("HW", Allowed(min=3)),
        real_sizes={"B": (1, 2), "C": (1, 3, 16, 65), **_SIDES},
        **more,
    )


def _pooled_shape(draft: Draft) -> tuple[int, ...]:
    return *draft.shape("x")[:2], *_positions(draft.sizes, draft.variant, (draft.variant["size"],) * 2)


def _sent_back(terms: Any, shape: tuple[int, ...], sliding: Sliding) -> Any:
    """Adds each window's terms into its cells."""
    size = math.prod(shape)
    cells = flat_windows(np.arange(size).reshape(shape), sliding, size)
    return scattered(np.broadcast_to(terms, cells.shape), cells, shape)


@_pool()
def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return flat_windows(x, _sliding((size, size), stride, padding), -np.inf).max(axis=-1)


def _expect_max_pool_gradient(x: Array, size: int, stride: int, padding: int, dy: Array) -> Expected:
    """Any of a window's tied maxima may get its gradient."""
    sliding = _sliding((size, size), stride, padding)
    windows = flat_windows(wide(x), sliding, -np.inf)
    is_top = windows == windows.max(axis=-1, keepdims=True)
    tied = _sent_back(1.0 * (is_top & (is_top.sum(axis=-1, keepdims=True) > 1)), x.shape, sliding)
    gradient = max_pool_backward.reference(wide(x), size, stride, padding, Tracked(stored(dy)))
    return replace(expected_of(gradient.bounded), unjudged=tied > 0)


@gradient_of(max_pool, _pooled_shape, expect=_expect_max_pool_gradient)
def max_pool_backward(x: Any, size: int, stride: int, padding: int, dy: Any) -> Any:
    sliding = _sliding((size, size), stride, padding)
    is_first_top = flat_windows(x, sliding, -np.inf).argmax(axis=-1, keepdims=True) == np.arange(size * size)
    return _sent_back(np.where(is_first_top, dy[..., None], 0), x.shape, sliding)


@_pool()
def avg_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return flat_windows(x, _sliding((size, size), stride, padding), 0).mean(axis=-1)


@gradient_of(avg_pool, _pooled_shape)
def avg_pool_backward(x: Any, size: int, stride: int, padding: int, dy: Any) -> Any:
    return _sent_back(dy[..., None] / size**2, x.shape, _sliding((size, size), stride, padding))


def _by_groups(x: Any, groups: int) -> Any:
    return x.reshape(len(x) * groups, -1)


def _for_each_cell(channels: Any, like: Any, groups: int) -> Any:
    return _by_groups(np.broadcast_to(channels[:, None, None], like.shape), groups)


@shipped(
    {"x": _IMAGE, "groups": size_of("groups"), "weight": "[C]", "bias": "[C]", "eps": [1e-5, 1e-3]},
    {"B": 2, "C": 4, "H": 2, "W": 4, "groups": 2},
    long_axis="W",
    rows="B",
    width="H",
    traits="reduces sums fuses",
    summed="W",
    batch="B",
    fitted=lambda sizes: sizes | {"C": sizes["C"] + -sizes["C"] % sizes["groups"]},
    real_sizes={"B": (1, 2), "C": (2, 32, 96, 320), "groups": (1, 8, 32), **_SIDES},
)
def groupnorm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    weights, biases = (_for_each_cell(each, x, groups) for each in (weight, bias))
    return norm(_by_groups(x, groups), weights, biases, eps, True).reshape(x.shape)


@gradient_of(groupnorm, _IMAGE)
def groupnorm_backward(x: Any, groups: int, weight: Any, bias: Any, eps: float, dy: Any) -> Any:
    rows = _by_groups(x, groups)
    dx = norm_gradients(rows, _for_each_cell(weight, x, groups), eps, _by_groups(dy, groups), True)[0]
    # Row by row, the gradient in the weight is that of a matrix with one row, which is summed over nothing.
    terms = norm_gradients(rows[None], np.ones_like(rows), eps, _by_groups(dy, groups)[None], True)[1]
    return dx.reshape(x.shape), terms.reshape(x.shape).sum(axis=(0, 2, 3)), dy.sum(axis=(0, 2, 3))
