"""The fields of a tensor, and the methods with which a kernel takes views of it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from basalt_cert.proofs.nki import language, tiles, views
from basalt_cert.proofs.nki.machine import Coords, DType, Shape, Tensor, all_lanes, current
from basalt_cert.proofs.nki.scalars import arithmetic
from basalt_cert.proofs.nki.shapes import flattened, integer, show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, Truth, equal, every, same, some
from basalt_cert.proofs.nki.tiles import Buffer, as_dtype, as_shape, placed
from basalt_cert.proofs.nki.values import ArgumentShape, Items


def _is_on_chip(tensor: Tensor) -> bool:
    return tensor.storage.memory != "HBM"


def _keep_partitions(tensor: Tensor, keeps: Truth, what: str) -> None:
    """A view moves no data, so each element has to stay in its partition."""
    if not _is_on_chip(tensor):
        return
    if (tensor.blocks or current().is_older_style) and not keeps:
        raise Unmodelled(f"a `{what}` of the partition axis is not modelled")
    current().require(keeps, "partition", lambda: f"`{what}` cannot change the partition axis of a tile.")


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
    _keep_partitions(tensor, len(given) >= front and equal(given[:front], tensor.shape[:front]), "reshape")
    result = views.reshape(tensor, given)
    return replace(views.with_rank(result, 2), blocks=tensor.blocks) if _is_on_chip(tensor) else result


def _axis(tensor: Tensor, dim: Any, extra: int = 0) -> int:
    rank = len(tensor.shape) + extra
    if not -rank <= int(dim) < rank:
        raise Violation("shape", f"A tensor of shape {show(tensor.shape)} has no axis {dim}.")
    return int(dim) % rank


def _respliced(tensor: Tensor, start: int, stop: int, extents: Shape) -> Tensor:
    return reshape(tensor, shape=tensor.shape[:start] + extents + tensor.shape[stop:])


def _reshape_dim(tensor: Tensor, dim: Any, shape: Any) -> Tensor:
    axis = _axis(tensor, dim)
    return _respliced(tensor, axis, axis + 1, _inferred(shape, tensor.shape[axis]))


def _flatten_dims(tensor: Tensor, start_dim: Any, end_dim: Any) -> Tensor:
    start, stop = _axis(tensor, start_dim), _axis(tensor, end_dim) + 1
    merged = views.reshape(
        tensor, (*tensor.shape[:start], size(tensor.shape[start:stop]), *tensor.shape[stop:])
    )
    strides = _strides(tensor)
    if not all(
        some(
            tensor.shape[axis] == 1, strides[axis] == strides[stop - 1] * size(tensor.shape[axis + 1 : stop])
        )
        for axis in range(start, stop - 1)
    ):
        raise Unmodelled("`flatten_dims` of axes that are not contiguous is not modelled")
    _keep_partitions(tensor, start > 0, "flatten_dims")
    return merged


def _expand_dim(tensor: Tensor, dim: Any) -> Tensor:
    axis = _axis(tensor, dim, extra=1)
    return _respliced(tensor, axis, axis, (1,))


def _squeeze_dim(tensor: Tensor, dim: Any) -> Tensor:
    axis = _axis(tensor, dim)
    return _respliced(tensor, axis, axis + 1, ())


def _permute(tensor: Tensor, dims: Any) -> Tensor:
    axes = tuple(map(int, dims))
    _keep_partitions(tensor, axes[0] == 0, "permute")
    return views.permute(tensor, axes)


def _broadcast(tensor: Tensor, dim: Any, size: Any) -> Tensor:
    axis = _axis(tensor, dim)
    _keep_partitions(tensor, axis > 0, "broadcast")
    return views.broadcast_to(
        tensor, (*tensor.shape[:axis], integer(size, "a size"), *tensor.shape[axis + 1 :])
    )


def _along(tensor: Tensor, dim: Any, piece: Any) -> Tensor:
    return views.subscript(tensor, (*[slice(None)] * _axis(tensor, dim), piece))


def _slice(tensor: Tensor, dim: Any, start: Any, end: Any, step: Any = 1) -> Tensor:
    return _along(tensor, dim, slice(start, end, step))


def _select(tensor: Tensor, dim: Any, index: Any) -> Tensor:
    if not isinstance(index, Tensor):
        return _along(tensor, dim, index)
    _keep_partitions(tensor, _axis(tensor, dim) > 0, "select")
    return _moved_by(_along(tensor, dim, 0), _index(index, 1, "The index"))


def _vector_select(tensor: Tensor, dim: Any, vector_offset: Any) -> Tensor:
    if dim != 0:
        raise Unmodelled("`vector_select` along any axis but the first is not modelled")
    rows = placed(vector_offset, "`vector_offset`", ("SBUF",)).shape[0]
    first = _along(placed(tensor, "A tensor with `vector_offset`", ("HBM",)), 0, slice(0, 1))
    return _moved_by(
        views.broadcast_to(first, (rows, *tensor.shape[1:])), _index(vector_offset, rows, "`vector_offset`")
    )


def _index(value: Any, count: Int, role: str) -> Tensor:
    """The part of a tile from which `count` addresses are read."""
    tile = placed(value, role, ("SBUF",))
    if tile.dtype.is_float:
        raise Violation("dtype", f"{role} must hold integers, not {tile.dtype}.")
    if size(tile.shape[1:]) != 1:
        current().require(
            size(tile.shape) >= count,
            "shape",
            lambda: f"{role} is {show(tile.shape)}, for {count} addresses.",
        )
        return tile
    return views.subscript(tile, slice(0, count))


def _moved_by(view: Tensor, index: Tensor) -> Tensor:
    """`view` is what is reached if every address in `index` is 0."""
    if view.index is not None:
        raise Unmodelled("a view with two addresses that are read from tiles is not modelled")
    return replace(view, index=index, is_whole=False)


def _offset(tensor: Tensor, at: Coords | None = None) -> Int:
    """Where an element lies in the storage, counted in elements of the view's dtype."""
    return flattened(tensor.locate(at or (0,) * len(tensor.shape)), tensor.layout)


def _strides(tensor: Tensor) -> Shape:
    rank = len(tensor.shape)
    steps = (tuple(int(axis == moving) for axis in range(rank)) for moving in range(rank))
    return tuple(_offset(tensor, at) - _offset(tensor) for at in steps)


def _rescaled(count: Int, old: DType, new: DType) -> Int:
    current().require(
        count * old.itemsize % new.itemsize == 0,
        "dtype",
        lambda: f"{count} elements of {old} do not make a whole number of {new}.",
    )
    return count * old.itemsize // new.itemsize


def _flat_storage(tensor: Tensor, dtype: DType) -> Tensor:
    """All of the storage under a view, as a run of `dtype`, or as one such run in each partition."""
    storage = tensor.storage
    if storage.blocks or tensor.live is not all_lanes or tensor.index is not None:
        raise Unmodelled(
            "an access pattern on a tile with blocks, a mask or an address from a tile is not modelled"
        )
    front = storage.shape[: _is_on_chip(tensor)]
    shape = (*front, _rescaled(size(storage.shape[len(front) :]), storage.dtype, dtype))
    cast = None if dtype == storage.dtype else dtype
    return Tensor(storage, shape, shape, tensor.instance, is_whole=cast is None, cast=cast)


def access_pattern(
    tensor: Tensor,
    pattern: Any,
    offset: Any = None,
    scalar_offset: Any = None,
    vector_offset: Any = None,
    indirect_dim: Any = 0,
    dtype: Any = None,
) -> Tensor:
    """`tensor.ap(...)`: a stride and a count for each axis, over the storage, from where `tensor` starts."""
    strides = [integer(stride, "a stride") for stride, _ in pattern]
    shape = tuple(integer(count, "a count") for _, count in pattern)
    current().require(
        every(*(count >= 0 for count in shape)), "shape", lambda: f"The counts {show(shape)} are negative."
    )
    whole = _flat_storage(tensor, as_dtype(dtype, tensor.dtype))
    start = _rescaled(_offset(tensor), tensor.dtype, whole.dtype) + integer(
        0 if offset is None else offset, "an offset"
    )
    if offset is not None and _offset(tensor) != 0:
        # AWS's reference adds it to the start of the view, and AWS's guides put it in the place of that.
        raise Unmodelled("`ap` with an `offset`, on a view that has an offset of its own, is not modelled")
    if vector_offset is not None:
        if indirect_dim != 0 or scalar_offset is not None:
            raise Unmodelled("`vector_offset` is modelled only alone, and with `indirect_dim=0`")
        placed(tensor, "A tensor with `vector_offset`", ("HBM",))
        strides[0] = 0  # The hardware takes each row's place from the index instead.
    view = (_on_partitions if _is_on_chip(tensor) else _in_a_row)(whole, strides, shape, start)
    if vector_offset is not None:
        return _moved_by(view, _index(vector_offset, shape[0], "`vector_offset`"))
    if scalar_offset is not None:
        _keep_partitions(tensor, _axis(tensor, indirect_dim) > 0, "scalar_offset")
        return _moved_by(view, _index(scalar_offset, 1, "`scalar_offset`"))
    return view


def _walk(strides: list[Int], at: Coords, start: Int) -> Int:
    return sum((stride * i for stride, i in zip(strides, at, strict=True) if not same(stride, 0)), start)


def _in_a_row(whole: Tensor, strides: list[Int], shape: Shape, start: Int) -> Tensor:
    return views.remap(whole, shape, lambda at: (_walk(strides, at, start),), checked=True)


def _on_partitions(whole: Tensor, strides: list[Int], shape: Shape, start: Int) -> Tensor:
    free = whole.shape[1]
    current().require(
        some(strides[0] == free, shape[0] <= 1),
        "partition",
        lambda: (
            f"The first stride of a pattern must be the tile's {free} elements a partition, not {strides[0]}."
        ),
    )
    stays = current().knows(every(start >= 0, start < free))
    row, column = (0, start) if stays else (arithmetic("//", start, free), start % free)
    return views.remap(
        whole, shape, lambda at: (row + at[0], _walk(strides[1:], at[1:], column)), checked=True
    )


def _view(tensor: Tensor, dtype: Any) -> Tensor:
    """The same bytes as another dtype, with the last axis longer or shorter to match."""
    old, new, strides = tensor.dtype, as_dtype(dtype), _strides(tensor)
    if old.itemsize == new.itemsize:
        return replace(tensor, cast=None if new == tensor.storage.dtype else new)
    if not current().holds_for_all(
        tensor.shape, lambda at: _offset(tensor, at) == _walk([*strides], at, _offset(tensor))
    ):
        raise Unmodelled("`view` of elements that are not evenly spaced is not modelled")
    current().require(
        some(strides[-1] == 1, tensor.shape[-1] == 1), "dtype", lambda: "`view` needs a contiguous last axis."
    )
    tiles.require_in_range(tensor)
    rows = [
        (_rescaled(stride, old, new) if count != 1 else 0, count)
        for stride, count in zip(strides[:-1], tensor.shape[:-1], strict=True)
    ]
    return access_pattern(tensor, [*rows, (1, _rescaled(tensor.shape[-1], old, new))], dtype=new)


FIELDS: dict[str, Callable[[Tensor], Any]] = {
    "shape": lambda t: ArgumentShape(t.shape) if t.storage.is_argument and t.is_whole else t.shape,
    "dtype": lambda t: t.dtype,
    "ndim": lambda t: len(t.shape),
    "size": lambda t: size(t.shape),
    "itemsize": lambda t: t.dtype.itemsize,
    "buffer": lambda t: Buffer(t.storage.memory, t.storage.is_shared),
    "offset": _offset,
    "strides": _strides,
}
METHODS: dict[str, Callable[..., Any]] = {
    "ap": access_pattern,
    "astype": lambda t, dtype: tiles.elementwise([t], dtype),
    "broadcast": _broadcast,
    "broadcast_to": language.broadcast_to,
    "expand_dim": _expand_dim,
    "expand_dims": language.expand_dims,
    "flatten_dims": _flatten_dims,
    "get_pattern": lambda t: Items(map(Items, zip(_strides(t), t.shape, strict=True))),
    "is_indirect": lambda t: t.index is not None,
    "permute": _permute,
    "reshape": reshape,
    "reshape_dim": _reshape_dim,
    "select": _select,
    "slice": _slice,
    "squeeze_dim": _squeeze_dim,
    "vector_select": _vector_select,
    "view": _view,
}
