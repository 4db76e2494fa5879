"""A proof file's buffers, as regions of symbolic memory."""

from collections.abc import Iterator, Mapping

from basalt_cert.proofs.ptx.arguments import address_of
from basalt_cert.proofs.ptx.regions import Region, base_address
from basalt_cert.proofs.ptx.spec import Buffer, Pointer
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Input, Junk, Value, junk, variable

_FIRST_BUFFER = 1 << 20  # Past the numbers of all variables.


def regions_of(buffers: Mapping[str, Buffer], side: str) -> dict[str, Region]:
    regions = dict[str, Region]()
    for number, (name, buffer) in enumerate(buffers.items()):
        regions[name] = region_of(name, buffer, number, side, regions)
    return regions


def region_of(name: str, buffer: Buffer, number: int, side: str, others: Mapping[str, Region]) -> Region:
    def initial(index: int) -> Value:
        if not buffer.is_given:
            return junk(Junk(f"{name}[{index}]", side), buffer.kind)
        if not buffer.contents:
            return _input(name, buffer, index)
        value = buffer.contents[index]
        return (address_of(value, others) if isinstance(value, Pointer) else value) % (1 << 8 * item)

    item, base = WIDTH[buffer.kind] // 8, base_address(_FIRST_BUFFER + number)
    is_table = bool(buffer.contents) or (buffer.distinct and buffer.sorted)
    return Region(
        name,
        "global",
        base,
        buffer.count * item,
        item,
        initial,
        buffer.role == "input",
        buffer.is_given,
        is_table,
    )


def _input(name: str, buffer: Buffer, index: int) -> Value:
    if buffer.kind in FLOATS:
        return variable(Input(name, index), buffer.kind)
    low, high = buffer.range
    if buffer.distinct and buffer.sorted:  # It has to leave room for the others.
        low, high = low + index, high - (buffer.count - 1 - index)
    if low == high:
        return low % (1 << WIDTH[buffer.kind])
    return variable(Input(name, index, low, high, buffer.distinct, buffer.sorted), buffer.kind)


def assumptions(buffers: Mapping[str, Buffer]) -> Iterator[str]:
    for name, buffer in buffers.items():
        if buffer.contents:
            yield f"{name} holds the values that were given for it"
        elif (buffer.min, buffer.max, buffer.distinct, buffer.sorted) != (None, None, False, False):
            orders = [order for order in ("distinct", "sorted") if getattr(buffer, order)]
            yield f"{name} holds {' '.join([*orders, 'values'])} from {buffer.range[0]} to {buffer.range[1]}"
