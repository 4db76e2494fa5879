"""Helpers of the kind that a library of kernels shares: tilings, options and an allocator."""

from dataclasses import dataclass
from enum import Enum, auto

import nki.language as nl


class Finish(Enum):
    PLAIN = auto()
    DOUBLED = auto()


class Piece(nl.NKIObject):
    start: int
    size: int

    @property
    def span(self):
        return nl.ds(self.start, self.size)


@dataclass(frozen=True)
class Options(nl.NKIObject):
    width: int
    finish: Finish = Finish.PLAIN

    def __post_init__(self):
        require(self.width > 0, "a tile needs a width")


class Stack(nl.NKIObject):
    def __init__(self, top):
        self.top = top

    def push(self, shape):
        tile = nl.ndarray(shape, nl.float32, buffer=nl.sbuf, address=(0, self.top))
        self.top += shape[1] * 4
        return tile


def require(condition, message):
    assert condition, f"bad input: {message}"


def pieces(length, size):
    found = []
    for start in range(0, length, size):
        found.append(Piece(start, min(size, length - start)))
    return tuple(found)
