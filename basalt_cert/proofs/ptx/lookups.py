"""Loads from an input at an index that comes from the data. For safety, any value will do for them."""

from collections.abc import Mapping

from basalt_cert.proofs.ptx.feasibility import is_impossible
from basalt_cert.proofs.ptx.races import Port
from basalt_cert.proofs.ptx.ranges import bounds, low_zeros, one_of
from basalt_cert.proofs.ptx.regions import Region, slot_of
from basalt_cert.proofs.ptx.terms import (
    FLOATS,
    JUNK,
    PER_BLOCK,
    WIDTH,
    Term,
    Value,
    arbitrary,
    arbitrary_within,
    both,
    negate,
)
from basalt_cert.proofs.ptx.values import integer


def safely_looked_up(regions: Mapping[int, Region], port: Port, address: Term, guard: Value) -> Region | None:
    """The buffer, if nothing can write it, and for all data the load is aligned and stays inside it."""
    if address.flags & (JUNK | PER_BLOCK) or not (region := regions.get(slot_of(one_of(address)))):
        return None
    if not region.is_given or not region.read_only or port.space not in ("", region.space):
        return None
    if region.is_table:  # What it holds may be a pointer.
        return None
    return region if is_impossible(strays(region, address, port.size * port.count), guard) else None


def strays(region: Region, address: Term, size: int) -> Value:
    """The condition under which an access is outside the region, or misaligned."""
    width, (low, high) = WIDTH[address.kind], bounds(address)
    offset = integer("isub", width)(address, region.base)
    is_inside = region.base <= low and high + size <= region.base + region.size
    fits = 1 if is_inside else integer("ult", width)(offset, max(region.size - size + 1, 0))
    is_aligned = (1 << low_zeros(address)) % size == 0
    aligned = 1 if is_aligned else integer("ieq", width)(integer("and", width)(offset, size - 1), 0)
    return negate(both(fits, aligned))


def any_cell(region: Region, port: Port) -> Value:
    """Of an input. An index keeps its range, so that what it looks up can be shown to be in bounds."""
    what, first = "an input that was not looked up", region.initial(0)
    if isinstance(first, int) or first.kind in FLOATS or port.size != region.item:
        return arbitrary(what, port.where, 8 * port.size)
    return arbitrary_within(first.data.low, first.data.high, what, first.kind)
