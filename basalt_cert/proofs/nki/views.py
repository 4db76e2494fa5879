"""Views of tensors: subscripts, reshapes and broadcasts. None of them touches memory."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from basalt_cert.proofs.nki.indices import Index, lanes_of, together
from basalt_cert.proofs.nki.machine import Bound, Coords, Lanes, Shape, Tensor, all_lanes, current
from basalt_cert.proofs.nki.shapes import (
    flattened,
    identical,
    integer,
    reshaped,
    show,
    size,
    steps_between,
    stretching,
)
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, Truth, equal, every, same, some


class NegativeLiteral(int):
    """`-1` as written, which counts from the end. A computed negative index is out of range."""


class _Cut(NamedTuple):
    start: Int
    step: Int
    count: Int


def remap(tensor: Tensor, shape: Shape, parent: Callable[[Coords], Coords], checked: bool = False) -> Tensor:
    """A view whose element `at` is the element `parent(at)` of `tensor`."""

    def bounds(at: Coords) -> list[Bound]:
        inner = parent(at)
        own = [Bound(i, axis, tensor.shape[axis]) for axis, i in enumerate(inner)] if checked else []
        return own + tensor.bounds(inner)

    return Tensor(
        tensor.storage,
        shape,
        tensor.layout,
        tensor.instance,
        locate=lambda at: tensor.locate(parent(at)),
        bounds=bounds,
        live=all_lanes if tensor.live is all_lanes else lambda at: tensor.live(parent(at)),
        is_whole=False,
        cast=tensor.cast,
        index=tensor.index,
    )


def masked(tensor: Tensor, lanes: Lanes) -> Tensor:
    if lanes is all_lanes:
        return tensor
    return replace(tensor, live=lambda at: every(tensor.live(at), lanes(at)))


def subscript(tensor: Tensor, key: Any) -> Tensor:
    if isinstance(key, Index) and key.is_mask:
        return masked(tensor, lanes_of(key, tensor.shape))
    pieces = _one_piece_an_axis(tensor, key if isinstance(key, tuple) else (key,))
    if any(isinstance(piece, Index) for piece in pieces):
        return _gathered(tensor, pieces)
    return _sliced(tensor, pieces)


def _one_piece_an_axis(tensor: Tensor, key: tuple[Any, ...]) -> list[Any]:
    if any(isinstance(piece, Tensor) for piece in key):
        raise Unmodelled("indexing by the values of a tile is not modelled")
    if any(piece is None for piece in key):
        raise Unmodelled("`None` in the subscript of a tensor is not modelled")
    given = [piece for piece in key if piece is not ...]
    missing = len(tensor.shape) - len(given)
    if missing < 0:
        raise Violation(
            "shape", f"{len(given)} indices for the {len(tensor.shape)} axes of {tensor.storage.name}."
        )
    at = next((at for at, piece in enumerate(key) if piece is ...), len(key))
    pieces = [*given[:at], *[slice(None)] * missing, *given[at:]]
    return [
        _cut(piece, extent) if isinstance(piece, slice) else _position(piece, extent)
        for piece, extent in zip(pieces, tensor.shape, strict=True)
    ]


def _position(value: Any, extent: Int) -> Any:
    if isinstance(value, Index) and not value.is_mask:
        return value
    return extent + value if isinstance(value, NegativeLiteral) else integer(value, "an index")


def _cut(piece: slice, extent: Int) -> _Cut:
    start = 0 if piece.start is None else integer(_position(piece.start, extent), "the start of a slice")
    stop = extent if piece.stop is None else integer(_position(piece.stop, extent), "the end of a slice")
    step = 1 if piece.step is None else integer(piece.step, "a step")
    if step < 0:
        raise Unmodelled("a slice with a negative step is not modelled")
    current().require(
        start <= stop, "out_of_range", lambda: f"The slice {start}:{stop} ends before it starts."
    )
    return _Cut(start, step, steps_between(start, stop, step))


def _sliced(tensor: Tensor, pieces: list[Any]) -> Tensor:
    on_chip = tensor.storage.memory != "HBM"
    if on_chip and not isinstance(pieces[tensor.blocks], _Cut):  # a tile never loses its partition axis
        pieces[tensor.blocks] = _Cut(pieces[tensor.blocks], 1, 1)
    kept = [axis for axis, piece in enumerate(pieces) if isinstance(piece, _Cut)]
    shape = tuple(pieces[axis].count for axis in kept)
    if identical(shape, tensor.shape) and all(same(cut.start, 0) and same(cut.step, 1) for cut in pieces):
        return replace(tensor, made_under=all_lanes)

    def parent(at: Coords) -> Coords:
        lanes = iter(at)
        return tuple(p.start + p.step * next(lanes) if isinstance(p, _Cut) else p for p in pieces)

    blocks = sum(axis < tensor.blocks for axis in kept)
    if on_chip and len(shape) == blocks + 1:
        shape = (*shape, 1)
    is_row = not on_chip and len(pieces) > 1 and kept == [len(pieces) - 1]
    if tensor.index is not None and not (isinstance(cut := pieces[0], _Cut) and same(cut.start, 0)):
        raise Unmodelled(
            "a slice of the first axis of a view whose address is read from a tile is not modelled"
        )
    return replace(remap(tensor, shape, parent, checked=True), blocks=blocks, is_row=is_row)


def _gathered(tensor: Tensor, pieces: list[Any]) -> Tensor:
    if any(isinstance(piece, _Cut) for piece in pieces):
        raise Unmodelled("slices and index tiles in one subscript are not modelled")
    index = together(pieces)
    return remap(tensor, index.shape, index.at, checked=True)


def reshape(tensor: Tensor, shape: Shape) -> Tensor:
    if identical(shape, tensor.shape):
        return tensor
    current().require(
        every(size(shape) == size(tensor.shape), *(extent >= 0 for extent in shape)),
        "shape",
        lambda: f"{show(tensor.shape)} cannot be reshaped to {show(shape)}.",
    )
    if tensor.is_whole and tensor.live is all_lanes:
        return Tensor(tensor.storage, shape, shape, tensor.instance)
    if len(shape) == len(tensor.shape) and current().knows(equal(shape, tensor.shape)):
        return remap(tensor, shape, tuple)
    return remap(tensor, shape, lambda at: reshaped(at, shape, tensor.shape))


def with_rank(tensor: Tensor, rank: int) -> Tensor:
    """Add axes of size 1 after the partition axis."""
    extra = rank - len(tensor.shape)
    if extra <= 0:
        return tensor
    if not tensor.shape:
        return remap(tensor, (1,) * rank, lambda _: ())
    shape = (tensor.shape[0], *(1,) * extra, *tensor.shape[1:])
    return remap(tensor, shape, lambda at: (at[0], *at[1 + extra :]))


def broadcast_to(tensor: Tensor, shape: Shape) -> Tensor:
    source = with_rank(tensor, len(shape))
    if identical(source.shape, shape):
        return source
    current().require(
        len(source.shape) == len(shape)
        and every(*(some(s == t, s == 1) for s, t in zip(source.shape, shape, strict=True))),
        "shape",
        lambda: f"A tile of shape {show(tensor.shape)} is given where {show(shape)} is needed.",
    )
    return remap(source, shape, stretching(source.shape, shape))


def permute(tensor: Tensor, axes: tuple[int, ...]) -> Tensor:
    if sorted(axes) != list(range(len(tensor.shape))):
        raise Violation("shape", f"{list(axes)} is no order of the {len(tensor.shape)} axes of the tile.")
    shape = tuple(tensor.shape[axis] for axis in axes)
    return remap(tensor, shape, lambda at: tuple(at[axes.index(axis)] for axis in range(len(axes))))


def free_offset(tile: Tensor, at: Coords) -> Int:
    """How many elements an element lies from the start of its partition."""
    free = tile.storage.blocks + 1
    return flattened(tile.locate(at)[free:], tile.layout[free:])


def axis_of(tensor: Tensor, dim: Any, extra: int = 0) -> int:
    rank = len(tensor.shape) + extra
    if not -rank <= int(dim) < rank:
        raise Violation("shape", f"A tensor of shape {show(tensor.shape)} has no axis {dim}.")
    return int(dim) % rank


def keep_partitions(tensor: Tensor, keeps: Truth, what: str) -> None:
    """A view moves no data, so each element has to stay in its partition."""
    if not tensor.is_on_chip:
        return
    if (tensor.blocks or current().is_older_style) and not keeps:
        raise Unmodelled(f"a `{what}` of the partition axis is not modelled")
    current().require(keeps, "partition", lambda: f"`{what}` cannot change the partition axis of a tile.")
