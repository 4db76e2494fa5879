"""The kinds `equivalence` (do two kernels leave the same outputs?) and `safety` (is one well behaved?)."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from msgspec import structs

from basalt_cert.errors import InputError
from basalt_cert.proofs.functions import neighbours
from basalt_cert.proofs.kinds import missing
from basalt_cert.proofs.model import Finding, Proof
from basalt_cert.proofs.ptx import buffers as buffer_model
from basalt_cert.proofs.ptx.execute import FOR_RESULTS, Call, Execution, Purpose
from basalt_cert.proofs.ptx.isa import fragments
from basalt_cert.proofs.ptx.judge import Judge
from basalt_cert.proofs.ptx.numbers import decode
from basalt_cert.proofs.ptx.reading import ProofFile
from basalt_cert.proofs.ptx.sources import Sources
from basalt_cert.proofs.ptx.spec import Buffer, Equivalence, Launch, Safety, Spec, TorchFunction
from basalt_cert.proofs.ptx.stops import Deadline, LaunchError, LimitReached, Refused
from basalt_cert.proofs.ptx.sweep import sweep
from basalt_cert.proofs.ptx.terms import workspace

_REAL_ARITHMETIC = (
    "real arithmetic: floats and conversions between them are exact, inputs are finite, nothing overflows "
    "or is subnormal, +0 equals -0, and nothing is divided by zero or taken outside a function's domain"
)
_FINITE_INPUTS = "inputs are finite, no float overflows or is subnormal, and nothing is divided by zero"


@dataclass(frozen=True)
class _Attempt:
    judge: Judge
    runs: list[Execution]


def check(path: Path) -> None:
    spec = ProofFile(path).first
    if not find_spec("z3"):
        raise missing("Z3", path)
    if _function_of(spec) and not find_spec("torch"):
        raise InputError(
            f"{path}: reference.python needs PyTorch; install it in the environment that kcert runs in"
        )


def prove(path: Path, seconds: float) -> Proof:
    file, sources, deadline = ProofFile(path), Sources(path), Deadline(seconds)
    for launches in file.first.sides.values():  # A typo in the candidate should not wait for the reference.
        for key, launch in launches.items():
            sources.kernel(launch, key)
    if function := _function_of(file.first):
        sources.function(function)
    with workspace():
        prove_shape = partial(_prove_shape, sources)
        proof = sweep(file, prove_shape, deadline) if file.ranges else prove_shape(file.first, deadline)
    neighbours_used = neighbours(path.parent) if function else {}
    return structs.replace(proof, sources=neighbours_used | sources.digests | file.digests)


def _function_of(spec: Spec) -> TorchFunction | None:
    return (
        spec.reference
        if isinstance(spec, Equivalence) and isinstance(spec.reference, TorchFunction)
        else None
    )


def _prove_shape(sources: Sources, spec: Spec, deadline: Deadline) -> Proof:
    purpose = Purpose(is_safety=isinstance(spec, Safety))
    attempt = _attempt(spec, sources, deadline, replace(purpose, skips_values=purpose.is_safety))
    if purpose.is_safety and attempt.judge.verdict in ("refused", "unknown") and deadline.left > 0:
        attempt = _attempt(spec, sources, deadline, purpose)  # The skipped values may matter after all.
    judge = attempt.judge
    if judge.bugs and any(fragments.ASSUMPTION in each.assumptions for each in attempt.runs):
        second = _attempt(spec, sources, deadline, replace(purpose, scrambles_fragments=True))
        _drop_what_the_layout_decides(judge, second.judge)
    if judge.verdict == "proved":
        _check_the_source(spec, sources, judge)
    return Proof(
        file=str(sources.proof_file),
        kind=spec.kind,
        verdict=judge.verdict,
        summary=judge.findings[0].message if judge.findings else _summary(spec, attempt),
        assumptions=tuple(_assumptions(spec, attempt, sources)),
        findings=judge.findings,
    )


def _attempt(spec: Spec, sources: Sources, deadline: Deadline, purpose: Purpose) -> _Attempt:
    judge = Judge(spec.buffers, deadline)
    runs = list[Execution]()
    try:
        if function := _function_of(spec):
            from basalt_cert.proofs.ptx.aten.reference import run_function  # It loads PyTorch.

            runs.append(run_function(sources.function(function), function, spec.buffers, deadline))
        runs += [
            run(sources, launches, spec.buffers, side, deadline, purpose)
            for side, launches in spec.sides.items()
        ]
        for each in runs:
            judge.inspect(each, purpose.is_safety)
        is_sound = not (judge.bugs or judge.refusals or any(each.stop for each in runs))
        if is_sound and not purpose.is_safety:
            judge.compare(*runs)
    except (Refused, LimitReached) as stop:
        judge.note_stop(stop)
    return _Attempt(judge, runs)


def run(
    sources: Sources,
    launches: Mapping[str, Launch],
    buffers: Mapping[str, Buffer],
    side: str,
    deadline: Deadline,
    purpose: Purpose = FOR_RESULTS,
) -> Execution:
    kernels = {key: sources.kernel(launch, key) for key, launch in launches.items()}
    calls = [Call(key, kernel.module, kernel.entry, launches[key]) for key, kernel in kernels.items()]
    try:
        return Judge(buffers, deadline).run(calls, side, purpose)
    except LaunchError as error:
        raise InputError(f"{sources.proof_file}: {error}") from error


def _drop_what_the_layout_decides(judge: Judge, second: Judge) -> None:
    """An accusation must not rest on which lane holds which element of a `wmma` fragment."""

    def gist(bug: Finding) -> tuple[str, str]:
        return bug.kind, bug.message if bug.kind == "output_differs" else bug.where

    confirmed = set(map(gist, second.bugs))
    where, judge.bugs = judge.bugs[0].where, [bug for bug in judge.bugs if gist(bug) in confirmed]
    if not judge.bugs:
        message = "What the kernel does depends on the layout of wmma fragments, which PTX leaves open."
        judge.refusals += (
            second.findings[:1]
            if second.doubts
            else [Finding(kind="not_modelled", message=message, where=where)]
        )


def _check_the_source(spec: Spec, sources: Sources, judge: Judge) -> None:
    """For undefined behaviour that the compiler may have left out of the PTX."""
    for side, launches in spec.sides.items():
        kernels = {key: sources.kernel(launch, key) for key, launch in launches.items()}
        checked = {key: sources.checked(kernel) or kernel for key, kernel in kernels.items()}
        if all(checked[key] is kernel for key, kernel in kernels.items()):
            continue
        calls = [Call(key, kernel.module, kernel.entry, launches[key]) for key, kernel in checked.items()]
        second = Judge(spec.buffers, judge.deadline)
        try:
            second.inspect(
                second.run(calls, side, Purpose(is_safety=True)),
                is_for_safety=True,
            )
        except LimitReached as limit:
            second.note_stop(limit)
        judge.doubts += second.doubts
        if traps := [bug for bug in second.bugs if bug.kind == "trap"]:
            # No refutation, since this PTX is right, and C programmers do index across the rows of an array.
            message = f"The {side} indexes past an array of its own; compilers may differ on that."
            judge.doubts.append(Finding(kind="undefined_behaviour", message=message, where=traps[0].where))
        else:
            judge.bugs += [bug for bug in second.bugs if bug.kind == "uninitialized_read"]
            message = f"The {side} may use a local variable before it is set, and that could not be settled."
            if second.findings and not judge.findings:
                judge.doubts.append(
                    Finding(kind="undefined_behaviour", message=message, where=second.findings[0].where)
                )


def _summary(spec: Spec, attempt: _Attempt) -> str:
    *first, last = (" then ".join(launch.kernel for launch in side.values()) for side in spec.sides.values())
    if spec.ranges:  # What differs from shape to shape is left out.
        claim = (
            "is safe"
            if isinstance(spec, Safety)
            else f"is safe and equals {(first or [spec.reference.python])[0]}"
        )
        return f"{last} {claim}"
    if isinstance(spec, Safety):
        written = {
            n: region.counted_only or len(region.written()) for n, region in attempt.runs[0].regions.items()
        }
        left = {n: buffer.count - written[n] for n, buffer in spec.buffers.items() if buffer.role == "output"}
        gaps = [
            f"{count} of the {spec.buffers[name].count} cells of {name}"
            for name, count in left.items()
            if count
        ]
        note = f" It does not write {' or '.join(gaps)}." if gaps else ""
        return f"{last} has no race, stray access or divergent barrier, and stores no unwritten value.{note}"
    cells = sum(buffer.count for buffer in spec.buffers.values() if buffer.is_result)
    method = "normal form and Z3" if attempt.judge.decider.queries else "normal form"
    name, safety = (
        (first[0], "Neither has a race or a") if first else (spec.reference.python, "It has no race or")
    )
    return (
        f"{last} equals {name} in {f'all {cells} cells' if cells > 1 else 'its one cell'} "
        f"of output, by {method}. {safety} stray access."
    )


def _assumptions(spec: Spec, attempt: _Attempt, sources: Sources) -> Iterator[str]:
    judge = attempt.judge
    yield _REAL_ARITHMETIC if isinstance(spec, Equivalence) else _FINITE_INPUTS
    launches = "; ".join(launch for each in attempt.runs for launch in each.launches)
    if spec.ranges:
        yield "the launches of the proof file, with separate, aligned buffers that hold what it says of them"
    else:
        yield f"this launch, with these arguments and separate, aligned buffers: {launches}"
        yield from buffer_model.assumptions(spec.buffers)
    yield from sorted({assumption for each in attempt.runs for assumption in each.assumptions})
    if judge.routines.found:
        yield f"the inlined routines for {', '.join(sorted(judge.routines.found))} are those functions"
    meanings = {
        f"{abs(float(decode(c.data, c.kind))):.9g} for {m}" for c, m in judge.decider.meanings.items()
    }
    if meanings:
        yield f"rounded constants stand for exact ones: {', '.join(sorted(meanings))}"
    if sources.compiler:
        yield f"the PTX that {sources.compiler} makes of the source"
    if sources.uses_torch_headers:
        yield "PyTorch's device-side types and macros behave as kcert's stand-ins for them do"
