"""Which tiles are live at the same time, from a tile's first use to its last.

Tiles that the compiler places may be too many for SBUF or PSUM together: it then spills some to HBM, which
is slow but right. Tiles that the kernel places itself have to keep clear of each other.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from basalt_cert.proofs.nki.dataflow import Write, own_depth, reached
from basalt_cert.proofs.nki.engines import QUADRANT
from basalt_cert.proofs.nki.machine import Crowding, Memory, Scope, Storage, Tensor, current
from basalt_cert.proofs.nki.shapes import size
from basalt_cert.proofs.nki.stops import Place
from basalt_cert.proofs.nki.terms import Atom, Int, Truth, every, variables


@dataclass
class Lifetime:
    """`first` and `last` count instructions."""

    memory: Memory
    place: Place
    area: Int  # bytes a partition, times the quadrants of partitions that it takes
    first: int
    last: int
    when: Truth = True
    outlives: frozenset[Atom] = frozenset()  # the loops that made it, and after whose iteration it is used


def begun(storage: Storage, serial: int) -> Lifetime:
    quadrants = (storage.shape[storage.blocks] + QUADRANT - 1) // QUADRANT
    # The older compiler gives each block a lifetime of its own, so only one of them is counted.
    area = 0 if storage.is_placed else storage.bytes_a_partition * quadrants
    return Lifetime(storage.memory, storage.place, area, serial, serial)


def tiles_of(target: Tensor, sources: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in (target, *sources) if tensor.is_on_chip]


def in_summarised_run(writes: list[Write], loops: dict[Atom, Scope]) -> dict[Storage, Lifetime]:
    """A tile that a loop uses, and did not make, is live through all of that loop."""
    ends: dict[Scope, tuple[int, int]] = {}
    for write in writes:
        for scope in write.scopes:
            ends[scope] = (ends.get(scope, (write.serial,))[0], write.serial)
    found: dict[Storage, Lifetime] = {}
    for write in writes:
        for tile in tiles_of(write.target, (flow.source for flow in write.flows)):
            own = own_depth(tile, write.scopes)
            if tile.storage not in found:
                found[tile.storage] = begun(tile.storage, write.serial)
                found[tile.storage].when = reached(write.scopes[:own])
            life = found[tile.storage]
            around = next((scope for scope in write.scopes[own:] if scope.counter), None)
            first, last = ends[around] if around else (write.serial, write.serial)
            life.first, life.last = min(life.first, first), max(life.last, last)
            inside = {scope.counter for scope in write.scopes[:own]}
            if left := frozenset(tile.storage.loops) - inside - life.outlives:
                life.outlives |= left
                life.area *= size(tuple(loops[counter].count for counter in left))
    return found


def crowdings(lifetimes: Iterable[Lifetime]) -> Iterator[Crowding]:
    by_memory: dict[Memory, list[Lifetime]] = defaultdict(list)
    for life in lifetimes:
        by_memory[life.memory].append(life)
    for memory, lives in by_memory.items():
        room = current().room(memory) * current().limits.partitions // QUADRANT
        changes = [(life.first, 1, life) for life in lives] + [(life.last + 1, -1, life) for life in lives]
        changes.sort(key=lambda change: change[:2])
        totals = accumulate(sign * life.area for _, sign, life in changes)
        for (_, sign, life), total in zip(changes, totals, strict=True):
            if sign > 0 and (when := every(life.when, total > room)) is not False:
                yield Crowding(memory, life.place, when)


def overlap(a: Storage, b: Storage) -> Truth:
    """Whether two tiles with an `address=` have a byte in common."""
    if a.memory != b.memory or not a.address or not b.address:
        return False
    return every(
        a.address.byte < b.address.byte + b.bytes_a_partition,
        b.address.byte < a.address.byte + a.bytes_a_partition,
        a.address.partition < b.address.partition + b.shape[0],
        b.address.partition < a.address.partition + a.shape[0],
    )


def collisions(lifetimes: dict[Storage, Lifetime]) -> Iterator[tuple[Truth, frozenset[Atom]]]:
    """Conditions under which placed tiles may share bytes while both are live, and the loops to blame."""
    earlier: list[tuple[Storage, Lifetime]] = []
    for storage, life in sorted(lifetimes.items(), key=lambda entry: entry[1].first):
        if storage.address:
            if life.outlives:  # It may collide with the same tile of another iteration.
                yield life.when, life.outlives
            earlier = [entry for entry in earlier if entry[1].last >= life.first]
            for other, its in earlier:
                shared = overlap(storage, other)
                yield every(life.when, its.when, shared), variables(shared)
            earlier.append((storage, life))
