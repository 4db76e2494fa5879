"""Memory. Each buffer and variable is a region far from all others, so a stray address names its owner."""

from collections.abc import Callable
from dataclasses import dataclass, field

from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.faults import Fault, Faults
from basalt_cert.proofs.ptx.races import Access, History
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import (
    FLOATS,
    ORDERED,
    WIDTH,
    Input,
    Junk,
    Term,
    Value,
    both,
    junk,
    negate,
    remembered,
    variables,
)
from basalt_cert.proofs.ptx.thread import Thread
from basalt_cert.proofs.ptx.values import Binary, integer, pack, part, select, split

MAX_SHARED_VARIABLES = 255  # Their addresses must fit in 32 bits.
_MAX_TARGETS = 4096


def base_address(number: int, space: str) -> int:
    """Where a region starts: in the middle of a slot of its own. Numbers start at one."""
    return (2 * number + 1) << (23 if space == "shared" else 39)


def slot_of(address: int) -> int:
    return address >> 40 << 8 or address >> 24


@dataclass(eq=False)
class Region:
    name: str
    space: str
    base: int
    size: int
    item: int  # bytes in an element
    initial: Callable[[int], Value]  # an element's first value, by its index
    read_only: bool = False
    unit: int = 0  # bytes in a cell: an element, until a narrower access splits them
    cells: dict[int, Value] = field(default_factory=dict)
    histories: dict[int, History] = field(default_factory=dict)
    last_store: dict[int, str] = field(default_factory=dict)  # where in the source, by offset

    def __post_init__(self) -> None:
        self.unit = self.item
        self.can_race = not self.read_only and self.space in ("global", "shared")

    def cell(self, offset: int) -> Value:
        value = self.cells.get(offset)
        if value is None:
            index, within = divmod(offset, self.item)
            value = self.cells[offset] = part(self.initial(index), 8 * within, 8 * self.unit)
        return value

    def element(self, index: int) -> Value:
        offsets = range(index * self.item, (index + 1) * self.item, self.unit)
        return pack([self.cell(offset) for offset in offsets], 8 * self.unit)

    def narrow(self, unit: int) -> None:
        starts, width = range(0, self.unit, unit), 8 * unit
        self.cells = {at + i: part(cell, 8 * i, width) for at, cell in self.cells.items() for i in starts}
        self.histories = {
            at + i: history.narrowed(8 * i, width) for at, history in self.histories.items() for i in starts
        }
        self.unit = unit

    def describe(self, offset: int) -> str:
        if self.space == "global":
            return f"{self.name}[{offset // self.item}]"
        return f"byte {offset} of the {self.space} variable {self.name}"


@dataclass(frozen=True)
class Port:
    """How one instruction reaches memory."""

    space: str  # or "" for a generic address
    size: int  # bytes in each value
    count: int  # values in a vector
    where: str


@dataclass
class Memory:
    private: dict[int, Callable[[object], Region]]  # by slot: makes a thread's own region on first use
    faults: Faults = field(default_factory=Faults)
    has_fence: bool = False

    def load(self, thread: Thread, port: Port, address: Value) -> list[Value]:
        if isinstance(address, int):
            return self._load(thread, port, address, thread.guard)
        values: list[Value] = [0] * port.count
        for number, (condition, target) in enumerate(self._targets(thread, port, address, "reads")):
            here = self._load(thread, port, target, both(thread.guard, condition))
            # One of the targets is hit or a fault is reported, so the first needs no condition.
            chosen = condition if number else 1
            values = [select(chosen, new, old, 8 * port.size) for new, old in zip(here, values, strict=True)]
        return values

    def store(self, thread: Thread, port: Port, address: Value, values: list[Value]) -> None:
        for condition, target in self._targets(thread, port, address, "writes"):
            guard = both(thread.guard, condition)
            if region := self._find(thread, port, target, guard, "writes"):
                for index, value in enumerate(values):
                    offset = target - region.base + index * port.size
                    self._write(thread, port, region, offset, guard, value, "writes")

    def update(
        self, thread: Thread, port: Port, address: Value, name: str, op: Binary, operand: Value
    ) -> None:
        """An atomic whose operation commutes, so that any one order of the threads stands for all."""
        for condition, target in self._targets(thread, port, address, "updates"):
            guard = both(thread.guard, condition)
            if region := self._find(thread, port, target, guard, "updates"):
                offset = target - region.base
                cells = [region.cell(at) for at in range(offset, offset + port.size, region.unit)]
                value = op(pack(cells, 8 * region.unit), operand)
                self._write(thread, port, region, offset, guard, value, f"applies an atomic {name} to")

    def _load(self, thread: Thread, port: Port, address: int, guard: Value) -> list[Value]:
        region = self._find(thread, port, address, guard, "reads")
        if region is None:
            return [0] * port.count  # The fault is reported, so any value will do.
        start, unit = address - region.base, region.unit
        cells = []
        for offset in range(start, start + port.size * port.count, unit):
            cells.append(region.cell(offset))
            if region.can_race:
                self._record(
                    thread, region, offset, Access("reads", thread.now, port.where, guard, cells[-1])
                )
        if unit == port.size:
            return cells
        each = port.size // unit
        return [pack(cells[first : first + each], 8 * unit) for first in range(0, len(cells), each)]

    def _write(
        self, thread: Thread, port: Port, region: Region, start: int, guard: Value, value: Value, action: str
    ) -> None:
        width = 8 * region.unit
        region.last_store[start] = port.where
        for index, piece in enumerate(split(value, port.size // region.unit, width)):
            offset = start + index * region.unit
            if region.can_race:
                thread.has_written = True
                self._record(thread, region, offset, Access(action, thread.now, port.where, guard, piece))
            region.cells[offset] = piece if guard == 1 else select(guard, piece, region.cell(offset), width)

    def _region(self, thread: Thread, address: int) -> Region | None:
        slot = slot_of(address)
        region = thread.regions.get(slot)
        if region is None and slot in self.private:
            region = thread.regions[slot] = self.private[slot](thread.now)
        return region

    def _find(self, thread: Thread, port: Port, address: int, guard: Value, action: str) -> Region | None:
        """The region, ready for this access; or None, once the fault is noted."""
        region, size = self._region(thread, address), port.size * port.count
        if region is None or port.space not in ("", region.space):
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
        elif region.read_only and action != "reads":
            kind, what = "input_written", f"{region.describe(offset)}, which is an input"
        else:
            if port.size < region.unit:
                region.narrow(port.size)
            return region
        details = _who(thread) | ({"buffer": region.name, "byte": address - region.base} if region else {})
        self.faults.add(Fault(kind, f"{thread.now} {action} {what}", port.where, details, guard))
        return None

    def _record(self, thread: Thread, region: Region, offset: int, access: Access) -> None:
        history = region.histories.get(offset)
        if history is None:
            history = region.histories[offset] = History(sole_user=thread)
        rivals = history.record(thread, access)
        if not rivals or self.faults.has_certain("race", access.where):
            return
        # Equality is transitive, so among plain stores one rival speaks for all.
        plain = [rival for rival in rivals if rival.guard == 1 and rival.action == "writes"]
        for rival in plain[:1] + [rival for rival in rivals if rival.guard != 1 or rival.action != "writes"]:
            message = (
                f"{thread.now} {access.action} {region.describe(offset)}, and {rival.moment} {rival.action} "
                f"it at {rival.where}, with no barrier between them"
            )
            other = {"other_thread": rival.moment.position, "other_block": rival.moment.block}
            details = _who(thread) | other | {"buffer": region.name, "byte": offset}
            stores = (access.value, rival.value, 8 * region.unit)
            harmless_if = stores if access.action == rival.action == "writes" else None
            guard = both(access.guard, rival.guard)
            self.faults.add(Fault("race", message, access.where, details, guard, harmless_if))

    def _targets(self, thread: Thread, port: Port, address: Value, action: str) -> list[tuple[Value, int]]:
        """Each address that this one can be, with the condition for it."""
        if isinstance(address, int):
            return [(1, address)]
        if address.flags & ORDERED:
            raise Refused(
                "its address depends on what an atomic returned, and so on the order of the threads"
            )
        if cases := _cases(address):
            return cases
        region = self._region(thread, Evaluator(lambda _: 0).value(address))
        size = port.size * port.count
        if region is None or region.size > _MAX_TARGETS * size:
            raise Refused(f"its address depends on the data and can take more than {_MAX_TARGETS} values")
        offset = integer("isub", 64)(address, region.base)
        fits = integer("ult", 64)(offset, max(region.size - size + 1, 0))
        aligned = integer("ieq", 64)(integer("and", 64)(offset, size - 1), 0)
        message = f"{thread.now} {action} at an address that the data can put outside {region.name}"
        strays = both(thread.guard, negate(both(fits, aligned)))
        self.faults.add(
            Fault("out_of_bounds", message, port.where, _who(thread) | {"buffer": region.name}, strays)
        )
        targets = range(region.base, region.base + region.size - size + 1, size)
        return [(integer("ieq", 64)(address, target), target) for target in targets]


@remembered
def _cases(address: Term) -> list[tuple[Value, int]]:
    """The address for each value of the one small integer that it depends on, if that is so."""
    index, *others = variables(address)
    source, width = index.data, WIDTH[index.kind]
    if (
        others
        or index.kind in FLOATS
        or not isinstance(source, Input)
        or source.high - source.low >= _MAX_TARGETS
    ):
        return []

    def case(bits: int) -> tuple[Value, int]:
        return integer("ieq", width)(index, bits), Evaluator(lambda _: bits).value(address)

    return [case(value % (1 << width)) for value in range(source.low, source.high + 1)]


def _who(thread: Thread) -> dict[str, object]:
    return {"thread": thread.now.position, "block": thread.now.block}


def unwritten(name: str, space: str, base: int, size: int, owner: object) -> Region:
    """Shared or local memory as a kernel finds it."""

    def initial(index: int) -> Value:
        return junk(Junk(f"byte {8 * index} of the {space} variable {name}", owner), "b64")

    return Region(name, space, base, size, 8, initial)
