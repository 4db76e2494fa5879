"""Data races: two accesses to one cell that no barrier orders, where the order changes a value."""

from dataclasses import dataclass, field
from typing import NamedTuple

from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.thread import Moment, Thread
from basalt_cert.proofs.ptx.values import part


class Access(NamedTuple):
    action: str  # "reads", "writes", or the operation of an atomic
    moment: Moment
    where: str
    guard: Value
    value: Value


@dataclass(slots=True)
class History:
    """The accesses to one cell."""

    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    atomics: dict[str, list[Access]] = field(default_factory=dict)
    sole_user: Thread | None = None  # while there is one, nothing can race

    def record(self, thread: Thread, access: Access) -> list[Access]:
        """Add an access, and return the earlier ones that it races with."""
        rivals = []
        if self.sole_user is not thread:
            self.sole_user = None
            rivals = self._rivals(thread, access)
        if access.action == "reads":
            self.reads.append(access)
        elif access.action == "writes":
            self.writes.append(access)
        else:
            self.atomics.setdefault(access.action, []).append(access)
        return rivals

    def _rivals(self, thread: Thread, access: Access) -> list[Access]:
        # Compilers let several threads store one value, and that is harmless.
        if access.action == "reads":
            rivals = [write for write in self.writes if not thread.follows(write.moment)]
            if rivals and self._surely_sees(thread, access.value):
                rivals = [write for write in rivals if write.value != access.value]
        else:
            rivals = [other for other in self.writes + self.reads if not thread.follows(other.moment)]
            if access.action == "writes":
                rivals = [other for other in rivals if other.value != access.value]
        for action, atomics in self.atomics.items():
            if action != access.action:
                rivals += [atomic for atomic in atomics if not thread.follows(atomic.moment)]
        return rivals

    def _surely_sees(self, thread: Thread, value: Value) -> bool:
        last = next((write for write in reversed(self.writes) if thread.follows(write.moment)), None)
        return last is not None and last.guard == 1 and last.value == value and not self.atomics

    def narrowed(self, offset: int, width: int) -> "History":
        """The history of some of the cell's bits."""
        return History(
            [read._replace(value=part(read.value, offset, width)) for read in self.reads],
            [write._replace(value=part(write.value, offset, width)) for write in self.writes],
            {action: list(atomics) for action, atomics in self.atomics.items()},
            self.sole_user,
        )
