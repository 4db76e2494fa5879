"""Covers the ranges: symbolically where that decides, and else by fixing one range at a time."""

import math
import time
from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from basalt_cert.proofs.nki.concrete import Concrete, Focused
from basalt_cert.proofs.nki.machine import Machine, Memory
from basalt_cert.proofs.nki.run import run
from basalt_cert.proofs.nki.solver import Solver
from basalt_cert.proofs.nki.spec import Point, Region, Spec, symbolic
from basalt_cert.proofs.nki.stops import Exhausted, Place, Rejected, Stop, Undecided, Unmodelled, Violation
from basalt_cert.proofs.nki.symbolic import Suspect, Symbolic
from basalt_cert.proofs.nki.terms import (
    Atom,
    Int,
    Poly,
    Truth,
    equal,
    every,
    negate,
    some,
    substitution,
    variables,
)

MAX_ENUMERATED = 4096  # values of one range
_SAMPLED = 16  # of a longer range, in the hope of a failure
_MAX_PATHS = 200
_MAX_UNROLLED = 256
_MAX_FINDINGS = 5
_FALSE_ALARMS = 2  # of one check, before we stop believing the solver about it
_SHORT_RUN_SECONDS = 1.0
_SECONDS_FOR_A_SMALLER_FAILURE = 3.0


@dataclass(frozen=True)
class Failure:
    point: Point
    violation: Violation


@dataclass
class Outcome:
    failures: list[Failure] = field(default_factory=list)  # the smallest first
    rejections: dict[Place, tuple[str, Point]] = field(default_factory=dict)
    accepts_some: bool = False
    covered: list[Region] = field(default_factory=list)
    enumerated: int = 0
    gap: Stop | None = None  # why a part of the ranges has no answer
    remarks: set[str] = field(default_factory=set)
    spills: dict[Memory, tuple[Place, Point]] = field(default_factory=dict)

    def add(self, failure: Failure) -> None:
        ordered = sorted([*self.failures, failure], key=lambda f: list(f.point.values()))
        distinct: dict[tuple[str, Place | None], Failure] = {}
        for each in ordered:
            distinct.setdefault((each.violation.kind, each.violation.place), each)
        self.failures = list(distinct.values())[:_MAX_FINDINGS]


def count(region: Region) -> int:
    return math.prod(map(len, region.values()))


def run_concretely(spec: Spec, point: Point, machine: Machine) -> Violation | Rejected | None:
    try:
        run(spec, machine, point)
    except (Violation, Rejected) as stop:
        return stop
    return None


def search(spec: Spec, seconds: float) -> Outcome:
    searcher = _Search(spec, time.monotonic() + seconds)
    try:
        searcher.cover(spec.ranges)
    except (Exhausted, Unmodelled) as stop:
        searcher.outcome.gap = stop
    return searcher.outcome


class _Search:
    def __init__(self, spec: Spec, deadline: float) -> None:
        self._spec, self._deadline = spec, deadline
        self._unrolled: set[Hashable] = set()
        self._points_are_slow = False
        self._points_need_running = False  # even with all sizes fixed, a symbolic run could not tell
        self.outcome = Outcome()

    def cover(self, region: Region) -> None:
        corner = {name: members[0] for name, members in region.items()}
        failures = self.outcome.failures
        if failures and list(corner.values()) >= list(failures[0].point.values()):
            return
        is_point = count(region) == 1
        try:
            if is_point:
                self._one_input(region, corner)
            else:
                self._symbolically(region)
        except Undecided as doubt:
            if is_point:
                self.outcome.gap = self.outcome.gap or doubt
            else:
                self._split(region, doubt)
        else:
            self.outcome.covered.append(region)

    def _one_input(self, region: Region, point: Point) -> None:
        if not self._points_need_running:
            if self._ran_briefly(point):
                return
            with suppress(Undecided):
                self._symbolically(region)
                return
            self._points_need_running = True
        self._enumerate(point, self._deadline)

    def _split(self, region: Region, doubt: Undecided) -> None:
        free = [name for name, members in region.items() if len(members) > 1]
        name = min([n for n in free if n in doubt.variables] or free, key=lambda n: len(region[n]))
        members = region[name]
        if len(members) > MAX_ENUMERATED:
            self.outcome.gap = self.outcome.gap or doubt
            members = members[:_SAMPLED]
        for value in members:
            if self.outcome.failures:
                self._deadline = min(self._deadline, time.monotonic() + _SECONDS_FOR_A_SMALLER_FAILURE)
            self.cover(region | {name: range(value, value + 1)})

    def _ran_briefly(self, point: Point) -> bool:
        """A concrete run is the surest answer for one input, if it does not take long."""
        if not self._points_are_slow:
            try:
                self._enumerate(point, time.monotonic() + _SHORT_RUN_SECONDS)
            except (Exhausted, Undecided):
                self._points_are_slow = True
        return not self._points_are_slow

    def _enumerate(self, point: Point, deadline: float) -> None:
        machine = Concrete(self._spec.limits, min(deadline, self._deadline))
        stop = run_concretely(self._spec, point, machine)
        self.outcome.enumerated += 1
        self.outcome.remarks |= machine.remarks
        if isinstance(stop, Violation):
            self.outcome.add(Failure(point, stop))
        elif stop and stop.place:
            self.outcome.rejections.setdefault(stop.place, (str(stop), point))
        else:
            self.outcome.accepts_some = True
            for crowding in machine.crowdings:
                self.outcome.spills.setdefault(crowding.memory, (crowding.place, point))

    def _symbolically(self, region: Region) -> None:
        """Raises `Undecided`, with the names of the ranges that are to blame."""
        values = {name: symbolic(members) for name, members in region.items()}
        solver = Solver(self._deadline)
        paths: list[list[Truth]] = [[]]
        for _ in range(_MAX_PATHS):
            machine = Symbolic(self._spec.limits, self._deadline, solver, paths[-1], self._unrolled)
            try:
                if self._follow(machine, solver, values):
                    paths[-1:] = machine.other_paths
            except Undecided as doubt:
                behind = machine.ranges_behind(doubt.variables)
                names = [name for name, value in values.items() if variables(value) & behind]
                raise Undecided(str(doubt), names, doubt.place or machine.place) from doubt
            if not paths:
                return
        raise Undecided("too many branches depend on the ranges")

    def _follow(self, machine: Symbolic, solver: Solver, values: dict[str, Int]) -> bool:
        """Judge one path. False means: try it again, now that more loops are to be unrolled."""
        unfinished: Stop | None = None
        try:
            run(self._spec, machine, values)
            self.outcome.accepts_some |= machine.is_possible(True)
        except Violation as violation:
            machine.suspect(violation.kind, True, violation.place)
        except Rejected:
            pass
        except Undecided as doubt:
            if self._unroll(machine, doubt.variables):
                return False
            unfinished = doubt
        except (Unmodelled, Exhausted) as stop:
            unfinished = stop
        self.outcome.remarks |= machine.remarks
        self._confirm_all(machine, solver, values)
        for precondition in machine.preconditions:
            if precondition.place not in self.outcome.rejections:
                model = solver.smallest(precondition.rejects, _order(values)) or {}
                self.outcome.rejections[precondition.place] = (precondition.source, _point(values, model))
        if unfinished:
            raise unfinished
        self._note_spills(machine, values)
        return True

    def _note_spills(self, machine: Symbolic, values: dict[str, Int]) -> None:
        """This is only advice, so it gets little time."""
        solver = Solver(min(self._deadline, time.monotonic() + _SHORT_RUN_SECONDS))
        with suppress(Undecided, Exhausted):
            for memory in dict.fromkeys(
                c.memory for c in machine.crowdings if c.memory not in self.outcome.spills
            ):
                crowdings = [crowding for crowding in machine.crowdings if crowding.memory == memory]
                when = every(machine.facts, some(*(crowding.when for crowding in crowdings)))
                if (model := solver.smallest(when, _order(values), variables(when))) is not None:
                    put = substitution(model)
                    place = next(crowding.place for crowding in crowdings if put(crowding.when))
                    self.outcome.spills[memory] = (place, _point(values, model))

    def _unroll(self, machine: Symbolic, involved: Iterable[object]) -> bool:
        loops = [loop for counter, loop in machine.loops.items() if counter in involved]
        sites = {
            loop.site for loop in loops if not isinstance(loop.count, Poly) and loop.count <= _MAX_UNROLLED
        }
        is_news = not sites <= self._unrolled
        self._unrolled |= sites
        return is_news

    def _confirm_all(self, machine: Symbolic, solver: Solver, values: dict[str, Int]) -> None:
        """Run the smallest input of each suspect. One that passes is a false alarm, and leaves doubt."""
        runs: dict[tuple[int, ...], Violation | Rejected | None] = {}
        doubt = None
        for suspect in machine.suspects:
            when = suspect.when
            for _ in range(_FALSE_ALARMS):
                model = solver.smallest(when, _order(values), machine.loops)
                if model is None:
                    break
                point = _point(values, model)
                if (key := tuple(point.values())) not in runs:
                    runs[key] = self._confirm(point, suspect, model, machine)
                if isinstance(stop := runs[key], Violation):
                    self.outcome.add(Failure(point, stop))
                    break
                self.outcome.accepts_some |= stop is None
                when = every(when, negate(equal(values.values(), key)))
            else:
                behind = machine.ranges_behind(variables(suspect.when))
                doubt = Undecided(f"the solver cannot rule out `{suspect.kind}`", behind, suspect.place)
        if doubt:
            raise doubt

    def _confirm(
        self, point: Point, suspect: Suspect, model: dict[Atom, int], symbolic_run: Symbolic
    ) -> Violation | Rejected | None:
        spec = self._spec
        if symbolic_run.iterations_are_independent and suspect.scopes:
            try:
                soon = min(self._deadline, time.monotonic() + _SHORT_RUN_SECONDS)
                return run_concretely(spec, point, Concrete(spec.limits, soon))
            except (Exhausted, Undecided):
                chosen = {loop.site: 0 for loop in symbolic_run.loops.values()}
                chosen |= {scope.site: model[scope.counter] for scope in suspect.scopes if scope.counter}
                stop = run_concretely(spec, point, Focused(spec.limits, self._deadline, chosen))
                if isinstance(stop, Violation) and (stop.kind, stop.place) == (suspect.kind, suspect.place):
                    return stop
        return run_concretely(spec, point, Concrete(spec.limits, self._deadline))


def _order(values: dict[str, Int]) -> list[Atom]:
    return [var for value in values.values() for var in variables(value)]


def _point(values: dict[str, Int], model: dict[Atom, int]) -> Point:
    put = substitution(model)
    return {name: put(value) for name, value in values.items()}
