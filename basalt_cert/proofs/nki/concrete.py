"""A run on fixed numbers: every loop is unrolled and every cell is tracked. No solver takes part."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.numerics.formats import Array
from basalt_cert.proofs.nki.machine import Coords, Flow, Lanes, Machine, Shape, Storage, Tensor, all_lanes
from basalt_cert.proofs.nki.shapes import show
from basalt_cert.proofs.nki.stops import Place, Rejected, Undecided, Violation
from basalt_cert.proofs.nki.terms import Int, Truth

MAX_CELLS = 1 << 28

# The state of a cell. A higher one says which read of unwritten cells its value comes from.
_UNWRITTEN, _DEFINED, _FIRST_READ, _LAST_READ = 0, 1, 2, 255


def _lanes(shape: Shape) -> Coords:
    if max(shape, default=0) > MAX_CELLS // 16:
        raise Undecided(f"a view of {show(shape)} is too large to run")
    return tuple(
        np.arange(extent).reshape((1,) * axis + (-1,) + (1,) * (len(shape) - axis - 1))
        for axis, extent in enumerate(shape)
    )


def _first(where: Any, rank: int) -> Coords:
    """The coordinates of the first true element."""
    found = np.asarray(where)
    return tuple(map(int, np.unravel_index(found.argmax(), found.shape))) if found.ndim else (0,) * rank


def _hull(cells: Coords) -> tuple[slice, ...]:
    return tuple(slice(max(int(np.min(axis)), 0), int(np.max(axis)) + 1) for axis in cells)


def _is_box(cells: Coords) -> bool:
    """Whether each coordinate counts up along an axis of its own, so that the cells fill their hull."""
    varying = [axis for axis in cells if np.size(axis) > 1]
    counts_up = all(max(axis.shape) == axis.size and (np.diff(axis.ravel()) == 1).all() for axis in varying)
    return counts_up and len({np.argmax(axis.shape) for axis in varying}) == len(varying)


class Concrete(Machine):
    def __init__(self, limits: TileLimits, deadline: float) -> None:
        super().__init__(limits, deadline)
        self._cells: WeakKeyDictionary[Storage, int | Array] = WeakKeyDictionary()  # an int if all are alike
        self._reads: list[tuple[Place, str]] = []
        self._undefined_store: Violation | None = None

    def assume(self, truth: Truth, source: str) -> None:
        if not truth:
            raise Rejected(source)

    def require(self, truth: Truth, kind: str, explain: Callable[[], str]) -> None:
        if not truth:
            raise Violation(kind, explain())

    def require_all(self, shape: Shape, holds: Lanes, kind: str, explain: Callable[[Coords], str]) -> None:
        if 0 not in shape and not np.all(held := holds(_lanes(shape))):
            raise Violation(kind, explain(_first(np.logical_not(held), len(shape))))

    def was_written(self, storage: Storage) -> bool:
        return storage in self._cells

    def write(self, target: Tensor, flows: list[Flow]) -> None:
        if 0 in target.shape:
            self._cells.setdefault(target.storage, _UNWRITTEN)
            return
        state: Any = _DEFINED
        for flow in flows:
            state = np.maximum(state, self._read(flow, len(target.shape)))
        worst = int(np.max(state))
        if worst > _DEFINED and target.storage.memory == "HBM" and not self._undefined_store:
            place, name = self._reads[worst - _FIRST_READ]
            sequel = "" if place == self.place else f" Line {self.place.line} stores what comes of them."
            message = f"This reads cells of {name} that were never written.{sequel}"
            self._undefined_store = Violation("unwritten_read", message, place)
        self._store(target, state if worst > _DEFINED else _DEFINED)

    def _store(self, target: Tensor, state: Any) -> None:
        at = _lanes(target.shape)
        live = target.live(at)
        known = self._cells.setdefault(target.storage, _UNWRITTEN)
        is_plain = isinstance(state, int) and np.all(live)
        if is_plain and target.is_whole:
            self._cells[target.storage] = state
        elif np.any(live) and not (isinstance(known, int) and isinstance(state, int) and known == state):
            cells, where = self._array(target), target.locate(at)
            if is_plain and _is_box(where):
                cells[_hull(where)] = state
            else:
                live, state, *axes = np.broadcast_arrays(live, state, *where)
                cells[tuple(axis[live] for axis in axes)] = state[live]

    def _array(self, tensor: Tensor) -> Array:
        cells = self._cells.get(tensor.storage, _UNWRITTEN)
        if isinstance(cells, int):
            if (count := math.prod(tensor.layout)) > MAX_CELLS:
                raise Undecided(f"{tensor.storage.name} has too many cells to track one by one")
            # Pages of zeros cost nothing until they are touched.
            cells = np.full(count, cells, np.uint8) if cells else np.zeros(count, np.uint8)
            self._cells[tensor.storage] = cells
        return cells.reshape(tensor.layout)

    def _states(self, tensor: Tensor) -> Any:
        """The state of each element, in any shape that broadcasts to the tensor's."""
        known = self._cells.get(tensor.storage, _UNWRITTEN)
        if 0 in tensor.shape or (isinstance(known, int) and known == _DEFINED):
            return _DEFINED
        if tensor.is_whole and tensor.live is all_lanes:
            return known if isinstance(known, int) else known.reshape(tensor.shape)
        at = _lanes(tensor.shape)
        if not np.any(live := tensor.live(at)):
            return _DEFINED
        if not isinstance(known, int):
            cells, where = self._array(tensor), tensor.locate(at)
            if (cells[_hull(where)] == _DEFINED).all():
                return _DEFINED
            # Lanes that are masked off may point anywhere.
            known = cells[tuple(np.clip(i, 0, n - 1) for i, n in zip(where, cells.shape, strict=True))]
        return np.where(live, known, np.uint8(_DEFINED))

    def _read(self, flow: Flow, rank: int) -> Any:
        storage = flow.source.storage
        states = np.asarray(_DEFINED if storage.is_argument else self._states(flow.source), np.uint8)
        if not flow.may_be_unwritten and not states.all():
            if (self.place, storage.name) not in self._reads:
                self._reads.append((self.place, storage.name))
            if (code := _FIRST_READ + self._reads.index((self.place, storage.name))) > _LAST_READ:
                raise Undecided("too many lines read unwritten cells to keep them apart")
            states = np.where(states == _UNWRITTEN, np.uint8(code), states)
        return states.max(axis=tuple(range(rank, states.ndim)))

    def finish(self, outputs: list[Tensor]) -> None:
        if self._undefined_store:
            raise self._undefined_store
        for output in outputs:
            states = self._states(output)
            if not np.all(states):
                cell = _first(np.equal(states, _UNWRITTEN), len(output.shape))
                rest = "" if np.any(states) else " Nor is any other."
                what = f"{output.storage.name}, an output of shape {show(output.shape)},"
                message = f"Cell {show(cell)} of {what} is never written.{rest}"
                raise Violation("unwritten_output", message, output.storage.place)


class Focused(Concrete):
    """Runs just one iteration of the loops in `chosen`, to confirm a failure deep inside a long run.

    With iterations left out it cannot know what was written, so it does not judge that.
    """

    def __init__(self, limits: TileLimits, deadline: float, chosen: Mapping[Hashable, int]) -> None:
        super().__init__(limits, deadline)
        self._chosen = chosen

    def iterations(self, site: Hashable, count: Int) -> Iterable[int]:
        return range(count)[self._chosen[site] :][:1] if site in self._chosen else range(count)

    def write(self, target: Tensor, flows: list[Flow]) -> None:
        self._cells[target.storage] = _DEFINED

    def finish(self, outputs: list[Tensor]) -> None:
        pass
