"""Each buffer and variable is a region far from all others, so that a stray address names its owner."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from basalt_cert.proofs.ptx.races import History
from basalt_cert.proofs.ptx.terms import Input, Junk, Term, Value, junk, renamed, variable
from basalt_cert.proofs.ptx.values import pack, part

MAX_SHORT_ADDRESSES = 255
MOST_ALIGNED = 1024

Offsets: TypeAlias = tuple[tuple[str, int], ...]  # by input buffer, in elements


def base_address(number: int) -> int:
    """Where a region starts: in the middle of a slot of its own. Numbers start at one."""
    return (2 * number + 1) << 39


def short_address(number: int) -> int:
    """Likewise, for an address that must fit in 32 bits."""
    return (2 * number + 1) << 23


def slot_of(address: int) -> int:
    return address >> 40 << 8 or address >> 24


class Moved(NamedTuple):
    """What one block computed, standing for what another computes from the inputs at these offsets."""

    template: Value
    offsets: Offsets
    where: str

    def value(self) -> Value:
        if isinstance(self.template, int) or not any(offset for _, offset in self.offsets):
            return self.template
        return renamed(self.template, _moved_input, self.offsets)


def _moved_input(term: Term, offsets: Offsets) -> Term:
    source: Input = term.data
    return variable(source._replace(cell=source.cell + dict(offsets)[source.buffer]), term.kind)


@dataclass(eq=False, slots=True)
class Region:
    name: str
    space: str
    base: int
    size: int
    item: int  # bytes in an element
    initial: Callable[[int], Value]  # an element's first value, by its index
    read_only: bool = False
    is_given: bool = False  # its first values are inputs
    is_table: bool = False  # its first values are constants, and not all the same
    alignment: int = MOST_ALIGNED  # what its real address is sure to have
    can_race: bool = field(init=False)
    unit: int = field(init=False)  # bytes in a cell: an element, until a narrower access splits them
    cells: dict[int, Value] = field(default_factory=dict)
    moved: dict[int, Moved] = field(default_factory=dict)  # by index: elements that have no cells yet
    counted_only: int = 0  # elements that were written, but whose values nobody needs
    histories: dict[int, History] = field(default_factory=dict)
    last_store: dict[int, str] = field(default_factory=dict)  # where in the source, by offset

    def __post_init__(self) -> None:
        self.unit = self.item
        self.can_race = not self.read_only and self.space in ("global", "shared")

    def cell(self, offset: int) -> Value:
        value = self.cells.get(offset)
        if value is None:
            index, within = divmod(offset, self.item)
            whole = self.moved[index].value() if index in self.moved else self.initial(index)
            value = self.cells[offset] = part(whole, 8 * within, 8 * self.unit)
        return value

    def offsets(self, index: int) -> range:
        return range(index * self.item, (index + 1) * self.item, self.unit)

    def element(self, index: int) -> Value:
        return pack([self.cell(offset) for offset in self.offsets(index)], 8 * self.unit)

    def written(self) -> list[int]:
        """The indices of the elements that some store reached."""
        return sorted({offset // self.item for offset in self.last_store}.union(self.moved))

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


def unwritten(name: str, space: str, base: int, size: int, alignment: int, owner: object) -> Region:
    """Memory as a kernel finds it when nobody has filled it."""

    def initial(index: int) -> Value:
        return junk(Junk(f"byte {8 * index} of the {space} variable {name}", owner), "b64")

    return Region(name, space, base, size, 8, initial, alignment=alignment)
