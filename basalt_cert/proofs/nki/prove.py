"""The way in: from a proof file of kind `nki` to a verdict."""

import time
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.proofs.model import Finding, Proof, ProofVerdict
from basalt_cert.proofs.nki.search import Outcome, count, search
from basalt_cert.proofs.nki.spec import Point, Region, Spec, read_spec
from basalt_cert.proofs.nki.stops import Stop, Unmodelled
from basalt_cert.proofs.nki.waste import oversized_tiles

_SECONDS_FOR_ADVICE = 2
_SHOWN_REGIONS = 3
_SHOWN_CALLERS = 3


def check(path: Path) -> None:
    """Raise InputError unless the proof file and its kernel's file are well formed. Nothing is run."""
    read_spec(path)


def prove(path: Path, seconds: float) -> Proof:
    started = time.monotonic()
    spec = read_spec(path)
    try:
        outcome = search(spec, seconds)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    verdict, summary, findings = _judge(spec, outcome)
    if verdict == "proved":
        findings += _spills(outcome)
        findings += oversized_tiles(spec, min(started + seconds, time.monotonic() + _SECONDS_FOR_ADVICE))
    return Proof(
        file=str(path),
        kind="nki",
        verdict=verdict,
        summary=summary,
        assumptions=_assumptions(spec, outcome),
        findings=(*findings, *_preconditions(outcome)),
        sources=dict(spec.sources.digests),
        seconds=round(time.monotonic() - started, 2),
    )


def _judge(spec: Spec, outcome: Outcome) -> tuple[ProofVerdict, str, list[Finding]]:
    name, gap = spec.function, outcome.gap
    if outcome.failures:
        findings = [
            Finding(
                kind=failure.violation.kind,
                message=f"{failure.violation}{_callers(failure.violation)}{_at(' With', failure.point, '.')}",
                where=str(failure.violation.place),
                witness=dict(failure.point),
            )
            for failure in outcome.failures
        ]
        rank = "the smallest that was found" if gap else "the smallest that does"
        where = _at(" at", outcome.failures[0].point, f", {rank}")
        return "refuted", f"{name} fails{where}. A concrete run confirms it.", findings
    if isinstance(gap, Unmodelled):
        finding = Finding(
            kind="unmodelled", message=f"{_sentence(gap)}.{_callers(gap)}", where=str(gap.place or "")
        )
        return "refused", f"{name} cannot be judged: {gap}.", [finding]
    if gap:
        done = {"covered": str(sum(map(count, outcome.covered))), "of": str(count(spec.ranges))}
        finding = Finding(
            kind="undecided", message=f"{_sentence(gap)}.", where=str(gap.place or ""), witness=done
        )
        return "unknown", f"{name} is undecided: {gap}. {_coverage(spec, outcome)}", [finding]
    if not outcome.accepts_some:
        return "unknown", f"{name} rejects every input in the ranges, so nothing is proved.", []
    total, region = count(spec.ranges), _region(spec.ranges)
    inputs = f"all {total:,} inputs ({region})" if total > 1 else region or "the given input"
    but = ", save those that it rejects itself" if outcome.rejections else ""
    return "proved", f"{name} passes every check for {inputs}{but}.", []


def _spills(outcome: Outcome) -> list[Finding]:
    return [
        Finding(
            kind="spill",
            message=(
                f"The tiles that are live with this one do not fit {memory} together{_at(' at', point, '')}. "
                "The compiler will have to spill some of them, which is slow."
            ),
            where=str(place),
            witness=dict(point),
        )
        for memory, (place, point) in outcome.spills.items()
    ]


def _preconditions(outcome: Outcome) -> list[Finding]:
    return [
        Finding(
            kind="precondition",
            message=f"Inputs that `{source}` rejects are outside the proof{_at(', such as', point, '')}.",
            where=str(place),
            witness=dict(point),
        )
        for place, (source, point) in sorted(outcome.rejections.items())
    ]


def _assumptions(spec: Spec, outcome: Outcome) -> tuple[str, ...]:
    return (
        f"Static evidence from a model of NKI's documentation, with the limits of {spec.target}.",
        "Shapes, placement, indices and which cells are written are checked; the values computed are not.",
        "The inputs of each instruction must fit together. The compiler is taken to spill other tiles.",
        "Iterations of `affine_range` and programs of a grid are taken to run in order, and not to race.",
        *sorted(outcome.remarks),
        *(
            f"The input gets past `{source}` ({place})."
            for place, (source, _) in sorted(outcome.rejections.items())
        ),
    )


def _coverage(spec: Spec, outcome: Outcome) -> str:
    if not outcome.covered:
        return "No input was covered."
    shown = "; ".join(map(_region, outcome.covered[:_SHOWN_REGIONS]))
    if len(outcome.covered) > _SHOWN_REGIONS:
        shown += f"; and so on to {_region(outcome.covered[-1])}"
    return f"No failure in {sum(map(count, outcome.covered)):,} of {count(spec.ranges):,} inputs: {shown}."


def _region(region: Region) -> str:
    def members(values: range) -> str:
        step = f" by {values.step}" if values.step > 1 else ""
        return f"{values[0]}..{values[-1]}{step}" if len(values) > 1 else str(values[0])

    return ", ".join(f"{name}={members(values)}" for name, values in region.items())


def _at(before: str, point: Point, after: str) -> str:
    return f"{before} {', '.join(f'{name}={value}' for name, value in point.items())}{after}" if point else ""


def _callers(stop: Stop) -> str:
    """A line in a small helper says little without the lines that led there."""
    shown = [f"{Path(place.file).name}:{place.line}" for place in stop.callers[:_SHOWN_CALLERS]]
    return f" Called from {', from '.join(shown)}." if shown else ""


def _sentence(problem: Exception) -> str:
    text = str(problem)
    return text[:1].upper() + text[1:]
