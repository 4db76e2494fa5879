"""How much a failure matters: whether ordinary inputs show it, and whether a narrower format explains it."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.diagnose import measures, rivals
from basalt_cert.diagnose.rivals import Seen
from basalt_cert.errors import DeviceError
from basalt_cert.judge.cases import CaseResult, run_case
from basalt_cert.judge.findings import Fault, Finding
from basalt_cert.judge.results import GRAVEST_FIRST, Severity
from basalt_cert.judge.tally import Tally
from basalt_cert.judge.verdict import Ending
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import BFLOAT16, FLOAT16, FLOAT32
from basalt_cert.trials.cases import is_large, usual_standard
from basalt_cert.worker.remote import RemoteStack

_SMALL_ERROR = 0.05  # of the largest result
_SHORT_SUM = 48  # terms
_NO_ROUNDING = ("gain", "offset", "tail", "padding")  # causes that a narrow format's bound may hide


@np.errstate(all="ignore")
def severity_of(contract: Contract, tally: Tally[Case], cause: str, stack: RemoteStack) -> Severity:
    found: list[Severity] = []
    for failure in tally.gravest.values():
        try:
            found.append(_of_case(contract, failure, cause, stack))
        except DeviceError:
            found.append("wrong" if failure.case.is_everyday else "fragile")
    return min(found, key=GRAVEST_FIRST.index, default="fragile")


def _of_case(contract: Contract, failure: CaseResult, cause: str, stack: RemoteStack) -> Severity:
    case, finding = failure.case, failure.finding
    if finding.fault == Fault.BITS:
        return "imprecise"
    if case.is_empty:
        return "fragile"
    is_rounding = cause not in _NO_ROUNDING and _is_rounding(failure, stack)
    if case.is_everyday:
        return "imprecise" if is_rounding else "wrong"
    if case.layout != "huge" and not is_large(case):
        twin = run_case(contract, measures.ordinary(case), stack)
        if twin.ending == Ending.FAILED:
            found = _of_case(contract, twin, cause, stack)
            return found if found == "wrong" or is_rounding else "fragile"
    return "imprecise" if is_rounding and cause in ("accumulator", "narrow inputs", "results") else "fragile"


def _is_rounding(failure: CaseResult, stack: RemoteStack) -> bool:
    case, finding = failure.case, failure.finding
    if not (finding.miss and finding.call):
        return False
    results = finding.miss.results or [each.array() for each in finding.call.outcome.results]
    seen = Seen(
        usual_standard(case, stack.behaviour_in(case)),
        finding.miss.args or finding.call.attempt.args,
        results,
    )
    has_narrow_sum = False
    with suppress(DeviceError):
        bits = measures.accumulator_bits(case, stack)
        # A backward pass has several sums, and its probes reach one at most.
        has_narrow_sum = bits < FLOAT32.bits or bool(case.op.forward and _sums_in_its_dtype(case, stack))
        has_narrow_sum = has_narrow_sum or _narrows_partial_sums(case, stack)
    if not np.isfinite(finding.miss.relative_error):  # A narrow sum overflows sooner, too.
        return has_narrow_sum and case.is_everyday
    return is_narrow_rounding(seen, finding, has_narrow_sum)


def _narrows_partial_sums(case: Case, stack: RemoteStack) -> bool:
    """Such as each thread's. Only large ones that cancel show it, and ordinary values of that size hold."""
    if case.probe != "exact.large_sums" or case.input_format.bits >= FLOAT32.bits:
        return False
    seen = measures.called(measures.ordinary(case), stack)
    finding = seen.finding()
    return not finding or bool(finding.miss and finding.miss.relative_error < _SMALL_ERROR)


def _sums_in_its_dtype(like: Case, stack: RemoteStack) -> bool:
    """On sums so short that the allowance hides no other fault, it fails without it and holds with it."""
    if like.input_format.bits >= FLOAT32.bits or like.layout == "huge":
        return False
    seen = measures.called(measures.ordinary(measures.at_most(like, stack, _SHORT_SUM)), stack)
    how = seen.standard.how
    narrow = Arithmetic(how.inputs, replace(how.behaviour, accumulator=how.inputs.name))
    return bool(seen.finding()) and replace(seen, standard=replace(seen.standard, how=narrow)).is_right()


def is_narrow_rounding(seen: Seen, finding: Finding, has_narrow_sum: bool = False) -> bool:
    """A narrow sum can lose nearly anything, so it excuses a large error only where it has been measured."""
    assert finding.miss
    how, is_small = seen.standard.how, finding.miss.relative_error < _SMALL_ERROR
    if rivals.has_many_values(finding.miss.true) and not has_narrow_sum and _is_a_gain(seen, finding):
        return False
    for narrow in (BFLOAT16.name, FLOAT16.name):
        behaviour = replace(how.behaviour, input_precision=narrow, result_precision=narrow)
        if is_small or has_narrow_sum:
            behaviour = replace(behaviour, accumulator=narrow)
        if replace(seen, standard=replace(seen.standard, how=Arithmetic(how.inputs, behaviour))).is_right():
            return True
    return False


def _is_a_gain(seen: Seen, finding: Finding) -> bool:
    line = rivals.line_through(seen, finding.result)
    return bool(line and seen.standard.how.inputs.bits > FLOAT16.bits)
