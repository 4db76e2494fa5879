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
from dataclasses import dataclass, field, replace

import numpy as np

from basalt_cert.proofs.ptx.footprints import Footprint, Overlap, count_written
from basalt_cert.proofs.ptx.grid import Grid
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.ordering import Observer
from basalt_cert.proofs.ptx.races import Port
from basalt_cert.proofs.ptx.regions import Moved, Region, slot_of
from basalt_cert.proofs.ptx.spreads import Numbers, Shifts
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, NotAlike, Refused, Stuck
from basalt_cert.proofs.ptx.terms import ARBITRARY, JUNK, PER_BLOCK, Value, has_flag, remembered
from basalt_cert.proofs.ptx.tickets import Tickets
from basalt_cert.proofs.ptx.values import Binary

_SLAB = 1 << 19  # blocks that are taken at a time, to bound the memory
_MAX_GROUPS = 32  # in one slab
_NOT_MOVABLE = PER_BLOCK | JUNK | ARBITRARY  # Other blocks have junk of their own.


@dataclass
class _GroupMemory(Memory):
    shifts: dict[Region, Shifts | None] = field(default_factory=dict)  # of each global region that was used

    def load(self, thread: Observer, port: Port, address: Value) -> list[Value]:
        return Memory.load(self, thread, port, self._first(port, address))

    def check(self, thread: Observer, port: Port, address: Value) -> None:
        super().check(thread, port, self._first(port, address))

    def store(self, thread: Observer, port: Port, address: Value, values: list[Value]) -> None:
        super().store(thread, port, self._first(port, address, sees_old_values=not self.skips_values), values)

    def update(
        self, thread: Observer, port: Port, address: Value, name: str, combine: Binary, operand: Value
    ) -> Value:
        return super().update(thread, port, self._first(port, address), name, combine, operand)

    def _first(self, port: Port, address: Value, sees_old_values: bool = True) -> Value:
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
            if shifts.step % size or shifts.step % region.item or (region.is_table and sees_old_values):
                raise NotAlike
            if offset + shifts.low < 0 or offset + shifts.high > room:
                raise NotAlike((-offset <= shifts.each) & (shifts.each <= room - offset))
        return first


@dataclass(frozen=True)
class _Group:
    blocks: Numbers
    memory: _GroupMemory
    originals: dict[Region, Region]  # by the copy that the group ran on

    def offsets(self, copy: Region) -> Numbers:
        """Of each block, in elements."""
        shifts = self.memory.shifts.get(copy)
        return _in_elements(shifts, copy.item) if shifts else np.broadcast_to(np.int64(0), self.blocks.shape)


@remembered
def _in_elements(shifts: Shifts, item: int) -> Numbers:
    return shifts.each // item


def run_folded(grid: Grid, memory: Memory, deadline: Deadline, needs_results: bool) -> bool:
    """Whether it could be done. If not, nothing has changed but `grid.suspects`.

    Without `needs_results`, it is enough that they hold no junk, and they are only counted.
    """
    needs_results |= any(region.last_store or region.moved for region in grid.regions)
    forbidden = _NOT_MOVABLE if needs_results else JUNK
    if grid.blocks == 1:
        return False
    groups = list[_Group]()
    firsts = range(0, grid.blocks, _SLAB)
    try:
        for first in dict.fromkeys([0, firsts[-1], *firsts]):  # An index that overflows does so in the last.
            slab = np.arange(first, min(first + _SLAB, grid.blocks))
            groups += _run_slab(grid, slab, memory, deadline, forbidden)
        counts = _check_apart(groups)
    except Overlap as overlap:
        grid.suspects = overlap.blocks
        return False
    except (NotAlike, Refused):
        return False
    for group in groups:
        memory.assumptions |= group.memory.assumptions
        memory.faults.merge(group.memory.faults)
        if needs_results:
            _commit(group, deadline)
    for region, count in counts.items() if not needs_results else ():
        region.counted_only = count
    return True


def _run_slab(grid: Grid, slab: Numbers, memory: Memory, deadline: Deadline, forbidden: int) -> list[_Group]:
    waiting, groups = [slab], list[_Group]()
    while waiting:
        numbers = waiting.pop()
        try:
            groups.append(_run_group(grid, numbers, memory, deadline, forbidden))
        except NotAlike as parting:
            if parting.ways is None or len(waiting) + len(groups) + 2 > min(_MAX_GROUPS, grid.blocks // 2):
                raise
            is_like_the_first = parting.ways == parting.ways[0]
            waiting += [numbers[is_like_the_first], numbers[~is_like_the_first]]
    return groups


def _run_group(grid: Grid, numbers: Numbers, memory: Memory, deadline: Deadline, forbidden: int) -> _Group:
    own = _GroupMemory(memory.private, memory.signals, memory.skips_values, racy_reads=memory.racy_reads)
    own.tickets = Tickets(memory.tickets.counted)
    originals = {_copy(region): region for region in grid.regions}
    try:
        grid.run(numbers, own, list(originals), deadline)
    except (Stuck, LimitReached) as stop:
        if not own.has_bug:
            raise (NotAlike() if isinstance(stop, Stuck) else stop) from None
    if own.tickets.are_wanted or own.tickets.in_our_order:
        raise NotAlike
    if own.has_bug:  # It is a bug of the first block, whatever the others do.
        memory.faults.merge(fault for fault in own.faults if fault.is_certain)
        raise Stuck
    in_faults = [value for fault in own.faults for value in (fault.condition, *(fault.unless_equal or ()))]
    results = [copy.element(index) for copy in originals for index in copy.written()]
    if _holds(in_faults, PER_BLOCK) or _holds(results, forbidden):
        raise NotAlike
    return _Group(numbers, own, originals)


def _holds(values: list[Value], flags: int) -> bool:
    return any(has_flag(value, flags) for value in values)


def _copy(region: Region) -> Region:
    is_untouched = not region.last_store and not region.moved

    def initial(index: int) -> Value:
        if not is_untouched:
            raise NotAlike
        return region.initial(index)

    return replace(region, initial=initial, cells={}, moved={}, histories={}, last_store={})


def _check_apart(groups: list[_Group]) -> dict[Region, int]:
    """Returns how many elements of each region are written."""
    writes, reads = defaultdict[Region, list[Footprint]](list), defaultdict[Region, list[Footprint]](list)
    for group in groups:
        for copy, original in group.originals.items():
            written = set(copy.written())
            only_read = {offset // copy.item for offset in copy.histories} - written
            for footprints, indices in ((writes, written), (reads, only_read)):
                if indices:
                    footprints[original].append(Footprint(indices, group.offsets(copy), group.blocks))
    return {region: count_written(footprints, reads[region]) for region, footprints in writes.items()}


def _commit(group: _Group, deadline: Deadline) -> None:
    by_name = {
        copy.name: group.offsets(copy).tolist() for copy in group.originals if copy.is_given and copy.cells
    }
    for copy, original in group.originals.items():
        results = [
            (index, copy.element(index), copy.last_store.get(index * copy.item, ""))
            for index in copy.written()
        ]
        for block, shift in enumerate(group.offsets(copy).tolist() if results else ()):
            deadline.check()
            offsets = tuple((name, each[block]) for name, each in by_name.items())
            for index, template, where in results:
                original.moved[index + shift] = Moved(template, offsets, where)
                for offset in original.offsets(index + shift) if original.cells else ():
                    original.cells.pop(offset, None)
