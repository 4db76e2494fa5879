"""A proof over `[ranges]`: one proof for each shape, for as many as the time allows."""

import gc
import math
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice, takewhile

from msgspec.structs import replace

from basalt_cert.errors import InputError
from basalt_cert.proofs.model import Finding, Proof
from basalt_cert.proofs.ptx.reading import ProofFile, TooLarge, described
from basalt_cert.proofs.ptx.shapes import Point, Shapes, moved
from basalt_cert.proofs.ptx.spec import Equivalence, Safety, Spec
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import forget_terms

_FEW = 32  # So many shapes are simply taken in order, each with all the time that is left.
_SMALLEST = 300  # So many are tried in order, even where all are out of reach.
_SHARE = 1 / 10  # of the time limit, for one of many shapes
_MAX_COMPARED = 1 << 20  # With more cells of output, one of many shapes is only searched for unsafe accesses.
_MAX_GAPS = 8  # shapes that are refused or undecided, before the search is given up
_NEARBY = 3
_TIDY_SECONDS = 1.0
_SHOWN_STRETCHES, _LISTED_STRETCHES = 8, 1000


def sweep(file: ProofFile, prove: Callable[[Spec, Deadline], Proof], deadline: Deadline) -> Proof:
    search = _Search(file, prove, deadline, Shapes(list(file.ranges.values())))
    search.cover()
    if search.refuted:
        return _refutation(search, search.shrink())
    if search.bad_input:
        raise search.bad_input
    return _proof(search) if len(search.proved) == search.shapes.count else _gap(search)


@dataclass
class _Search:
    file: ProofFile
    prove: Callable[[Spec, Deadline], Proof]
    deadline: Deadline
    shapes: Shapes
    proved: dict[Point, float] = field(default_factory=dict)  # with the seconds that each took
    refuted: dict[Point, Proof] = field(default_factory=dict)
    gaps: dict[Point, Proof] = field(default_factory=dict)  # refused or undecided
    too_slow: list[Point] = field(default_factory=list)
    tried: set[Point] = field(default_factory=set)
    bad_input: InputError | None = None  # from a shape that cannot be launched
    whole: Proof | None = None  # what holds for the shapes that were proved
    _tidied: float = field(default_factory=time.monotonic)

    def named(self, point: Point) -> dict[str, int]:
        return dict(zip(self.file.ranges, point, strict=True))

    def cover(self) -> None:
        if self.shapes.count <= _FEW:
            self._until_refuted(self.shapes.ascending(), math.inf)
            return
        edges, share = self.shapes.edges(self.file.constants), self.deadline.seconds * _SHARE
        # Small shapes get half of the time, so that they cannot crowd out the few that overflow.
        half = self.deadline.left / 2
        self._until_refuted(takewhile(lambda _: self.deadline.left > half, edges), share, skips_larger=True)
        self._until_refuted(self.shapes.past_overflow(self._largest_buffer), 3 * share)
        self._until_refuted(edges, share, skips_larger=True)
        if self.tried == self.proved.keys() and self.shapes.count - len(self.tried) <= self._affordable():
            self._until_refuted(self.shapes.ascending(), math.inf)
        else:
            count = min(_SMALLEST, int(self._affordable() * _SHARE))
            self._until_refuted(islice(self.shapes.ascending(), count), share, skips_larger=True)

    def shrink(self) -> bool:
        """Look for a smaller shape that fails. Returns whether it is sure that there is no other."""
        share = self.deadline.seconds * _SHARE
        for axis, values in enumerate(self.shapes.ranges) if self.shapes.count > _FEW else ():
            point = self.smallest
            low, high = 0, values.index(point[axis])
            while low < high and self.deadline.left > 0:
                # A shape that was found just past an edge is the smallest or nearly, so look beside it first.
                is_near = values.index(point[axis]) - high < _NEARBY
                middle = high - 1 if is_near else (low + high) // 2
                self._try(probe := moved(point, axis, values[middle]), 3 * share)
                low, high = (low, middle) if probe in self.refuted else (middle + 1, high)
        bound = self.shapes.size(self.smallest)
        affordable = self._affordable() + len(self.tried)
        smaller = list(
            islice(takewhile(lambda p: self.shapes.size(p) < bound, self.shapes.ascending()), affordable + 1)
        )
        for point in smaller if len(smaller) <= affordable else ():
            self._try(point, share)
            if point not in self.proved:
                return point in self.refuted
        return len(smaller) <= affordable

    @property
    def smallest(self) -> Point:
        return min(self.refuted, key=self.shapes.size)

    def _affordable(self) -> int:
        """About how many more shapes there is time for."""
        seconds = sorted(self.proved.values())
        typical = seconds[len(seconds) // 2] if seconds else 0
        return int(max(self.deadline.left, 0) / max(typical, 1e-3))

    def _until_refuted(self, points: Iterable[Point], seconds: float, skips_larger: bool = False) -> None:
        for point in points:
            if self.refuted or len(self.gaps) >= _MAX_GAPS or self.deadline.left <= 0:
                return
            if not skips_larger or not any(all(map(int.__le__, slow, point)) for slow in self.too_slow):
                self._try(point, seconds)

    def _largest_buffer(self, point: Point) -> float:
        try:
            return max(
                (buffer.count for buffer in self.file.at(self.named(point)).buffers.values()), default=0
            )
        except InputError:
            return math.inf

    def _try(self, point: Point, seconds: float) -> None:
        if point in self.tried or self.deadline.left <= 0:
            return
        self.tried.add(point)
        started = time.monotonic()
        if started - self._tidied > _TIDY_SECONDS:
            forget_terms()
            gc.collect()
            gc.freeze()  # Or each collection would search all of PyTorch.
            self._tidied = started = time.monotonic()
        try:
            spec = self.file.at(self.named(point))
            claim = _only_safety(spec) if seconds < math.inf else spec
            proof = self._proved_at(point, claim, Deadline(min(seconds, self.deadline.left)))
        except TooLarge:
            return
        except InputError as error:
            if point == self.shapes.least:
                raise
            self.bad_input = self.bad_input or error
            return
        if proof.verdict == "refuted":
            self.refuted[point] = proof
        elif any(finding.kind == "time_limit" for finding in proof.findings):
            self.too_slow.append(point)
        elif proof.verdict != "proved":
            self.gaps[point] = proof
        elif claim is spec:
            self.proved[point] = time.monotonic() - started
            earlier = self.whole.assumptions if self.whole else ()
            self.whole = replace(proof, assumptions=tuple(dict.fromkeys(earlier + proof.assumptions)))

    def _proved_at(self, point: Point, spec: Spec, deadline: Deadline) -> Proof:
        try:
            return self.prove(spec, deadline)
        except InputError as error:
            raise InputError(f"{error} (at {described(self.named(point))})") from error


def _only_safety(spec: Spec) -> Spec:
    """Where there are too many cells to compare."""
    cells = sum(buffer.count for buffer in spec.buffers.values() if buffer.is_result)
    if isinstance(spec, Equivalence) and cells > _MAX_COMPARED:
        return Safety(spec.kind, spec.buffers, spec.candidate, spec.ranges)
    return spec


def _at(search: _Search, point: Point, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    shape = search.named(point)
    return tuple(
        replace(f, message=f"With {described(shape)}: {f.message}", witness=shape | f.witness)
        for f in findings
    )


def _refutation(search: _Search, is_sure: bool) -> Proof:
    point, rank = search.smallest, "that does" if is_sure else "that was found"
    proof = search.refuted[point]
    summary = f"It fails at {described(search.named(point))}, the smallest shape {rank}."
    return replace(proof, summary=summary, findings=_at(search, point, proof.findings))


def _proof(search: _Search) -> Proof:
    assert search.whole
    ranges = ", ".join(f"{name} = {_stretch(values)}" for name, values in search.file.ranges.items())
    count = f"all {search.shapes.count:,} shapes" if search.shapes.count > 1 else "its one shape"
    return replace(search.whole, summary=f"{search.whole.summary} at {count}: {ranges}.")


def _gap(search: _Search) -> Proof:
    stretches, findings = _stretches(search), tuple[Finding, ...]()
    shown = "; ".join(stretches[:_SHOWN_STRETCHES])
    shown += f"; and so on to {stretches[-1]}" if len(stretches) > _SHOWN_STRETCHES else ""
    message = f"{len(search.proved):,} of the {search.shapes.count:,} shapes were proved"
    message += f": {shown}." if shown else "."
    is_refused = any(proof.verdict == "refused" for proof in search.gaps.values())
    if search.gaps:
        point = min(search.gaps, key=lambda p: (search.gaps[p].verdict != "refused", search.shapes.size(p)))
        findings = _at(search, point, search.gaps[point].findings)
    else:
        message += f" None fails that was tried, but all would take more than {search.deadline.seconds:g} s."
    witness = {"proved": stretches[:_LISTED_STRETCHES]}
    return Proof(
        file=str(search.file.path),
        kind=search.file.first.kind,
        verdict="refused" if is_refused else "unknown",
        summary=message,
        assumptions=search.whole.assumptions if search.whole else (),
        findings=(*findings, Finding(kind="shapes_left", message=message, witness=witness)),
    )


def _stretches(search: _Search) -> list[str]:
    """The shapes that were proved, with neighbours along the last axis taken together."""
    step, runs = search.shapes.ranges[-1].step, list[tuple[Point, range]]()
    for *outer, last in sorted(search.proved):
        is_next = runs and runs[-1][0] == tuple(outer) and runs[-1][1][-1] + step == last
        runs.append((tuple(outer), range(runs.pop()[1][0] if is_next else last, last + 1, step)))
    return [
        ", ".join(
            f"{name} = {value}"
            for name, value in zip(search.file.ranges, (*outer, _stretch(values)), strict=True)
        )
        for outer, values in runs
    ]


def _stretch(values: range) -> str:
    step = f" by {values.step}" if values.step > 1 else ""
    return f"{values[0]}..{values[-1]}{step}" if len(values) > 1 else str(values[0])
