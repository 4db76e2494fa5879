"""`kind = "permutation"`: does the candidate put each value where the reference puts it, unchanged?"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from basalt_cert.proofs.functions import Function, load, neighbours
from basalt_cert.proofs.kinds import needing_extras
from basalt_cert.proofs.model import Finding, Proof
from basalt_cert.proofs.permutation import python
from basalt_cert.proofs.permutation.spec import Permutation, read_permutation
from basalt_cert.proofs.permutation.verdicts import Outcome
from basalt_cert.proofs.ptx.stops import Deadline

_GRAVEST_FIRST = ("refuted", "refused", "unknown", "tested", "proved")


def check(path: Path) -> None:
    read_permutation(path)


def prove(path: Path, seconds: float) -> Proof:
    spec, digests = read_permutation(path), dict[str, str]()
    outcomes = []
    for outcome in _outcomes(spec, path, digests, Deadline(seconds)):
        outcomes.append(outcome)
        if outcome.verdict == "refuted":
            break
    worst = min(outcomes, key=lambda outcome: _GRAVEST_FIRST.index(outcome.verdict))
    assumptions = [f"these shapes, in {spec.dtype}: {', '.join(str(list(shape)) for shape in spec.shapes)}"]
    if worst.verdict == "proved":
        assumptions.append("Python functions are deterministic, and move numbers as they move opaque tokens")
    if not isinstance(spec.candidate, str):
        block = list(spec.candidate.block) if spec.candidate.block else "the size that the kernel states"
        assumptions.append(f"a grid of {list(spec.candidate.grid)} and a block of {block}")
    return Proof(
        file=str(path),
        kind=spec.kind,
        verdict=worst.verdict,
        summary=_summary(worst),
        assumptions=tuple(assumptions),
        findings=worst.findings,
        sources=neighbours(path.parent) | digests,
    )


def _outcomes(
    spec: Permutation, path: Path, digests: dict[str, str], deadline: Deadline
) -> Iterator[Outcome]:
    reference = load(path, "reference", spec.reference, digests)
    candidate = (
        load(path, "candidate", spec.candidate, digests)
        if isinstance(spec.candidate, str)
        else spec.candidate
    )
    random = np.random.default_rng()  # Unseeded, so that no answer can be stored in advance.
    for shape in spec.shapes:
        try:
            expected, doubt = python.reference_map(reference, shape, spec.dtype, random)
        except python.NotAMover as error:
            message = f"{error}. Use a contract or an equivalence proof for it."
            yield Outcome("refused", (Finding(kind="not_a_mover", message=message),))
            return
        if isinstance(candidate, Function):
            outcome = python.judge(candidate, expected, shape, spec.dtype, random)
        else:
            with needing_extras(path):  # Python movers need none of the executor's dependencies.
                from basalt_cert.proofs.permutation import kernel
            outcome = kernel.judge(path, digests, candidate, expected, shape, spec.dtype, random, deadline)
        yield Outcome("tested", why_not_proved=doubt) if doubt and outcome.verdict == "proved" else outcome


def _summary(outcome: Outcome) -> str:
    if outcome.findings:
        return outcome.findings[0].message
    if outcome.verdict == "proved":
        return "The candidate only moves values, and its map is the reference's for every shape."
    return f"Every bit pattern tried came to the right place. Not proved, since {outcome.why_not_proved}."
