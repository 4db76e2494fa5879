"""Loads, stores and atomics, each checked against its region and against earlier accesses."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace

from basalt_cert.proofs.ptx import hazards
from basalt_cert.proofs.ptx.faults import Fault, Faults
from basalt_cert.proofs.ptx.hazards import Signals
from basalt_cert.proofs.ptx.lookups import any_cell, safely_looked_up, strays
from basalt_cert.proofs.ptx.ordering import Observer
from basalt_cert.proofs.ptx.races import READS, WRITES, Access, History, Port, Route, atomic_action
from basalt_cert.proofs.ptx.racy_reads import RacyReads
from basalt_cert.proofs.ptx.ranges import (
    MAX_CASES,
    bounds,
    cases,
    exclude_each_other,
    one_of,
    pointers,
    sole_index,
)
from basalt_cert.proofs.ptx.regions import Region, slot_of
from basalt_cert.proofs.ptx.scatters import UNSUITED, Scatters, is_row
from basalt_cert.proofs.ptx.stops import Refused, Stuck
from basalt_cert.proofs.ptx.terms import (
    ARBITRARY,
    JUNK,
    TICKET,
    WIDTH,
    Junk,
    Term,
    Value,
    arbitrary,
    both,
    has_flag,
    junk,
    source_of,
)
from basalt_cert.proofs.ptx.tickets import Tickets
from basalt_cert.proofs.ptx.values import Binary, integer, pack, resize, scrambled, select, split

UPDATES = "updates"
_MANY_RACES = 1000
_STORES_WAIT = "a store follows another lane's read if it needs that value, which a shuffle brings"


@dataclass
class Memory:
    """That of one launch."""

    private: dict[int, Callable[[object], Region]]  # by slot: makes a thread's own region on first use
    signals: Signals
    skips_values: bool = False  # see `execute.Purpose`
    reads_through_cache: bool = False  # whether any non-coherent load has met memory that can be written
    faults: Faults = field(default_factory=Faults)
    assumptions: set[str] = field(default_factory=set)
    racy_reads: RacyReads = field(default_factory=RacyReads)
    tickets: Tickets = field(default_factory=Tickets)
    scatters: Scatters = field(default_factory=Scatters)
    shows_bug: Callable[["Memory"], bool] = lambda memory: memory.has_bug  # if need be, by asking the solver
    regions: dict[int, Region] = field(default_factory=dict)  # those that the running block sees, by slot
    _races: int = 0
    _own: dict[tuple[int, int], Region] = field(default_factory=dict)  # its threads', by slot and rank

    @property
    def has_bug(self) -> bool:
        return any(map(self.ends_the_run, self.faults.certain))

    def ends_the_run(self, fault: Fault) -> bool:
        """The first racy read ends a first run, since most are bugs. A later run has to find them all."""
        return not (fault.unless_unused and self.racy_reads.followed)

    def learn_from(self, earlier: "Memory") -> None:
        self.racy_reads = earlier.racy_reads.for_next_run()
        self.tickets = earlier.tickets.for_next_run()

    def begin_block(self, regions: Iterable[Region]) -> None:
        self.regions, self._own = {slot_of(region.base): region for region in regions}, {}

    def load(self, thread: Observer, port: Port, address: Value) -> list[Value]:
        if isinstance(address, int):
            # Most loads are of one cell that was used before, so it is in bounds and aligned.
            region = self.regions.get(slot_of(address))
            if region and port.count == 1 and port.size == region.unit and port.space == region.space:
                value = region.cells.get(offset := address - region.base)
                if value is not None and region.can_race:
                    return [
                        self._record(
                            thread, region, offset, Access(READS, thread.now, port, thread.guard, value)
                        )
                    ]
                if value is not None:
                    return [value]
            return self._load(thread, port, address, thread.guard)
        if self.skips_values and (region := safely_looked_up(self.regions, port, address, thread.guard)):
            return [any_cell(region, port) for _ in range(port.count)]
        if address.flags & TICKET:  # It stands for what is there, until the next run.
            self.tickets.are_wanted = True
            return [resize(address, WIDTH[address.kind], 8 * port.size)] * port.count
        values: list[Value] = [0] * port.count
        for number, (condition, target) in enumerate(self._targets(thread, port, address, READS)):
            here = self._load(thread, port, target, both(thread.guard, condition))
            # One of the targets is hit or a fault is reported, so the first needs no condition.
            chosen = condition if number else 1
            values = [select(chosen, new, old, 8 * port.size) for new, old in zip(here, values, strict=True)]
        return values

    def store(self, thread: Observer, port: Port, address: Value, values: list[Value]) -> None:
        for condition, target in self._targets(thread, port, address, WRITES):
            guard = both(thread.guard, condition)
            if region := self._find(thread, port, target, guard, WRITES):
                for index, value in enumerate(values):
                    offset = target - region.base + index * port.size
                    self._write(thread, port, region, offset, guard, value, WRITES)

    def update(
        self, thread: Observer, port: Port, address: Value, name: str, combine: Binary, operand: Value
    ) -> Value:
        """An atomic. Those of one `name` must commute, so that any one order of the threads stands for all.

        Returns what the memory held before, which depends on that order.
        """
        before: Value = 0
        ticket, width = None, 8 * port.size
        source = Junk("the result of an atom, and so on timing", None, port.where)
        self.faults.note_use(thread.guard, operand)
        for condition, target in self._targets(thread, port, address, UPDATES):
            guard = both(thread.guard, condition)
            if region := self._find(thread, port, target, guard, UPDATES):
                offset = target - region.base
                cells = [region.cell(at) for at in range(offset, offset + port.size, region.unit)]
                old = pack(cells, 8 * region.unit)
                new = combine(old, operand)
                self._write(thread, port, region, offset, guard, new, atomic_action(name))
                before = select(condition, old, before, width)
                is_count = name == f"add.b{width}" and condition == 1
                step = operand if is_count and isinstance(operand, int) else None
                ticket = self.tickets.take(_counter_at(thread, region, offset), old, step, source, width)
        return scrambled(before, source.what, port.where, width) if ticket is None else ticket

    def check(self, thread: Observer, port: Port, address: Value) -> None:
        """For a load whose value, and so whose timing, makes no difference."""
        for condition, target in self._targets(thread, port, address, READS):
            self._find(thread, port, target, both(thread.guard, condition), READS)

    def doubt_alignment(
        self, thread: Observer, region: Region, needed: int, where: str, guard: Value = 1
    ) -> None:
        message = f"{thread.now} needs the shared variable {region.name} to be aligned to {needed} bytes"
        doubt = f"That depends on where ptxas puts it, unless it is declared __align__({needed})."
        self.faults.add(Fault("misaligned", message, where, thread.coordinates, guard, doubt=doubt))

    def region(self, thread: Observer, address: int) -> Region | None:
        slot = slot_of(address)
        if slot not in self.private:
            return self.regions.get(slot)
        if (key := (slot, thread.now.rank)) not in self._own:
            self._own[key] = self.private[slot](thread.now)
        return self._own[key]

    def _load(self, thread: Observer, port: Port, address: int, guard: Value) -> list[Value]:
        region = self._find(thread, port, address, guard, READS)
        if region is None:
            return [0] * port.count  # The fault is reported, so any value will do.
        start, unit = address - region.base, region.unit
        cells = []
        for offset in range(start, start + port.size * port.count, unit):
            value = region.cell(offset)
            if region.can_race:
                value = self._record(thread, region, offset, Access(READS, thread.now, port, guard, value))
            cells.append(value)
        if unit == port.size:
            return cells
        each = port.size // unit
        return [pack(cells[first : first + each], 8 * unit) for first in range(0, len(cells), each)]

    def _write(
        self,
        thread: Observer,
        port: Port,
        region: Region,
        start: int,
        guard: Value,
        value: Value,
        action: str,
    ) -> None:
        width = 8 * region.unit
        if self.scatters.rows and is_row(region) and (has_flag(value, JUNK) or has_flag(guard, JUNK)):
            raise Refused(UNSUITED)  # Nobody looks at a row's results.
        if self.racy_reads.followed and region.space == "global":
            self.faults.note_use(guard, value)
        for index, piece in enumerate(split(value, port.size // region.unit, width)):
            offset = start + index * region.unit
            region.last_store[offset] = port.where
            if region.can_race:
                thread.has_written = True
                piece = self._record(thread, region, offset, Access(action, thread.now, port, guard, piece))
            region.cells[offset] = piece if guard == 1 else select(guard, piece, region.cell(offset), width)

    def _find(self, thread: Observer, port: Port, address: int, guard: Value, action: str) -> Region | None:
        """The region, ready for this access; or None, once the fault is noted."""
        region, size = self.region(thread, address), port.size * port.count
        if region is None or (port.space != region.space and port.space):
            kind, what = "out_of_bounds", f"the {port.space or 'generic'} address {address:#x}, in no buffer"
        elif not 0 <= (offset := address - region.base) <= region.size - size:
            extent = (
                f"{region.size // region.item} elements"
                if region.space == "global"
                else f"{region.size} bytes"
            )
            kind, what = "out_of_bounds", f"{size} bytes at {region.describe(offset)}, which has {extent}"
        elif offset % size:
            kind, what = "misaligned", f"{size} bytes at {region.describe(offset)}, which is not so aligned"
        elif region.read_only and action is not READS:
            kind, what = "input_written", f"{region.describe(offset)}, which is an input"
        else:
            if size > region.alignment:
                self.doubt_alignment(thread, region, size, port.where, guard)
            if port.size < region.unit:
                region.narrow(port.size)
            return region
        place = {"buffer": region.name, "byte": address - region.base} if region else {}
        self.faults.add(
            Fault(kind, f"{thread.now} {action} {what}", port.where, thread.coordinates | place, guard)
        )
        return None

    def _record(self, thread: Observer, region: Region, offset: int, access: Access) -> Value:
        """Note what is wrong with the access, and return the value that it really moves."""
        moved = access.value
        is_followed = self.racy_reads.followed and access.action is READS
        if is_followed and (racy := self.racy_reads.with_junk(region, offset, access)):
            self.assumptions.add(f"the read at {access.port.where} races, but its value is never used")
            moved, access = racy.value, access._replace(guard=racy.guard)
        history, route = region.histories.get(offset), access.port.route
        if history is None:
            if region in self.scatters.tables:
                raise Refused(UNSUITED)
            history = region.histories[offset] = History(sole_user=thread, settled=thread.block.settled)
        elif history.settled is not thread.block.settled and region.space == "shared":
            history.forget(thread.block.settled)
        if route is not Route.PLAIN:
            self.reads_through_cache |= route is Route.NON_COHERENT
            if route is Route.ASYNC_PROXY and access.action is READS:
                self.faults.extend(hazards.unfenced(thread, region, offset, access, history))
        if self.reads_through_cache and region.space == "global":
            self.faults.extend(hazards.stale_reads(region, offset, access, history))
        if access.guard == 0 or not (rivals := history.record(thread, access)):
            return moved
        return self._contend(thread, region, offset, access, rivals, moved)

    def _contend(
        self,
        thread: Observer,
        region: Region,
        offset: int,
        access: Access,
        rivals: list[Access],
        value: Value,
    ) -> Value:
        width, where = 8 * region.unit, access.port.where
        if access.guard != 1:
            rivals = [rival for rival in rivals if not exclude_each_other(access.guard, rival.guard)]
        if access.action is READS:
            # Reading ahead of a copy does no harm as long as the value is not used.
            if copies := [r for r in rivals if r.moment.completion and not r.moment.completion.was_awaited]:
                what = "the target of an asynchronous copy before the wait for it"
                value = junk(Junk(what, (copies[0].moment, offset), copies[0].port.where), f"b{width}")
                rivals = [rival for rival in rivals if rival not in copies]
        elif access.action is not WRITES:
            others = [r for r in rivals if r.action not in (READS, WRITES) and access.is_atomic_with(r)]
            if any(other.action != access.action for other in others):  # No race, but they do not commute.
                value = integer("xor", width)(
                    value, arbitrary("the order of different atomics", where, width)
                )
            rivals = [r for r in rivals if r.action in (READS, WRITES) or not access.is_atomic_with(r)]
        for rival in hazards.worth_reporting(rivals):
            self._note_race(thread, region, offset, access, rival)
        return value

    def _note_race(
        self, thread: Observer, region: Region, offset: int, access: Access, rival: Access
    ) -> None:
        if is_row(region):
            raise Refused(UNSUITED)
        self._races += 1
        if self._races == _MANY_RACES and self.shows_bug(self):  # A scatter's would run into millions.
            raise Stuck
        read = next(filter(_gives_a_value, (access, rival)), None)
        if read is rival and hazards.waits_for(thread, access, rival, self.signals):
            self.assumptions.add(_STORES_WAIT)
            return
        # A cell may have thousands of rivals, so what is known already is not described again.
        if read and self.racy_reads.is_found(region, offset, read):
            return
        if not read and self.faults.has_certain("race", access.port.where):
            return
        race = hazards.race(thread, region, offset, access, rival, self.signals)
        if self.skips_values and not race.doubt and _may_store_the_same(region.histories[offset]):
            race = replace(
                race, doubt="That is harmless if the values are equal, and they were not worked out."
            )
        if read and not race.doubt:
            race = replace(race, unless_unused=True)
            self.racy_reads.note(region, offset, read, race)
        self.faults.add(race)

    def _targets(self, thread: Observer, port: Port, address: Value, action: str) -> list[tuple[Value, int]]:
        """Each address that this one can be, with the condition for it."""
        if isinstance(address, int):
            return [(1, address)]
        if address.flags & TICKET:
            self.tickets.are_wanted = True
            return []
        if self.skips_values and (in_a_row := self._in_a_row(thread, port, address, action)):
            return [(1, in_a_row)]
        if found := cases(address, thread.guard):
            return found
        if address.flags & ARBITRARY:
            raise Refused(f"its address depends on {source_of(address, ARBITRARY).what}")
        for chosen, option in pointers(address):
            guard = both(thread.guard, chosen)
            within = (
                [(1, option)]
                if isinstance(option, int)
                else self._cells_in_reach(thread, port, option, guard, action)
            )
            found = found + [(both(chosen, condition), target) for condition, target in within]
        return found

    def _in_a_row(self, thread: Observer, port: Port, address: Term, action: str) -> int | None:
        """See `scatters.py`."""
        region = self.regions.get(slot_of(one_of(address))) if sole_index(address) else None
        if not region or not (
            found := self.scatters.place(region, port, address, thread.guard, action is WRITES)
        ):
            return None
        row, target, can_stray = found
        self.regions[slot_of(row.base)] = row
        if can_stray:
            self._note_strays(thread, port, region, address, thread.guard, action)
        return target

    def _note_strays(
        self, thread: Observer, port: Port, region: Region, address: Term, guard: Value, action: str
    ) -> None:
        message = f"{thread.now} {action} at an address that the data can put outside {region.name}"
        condition = both(guard, strays(region, address, port.size * port.count))
        self.faults.add(
            Fault(
                "out_of_bounds", message, port.where, thread.coordinates | {"buffer": region.name}, condition
            )
        )

    def _cells_in_reach(
        self, thread: Observer, port: Port, address: Term, guard: Value, action: str
    ) -> list[tuple[Value, int]]:
        region, size = self.region(thread, one_of(address)), port.size * port.count
        if region is None:
            raise Refused("its address depends on the data, and may be in any buffer")
        width, (low, high) = WIDTH[address.kind], bounds(address)
        self._note_strays(thread, port, region, address, guard, action)
        targets = range(
            max(low - low % size, region.base), min(high, region.base + region.size - size) + 1, size
        )
        if len(targets) > MAX_CASES:
            raise Refused(f"its address depends on the data and can take more than {MAX_CASES} values")
        return [(integer("ieq", width)(address, target), target) for target in targets]


def _gives_a_value(access: Access) -> bool:
    return access.action is READS and access.port.route is not Route.CONTROL


def _counter_at(thread: Observer, region: Region, offset: int) -> Hashable:
    """A store starts a new count."""
    history = region.histories.get(offset)
    store = history.writes[-1].moment[:4] if history and history.writes else None
    return region.base, offset, thread.now.block if region.space != "global" else None, store


def _may_store_the_same(history: History) -> bool:
    """Whether the last two stores are by different threads, and of values that may be anything."""
    stores = [w for w in history.writes[-2:] if has_flag(w.value, ARBITRARY)]
    return len({(store.moment.block, store.moment.rank) for store in stores}) == 2
