"""The state of an mbarrier, which counts arrivals and bytes, one phase after another.

We run one order of the threads. It stands for all only if every arrival and every wait falls into the same
phase in all of them, so that is checked as we go.
"""

from dataclasses import dataclass, field

from basalt_cert.proofs.ptx.ordering import WARP, Completion, Moment, Observer, Release, View
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import Value

AMBIGUOUS = "which phase of the mbarrier it falls into depends on the order of the threads"


@dataclass
class Phase:
    pending: int  # arrivals
    bytes: int = 0
    has_copies: bool = False
    extensions: list[Moment] = field(default_factory=list)  # at which it was told to wait for more
    release: Release = field(default_factory=Release)
    completion: Completion = field(default_factory=Completion)
    view: View = ()  # once it is complete: what a wait for it teaches


@dataclass
class MBarrier:
    expected: int
    phases: list[Phase]  # the last is the current one
    bits: Value  # what its memory holds
    start: Completion = field(default_factory=Completion)  # as if of a phase before the first

    def completion(self, number: int) -> Completion:
        return self.phases[number].completion if number >= 0 else self.start

    def current(self, thread: Observer) -> Phase:
        if not self.is_known_complete(len(self.phases) - 2, thread):
            raise Refused(AMBIGUOUS)
        return self.phases[-1]

    def is_known_complete(self, number: int, thread: Observer) -> bool:
        if number < 0:
            return True
        phase = self.phases[number]
        if phase.completion.is_known(thread.now, thread.seen):
            return True
        # A phase that waited for no copy is complete for whoever follows all its arrivals.
        return not phase.has_copies and all(
            rank == thread.now.rank or clock <= thread.seen[rank]
            for rank, clock in phase.release.clocks.items()
        )

    def advance(self) -> None:
        phase = self.phases[-1]
        if phase.pending < 0:
            raise Refused("more threads arrive than the mbarrier counts, and PTX leaves the result open")
        if phase.pending or phase.bytes:
            return
        phase.view = phase.release.view()
        if any(moment.clock >= phase.view[moment.rank] for moment in phase.extensions):
            raise Refused(AMBIGUOUS)
        # A wait knows a phase by its parity, so a warp that is two phases late would wait for ever.
        waits = self.completion(len(self.phases) - 2).waits.values()
        in_time = {wait.rank // WARP for wait in waits if wait.clock < phase.view[wait.rank]}
        if any(wait.rank // WARP not in in_time for wait in waits):
            raise Refused("a warp may miss a phase of the mbarrier, depending on the order of the threads")
        self.phases.append(Phase(self.expected))
