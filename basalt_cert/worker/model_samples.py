"""Cuts a large op call down to a sample that is a valid call by itself. All tensors here are NumPy arrays."""

import math
from typing import Any

import numpy as np
import torch

from basalt_cert.numerics.draws import Draws
from basalt_cert.numerics.formats import DTYPES, Array, name_of
from basalt_cert.numerics.freivalds.check import check_matmul

WHOLE_UP_TO, MOST_ELEMENTS = 1 << 18, 1 << 24
_ROWS, _COLUMNS, _FILTERS = 32, 96, 16
Sample = tuple[list[Any], list[Any]]  # the arguments and the results

_ALONG_ROWS = ("_softmax", "_safe_softmax", "_log_softmax", "native_layer_norm", "_fused_rms_norm")
_IMAGES = ("max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "upsample_nearest2d")


def sampled(op: Any, args: list[Any], results: list[Any]) -> Sample:
    """`results` itself comes back if the call is small, or cannot be cut."""
    arrays, name = (
        [each for each in (*args, *results) if isinstance(each, np.ndarray)],
        op.overloadpacket.__name__,
    )
    if name == "_grouped_mm" and (args[0].ndim, args[1].ndim) == (2, 3):
        return _experts(args, results[0])
    if max((each.size for each in arrays), default=0) <= WHOLE_UP_TO or not results or results[0] is None:
        return args, results
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return _product(args, results[0])
    if name == "embedding":
        return _embedding(args, results[0])
    if name == "convolution":
        return _convolution(args, results)
    if torch.Tag.pointwise in op.tags or name in ("_to_copy", "copy_", "clone"):
        return _cells(args, results)
    last, first = ([-1], [arrays[0].ndim - 1]), arrays[0]
    if name in _ALONG_ROWS and (args[1] in (-1, first.ndim - 1) or args[1] == [first.shape[-1]]):
        return _leading(args, results, first.ndim - 1)
    if name in ("mean", "sum", "amax") and args[1:2] and args[1] in last and results[0].ndim == first.ndim:
        return _leading(args, results, first.ndim - 1)
    if name in _IMAGES:
        return _leading(args, results, first.ndim - 2)
    if name == "native_batch_norm" and not args[5]:
        return _leading(args, results[:1], 1)
    if "scaled_dot_product" in name:
        return _heads(args, results)
    return args, results


def _picks(size: int, count: int, also: Any = ()) -> Array:
    """The first and the last, some in between, and those that are under suspicion."""
    between = Draws(f"{size}").integers((max(count - 2, 0),), 0, size)
    return (
        np.arange(size)
        if size <= count
        else np.unique([*[0] * (count > 1), size - 1, *between, *also]).astype(int)
    )


def _taken(array: Array, picks: list[Array]) -> Array:
    return np.asarray(array[np.ix_(*picks)])


def _product(args: list[Any], c: Array) -> Sample:
    """Freivalds' check looks at every cell, and the first that it finds wrong joins the sample."""
    *bias, a, b = args[:3]
    suspects = []
    if name_of(c.dtype) in DTYPES and a.dtype == c.dtype:
        suspects = check_matmul(a, b, c, bias=bias[0] if bias else None, seed=0).cells[:1]
    counts = (2, _ROWS, _COLUMNS)[-c.ndim :]
    *batches, rows, columns = (
        _picks(size, count, [cell[axis] for cell in suspects])
        for axis, (size, count) in enumerate(zip(c.shape, counts, strict=True))
    )
    terms, cells = np.arange(a.shape[-1]), [*batches, rows, columns]
    factors = _taken(a, [*batches, rows, terms]), _taken(b, [*batches, terms, columns])
    return [*(_taken(np.broadcast_to(each, c.shape), cells) for each in bias), *factors], [_taken(c, cells)]


def _experts(args: list[Any], y: Array) -> Sample:
    """Some rows, each as a group of its own. Those past the last group's end are never written."""
    x, w, ends = args[:3]
    rows, columns = _picks(int(ends[-1]), _ROWS), _picks(w.shape[2], _COLUMNS)
    weights = _taken(w, [np.searchsorted(ends, rows, "right"), np.arange(w.shape[1]), columns])
    return [x[rows], weights, np.arange(1, len(rows) + 1, dtype=ends.dtype)], [_taken(y, [rows, columns])]


def _embedding(args: list[Any], y: Array) -> Sample:
    table, index = args[:2]
    tokens = _picks(index.size, max(WHOLE_UP_TO // table.shape[1], 2))
    return [table[index.reshape(-1)[tokens]], np.arange(len(tokens))], [y.reshape(index.size, -1)[tokens]]


def _convolution(args: list[Any], results: list[Any]) -> Sample:
    (x, w, bias, *how), y = args, results[0]
    images = _picks(len(x), 2 if x[0].size < WHOLE_UP_TO // 8 else 1)
    if how[3] or how[5] > 1:  # Transposed or in groups, where a filter does not stand for one channel.
        return [x[images], w, bias, *how], [y[images]]
    filters = _picks(len(w), _FILTERS)
    return [x[images], w[filters], bias if bias is None else bias[filters], *how], [
        _taken(y, [images, filters])
    ]


def _cells(args: list[Any], results: list[Any]) -> Sample:
    shape = results[0].shape
    cells = np.unravel_index(_picks(math.prod(shape), WHOLE_UP_TO // 4), shape)

    def cut(each: Any) -> Any:
        return np.broadcast_to(each, shape)[cells] if isinstance(each, np.ndarray) and each.ndim else each

    return list(map(cut, args)), list(map(cut, results))


def _leading(args: list[Any], results: list[Any], axes: int) -> Sample:
    """Cuts the first `axes` axes of the first argument, and of the results."""
    picks, size = [], args[0].size
    for length in args[0].shape[:axes]:
        picks.append(_picks(length, max(length * WHOLE_UP_TO // size, 1)))
        size = size // length * len(picks[-1])
    return [_taken(args[0], picks), *args[1:]], [
        _taken(each, picks) if each is not None and each.size else each for each in results
    ]


def _heads(args: list[Any], results: list[Any]) -> Sample:
    """The last two heads of the last sequence, each with its own group's keys, values and mask."""
    q = args[0]
    heads = np.arange(q.shape[1])[-2:]

    def cut(each: Any) -> Any:
        return each[-1:, heads * each.shape[1] // q.shape[1]] if getattr(each, "ndim", 0) == q.ndim else each

    return list(map(cut, args)), [cut(results[0])]
