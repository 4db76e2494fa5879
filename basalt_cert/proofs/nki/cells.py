"""The state of every cell of every tensor, in a run on fixed numbers."""

import math
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from basalt_cert.numerics.formats import Array
from basalt_cert.proofs.nki.machine import Coords, Shape, Storage, Tensor, all_lanes
from basalt_cert.proofs.nki.shapes import flattened, show
from basalt_cert.proofs.nki.stops import Undecided

MAX_CELLS = 1 << 28

# A higher state is a cell with an undefined value. Its number stands for where that value came from.
UNWRITTEN, DEFINED = 0, 1


def lanes(shape: Shape) -> Coords:
    """The coordinates of all elements, as arrays that broadcast to `shape`."""
    if max(shape, default=0) > MAX_CELLS // 16:
        raise Undecided(f"a view of {show(shape)} is too large to run")
    return tuple(
        np.arange(extent).reshape((1,) * axis + (-1,) + (1,) * (len(shape) - axis - 1))
        for axis, extent in enumerate(shape)
    )


def _hull(cells: Coords) -> tuple[slice, ...]:
    return tuple(slice(max(int(np.min(axis)), 0), int(np.max(axis)) + 1) for axis in cells)


def _is_box(cells: Coords) -> bool:
    """Whether each coordinate counts up along axes of its own, so that the cells fill their hull."""
    varying = [axis for axis in cells if np.size(axis) > 1]
    own = [at for axis in varying for at, extent in enumerate(axis.shape) if extent > 1]
    return len(set(own)) == len(own) and all((np.diff(axis.ravel()) == 1).all() for axis in varying)


def _scatter(cells: Array, target: Tensor, state: Any) -> None:
    at = lanes(target.shape)
    live, where, cells = target.live(at), target.locate(at), cells.reshape(target.layout)
    if not np.all(live):
        live, state, *axes = np.broadcast_arrays(live, state, *where)
        cells[tuple(axis[live] for axis in axes)] = state[live]
    elif np.ndim(state) == 0 and _is_box(where):
        cells[_hull(where)] = state
    else:
        state, *axes = np.broadcast_arrays(state, *where)
        cells[tuple(axes)] = state


class Cells:
    def __init__(self) -> None:
        self._states: WeakKeyDictionary[Storage, int | Array] = WeakKeyDictionary()  # an int if all are alike

    def __contains__(self, storage: Storage) -> bool:
        return storage in self._states

    def everywhere(self, storage: Storage) -> Any:
        """The states of all its cells, in any shape."""
        return self._states.get(storage, UNWRITTEN)

    def change(self, storage: Storage, change: Callable[[Any], Any]) -> None:
        states = np.asarray(change(self.everywhere(storage)), np.uint8)
        self._states[storage] = states if states.ndim else int(states)

    def store(self, target: Tensor, state: Any) -> None:
        known = self._states.setdefault(target.storage, UNWRITTEN)
        if 0 in target.shape or (isinstance(known, int) and isinstance(state, int) and known == state):
            return
        if isinstance(state, int) and target.is_whole and target.live is all_lanes:
            self._states[target.storage] = state
        else:
            _scatter(self._array(target.storage), target, state)

    def _array(self, storage: Storage) -> Array:
        cells = self.everywhere(storage)
        if isinstance(cells, int):
            if (count := math.prod(storage.shape)) > MAX_CELLS:
                raise Undecided(f"{storage.name} has too many cells to track one by one")
            # Pages of zeros cost nothing until they are touched.
            cells = np.full(count, cells, np.uint8) if cells else np.zeros(count, np.uint8)
            self._states[storage] = cells
        return np.asarray(cells)

    def of(self, tensor: Tensor) -> Any:
        """The state of each element, in any shape that broadcasts to the tensor's."""
        known = self.everywhere(tensor.storage)
        if 0 in tensor.shape or (isinstance(known, int) and known == DEFINED):
            return DEFINED
        if tensor.is_whole and tensor.live is all_lanes:
            return known if isinstance(known, int) else known.reshape(tensor.shape)
        at = lanes(tensor.shape)
        if not np.any(live := tensor.live(at)):
            return DEFINED
        if not isinstance(known, int):
            cells, where = known.reshape(tensor.layout), tensor.locate(at)
            if (cells[_hull(where)] == DEFINED).all():
                return DEFINED
            # Lanes that are masked off may point anywhere.
            known = cells[tuple(np.clip(i, 0, n - 1) for i, n in zip(where, cells.shape, strict=True))]
        return np.where(live, known, np.uint8(DEFINED))

    def is_defined_wherever(self, tensor: Tensor) -> bool:
        """Whether a view that is moved at run time finds only defined cells, however far it is moved."""
        assert tensor.index
        known, step = self.everywhere(tensor.storage), max(tensor.index.step, 1)
        if isinstance(known, int):
            return known == DEFINED
        reached = np.zeros(step, bool)
        reached[flattened(tensor.locate(lanes(tensor.shape)), tensor.layout) % step] = True
        return bool((known.reshape(-1, step)[:, reached] == DEFINED).all())

    def overwrite(self, victim: Storage, target: Tensor, state: int) -> bool:
        """A write to `target` lands on bytes of `victim`. Returns whether `victim` has a value left."""
        writer = target.storage
        assert victim.address and writer.address
        rows, own_rows = _common(
            victim.address.partition, victim.shape[0], writer.address.partition, writer.shape[0]
        )
        hit = np.zeros((victim.shape[0], victim.bytes_a_partition), bool)
        columns, own_columns = _common(
            victim.address.byte, hit.shape[1], writer.address.byte, writer.bytes_a_partition
        )
        if target.index is not None or (target.is_whole and target.live is all_lanes):
            hit[rows, columns] = True
        else:
            written = np.zeros(math.prod(writer.shape), f"u{writer.dtype.itemsize}")
            _scatter(written, target, np.iinfo(written.dtype).max)
            hit[rows, columns] = written.view(np.uint8).reshape(writer.shape[0], -1)[own_rows, own_columns]
        cells = self._array(victim)
        cells[(hit.view(f"u{victim.dtype.itemsize}").ravel() != 0) & (cells == DEFINED)] = state
        return bool((cells == DEFINED).any())


def _common(start: int, count: int, other_start: int, other_count: int) -> tuple[slice, slice]:
    """What two runs have in common, as a part of each."""
    first, end = max(start, other_start), min(start + count, other_start + other_count)
    return slice(first - start, end - start), slice(first - other_start, end - other_start)
