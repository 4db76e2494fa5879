"""Accesses at distinct indices, such as `y[slot[i]]`, without a case for each value of each index.

If each element of a buffer can be reached by just one value of the indices, then two distinct indices never
meet. So each index gets a region of its own to stand for the elements that it reaches, its row. This serves
safety alone, and only to prove: where it does not suit, it is refused, and every value is tried after all.
"""

from dataclasses import dataclass, field, replace

from basalt_cert.proofs.ptx.races import ATOMIC_ROUTES, Port, Route
from basalt_cert.proofs.ptx.ranges import addresses_by_value, sole_index
from basalt_cert.proofs.ptx.regions import Region, base_address
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import Term, Value, arbitrary

UNSUITED = "its accesses at distinct indices have to be tried one by one"
_FEW_VALUES = 32  # These are as quick to try.
_FIRST_ROW = 1 << 21  # past the numbers of all buffers


@dataclass
class _Table:
    """A buffer's elements, by the value of the index and by their place in the row."""

    indices: str  # the buffer or the counter that they all come from
    elements: dict[tuple[int, int], int] = field(default_factory=dict)
    places: dict[int, tuple[int, int]] = field(default_factory=dict)
    width: int = 0
    known: dict[tuple[int, int], tuple[int, bool]] = field(default_factory=dict)  # what `enter` has returned

    def enter(self, region: Region, addresses: dict[int, int], size: int) -> tuple[int, bool]:
        """The access's first place in a row, and whether it can stray."""
        if (key := (id(addresses), size)) in self.known:
            return self.known[key]
        offsets = {value: address - region.base for value, address in addresses.items()}
        firsts = {
            v: at // region.item
            for v, at in offsets.items()
            if 0 <= at <= region.size - size and not at % size
        }
        count, new = size // region.item, self.width + -self.width % (size // region.item)
        place = next((self.places[first][1] for first in firsts.values() if first in self.places), new)
        self.width = max(self.width, place + count)
        for value, first in firsts.items():
            for step in range(count):
                element, cell = first + step, (value, place + step)
                if (
                    self.places.setdefault(element, cell) != cell
                    or self.elements.setdefault(cell, element) != element
                ):
                    raise Refused(UNSUITED)
        if place % count or self.width * region.item > region.size:
            raise Refused(UNSUITED)
        self.known[key] = place, len(firsts) < len(addresses)
        return self.known[key]


@dataclass
class Scatters:
    tables: dict[Region, _Table] = field(default_factory=dict)
    rows: dict[tuple[Region, Term], Region] = field(default_factory=dict)

    def place(
        self, region: Region, port: Port, address: Term, guard: Value, is_store: bool
    ) -> tuple[Region, int, bool] | None:
        """If the access suits: its row, its address there, and whether it can stray from the buffer."""
        index, size = sole_index(address), port.size * port.count
        if not index or not index.data.is_distinct or index.data.high - index.data.low < _FEW_VALUES:
            return None
        holds_inputs = region.is_given and not (region.is_table or region.last_store or region.moved)
        if (
            (region.space, region.can_race, bool(region.histories)) != ("global", True, False)
            or port.space not in ("", "global")
            or port.route not in (Route.PLAIN, *ATOMIC_ROUTES)
            or size % region.item
            or not (is_store or holds_inputs)
        ):
            return None
        table = self.tables.setdefault(region, _Table(index.data.buffer))
        if table.indices != index.data.buffer:
            raise Refused(UNSUITED)
        place, can_stray = table.enter(region, addresses_by_value(address, guard), size)
        region.counted_only = len(table.places) if is_store else region.counted_only
        if (region, index) not in self.rows:
            self.rows[region, index] = _row(region, _FIRST_ROW + len(self.rows))
        row = self.rows[region, index]
        return row, row.base + place * region.item, can_stray


def is_row(region: Region) -> bool:
    return region.base >= base_address(_FIRST_ROW)


def _row(region: Region, number: int) -> Region:
    def initial(_: int) -> Value:
        return arbitrary(f"what {region.name} held", "", 8 * region.item)

    return replace(
        region, base=base_address(number), initial=initial, cells={}, moved={}, histories={}, last_store={}
    )
