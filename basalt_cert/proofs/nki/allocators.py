"""`nki.compiler.sbuf` and `nki.compiler.psum`, with which a kernel in the older style places its tiles."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from basalt_cert.proofs.nki import tiles
from basalt_cert.proofs.nki.expressions import repeat
from basalt_cert.proofs.nki.machine import Address, Coords, Memory, Storage, current
from basalt_cert.proofs.nki.shapes import flattened, identical
from basalt_cert.proofs.nki.stops import Unmodelled
from basalt_cert.proofs.nki.terms import variables
from basalt_cert.proofs.nki.tiles import Buffer, as_shape
from basalt_cert.proofs.nki.values import Module, counting

Where = Callable[[Storage, Coords], Address]  # of the block with these indices


def _bank() -> int:
    limits = current().limits
    return limits.psum_bytes // limits.psum_banks


def _slot(block: Coords, counts: Sequence[Any]) -> Any:
    """The blocks take turns in `counts` places along each axis."""
    if not counts:
        return 0
    if len(counts) != len(block):
        raise Unmodelled("`mod_alloc` with other than one count for each block dimension is not modelled")
    return flattened(tuple(i % n for i, n in zip(block, as_shape(counts), strict=True)), as_shape(counts))


def _sbuf_modulo(*, base_addr: Any, base_partition: Any = 0, num_free_tiles: Any = ()) -> Buffer:
    def where(storage: Storage, block: Coords) -> Address:
        return Address(base_partition, base_addr + _slot(block, num_free_tiles) * storage.bytes_a_partition)

    return Buffer("SBUF", place=partial(_place, where))


def _psum_modulo(
    *, base_bank: Any, base_addr: Any = 0, base_partition: Any = 0, num_bank_tiles: Any = ()
) -> Buffer:
    def where(_storage: Storage, block: Coords) -> Address:
        return Address(base_partition, (base_bank + _slot(block, num_bank_tiles)) * _bank() + base_addr)

    return Buffer("PSUM", place=partial(_place, where))


def _by_function(memory: Memory, func: Callable[..., Any]) -> Buffer:
    def where(storage: Storage, block: Coords) -> Address:
        found = as_shape(func(block, storage.shape[storage.blocks], storage.bytes_a_partition))
        bank, partition, byte = found if memory == "PSUM" else (0, *found)
        return Address(partition, bank * _bank() + byte)

    return Buffer(memory, place=partial(_place, where))


def _place(where: Where, storage: Storage) -> Address | None:
    """The tile's address, if it has just one and we can be sure of it."""
    machine, start = current(), where(storage, (0,) * storage.blocks)
    first = machine.first_addresses.setdefault(storage.place, start)
    if not identical(first, start) or variables(*start).intersection(storage.loops):
        # That compiler reads the body of a loop once, so an address that seems to move may well stay put.
        machine.remarks.add("Addresses from an allocator are checked only until they change at that line.")
        return None
    if not storage.blocks:
        return start

    def check(block: Coords) -> None:
        if len(block) == storage.blocks:
            tiles.require_inside(storage, where(storage, block))
        else:
            repeat(
                (storage.place, len(block)), counting(storage.shape[len(block)]), lambda i: check((*block, i))
            )

    check(())
    machine.remarks.add(
        "Tiles with block dimensions, at addresses of the kernel's, are taken not to overlap."
    )
    return None


def allocators(memory: Memory) -> Module:
    members = {
        "alloc": partial(_by_function, memory),
        "mod_alloc": _sbuf_modulo if memory == "SBUF" else _psum_modulo,
        "auto_alloc": lambda: Buffer(memory),
    }
    return Module(f"nki.compiler.{memory.lower()}", members)
