"""Reduces a failure to a small case, and finds the sizes at which it switches on."""

from dataclasses import dataclass, replace

from basalt_cert.contract.fitting import is_inside, limits_of
from basalt_cert.contract.model import Contract
from basalt_cert.judge.cases import CaseResult, run_case
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.trials.cases import is_large
from basalt_cert.worker.remote import RemoteStack

_FIXED_COST = 1 << 13  # of a case, in elements
_OTHER_SEEDS = (1, 2, 3, 4)


@dataclass(frozen=True)
class Shrunk:
    failure: CaseResult
    boundary: str = ""


def shrink(contract: Contract, failure: CaseResult, stack: RemoteStack, budget: int) -> Shrunk:
    """`budget` counts elements and not seconds, so that the witness is the same on a slow machine."""
    op, best = failure.case.op, failure
    if failure.case.layout == "huge" or is_large(failure.case) or failure.case.is_empty or op.is_heavy:
        return Shrunk(failure)
    limits = limits_of(op, stack.domain(op.name))

    def attempt(axis: str, place: int, seed: int | None = failure.case.seed) -> CaseResult:
        """With the axis at that place, from 1, among the sizes that it may have."""
        nonlocal budget
        case = replace(
            best.case,
            seed=seed,
            sizes=op.fit({**best.case.sizes, axis: limits[axis].sizes[place - 1]}, limits),
        )
        if not (is_inside(case.sizes, limits) and op.suits(case.sizes, case.parameters)):
            return Judgement(case, Ending.WITHHELD)
        result = run_case(contract, case, stack)
        cost = (_FIXED_COST + op.elements(case.sizes)) * max(len(result.calls) // 4, 1)
        budget = 0 if result.error else budget - cost * (16 if stack.info.compiles_each_shape else 1)
        return result

    def place_of(result: CaseResult, axis: str) -> int:
        sizes, size = limits[axis].sizes, result.case.sizes[axis]
        return sizes.index(size) + 1 if size in sizes else 1

    long_axes = [roles["K"] for roles in op.roles if roles]
    axes = [axis for axis in dict.fromkeys([*long_axes, *op.friendly]) if not limits[axis].same_as]
    for axis in axes:
        # Double up from 1 to the first size that fails, then bisect. Faults are not monotonic in
        # size, so all that is claimed at the end is of two neighbouring sizes that were both run.
        holds = 0
        while (fails := place_of(best, axis)) > holds + 1 and budget > 0:
            place = max(2 * holds, 1) if 2 * holds < fails else (holds + fails) // 2
            result = attempt(axis, place)
            is_alike = result.ending == Ending.FAILED and result.finding.fault == failure.finding.fault
            if is_alike and place_of(result, axis) < fails:
                best = result
            else:
                holds = place

    boundaries = []
    for axis in axes if budget > 0 else axes[:1]:
        place = place_of(best, axis)
        if place == 1 or (smaller := attempt(axis, place - 1)).ending != Ending.HELD:
            continue
        # A fault that waits for a value would seem to start at whichever size first draws one.
        if all(attempt(axis, place - 1, seed).ending == Ending.HELD for seed in _OTHER_SEEDS):
            boundaries.append(
                f"holds at {axis}={smaller.case.sizes[axis]}, fails at {axis}={best.case.sizes[axis]}"
            )
    sentence = "; ".join(boundaries)
    return Shrunk(best, f"{sentence[0].upper()}{sentence[1:]}." if sentence else "")
