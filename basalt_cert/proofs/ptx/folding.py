"""Runs one block for all those that do the same work at other offsets.

Nothing is assumed. The block runs with a `%ctaid` that holds every block's index at once (`spreads.py`), and
this is what makes its results those of the others, with the inputs renamed:

- every comparison goes the same way in all of them, or else they are split into groups that run apart;
- the index reaches nothing but global addresses, and all addresses in one buffer move together;
- it reads nothing that an earlier launch wrote;
- no block writes a cell that another touches.

If any of that fails, the launch is run block by block.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from basalt_cert.proofs.ptx.grid import Grid
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.ordering import Observer
from basalt_cert.proofs.ptx.races import Port
from basalt_cert.proofs.ptx.regions import Moved, Region, slot_of
from basalt_cert.proofs.ptx.spreads import Shifts
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, NotAlike, Refused, Stuck
from basalt_cert.proofs.ptx.terms import ARBITRARY, JUNK, PER_BLOCK, Value, has_flag
from basalt_cert.proofs.ptx.values import Binary

_MAX_BLOCKS = 1 << 16
_MAX_GROUPS = 32
_MAX_ELEMENTS = 1 << 28
_NOT_MOVABLE = PER_BLOCK | JUNK | ARBITRARY  # Other blocks have junk of their own.


@dataclass
class _GroupMemory(Memory):
    shifts: dict[Region, Shifts | None] = field(default_factory=dict)  # of each global region that was used

    def load(self, thread: Observer, port: Port, address: Value) -> list[Value]:
        return Memory.load(self, thread, port, self._first(thread, port, address))

    def check(self, thread: Observer, port: Port, address: Value) -> None:
        super().check(thread, port, self._first(thread, port, address))

    def store(self, thread: Observer, port: Port, address: Value, values: list[Value]) -> None:
        super().store(thread, port, self._first(thread, port, address), values)

    def update(
        self, thread: Observer, port: Port, address: Value, name: str, combine: Binary, operand: Value
    ) -> Value:
        return super().update(thread, port, self._first(thread, port, address), name, combine, operand)

    def _first(self, thread: Observer, port: Port, address: Value) -> Value:
        """The address in the first block, once it is clear that those of the others are just as good."""
        if isinstance(address, int):
            if port.space == "shared":
                return address
            first, shifts = address, None
        elif address.op == "spread":
            first, shifts = address.data
        elif address.flags & PER_BLOCK or port.space in ("", "global"):
            raise NotAlike
        else:
            return address
        region, size = self.regions.get(slot_of(first)), port.size * port.count
        if region is None or region.space != "global":
            if shifts:
                raise NotAlike
            return first
        if self.shifts.setdefault(region, shifts) is not shifts:
            raise NotAlike
        if shifts and 0 <= (offset := first - region.base) <= (room := region.size - size):
            if shifts.step % size or shifts.step % region.item or region.is_table:
                raise NotAlike
            if offset + shifts.low < 0 or offset + shifts.high > room:
                raise NotAlike([0 <= offset + shift <= room for shift in shifts.each])
        return first


@dataclass(frozen=True)
class _Group:
    size: int
    memory: _GroupMemory
    originals: dict[Region, Region]  # by the copy that the group ran on

    def offsets(self, copy: Region) -> list[int]:
        """Of each block, in elements."""
        shifts = self.memory.shifts.get(copy)
        return [shift // copy.item for shift in shifts.each] if shifts else [0] * self.size


def run_folded(grid: Grid, memory: Memory, deadline: Deadline, needs_results: bool) -> bool:
    """Whether it could be done. If not, nothing has changed.

    Without `needs_results`, it is enough that they hold no junk, and they are only counted.
    """
    needs_results |= any(region.last_store or region.moved for region in grid.regions)
    forbidden = _NOT_MOVABLE if needs_results else JUNK
    if not 1 < grid.blocks <= _MAX_BLOCKS:
        return False
    waiting, groups = [list(range(grid.blocks))], list[_Group]()
    try:
        while waiting:
            numbers = waiting.pop()
            try:
                groups.append(_run_group(grid, numbers, memory, deadline, forbidden))
            except NotAlike as parting:
                waiting += _sorted_by(numbers, parting.ways)
                if len(waiting) + len(groups) > min(_MAX_GROUPS, grid.blocks // 2):
                    raise
        counts = _check_apart(groups)
    except (NotAlike, Refused):
        return False
    for group in groups:
        memory.assumptions |= group.memory.assumptions
        memory.faults.merge(group.memory.faults)
        if needs_results:
            _commit(group)
    for region, count in counts.items() if not needs_results else ():
        region.counted_only = count
    return True


def _sorted_by(numbers: list[int], ways: Sequence[object]) -> list[list[int]]:
    if not ways:
        raise NotAlike
    return [
        [n for n, way in zip(numbers, ways, strict=True) if way == chosen] for chosen in dict.fromkeys(ways)
    ]


def _run_group(grid: Grid, numbers: list[int], memory: Memory, deadline: Deadline, forbidden: int) -> _Group:
    own = _GroupMemory(memory.private, memory.signals, memory.skips_values, racy_reads=memory.racy_reads)
    originals = {_copy(region): region for region in grid.regions}
    try:
        grid.run(numbers, own, list(originals), deadline)
    except (Stuck, LimitReached) as stop:
        if not own.has_bug:
            raise (NotAlike() if isinstance(stop, Stuck) else stop) from None
    if own.has_bug:  # It is a bug of the first block, whatever the others do.
        memory.faults.merge(fault for fault in own.faults if fault.is_certain)
        raise Stuck
    in_faults = [value for fault in own.faults for value in (fault.condition, *(fault.unless_equal or ()))]
    results = [copy.element(index) for copy in originals for index in copy.written()]
    if _holds(in_faults, PER_BLOCK) or _holds(results, forbidden):
        raise NotAlike
    return _Group(len(numbers), own, originals)


def _holds(values: list[Value], flags: int) -> bool:
    return any(has_flag(value, flags) for value in values)


def _copy(region: Region) -> Region:
    is_untouched = not region.last_store and not region.moved

    def initial(index: int) -> Value:
        if not is_untouched:
            raise NotAlike
        return region.initial(index)

    return replace(region, initial=initial, cells={}, moved={}, histories={}, last_store={})


def _footprints(groups: list[_Group], is_written: bool) -> Iterator[tuple[Region, int, int]]:
    """Each stretch of elements that a block writes; or that it only reads."""
    for group in groups:
        for copy, original in group.originals.items():
            indices = set(copy.written())
            if not is_written:
                indices = {offset // copy.item for offset in copy.histories} - indices
            starts = sorted(index for index in indices if index - 1 not in indices)
            ends = sorted(index + 1 for index in indices if index + 1 not in indices)
            for offset in group.offsets(copy) if indices else ():
                for start, end in zip(starts, ends, strict=True):
                    yield original, start + offset, end + offset


def _check_apart(groups: list[_Group]) -> dict[Region, int]:
    """Returns how many elements of each region are written."""
    marks = defaultdict[Region, bytearray](bytearray)
    for region, start, end in _footprints(groups, is_written=True):
        written = marks[region]
        if end > _MAX_ELEMENTS or written.find(1, start, end) >= 0:
            raise NotAlike
        written += bytes(max(end - len(written), 0))
        written[start:end] = b"\1" * (end - start)
    for region, start, end in _footprints(groups, is_written=False):
        if marks[region].find(1, start, end) >= 0:
            raise NotAlike
    return {region: written.count(1) for region, written in marks.items()}


def _commit(group: _Group) -> None:
    by_name = {copy.name: group.offsets(copy) for copy in group.originals if copy.is_given and copy.cells}
    for copy, original in group.originals.items():
        results = [
            (index, copy.element(index), copy.last_store.get(index * copy.item, ""))
            for index in copy.written()
        ]
        for block, shift in enumerate(group.offsets(copy) if results else ()):
            offsets = tuple((name, each[block]) for name, each in by_name.items())
            for index, template, where in results:
                original.moved[index + shift] = Moved(template, offsets, where)
                for offset in original.offsets(index + shift) if original.cells else ():
                    original.cells.pop(offset, None)
