"""Arithmetic on shapes and coordinates."""

import math
from collections.abc import Callable, Sequence

from basalt_cert.proofs.nki.machine import Coords, Shape, current
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import Int, Poly, choose, greatest, same, some


def show(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def size(shape: Shape) -> Int:
    return math.prod(shape)


def integer(value: object, role: str) -> Int:
    if not isinstance(value, int | Poly):
        raise Unmodelled(f"{role} that is a {type(value).__name__} is not modelled")
    return value


def identical(a: Sequence[Int], b: Sequence[Int]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def steps_between(start: Int, stop: Int, step: Int) -> Int:
    """`len(range(start, stop, step))`."""
    current().require(step != 0, "division_by_zero", lambda: "The step is zero.")
    count = -((start - stop) // step) if not same(step, 1) else stop - start
    return count if current().knows(count >= 0) else greatest(count, 0)


def broadcast(a: Shape, b: Shape) -> Shape:
    """The common shape of two of equal rank. An axis stretches only from 1."""

    def common(x: Int, y: Int) -> Int:
        if same(y, 1) or current().knows(x == y):
            return x
        current().require(
            some(x == y, x == 1, y == 1), "shape", lambda: f"The shapes {show(a)} and {show(b)} do not agree."
        )
        return choose(x == 1, y, x)

    return tuple(map(common, a, b))


def stretching(source: Shape, target: Shape) -> Callable[[Coords], Coords]:
    """From coordinates in `target` to those in `source`, which was broadcast to it."""
    stretched = [False if current().knows(s == t) else s == 1 for s, t in zip(source, target, strict=True)]
    return lambda at: tuple(choose(flat, 0, i) for flat, i in zip(stretched, at, strict=True))


def flattened(at: Coords, shape: Shape) -> Int:
    """The position of an element in row-major order."""
    flat = 0
    for i, extent in zip(at, shape, strict=True):
        flat = flat * extent + i
    return flat


def reshaped(at: Coords, source: Shape, target: Shape) -> Coords:
    """The same element in another shape of the same size, in row-major order."""
    if source and target and same(source[0], target[0]):
        return (at[0], *reshaped(at[1:], source[1:], target[1:]))
    if source and target and same(source[-1], target[-1]):
        return (*reshaped(at[:-1], source[:-1], target[:-1]), at[-1])
    flat, coords = flattened(at, source), []
    for extent in reversed(target[1:]):
        coords.append(flat % extent)
        flat = flat // extent
    return (flat, *reversed(coords)) if target else ()
