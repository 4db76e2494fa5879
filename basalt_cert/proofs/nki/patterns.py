"""Access patterns: views that are given by strides, by another dtype, or by addresses held in a tile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from basalt_cert.proofs.nki import tiles, views
from basalt_cert.proofs.nki.machine import Coords, DType, Indirection, Shape, Tensor, all_lanes, current
from basalt_cert.proofs.nki.scalars import arithmetic
from basalt_cert.proofs.nki.shapes import flattened, integer, show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, every, same, some
from basalt_cert.proofs.nki.tiles import as_dtype, placed


def offset_of(tensor: Tensor, at: Coords | None = None) -> Int:
    """Where an element lies in the storage, counted in elements of the view's dtype."""
    return flattened(tensor.locate(at or (0,) * len(tensor.shape)), tensor.layout)


def strides_of(tensor: Tensor) -> Shape:
    """Of a view whose elements are evenly spaced."""
    rank, start = len(tensor.shape), offset_of(tensor)
    steps = (tuple(int(axis == moving) for axis in range(rank)) for moving in range(rank))
    strides = tuple(offset_of(tensor, at) - start for at in steps)
    if not current().holds_for_all(
        tensor.shape, lambda at: offset_of(tensor, at) == _walk(strides, at, start)
    ):
        raise Unmodelled(
            "a view whose elements are not evenly spaced has no strides, and is not modelled here"
        )
    return strides


def _walk(strides: Sequence[Int], at: Coords, start: Int) -> Int:
    return sum((stride * i for stride, i in zip(strides, at, strict=True) if not same(stride, 0)), start)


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
        raise Unmodelled("an access pattern over blocks, a mask or an address from a tile is not modelled")
    front = storage.shape[:1] if tensor.is_on_chip else ()
    shape = (*front, _rescaled(size(storage.shape[len(front) :]), storage.dtype, dtype))
    cast = None if dtype == storage.dtype else dtype
    return Tensor(storage, shape, shape, tensor.instance, is_whole=cast is None, cast=cast)


def _strided(flat: Tensor, strides: Sequence[Int], shape: Shape, start: Int) -> Tensor:
    if not flat.is_on_chip:
        return views.remap(flat, shape, lambda at: (_walk(strides, at, start),), checked=True)
    free = flat.shape[1]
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
        flat, shape, lambda at: (row + at[0], _walk(strides[1:], at[1:], column)), checked=True
    )


def _is_dense(tensor: Tensor) -> bool:
    dense = (size(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))
    return all(some(n == 1, a == b) for n, a, b in zip(tensor.shape, strides_of(tensor), dense, strict=True))


def _base(tensor: Tensor, dtype: DType, first_stride: Int, has_offset: bool) -> tuple[Tensor, Int]:
    """What a pattern on `tensor` runs over, and where in that it starts.

    On a view, AWS's guides run it over the storage, and AWS's library over the view. Only a tile shows which
    of them the kernel means, by the first stride.
    """
    flat = _flat_storage(tensor, dtype)
    if tensor.is_whole:
        return flat, 0
    is_dense, start = _is_dense(tensor), _rescaled(offset_of(tensor), tensor.dtype, dtype)
    if not is_dense and not tensor.is_on_chip:
        raise Unmodelled("`ap` on a view of HBM that is not contiguous is not modelled")
    if not is_dense and dtype == tensor.dtype and first_stride == size(tensor.shape[1:]) != flat.shape[1]:
        current().remarks.add(
            "An `ap` whose first stride fits its view, and not the tile, runs over the view."
        )
        return tiles.flat(tensor), 0
    if has_offset and not same(start, 0):
        current().remarks.add("The `offset` of an `ap` on a view counts from where that view starts.")
    return flat, start


def access_pattern(
    tensor: Tensor,
    pattern: Any,
    offset: Any = None,
    scalar_offset: Any = None,
    vector_offset: Any = None,
    indirect_dim: Any = 0,
    dtype: Any = None,
) -> Tensor:
    """`tensor.ap(...)`: a stride and a count for each axis."""
    strides = [integer(stride, "a stride") for stride, _ in pattern]
    shape = tuple(integer(count, "a count") for _, count in pattern)
    current().require(
        every(*(count >= 0 for count in shape)), "shape", lambda: f"The counts {show(shape)} are negative."
    )
    flat, start = _base(tensor, as_dtype(dtype, tensor.dtype), strides[0], offset is not None)
    start += integer(0 if offset is None else offset, "an offset")
    if vector_offset is None:
        view = _strided(flat, strides, shape, start)
    else:  # The hardware takes each row's place from the tile, and ignores the first stride.
        view = moved_by_row(
            _strided(flat, [0, *strides[1:]], shape, start), tensor, indirect_dim, vector_offset
        )
    return view if scalar_offset is None else moved_together(view, tensor, indirect_dim, scalar_offset)


def reinterpreted(tensor: Tensor, dtype: Any) -> Tensor:
    """`tensor.view(dtype)`: the same bytes, with the last axis longer or shorter to match."""
    old, new = tensor.dtype, as_dtype(dtype)
    if old.itemsize == new.itemsize:
        return replace(tensor, cast=None if new == tensor.storage.dtype else new)
    *outer, last = strides_of(tensor)
    *counts, length = tensor.shape
    current().require(some(last == 1, length == 1), "dtype", lambda: "`view` needs a contiguous last axis.")
    tiles.require_in_range(tensor)
    strides = [0 if count == 1 else _rescaled(n, old, new) for n, count in zip(outer, counts, strict=True)]
    shape, start = (*counts, _rescaled(length, old, new)), _rescaled(offset_of(tensor), old, new)
    return _strided(_flat_storage(tensor, new), [*strides, 1], shape, start)


def moved_together(view: Tensor, base: Tensor, dim: Any, index: Any) -> Tensor:
    """`view`, moved along an axis of `base` by the one number in the tile `index`."""
    views.keep_partitions(base, views.axis_of(base, dim) > 0, "scalar_offset")
    return _moved(view, base, dim, _addresses(index, 1, "`scalar_offset`"))


def moved_by_row(view: Tensor, base: Tensor, dim: Any, index: Any) -> Tensor:
    """`view`, with each row moved along the first axis of `base` by its own number in the tile `index`."""
    if dim != 0:
        raise Unmodelled("`vector_offset` along any axis but the first is not modelled")
    placed(base, "A tensor with `vector_offset`", ("HBM",))
    return _moved(view, base, dim, _addresses(index, view.shape[0], "`vector_offset`"))


def _addresses(index: Any, count: Int, role: str) -> Tensor:
    """The part of a tile from which `count` addresses are read."""
    tile = placed(index, role, ("SBUF",))
    if tile.dtype.is_float:
        raise Violation("dtype", f"{role} must hold integers, not {tile.dtype}.")
    if size(tile.shape[1:]) == 1:
        return views.subscript(tile, slice(0, count))
    current().require(
        size(tile.shape) >= count, "shape", lambda: f"{role} is {show(tile.shape)}, for {count} addresses."
    )
    return tile


def _moved(view: Tensor, base: Tensor, dim: Any, addresses: Tensor) -> Tensor:
    if view.index is not None:
        raise Unmodelled("a view with two addresses that are read from tiles is not modelled")
    axis = views.axis_of(base, dim)
    step = size(base.shape[axis + 1 :]) if base.is_whole and not (base.cast or view.cast) else 1
    return replace(view, index=Indirection(addresses, step), is_whole=False)
