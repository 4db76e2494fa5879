"""Runs and judges one case."""

from dataclasses import dataclass, field, fields, replace
from typing import Literal

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.ops import Args
from basalt_cert.runner.claims import Assessment, Assessor, Claim, Finding, Matches
from basalt_cert.runner.relations import COMPARE_BITS, RELATIONS, Declined, Trial, Withheld
from basalt_cert.runner.remote import RemoteStack


@dataclass(frozen=True)
class CaseResult:
    case: Case
    status: Literal["held", "failed", "raised", "declined", "vacuous", "withheld"]
    assessment: Assessment = field(default_factory=Assessment)
    args: Args = ()
    output: bytes = b""
    sharp: bool = False  # zeros would have failed it; otherwise it tested only bits or side effects
    relied_on: tuple[str, ...] = ()
    calls_before: int = 0
    reason: str = ""  # for declining

    @property
    def finding(self) -> Finding:
        assert self.assessment.finding
        return self.assessment.finding


@np.errstate(all="ignore")
def run_case(contract: Contract, case: Case, stack: RemoteStack) -> CaseResult:
    """May raise DeviceError."""
    args, behaviour = case.inputs(), stack.behaviour(case.op.name, case.dtype)
    # Whether a case is worth running never depends on the stack, so that all stacks get the same ones.
    strict = Assessor(contract, case, behaviour.strict())
    expectation = strict.expectation(args)
    inexact = contract.terms.oracle.kind == "exact" and expectation.reference.roundoff.any()
    sharp, post = not expectation.lets_zeros_through(), contract.terms.postcondition
    if inexact or not (sharp or post.untouched or post.relation in COMPARE_BITS):
        return CaseResult(case, "vacuous")

    calls_before, declined = stack.calls[case.op.name], None
    claims: list[Claim] = []
    try:
        for claim in RELATIONS[contract.terms.postcondition.relation](
            Trial(contract, case, args, expectation.reference, stack)
        ):
            claims.append(claim)
    except Withheld:
        return CaseResult(case, "withheld")
    except Declined as reason:
        declined = str(reason)

    assessment = strict.assess(claims)
    relied_on: tuple[str, ...] = ()
    if behaviour != behaviour.strict():
        failed_strictly = assessment.finding
        assessment = Assessor(contract, case, behaviour).assess(claims)
        if failed_strictly and not assessment.finding:
            relied_on = _needed(contract, case, behaviour, claims)
    if declined is not None and not assessment.finding:
        return CaseResult(case, "declined", reason=declined)
    output = b"".join(_output(claim) for claim in claims[:1] if isinstance(claim, Matches))
    finding = assessment.finding
    status: Literal["held", "failed", "raised"] = (
        "held" if not finding else "raised" if finding.fault == "raised" else "failed"
    )
    return CaseResult(case, status, assessment, args, output, sharp, relied_on, calls_before)


def _output(claim: Matches) -> bytes:
    """The first result, with one NaN for all: payloads are not judged, so they must not part two digests."""
    if not claim.outcome.result:
        return claim.outcome.status.encode()
    values = claim.outcome.result.array().astype(np.float32)
    return bytes(np.where(np.isnan(values), np.float32(np.nan), values).tobytes())


def _needed(contract: Contract, case: Case, behaviour: Behaviour, claims: list[Claim]) -> tuple[str, ...]:
    """The weaker declarations without which the claims fail; all of them if any one would do."""
    strict = behaviour.strict()
    weaker = [f.name for f in fields(Behaviour) if getattr(behaviour, f.name) != getattr(strict, f.name)]

    def fails_without(key: str) -> bool:
        return bool(
            Assessor(contract, case, replace(behaviour, **{key: getattr(strict, key)})).assess(claims).finding
        )

    needed = (list(filter(fails_without, weaker)) if len(weaker) > 1 else []) or weaker
    return tuple(f"{key} = {getattr(behaviour, key)}" for key in needed)
