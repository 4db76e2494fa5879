"""The fields of a tensor, and the methods with which a kernel takes views of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from basalt_cert.proofs.nki import language, patterns, tiles, views
from basalt_cert.proofs.nki.machine import Shape, Tensor
from basalt_cert.proofs.nki.scalars import arithmetic
from basalt_cert.proofs.nki.shapes import integer, size
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Int, equal, some
from basalt_cert.proofs.nki.tiles import Buffer, as_shape, placed
from basalt_cert.proofs.nki.values import ArgumentShape, Items


def _inferred(extents: Any, total: Int) -> Shape:
    given = as_shape(extents)
    rest = tuple(n for n in given if not (isinstance(n, int) and n == -1))
    if len(rest) == len(given):
        return given
    missing = arithmetic("//", total, size(rest))
    return tuple(missing if isinstance(n, int) and n == -1 else n for n in given)


def reshape(tensor: Tensor, *extents: Any, shape: Any = None) -> Tensor:
    given = _inferred(
        shape if shape is not None else extents[0] if len(extents) == 1 else extents, size(tensor.shape)
    )
    front = tensor.blocks + 1
    views.keep_partitions(
        tensor, len(given) >= front and equal(given[:front], tensor.shape[:front]), "reshape"
    )
    result = views.reshape(tensor, given)
    return replace(views.with_rank(result, 2), blocks=tensor.blocks) if tensor.is_on_chip else result


def _respliced(tensor: Tensor, start: int, stop: int, extents: Shape) -> Tensor:
    return reshape(tensor, shape=tensor.shape[:start] + extents + tensor.shape[stop:])


def _reshape_dim(tensor: Tensor, dim: Any, shape: Any) -> Tensor:
    axis = views.axis_of(tensor, dim)
    return _respliced(tensor, axis, axis + 1, _inferred(shape, tensor.shape[axis]))


def _flatten_dims(tensor: Tensor, start_dim: Any, end_dim: Any) -> Tensor:
    start, stop = views.axis_of(tensor, start_dim), views.axis_of(tensor, end_dim) + 1
    merged = views.reshape(
        tensor, (*tensor.shape[:start], size(tensor.shape[start:stop]), *tensor.shape[stop:])
    )
    strides = patterns.strides_of(tensor)
    if not all(
        some(
            tensor.shape[axis] == 1, strides[axis] == strides[stop - 1] * size(tensor.shape[axis + 1 : stop])
        )
        for axis in range(start, stop - 1)
    ):
        raise Unmodelled("`flatten_dims` of axes that are not contiguous is not modelled")
    views.keep_partitions(tensor, start > 0, "flatten_dims")
    return merged


def _expand_dim(tensor: Tensor, dim: Any) -> Tensor:
    axis = views.axis_of(tensor, dim, extra=1)
    return _respliced(tensor, axis, axis, (1,))


def _squeeze_dim(tensor: Tensor, dim: Any) -> Tensor:
    axis = views.axis_of(tensor, dim)
    return _respliced(tensor, axis, axis + 1, ())


def _permute(tensor: Tensor, dims: Any) -> Tensor:
    axes = tuple(map(int, dims))
    views.keep_partitions(tensor, axes[0] == 0, "permute")
    return views.permute(tensor, axes)


def _broadcast(tensor: Tensor, dim: Any, size: Any) -> Tensor:
    axis = views.axis_of(tensor, dim)
    views.keep_partitions(tensor, axis > 0, "broadcast")
    return views.broadcast_to(
        tensor, (*tensor.shape[:axis], integer(size, "a size"), *tensor.shape[axis + 1 :])
    )


def _along(tensor: Tensor, dim: Any, piece: Any) -> Tensor:
    return views.subscript(tensor, (*[slice(None)] * views.axis_of(tensor, dim), piece))


def _slice(tensor: Tensor, dim: Any, start: Any, end: Any, step: Any = 1) -> Tensor:
    return _along(tensor, dim, slice(start, end, step))


def _select(tensor: Tensor, dim: Any, index: Any) -> Tensor:
    if not isinstance(index, Tensor):
        return _along(tensor, dim, index)
    return patterns.moved_together(_along(tensor, dim, 0), tensor, dim, index)


def _vector_select(tensor: Tensor, dim: Any, vector_offset: Any) -> Tensor:
    rows = placed(vector_offset, "`vector_offset`", ("SBUF",)).shape[0]
    first = views.broadcast_to(_along(tensor, 0, slice(0, 1)), (rows, *tensor.shape[1:]))
    return patterns.moved_by_row(first, tensor, dim, vector_offset)


FIELDS: dict[str, Callable[[Tensor], Any]] = {
    "shape": lambda t: ArgumentShape(t.shape) if t.storage.is_argument and t.is_whole else t.shape,
    "dtype": lambda t: t.dtype,
    "ndim": lambda t: len(t.shape),
    "size": lambda t: size(t.shape),
    "itemsize": lambda t: t.dtype.itemsize,
    "buffer": lambda t: Buffer(t.storage.memory, t.storage.is_shared),
    "offset": patterns.offset_of,
    "strides": patterns.strides_of,
}
METHODS: dict[str, Callable[..., Any]] = {
    "ap": patterns.access_pattern,
    "astype": lambda t, dtype: tiles.elementwise([t], dtype),
    "broadcast": _broadcast,
    "broadcast_to": language.broadcast_to,
    "expand_dim": _expand_dim,
    "expand_dims": language.expand_dims,
    "flatten_dims": _flatten_dims,
    "get_pattern": lambda t: Items(map(Items, zip(patterns.strides_of(t), t.shape, strict=True))),
    "is_indirect": lambda t: t.index is not None,
    "permute": _permute,
    "reshape": reshape,
    "reshape_dim": _reshape_dim,
    "select": _select,
    "slice": _slice,
    "squeeze_dim": _squeeze_dim,
    "vector_select": _vector_select,
    "view": patterns.reinterpreted,
}
