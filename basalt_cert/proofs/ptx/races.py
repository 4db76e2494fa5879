"""Data races: two accesses to one cell that no barrier orders, where the order changes a value."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from basalt_cert.proofs.ptx.ordering import Moment, Observer, View
from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.values import part

READS, WRITES = "reads", "writes"


def atomic_action(operation: str) -> str:
    return f"applies an atomic {operation} to"


class Route(Enum):
    PLAIN = auto()
    NON_COHERENT = auto()  # a cache that stores do not update
    ATOMIC_IN_BLOCK = auto()  # atomic only among the threads of one block
    ATOMIC = auto()
    FRAGMENT = auto()  # `wmma`, which does not say which lane moves which element
    ASYNC_PROXY = auto()  # the hardware behind bulk copies and `wgmma`
    CONTROL = auto()  # an mbarrier or a tensor map, which the instruction itself acts on


ATOMIC_ROUTES = (Route.ATOMIC, Route.ATOMIC_IN_BLOCK)


@dataclass(frozen=True, slots=True)
class Port:
    """How one instruction reaches memory."""

    space: str  # or "" for a generic address
    size: int  # bytes in each value
    count: int  # values in a vector
    where: str
    position: int  # in the program
    route: Route = Route.PLAIN


class Access(NamedTuple):
    action: str  # READS, WRITES, or the operation of an atomic
    moment: Moment
    port: Port
    guard: Value
    value: Value

    def is_atomic_with(self, other: "Access") -> bool:
        """Each one's scope must include the other's thread."""
        routes = self.port.route, other.port.route
        if self.moment.block is other.moment.block:
            return all(route in ATOMIC_ROUTES for route in routes)
        return routes == (Route.ATOMIC, Route.ATOMIC)


@dataclass(slots=True)
class History:
    """The accesses to one cell."""

    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    atomics: dict[tuple[str, Route], list[Access]] = field(default_factory=dict)
    sole_user: Observer | None = None  # while there is one, nothing can race
    is_at_rest: bool = False  # all its writes are behind every thread, so no read can race
    settled: View = ()  # the barrier up to which accesses have been forgotten

    def record(self, thread: Observer, access: Access) -> list[Access]:
        """Add an access, and return the earlier ones that are not ordered before it and can matter."""
        if access.action is READS and self.is_at_rest:
            self.reads.append(access)
            return []
        self.is_at_rest, rivals = False, []
        if self.sole_user is not thread or access.moment.completion:
            self.sole_user = None
            rivals = self._rivals(thread, access)
        if access.action is READS:
            self.reads.append(access)
        elif access.action is WRITES:
            self.writes.append(access)
        else:
            self.atomics.setdefault((access.action, access.port.route), []).append(access)
        return rivals

    def _rivals(self, thread: Observer, access: Access) -> list[Access]:
        now, seen = thread.now, thread.seen
        # Compilers let several threads store one value, and that is harmless.
        if access.action is READS:
            rivals = [write for write in self.writes if not write.moment.precedes(now, seen)]
            if rivals and self._surely_sees(thread, access.value):
                rivals = [write for write in rivals if write.value != access.value]
        else:
            rivals = [other for other in self.writes + self.reads if not other.moment.precedes(now, seen)]
            if access.action is WRITES:
                rivals = [other for other in rivals if other.value != access.value]
        for (action, _), atomics in self.atomics.items():
            # Blocks run one after the other, so if any is of another block, the first is.
            if action != access.action or not access.is_atomic_with(atomics[0]):
                rivals += [atomic for atomic in atomics if not atomic.moment.precedes(now, seen)]
        return rivals

    def _surely_sees(self, thread: Observer, value: Value) -> bool:
        last = next((write for write in reversed(self.writes) if thread.follows(write.moment)), None)
        return last is not None and last.guard == 1 and last.value == value and not self.atomics

    def forget(self, settled: View) -> None:
        """Drop what every thread of the block has behind it, but for the last write. For shared memory."""

        def is_open(access: Access) -> bool:
            moment = access.moment
            if moment.completion:
                return not moment.completion.is_known(moment._replace(rank=-1), settled)
            return moment.clock >= settled[moment.rank]

        self.settled = settled
        self.reads = list(filter(is_open, self.reads))
        self.sole_user, self.is_at_rest = None, not self.atomics and not any(map(is_open, self.writes))
        self.writes[:-1] = filter(is_open, self.writes[:-1])

    def narrowed(self, offset: int, width: int) -> "History":
        """The history of some of the cell's bits."""
        return History(
            [read._replace(value=part(read.value, offset, width)) for read in self.reads],
            [write._replace(value=part(write.value, offset, width)) for write in self.writes],
            {key: list(atomics) for key, atomics in self.atomics.items()},
            self.sole_user,
        )
