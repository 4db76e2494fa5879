"""The shapes in a proof file's ranges: in order of size, and those at which kernels break first."""

import heapq
import math
import random
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import TypeAlias

Point: TypeAlias = tuple[int, ...]  # a value of each range

_TILES = [
    1 << power for power in range(1, 18)
]  # of vectors, warps and blocks, up to a grid's 65,535 and beyond
_OVERFLOWS = (3 << 29, 1 << 31, 1 << 32)  # The first is for indices that are doubled, or count bytes.
_MIXTURES = 60


class Shapes:
    def __init__(self, ranges: Sequence[range]) -> None:
        self.ranges, self.count = ranges, math.prod(map(len, ranges))
        self.least = tuple(values[0] for values in ranges)

    def size(self, point: Point) -> tuple[int, Point]:
        """One shape is smaller than another if the product of its sizes is. Ties go by the file's order."""
        lifted = (value + max(1 - least, 0) for value, least in zip(point, self.least, strict=True))
        return math.prod(lifted), point

    def ascending(self) -> Iterator[Point]:
        waiting = [(self.size(self.least), 0)]
        while waiting:
            (_, point), last_raised = heapq.heappop(waiting)
            yield point
            for axis, values in list(enumerate(self.ranges))[last_raised:]:
                if point[axis] < values[-1]:
                    heapq.heappush(waiting, (self.size(moved(point, axis, point[axis] + values.step)), axis))

    def edges(self, tiles: Collection[int]) -> list[Point]:
        """One, tails, and the edges of tiles and warps: along each axis, along all at once, and mixed."""
        marks = {1, 3, 5, 7, 100, 1000, *(3 * tile for tile in _TILES[3:10]), *(2 * tile for tile in tiles)}
        marks |= {tile + by for tile in (*_TILES, *tiles) for by in (-1, 0, 1)}
        along = [
            sorted({*values[:3], *values[-2:], *(near for mark in marks for near in _around(values, mark))})
            for values in self.ranges
        ]
        points = {
            moved(base, axis, value)
            for base in (self.least, self._near(3))
            for axis, values in enumerate(along)
            for value in values
        }
        points |= {self._near(mark) for mark in marks} | {tuple(values[-1] for values in self.ranges)}
        draw = random.Random(0)
        points |= {tuple(map(draw.choice, along)) for _ in range(_MIXTURES)}
        return sorted(points, key=self.size)

    def past_overflow(self, largest_buffer: Callable[[Point], float]) -> list[Point]:
        """Shapes at which a buffer is just too long for a 32-bit index, by growing one axis or all."""
        bases = [self._near(mark) for mark in (1024, 1 << 13, 1 << 16)] + [self.least]
        bases += [
            moved(moved(self.least, a, self.ranges[a][-1]), b, self._near(1024)[b])
            for a, b in combinations(range(len(self.least)), 2)
        ]
        bases.append(tuple(values[-1] for values in self.ranges))
        points = dict[Point, None]()

        def size_along(base: Point, axis: int, value: int) -> float:
            return largest_buffer(moved(base, axis, value))

        for limit in _OVERFLOWS:
            for axis, values in enumerate(self.ranges):
                for base in bases:
                    index = bisect_left(values, limit + 1.0, key=partial(size_along, base, axis))
                    if index < len(
                        values
                    ):  # One more, since the start of the last row has to be past it too.
                        point = moved(base, axis, values[min(index + 1, len(values) - 1)])
                        if largest_buffer(point) < 4 * limit:
                            points[point] = None
                            break
        return list(points)

    def _near(self, mark: int) -> Point:
        return tuple(_around(values, mark)[-1] for values in self.ranges)


def moved(point: Point, axis: int, value: int) -> Point:
    return (*point[:axis], value, *point[axis + 1 :])


def _around(values: range, mark: int) -> Sequence[int]:
    """The mark, or else its neighbours in the range."""
    index = min(bisect_left(values, mark), len(values) - 1)
    return [mark] if mark in values else values[max(index - 1, 0) : index + 1]
