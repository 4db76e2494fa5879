"""`kind = "equivalence"`: do two kernels, each at one launch, leave the same values in the outputs?"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from basalt_cert.errors import InputError
from basalt_cert.proofs.model import Finding, Proof
from basalt_cert.proofs.ptx.execute import Execution, LaunchError, execute
from basalt_cert.proofs.ptx.judge import Judge
from basalt_cert.proofs.ptx.numbers import decode
from basalt_cert.proofs.ptx.sources import Sources
from basalt_cert.proofs.ptx.spec import Buffer, Equivalence, Launch, read_equivalence
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused
from basalt_cert.proofs.ptx.terms import workspace

_REAL_ARITHMETIC = (
    "real arithmetic: floats and conversions between them are exact, inputs are finite, nothing overflows, "
    "and nothing is divided by zero or taken outside a function's domain"
)


def check(path: Path) -> None:
    read_equivalence(path)


def prove(path: Path, seconds: float) -> Proof:
    spec, sources, deadline = read_equivalence(path), Sources(path), Deadline(seconds)
    for side, launch in spec.launches.items():  # A typo in the candidate should not wait for the reference.
        sources.entry(launch, side)
    with workspace():
        judge = Judge(spec.buffers, deadline)
        try:
            runs = [
                run(sources, launch, spec.buffers, side, deadline) for side, launch in spec.launches.items()
            ]
            for each in runs:
                judge.inspect(each)
            if not judge.bugs and not judge.refusals and not any(each.stop for each in runs):
                judge.compare(*runs)
            if judge.verdict == "proved":
                judge.doubts += _private_strays(spec, sources, deadline)
        except (Refused, LimitReached) as stop:
            judge.note_stop(stop)
        return Proof(
            file=str(path),
            kind=spec.kind,
            verdict=judge.verdict,
            summary=judge.findings[0].message if judge.findings else _summary(spec, judge),
            assumptions=tuple(_assumptions(spec, judge, sources)),
            findings=judge.findings,
            sources=sources.digests,
        )


def run(
    sources: Sources, launch: Launch, buffers: Mapping[str, Buffer], side: str, deadline: Deadline
) -> Execution:
    try:
        return execute(*sources.entry(launch, side), launch, buffers, side, deadline)
    except LaunchError as error:
        raise InputError(f"{sources.proof_file}: {error}") from error


def _private_strays(spec: Equivalence, sources: Sources, deadline: Deadline) -> Iterator[Finding]:
    """No refutation, since this PTX is right, and C programmers do index across the rows of an array."""
    for side, launch in spec.launches.items():
        if entry := sources.checked_entry(launch, side):
            judge = Judge(spec.buffers, deadline)
            judge.inspect(execute(*entry, launch, spec.buffers, side, deadline))
            if any(bug.kind == "trap" for bug in judge.bugs):
                message = f"The {side} indexes past an array of its own; compilers may differ on that."
                yield Finding(kind="undefined_behaviour", message=message, where=launch.file)


def describe_launch(side: str, launch: Launch) -> str:
    shared = "" if launch.shared is None else f" and {launch.shared} bytes of dynamic shared memory"
    return f"the {side} with a grid of {list(launch.grid)}, a block of {list(launch.block)}{shared}"


def _summary(spec: Equivalence, judge: Judge) -> str:
    cells = sum(buffer.count for buffer in spec.buffers.values() if buffer.is_result)
    method = "normal form and Z3" if judge.decider.queries else "normal form"
    return (
        f"{spec.candidate.kernel} equals {spec.reference.kernel} "
        f"in {f'all {cells} cells' if cells > 1 else 'its one cell'} "
        f"of output, by {method}. Neither has a race or a stray access."
    )


def _assumptions(spec: Equivalence, judge: Judge, sources: Sources) -> Iterator[str]:
    yield _REAL_ARITHMETIC
    launches = "; ".join(describe_launch(side, launch) for side, launch in spec.launches.items())
    yield f"this launch, with these arguments and separate, aligned buffers: {launches}"
    for name, buffer in spec.buffers.items():
        if (buffer.min, buffer.max) != (None, None):
            yield f"{name} holds values from {buffer.range[0]} to {buffer.range[1]}"
    if judge.routines.found:
        yield f"the inlined routines for {', '.join(sorted(judge.routines.found))} are those functions"
    meanings = {
        f"{abs(float(decode(c.data, c.kind))):.9g} for {m}" for c, m in judge.decider.meanings.items()
    }
    if meanings:
        yield f"rounded constants stand for exact ones: {', '.join(sorted(meanings))}"
    if sources.compiler:
        yield f"the PTX that {sources.compiler} makes of the source"
