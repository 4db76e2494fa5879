"""ONNX's pools, from its specification. Its evaluator pads twice under `ceil_mode`, and is slow."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from basalt_cert.numerics.formats import Array, is_real
from basalt_cert.trials.limits import NoExpectation

_DROPS_EMPTY_WINDOWS = 22  # the opset that first says so


def _pads(given: Mapping[str, Any], sizes: Array, spans: Array, strides: Array) -> tuple[Array, Array]:
    mode = given.get("auto_pad", b"NOTSET")
    if mode != b"NOTSET" and given.get("ceil_mode"):
        raise NoExpectation("runtimes differ on ceil_mode beside auto_pad")
    if mode.startswith(b"SAME"):
        total = np.maximum((-(-sizes // strides) - 1) * strides + spans - sizes, 0)
        before = (total + (mode == b"SAME_LOWER")) // 2
        return before, total - before
    before, after = np.reshape(given.get("pads", [0, 0] * len(sizes)), (2, -1))
    return before, after


def _places(x: Array, given: Mapping[str, Any]) -> Array:
    if not given.get("storage_order"):
        return np.arange(x.size).reshape(x.shape)
    return np.arange(x.size).reshape(*x.shape[:2], *x.shape[:1:-1]).transpose(0, 1, *range(x.ndim - 1, 1, -1))


def pooled(op: str, given: Mapping[str, Any], opset: int, x: Array) -> tuple[Array, ...]:
    """`given` has the attributes of an AveragePool, or of a MaxPool, whose second result is its indices."""
    sizes, axes = np.array(x.shape[2:]), tuple(range(2, x.ndim))
    strides, dilations = (np.array(given.get(name, [1] * len(sizes))) for name in ("strides", "dilations"))
    spans = (np.array(given["kernel_shape"]) - 1) * dilations + 1
    before, after = _pads(given, sizes, spans, strides)
    overhang = np.zeros_like(sizes)
    if given.get("ceil_mode"):
        overhang = (spans - sizes - before - after) % strides
        starts_outside = after + overhang >= spans
        if starts_outside.any() and opset < _DROPS_EMPTY_WINDOWS:
            raise NoExpectation("its opset leaves open whether a window may start in the padding")
        overhang[starts_outside] = 0

    def windows(cells: Array, padding: float, beyond: float) -> Array:
        cells = np.pad(cells, [(0, 0), (0, 0), *zip(before, after, strict=True)], constant_values=padding)
        cells = np.pad(cells, [(0, 0), (0, 0), *((0, each) for each in overhang)], constant_values=beyond)
        every = sliding_window_view(cells, tuple(spans), axes)
        return every[tuple(slice(None, None, step) for step in (1, 1, *strides, *dilations))]

    x, inner = np.asarray(x, np.float64 if is_real(x) else None), tuple(range(-len(sizes), 0))
    if op == "MaxPool":
        lowest = -np.inf if is_real(x) else np.iinfo(x.dtype).min
        cells, places = (
            each.reshape(*each.shape[: x.ndim], -1)
            for each in (windows(x, lowest, lowest), windows(_places(x, given), -1, -1))
        )
        largest = cells.max(-1, keepdims=True)
        first = (((cells == largest) | (cells != cells)) & (places >= 0)).argmax(-1, keepdims=True)
        return largest[..., 0], np.take_along_axis(places, first, -1)[..., 0]
    counted = windows(np.ones((1, 1, *sizes)), given.get("count_include_pad", 0), 0)
    return (windows(x, 0, 0).sum(inner) / counted.sum(inner),)
