"""What the compute engines can reach, as AWS's Trainium/Inferentia2 Architecture Guide for NKI gives it.

DMA is not bound by these rules: it reaches any partition of SBUF.
"""

from collections.abc import Iterable
from enum import Enum
from typing import Any

from basalt_cert.proofs.nki.machine import Coords, Memory, Tensor, all_lanes, current
from basalt_cert.proofs.nki.shapes import size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, Truth, choose, every, some

QUADRANT = 32  # partitions
_LONGEST_STREAM = {"SBUF": 1 << 16, "PSUM": 1 << 12}  # elements that an engine takes from one partition


class Engine(Enum):
    unknown = 0  # the compiler chooses
    tensor = 1
    scalar = 2
    gpsimd = 3
    dma = 4
    sync = 6
    vector = 5

    def __str__(self) -> str:
        return "the GpSimd Engine" if self is Engine.gpsimd else f"the {self.name.title()} Engine"


def require_generation(least: int, what: str) -> None:
    machine = current()
    if machine.limits.generation < least:
        needs = f"{what} needs NeuronCore-v{least} or newer"
        if not machine.is_target_chosen:
            raise Unmodelled(f"{needs}, and the proof file names no `target`")
        raise Violation("engine", f"{needs}, and the `target` has v{machine.limits.generation}.")


def require_engine(what: str, asked: Any, able: tuple[Engine, ...], operands: Iterable[Any]) -> None:
    """`what` runs on one of `able`, which is the one that the kernel `asked` for, if it asked."""
    if not isinstance(asked, Engine):
        raise Unmodelled(f"`engine={asked!r}` is not modelled; use a member of `nki.isa.engine`")
    if asked is not Engine.unknown and asked not in able:
        raise Violation("engine", f"{what} runs on {' or '.join(map(str, able))}, not on {asked}.")
    if asked is Engine.gpsimd or able == (Engine.gpsimd,):
        for tile in _on_chip(operands):
            if tile.storage.memory == "PSUM":
                raise Violation(
                    "placement",
                    f"{what} runs on {Engine.gpsimd}, which cannot reach PSUM, but uses {tile.storage.name}.",
                )


def _on_chip(operands: Iterable[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor) and x.is_on_chip and not x.blocks]


def first_partition(tile: Tensor) -> Int:
    """Counted from the tile's own first partition, unless the kernel chose where that is."""
    base = tile.storage.address.partition if tile.storage.address else 0
    return base + tile.locate((0,) * len(tile.shape))[tile.storage.blocks]


def may_start_at(start: Int, count: Int) -> Truth:
    """Up to 32 partitions start at any quadrant, up to 64 at either half, and more only at 0."""
    at_half = every(count <= 2 * QUADRANT, start % (2 * QUADRANT) == 0)
    return some(start == 0, at_half, every(count <= QUADRANT, start % QUADRANT == 0))


def require_start(tile: Tensor, count: Int) -> None:
    start = first_partition(tile)

    def explain() -> str:
        allowed = "0, 32, 64 or 96" if count <= QUADRANT else "0 or 64" if count <= 2 * QUADRANT else "0"
        return (
            f"This operand starts at partition {start} of {tile.storage.name}. A compute engine "
            f"can start {count} partition{'s' if count > 1 else ''} only at {allowed}."
        )

    current().require(some(size(tile.shape) == 0, may_start_at(start, count)), "partition", explain)


def require_reachable(operands: Iterable[Any], mask: Any = None) -> None:
    """Each tile must be a run of neighbouring partitions, from a start that the engines are wired to."""
    for tile in _on_chip(operands):
        if not tile.is_whole or tile.storage.address:
            _require_partitions(tile, is_masked=mask is not None or tile.live is not all_lanes)


def _require_partitions(tile: Tensor, is_masked: bool) -> None:
    if not tile.shape:
        return
    machine, axis, origin = current(), tile.storage.blocks, (0,) * len(tile.shape)
    first = tile.locate(origin)[axis]
    # A step of 0 is a broadcast, for which the compiler first copies the one partition to the others.
    step = tile.locate((1, *origin[1:]))[axis] - first
    count = choose(step == 0, 1, tile.shape[0])
    is_dense = some(tile.shape[0] <= 1, step == 0, step == 1, size(tile.shape) == 0)
    if is_masked and not every(is_dense, may_start_at(first_partition(tile), count)):
        # The mask may cut the operand down to partitions that are fine, and we do not work out which.
        raise Unmodelled("a masked operand that skips partitions, or starts at an odd one, is not modelled")

    def in_line(at: Coords) -> Truth:
        return tile.locate(at)[axis] == first + step * at[0]

    message = (
        f"A compute engine takes neighbouring partitions in order, unlike this view of {tile.storage.name}."
    )
    machine.require(is_dense, "partition", lambda: message)
    machine.require_all(tile.shape, in_line, "partition", lambda _: message)
    require_start(tile, count)


def require_streamable(operands: Iterable[Any]) -> None:
    for tile in _on_chip(operands):
        _require_short(tile)


def _require_short(tile: Tensor) -> None:
    memory, length = tile.storage.memory, size(tile.shape[1:])
    limit = _LONGEST_STREAM[memory]
    current().require(
        length <= limit,
        "shape",
        lambda: f"An operand has {length} elements a partition; from {memory}, an instruction takes {limit}.",
    )


def require_room_together(operands: Iterable[Any]) -> None:
    """The compiler spills live tiles that do not fit, but it cannot spill what an instruction is reading."""
    for memory in ("SBUF", "PSUM"):
        # Parts of tiles are left out, since only the part needs to be there. Placed tiles may share bytes.
        tiles = {
            tile.storage: tile
            for tile in _on_chip(operands)
            if tile.storage.memory == memory and tile.is_whole and not tile.storage.is_placed
        }
        if len(tiles) > 1:
            _require_fit(list(tiles.values()), memory)


def _require_fit(tiles: list[Tensor], memory: Memory) -> None:
    # Tiles of up to 64 partitions can lie one above the other, so we count bytes in each quadrant.
    needed = sum(
        size(tile.shape[1:]) * tile.dtype.itemsize * ((tile.shape[0] + QUADRANT - 1) // QUADRANT)
        for tile in tiles
    )
    room, quadrants = current().room(memory), current().limits.partitions // QUADRANT
    current().require(
        needed <= room * quadrants,
        "capacity",
        lambda: (
            f"The {len(tiles)} inputs of this instruction must be in {memory} together. They take "
            f"{-(-needed // quadrants)} bytes a partition, and {memory} has {room}."
        ),
    )
