"""One thread's state, and how it follows both sides of a branch that depends on the data."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.memory import Memory
from basalt_cert.proofs.ptx.ordering import (
    BlockOrder,
    Completion,
    Moment,
    Observer,
    ProxyFence,
    Release,
    View,
)
from basalt_cert.proofs.ptx.phases import MBarrier
from basalt_cert.proofs.ptx.stops import LimitReached, NotAlike, Refused
from basalt_cert.proofs.ptx.terms import ARBITRARY, PER_BLOCK, Term, Value, both, negate, source_of
from basalt_cert.proofs.ptx.values import select

PAUSE = -1
_MAX_FORKS = 2048
_MAX_ARBITRARY_FORKS = 64

Registers: TypeAlias = list[Value]
# A decoded instruction. It returns where to jump, PAUSE, or None to go on to the next.
Step: TypeAlias = Callable[["Thread", Registers], int | None]


@dataclass(slots=True)
class Meeting:
    """What a paused thread waits for. Threads with equal keys are waiting for each other."""

    key: tuple[Any, ...]
    members: Sequence[int]  # indices in the block
    where: str
    act: Callable[[list["Thread"]], None]  # called once, with all who came
    offer: Any = None  # what this thread brings
    aligned_at: object = None  # the instruction, if a warp's lanes must all be at the same one
    is_ready: Callable[[list["Thread"]], bool] | None = None  # if it is not simply that all members came
    last_resort: int | None = None  # with this priority it goes ahead, lowest first, when nothing else can


@dataclass
class NamedBarrier:
    arrived: int = 0  # threads that did not stay to wait
    count: int = 0  # how many those expect
    release: Release = field(default_factory=Release)
    last_use: Completion | None = None


@dataclass(eq=False)
class Block(BlockOrder):
    """What the threads of one block share, other than memory."""

    threads: list["Thread"] = field(default_factory=list)
    barriers: dict[int, NamedBarrier] = field(default_factory=lambda: defaultdict(NamedBarrier))
    mbarriers: dict[int, MBarrier] = field(default_factory=dict)  # by address
    # Each uses the block's shared memory. With it, the fault of ending before it does.
    bulk_copies: list[tuple[Completion, Fault]] = field(default_factory=list)
    acquired_maps: dict[int, list[ProxyFence]] = field(default_factory=lambda: defaultdict(list))


@dataclass
class _Fork:
    condition: Term
    outer_guard: Value
    other_side: int
    join: int
    # As at the branch, and then as the first side left them:
    registers: Registers
    seen: View
    on_first_side: bool = True


@dataclass(slots=True, eq=False)
class Thread(Observer):
    block: Block
    registers: Registers
    widths: Sequence[int]
    memory: Memory
    pc: int = 0
    jumps: int = 0
    # Since its last barrier, each branch that it came to, with where it went on.
    choices: set[tuple[int, int]] = field(default_factory=set)
    meeting: Meeting | None = None
    forks: list[_Fork] = field(default_factory=list)
    # By family of instructions, its groups of asynchronous operations. The last is still open.
    groups: dict[str, list[list[Completion]]] = field(default_factory=dict)

    def tick(self) -> None:
        block, position, rank, clock, _ = self.now
        self.now = Moment(block, position, rank, clock + 1)

    def release(self, to: Release) -> None:
        """Pass on all that this thread has done or seen."""
        self.tick()
        to.views.append(self.seen)
        to.clocks[self.now.rank] = self.now.clock

    @contextmanager
    def starting(self, completion: Completion) -> Iterator[None]:
        """Accesses in here are those of an asynchronous operation."""
        before, self.now = self.now, self.now._replace(completion=completion)
        try:
            yield
        finally:
            self.now = before

    def fork(self, condition: Term, other_side: int, join: int) -> None:
        """Go on as if `condition` held. At `join`, come back for the other side."""
        if condition.flags & PER_BLOCK:
            raise NotAlike
        if condition.flags & ARBITRARY and len(self.forks) >= _MAX_ARBITRARY_FORKS:
            raise Refused(f"it loops on {source_of(condition, ARBITRARY).what}")
        if len(self.forks) == _MAX_FORKS:
            message = (
                f"A loop that the data controls went round {_MAX_FORKS} times and may never end. "
                "If an integer input ends it, give that buffer a min and a max."
            )
            raise LimitReached("loop_limit", message)
        self.forks.append(_Fork(condition, self.guard, other_side, join, self.registers.copy(), self.seen))
        self.guard = both(self.guard, condition)
        self._assume(condition)

    def _assume(self, condition: Value) -> None:
        """Past `if (ticket == n)`, a compiler uses the ticket for n, even as the length of a loop."""
        if isinstance(condition, Term) and condition.op == "ieq" and condition.flags & ARBITRARY:
            for ticket, number in (condition.args, condition.args[::-1]):
                if number.op == "const":
                    self.registers[:] = [number.data if held is ticket else held for held in self.registers]

    def reach(self, join: int) -> int | None:
        """Close the forks that end here, or return where the other side of one starts."""
        while self.forks and self.forks[-1].join == join:
            fork = self.forks[-1]
            if fork.on_first_side:
                fork.on_first_side = False
                fork.registers, self.registers[:] = self.registers.copy(), fork.registers
                fork.seen, self.seen = self.seen, fork.seen
                self.guard = both(fork.outer_guard, negate(fork.condition))
                self._assume(negate(fork.condition))
                return fork.other_side
            self.forks.pop()
            self.guard = fork.outer_guard
            if fork.seen is not self.seen:
                self.seen, self.may_know_more = list(map(min, fork.seen, self.seen)), True
            for slot, (first, second) in enumerate(zip(fork.registers, self.registers, strict=True)):
                if first is not second:
                    self.registers[slot] = select(fork.condition, first, second, self.widths[slot])
        return None


def synchronise(threads: Sequence[Thread], release: Release | None = None) -> None:
    """Order all that these threads have done or seen, and what `release` holds, before all they will do."""
    release, block = release or Release(), threads[0].block
    for thread in threads:
        thread.release(release)
    seen, is_everyone = release.view(), len(threads) == len(block.threads) and threads[0].guard == 1
    for thread in threads:
        thread.seen = seen
        thread.may_know_more &= not is_everyone
    if is_everyone:
        block.settled = seen
