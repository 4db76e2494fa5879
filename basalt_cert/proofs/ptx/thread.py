"""One thread's state, and how it follows both sides of a branch that depends on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from basalt_cert.proofs.ptx.stops import LimitReached, Refused
from basalt_cert.proofs.ptx.terms import ORDERED, Term, Value, both, negate
from basalt_cert.proofs.ptx.values import select

if TYPE_CHECKING:
    from basalt_cert.proofs.ptx.memory import Memory, Region

WARP = 32
PAUSE = -1
_MAX_FORKS = 2048

Registers: TypeAlias = list[Value]
# A decoded instruction. It returns where to jump, PAUSE, or None to go on to the next.
Step: TypeAlias = Callable[["Thread", Registers], int | None]


class Moment(NamedTuple):
    """A thread between two of its barriers."""

    block: tuple[int, ...]
    position: tuple[int, ...]
    rank: int  # within the block
    clock: int

    def __str__(self) -> str:
        return f"thread {_coordinates(self.position)} of block {_coordinates(self.block)}"


def _coordinates(xyz: tuple[int, ...]) -> str:
    return str(xyz) if any(xyz[1:]) else str(xyz[0])


@dataclass(frozen=True)
class Meeting:
    """What a paused thread waits for. Threads with equal keys are waiting for each other."""

    key: tuple[Any, ...]
    members: Sequence[int]  # indices in the block
    where: str
    act: Callable[[list["Thread"]], None]  # called once, with all who came
    count: int = 0  # if not zero, any this many threads will do
    offer: Any = None  # what this thread brings
    aligned_at: object = None  # the instruction, if a warp's lanes must all be at the same one


@dataclass
class _Fork:
    condition: Term
    outer_guard: Value
    other_side: int
    join: int
    registers: Registers  # as at the branch, and then as the first side left them
    on_first_side: bool = True


@dataclass(slots=True, eq=False)
class Thread:
    now: Moment
    seen: Sequence[int]  # for each thread of the block, its first clock that is not yet ordered before us
    registers: Registers
    widths: Sequence[int]
    memory: "Memory"
    regions: dict[int, "Region"]
    pc: int = 0
    jumps: int = 0
    guard: Value = 1  # the condition on the data under which the thread is here
    has_written: bool = False
    meeting: Meeting | None = None
    forks: list[_Fork] = field(default_factory=list)
    copies: list[list[Callable[[], None]]] = field(default_factory=lambda: [[]])  # groups of cp.async

    def follows(self, earlier: Moment) -> bool:
        """Whether every schedule puts `earlier` before the present."""
        now = self.now
        return earlier.block is now.block and (
            earlier.rank == now.rank or earlier.clock < self.seen[earlier.rank]
        )

    def fork(self, condition: Term, other_side: int, join: int) -> None:
        """Go on as if `condition` held. At `join`, come back for the other side."""
        if len(self.forks) == _MAX_FORKS:
            message = f"A loop that the data controls went round {_MAX_FORKS} times and may never end."
            raise LimitReached("loop_limit", message)
        if condition.flags & ORDERED:
            raise Refused("it depends on what an atomic returned, and so on the order of the threads")
        self.forks.append(_Fork(condition, self.guard, other_side, join, self.registers.copy()))
        self.guard = both(self.guard, condition)

    def reach(self, join: int) -> int | None:
        """Close the forks that end here, or return where the other side of one starts."""
        while self.forks and self.forks[-1].join == join:
            fork = self.forks[-1]
            if fork.on_first_side:
                fork.on_first_side = False
                fork.registers, self.registers[:] = self.registers.copy(), fork.registers
                self.guard = both(fork.outer_guard, negate(fork.condition))
                return fork.other_side
            self.forks.pop()
            self.guard = fork.outer_guard
            for slot, (first, second) in enumerate(zip(fork.registers, self.registers, strict=True)):
                if first is not second:
                    self.registers[slot] = select(fork.condition, first, second, self.widths[slot])
        return None


def synchronise(threads: Sequence[Thread]) -> None:
    """Order all that these threads have done or seen before all that they will do."""
    views = {id(thread.seen): thread.seen for thread in threads}.values()
    seen = [max(clocks) for clocks in zip(*views, strict=True)]
    for thread in threads:
        block, position, index, clock = thread.now
        thread.now, thread.seen = Moment(block, position, index, clock + 1), seen
        seen[index] = clock + 1
