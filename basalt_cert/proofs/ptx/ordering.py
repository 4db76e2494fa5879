"""What every schedule puts before what.

Each thread has a clock, which ticks whenever it lets others know how far it is. Each also has a view: for
every thread of its block, the first clock that it does not yet know to be past.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, TypeAlias

from basalt_cert.proofs.ptx.terms import Value

WARP = 32

View: TypeAlias = Sequence[int]


class Moment(NamedTuple):
    """A thread between two ticks of its clock; or an asynchronous operation that it started then."""

    block: tuple[int, ...]
    position: tuple[int, ...]
    rank: int  # within the block
    clock: int
    completion: "Completion | None" = None

    def __str__(self) -> str:
        thread = f"thread {_coordinates(self.position)} of block {_coordinates(self.block)}"
        return f"an asynchronous operation of {thread}" if self.completion else thread

    def precedes(self, now: "Moment", seen: View) -> bool:
        """For a moment that has already been run, whether it comes before `now` in every schedule."""
        if self.block is not now.block:
            return False
        if self.completion:
            return self.completion.is_known(now, seen)
        return self.rank == now.rank or self.clock < seen[self.rank]


def _coordinates(xyz: tuple[int, ...]) -> str:
    return str(xyz) if any(xyz[1:]) else str(xyz[0])


@dataclass(eq=False)
class Completion:
    """The end of something asynchronous. It is in the past only for those who follow a wait for it."""

    waits: dict[int, Moment] = field(default_factory=dict)  # by rank
    through: list["Completion"] = field(default_factory=list)  # waiting for one of these does as well
    parts: list["Completion"] = field(default_factory=list)  # what can be waited for on its own

    @property
    def was_awaited(self) -> bool:
        return bool(self.waits) or any(other.was_awaited for other in self.through)

    def is_known(self, now: Moment, seen: View) -> bool:
        return (
            now.rank in self.waits
            or any(wait.clock < seen[wait.rank] for wait in self.waits.values())
            or any(other.is_known(now, seen) for other in self.through)
        )


def joined(views: Iterable[View]) -> list[int]:
    distinct = {id(view): view for view in views}.values()
    return list(map(max, *distinct)) if len(distinct) > 1 else list(*distinct)


@dataclass
class Release:
    """What the threads that have arrived somewhere pass on to those that wait there."""

    views: list[View] = field(default_factory=list)
    clocks: dict[int, int] = field(default_factory=dict)

    def view(self) -> list[int]:
        view = joined(self.views)
        for rank, clock in self.clocks.items():
            view[rank] = max(view[rank], clock)
        return view


class ProxyFence(NamedTuple):
    """It lets asynchronous bulk operations see the ordinary stores that it follows."""

    space: str  # or "" for all
    now: Moment
    seen: View


@dataclass(eq=False)
class BlockOrder:
    """What is known of the order of a whole block's accesses."""

    settled: View = ()  # the view of all, at the last barrier that all came to
    departed: set[int] = field(default_factory=set)  # the ranks that ended while others met at a barrier
    proxy_fences: list[ProxyFence] = field(default_factory=list)
    # By rank, its shuffles and votes: the clock after each, and its position in the program.
    shuffles: dict[int, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))


@dataclass(slots=True, eq=False)
class Observer:
    """A thread as memory sees it: where it stands in that order."""

    now: Moment
    seen: View
    block: BlockOrder
    _: KW_ONLY
    guard: Value = 1  # the condition on the data under which the thread is here
    has_written: bool = False
    # By rank, the clock at which a lane last traded values with this one, directly or through others.
    shuffled_with: Mapping[int, int] = field(default_factory=dict)
    may_know_more: bool = False  # than `seen` says, having passed a barrier for some data only

    @property
    def coordinates(self) -> dict[str, Any]:
        """For a witness."""
        return {"thread": self.now.position, "block": self.now.block}

    def follows(self, earlier: Moment) -> bool:
        return earlier.precedes(self.now, self.seen)
