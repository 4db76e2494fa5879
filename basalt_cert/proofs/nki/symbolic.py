"""A run on symbolic sizes. It visits the body of a loop once, for an arbitrary iteration."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from basalt_cert.devices.profiles import TileLimits
from basalt_cert.proofs.nki import lifetimes
from basalt_cert.proofs.nki.dataflow import Dataflow, Write, any_lane, reached
from basalt_cert.proofs.nki.machine import Coords, Flow, Lanes, Machine, Scope, Shape, Storage, Tensor
from basalt_cert.proofs.nki.solver import Solver
from basalt_cert.proofs.nki.stops import Place, Rejected, Undecided, Violation
from basalt_cert.proofs.nki.terms import (
    Atom,
    Cond,
    Int,
    Poly,
    Truth,
    below,
    every,
    implies,
    negate,
    referee,
    substitution,
    variables,
)

_MAX_CHOICES = 40  # on one path; a `while` over a symbolic size would make them without end


@dataclass(frozen=True)
class Suspect:
    """A check that can fail as far as the solver sees. Only a concrete run makes it a finding."""

    kind: str
    place: Place
    when: Truth
    scopes: tuple[Scope, ...]


@dataclass(frozen=True)
class Precondition:
    source: str
    place: Place
    rejects: Truth


class Symbolic(Machine):
    """Follows one path through the branches that depend on the ranges alone, and notes the others."""

    def __init__(
        self,
        limits: TileLimits,
        deadline: float,
        solver: Solver,
        choices: list[Truth],
        unrolled: set[Hashable],
    ) -> None:
        super().__init__(limits, deadline)
        self._solver, self._choices, self._unrolled = solver, list(choices), unrolled
        self.writes: list[Write] = []
        self.facts: Truth = every(*choices)
        self.loops: dict[Atom, Scope] = {}
        self.other_paths: list[list[Truth]] = []
        self.suspects: list[Suspect] = []
        self.preconditions: list[Precondition] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        token = referee.set(self._decide)
        try:
            with super().running():
                yield
        finally:
            referee.reset(token)

    def is_possible(self, truth: Truth) -> bool:
        try:
            return self._solver.example(every(self.facts, truth)) is not None
        except Undecided as doubt:
            raise Undecided(str(doubt), self.ranges_behind(variables(truth))) from doubt

    def ranges_behind(self, involved: Iterable[object]) -> set[object]:
        """`involved`, with each loop counter replaced by what the length of its loop depends on."""
        found: set[object] = set()
        for var in involved:
            loop = self.loops.get(var) if isinstance(var, Atom) else None
            found |= self.ranges_behind(variables(loop.count)) if loop else {var}
        return found

    def knows(self, truth: Truth) -> bool:
        if not isinstance(truth, Cond):
            return bool(truth)
        try:
            return not self.is_possible(every(reached(self.scopes), negate(truth)))
        except Undecided:
            return False

    def settle(self, truth: Truth) -> Truth:
        if not isinstance(truth, Cond):
            return bool(truth)
        if self.knows(truth):
            return True
        if self.knows(negate(truth)):
            return False
        if self._varies(truth):
            return truth
        if len(self._choices) >= _MAX_CHOICES:
            raise Undecided("too many branches depend on the ranges", truth.variables)
        self.other_paths.append([*self._choices, negate(truth)])
        self._choices.append(truth)
        self.facts = every(self.facts, truth)
        return True

    def _varies(self, *values: Truth) -> bool:
        return not variables(*values).isdisjoint(self.loops)

    def _decide(self, truth: Cond) -> bool:
        if isinstance(settled := self.settle(truth), Cond):
            raise Undecided("a condition differs from one iteration to another", truth.variables)
        return bool(settled)

    def iterations(self, site: Hashable, count: Int) -> Iterable[int] | None:
        is_short = not isinstance(count, Poly) and (count <= 1 or site in self._unrolled)
        return range(count) if is_short else None

    @contextmanager
    def any_iteration(self, site: Hashable, count: Int) -> Iterator[Int]:
        counter = below(count)
        self.loops[counter] = Scope(counter.term < count, counter, count, site)
        with self._inside(self.loops[counter]):
            yield counter.term

    @contextmanager
    def supposing(self, truth: Truth) -> Iterator[None]:
        with self._inside(Scope(truth)):
            yield

    @contextmanager
    def _inside(self, scope: Scope) -> Iterator[None]:
        outer = self.scopes
        self.scopes = (*outer, scope)
        try:
            yield
        except Violation as violation:  # Sure to fail in here; the inputs that never get here go on.
            self.suspect(violation.kind, True, violation.place)
        finally:
            self.scopes = outer

    def suspect(self, kind: str, fails: Truth, place: Place | None = None) -> bool:
        when = every(reached(self.scopes), fails)
        if when is False or not self.is_possible(when):
            return False
        self.suspects.append(Suspect(kind, place or self.place, every(self.facts, when), self.scopes))
        return True

    def assume(self, truth: Truth, source: str) -> None:
        fails = every(reached(self.scopes), negate(truth))
        if fails is False or not self.is_possible(fails):
            return
        if self._varies(truth, *(scope.count if scope.counter else scope.holds for scope in self.scopes)):
            raise Undecided("an assertion holds in some iterations only", variables(fails))
        fails = substitution(dict.fromkeys(self.loops, 0))(
            fails
        )  # It fails in the first iteration, if in any.
        self.preconditions.append(Precondition(source, self.place, every(self.facts, fails)))
        self.facts = every(self.facts, negate(fails))
        if not self.is_possible(True):
            raise Rejected(source)

    def require(self, truth: Truth, kind: str, explain: Callable[[], str]) -> None:
        if not isinstance(truth, Cond) and not truth:
            raise Violation(kind, "")
        if self.suspect(kind, negate(truth)):  # Go on with the inputs that pass.
            if not self.is_possible(every(reached(self.scopes), truth)):
                raise Violation(kind, "")
            self.facts = every(self.facts, implies(reached(self.scopes), truth))

    def holds_for_all(self, shape: Shape, holds: Lanes) -> bool:
        at, inside = any_lane(shape)
        if not self.knows(claim := implies(inside, holds(at))):
            raise Undecided("this needs fixed sizes", variables(claim))
        return True

    def require_all(self, shape: Shape, holds: Lanes, kind: str, explain: Callable[[Coords], str]) -> None:
        at, inside = any_lane(shape)
        self.suspect(kind, every(inside, negate(holds(at))))

    def write(self, target: Tensor, flows: list[Flow]) -> None:
        tracked = [target, *(flow.source for flow in flows if not flow.source.storage.is_argument)]
        if any(tensor.index is not None for tensor in tracked):
            raise Undecided("an address that is read from a tile is followed only on fixed sizes")
        self.writes.append(Write(len(self.writes), self.place, self.scopes, target, flows))

    def was_written(self, storage: Storage) -> bool:
        return any(write.target.storage is storage for write in self.writes)

    def finish(self, outputs: list[Tensor]) -> None:
        lives = lifetimes.in_summarised_run(self.writes, self.loops)
        for collide, involved in lifetimes.collisions(lives):
            if collide is not False and self.is_possible(collide):
                raise Undecided("tiles that share an address are followed only on fixed sizes", involved)
        self.crowdings = list(lifetimes.crowdings(lives.values()))
        dataflow = Dataflow(self.writes, self.is_possible)
        for write, undefined in dataflow.undefined_stores():
            self.place = write.place
            self.suspect("unwritten_read", undefined)
        for output in outputs:
            self.place = output.storage.place
            self.suspect("unwritten_output", dataflow.unwritten(output))
