"""Index tiles and masks: `nl.arange`, `nl.mgrid` and what is computed from them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from basalt_cert.proofs.nki.machine import Coords, Lanes, Shape, all_lanes, current
from basalt_cert.proofs.nki.shapes import broadcast, integer, steps_between, stretching
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Cond, Int, choose, some


@dataclass(frozen=True, eq=False)
class Index:
    shape: Shape
    at: Callable[[Coords], Any]
    varies: frozenset[int]  # the axes on which the value depends
    is_mask: bool = False


class Grid(tuple[Index, ...]):
    """What `nl.mgrid` gives. Its members are also called p, x, y and z."""


def _axis(shape: Shape, axis: int, start: Int, step: Int) -> Index:
    return Index(shape, lambda at: start + step * at[axis], frozenset([axis]))


def _span(piece: slice) -> tuple[Int, Int, Int]:
    start = integer(0 if piece.start is None else piece.start, "a start")
    step = integer(1 if piece.step is None else piece.step, "a step")
    return start, step, steps_between(start, integer(piece.stop, "a stop"), step)


def arange(*args: Int) -> Index:
    start, step, count = _span(slice(*args))
    return _axis((count,), 0, start, step)


def mgrid(key: Any) -> Index | Grid:
    spans = [_span(piece) for piece in (key if isinstance(key, tuple) else (key,))]
    shape = tuple(count for _, _, count in spans)
    grid = Grid(_axis(shape, axis, start, step) for axis, (start, step, _) in enumerate(spans))
    return grid if isinstance(key, tuple) else grid[0]


def with_new_axes(index: Index, key: tuple[Any, ...]) -> Index:
    """`index[:, None]` and the like."""
    kept = [axis for axis, piece in enumerate(key) if piece is not None]
    if len(kept) != len(index.shape) or any(key[axis] != slice(None) for axis in kept):
        raise Unmodelled("subscripts of an index tile other than `:` and `None` are not modelled")
    shape = tuple(index.shape[kept.index(axis)] if axis in kept else 1 for axis in range(len(key)))
    varies = frozenset(kept[axis] for axis in index.varies)
    return Index(shape, lambda at: index.at(tuple(at[axis] for axis in kept)), varies, index.is_mask)


def together(values: list[Any]) -> Index:
    """Index tiles and numbers broadcast to one index tile, whose elements are tuples."""
    rank = max(len(value.shape) for value in values if isinstance(value, Index))
    padded = [
        with_new_axes(value, (None,) * (rank - len(value.shape)) + (slice(None),) * len(value.shape))
        if isinstance(value, Index)
        else _constant(value, rank)
        for value in values
    ]
    shape: Shape = (1,) * rank
    for index in padded:
        shape = broadcast(shape, index.shape)
    parts = [(index.at, stretching(index.shape, shape)) for index in padded]
    varies = frozenset().union(*(index.varies for index in padded))
    return Index(shape, lambda at: tuple(value(stretch(at)) for value, stretch in parts), varies)


def _constant(value: Any, rank: int) -> Index:
    if not isinstance(value, Cond):
        integer(value, "an index")
    return Index((1,) * rank, lambda _: value, frozenset())


def combine(function: Callable[..., Any], *values: Any, is_mask: bool = False) -> Index:
    both = together(list(values))
    return Index(both.shape, lambda at: function(*both.at(at)), both.varies, is_mask)


def lanes_of(mask: Any, shape: Shape) -> Lanes:
    """A `mask=` argument laid over an operation of that shape, axis by axis."""
    if mask is None:
        return all_lanes
    if isinstance(mask, bool | Cond):
        return lambda _: mask
    if not (isinstance(mask, Index) and mask.is_mask):
        raise Unmodelled("a mask that is not a comparison of indices is not modelled")
    # The partition axis is first at any rank. For the others, equal ranks are all we have to go by.
    if (len(mask.shape) != len(shape) and mask.varies - {0}) or not all(
        some(mask.shape[axis] == 1, mask.shape[axis] == shape[axis]) for axis in mask.varies
    ):
        raise Unmodelled(
            f"a mask that does not line up with the {len(shape)} axes of its tile is not modelled"
        )
    flat = [
        axis not in mask.varies or (not current().knows(extent == shape[axis]) and extent == 1)
        for axis, extent in enumerate(mask.shape)
    ]
    return lambda at: mask.at(
        tuple(
            0 if stretched is True else choose(stretched, 0, at[axis]) for axis, stretched in enumerate(flat)
        )
    )
