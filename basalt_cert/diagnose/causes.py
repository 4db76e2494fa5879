"""Why a result is wrong. A cause is named only if the suspected fault, emulated, gives that result."""

import math
from dataclasses import replace

import numpy as np

from basalt_cert.diagnose import measures
from basalt_cert.diagnose.suspects import Cause, altered_inputs, padded_inputs
from basalt_cert.judge.bounds import NoExpectation, Standard
from basalt_cert.judge.cases import CaseResult, call_of
from basalt_cert.judge.claims import Fault
from basalt_cert.judge.relations import Attempt
from basalt_cert.judge.sampling import SAMPLED_FROM
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, is_real, wide
from basalt_cert.ops.model import Args, Trait
from basalt_cert.worker.protocol import Outcome
from basalt_cert.worker.remote import RemoteStack

_MOST_WORK = 1 << 28  # multiply-adds in a case, past which dozens of emulations take too long
_FEW_ELEMENTS = 1 << 12  # Such a case has few results, which fit a suspect by chance more easily.
_WIDEST_TILE_BITS = 8  # Wider tiles are tried only on rows that fill half of one.
# These faults are seen directly, so the observation is the cause.
_SEEN = {
    Fault.MALFORMED: "The result is not a finished array of the right shape and dtype on its device.",
    Fault.INCONSISTENT: "Of several legal answers, it gives one here and another there.",
    Fault.INPUTS: "The kernel overwrites its input.",
    Fault.GUARD_BANDS: "The kernel writes outside its buffers.",
    Fault.EARLIER_RESULT: "The kernel reuses its result's memory, or is still writing it when it returns.",
    Fault.POLICY: "A bad index or an overflow is not handled as declared.",
}


@np.errstate(all="ignore")
def confirmed_cause(failure: CaseResult, stack: RemoteStack) -> Cause | None:
    case, finding = failure.case, failure.finding
    if finding.fault in _SEEN:
        return Cause(finding.fault, _SEEN[finding.fault])
    is_large = case.op.elements(case.sizes) >= SAMPLED_FROM or math.prod(case.sizes.values()) > _MOST_WORK
    if finding.fault != Fault.VALUE or not finding.made or is_large:
        return None
    standard = Standard(case.op, Arithmetic(case.input_format, stack.behaviour_in(case)))
    args, outcome = finding.made.attempt.args, finding.made.outcome
    if measures.is_within(standard, args, outcome):  # Only a contract's own, tighter bound rejects it.
        return _by_measuring(failure, stack, standard) or _by_narrow_results(failure, standard)
    if cause := _by_calling_again(failure, stack, standard):
        return cause
    by_inputs = _by_other_inputs(failure, stack, standard)
    if by_inputs and not by_inputs.key.startswith("parameter"):
        return by_inputs
    # On hard values a known mistake may look like an ignored parameter, and it claims less.
    for says, reference in case.op.mistakes.items():
        mistaken = replace(standard, op=replace(case.op, reference=reference, expect=None))
        if measures.is_within(mistaken, args, outcome) and _is_telling(mistaken, args):
            return Cause("formula", says)
    return (
        by_inputs
        or _by_padding(failure, stack, standard)
        or _by_measuring(failure, stack, standard)
        or _by_narrow_results(failure, standard)
        or _by_easier_inputs(failure, stack, standard)
    )


def _by_other_inputs(failure: CaseResult, stack: RemoteStack, standard: Standard) -> Cause | None:
    case, made = failure.case, failure.finding.made
    assert made
    for cause, altered in altered_inputs(case.op, made.attempt.args, case.input_format):
        explains = measures.is_within(standard, altered, made.outcome) and _is_telling(standard, altered)
        if explains and _explains_other_values(cause, failure, stack, standard):
            return cause
    return None


def _by_padding(failure: CaseResult, stack: RemoteStack, standard: Standard) -> Cause | None:
    """The zeros that fill a row's last tile are taken for values."""
    case, made = failure.case, failure.finding.made
    if not (made and case.op.has(Trait.REDUCES) and (axis := case.op.roles[0].get("K"))):
        return None
    if any(axis in dim.axes and dim.text != axis for operand in case.op.operands for dim in operand.dims):
        return None  # Padding would change what a dimension such as K/G means.
    if any(np.isnan(arg).any() for arg in made.attempt.args if is_real(arg)):
        return None  # Beside a NaN any index may be right, one in the padding too.
    size, ordinary = case.sizes[axis], replace(case, probe="normal", option="")

    def explains(length: int, args: Args, outcome: Outcome) -> bool:
        return measures.is_within(standard, padded_inputs(case.op, args, axis, length), outcome, True)

    tiles = (1 << power for power in range(2, max(size.bit_length(), _WIDEST_TILE_BITS) + 1))
    for length in sorted({size + -size % tile for tile in tiles} - {size}):
        if case.op.elements({**case.sizes, axis: length}) >= SAMPLED_FROM:
            return None
        if (
            explains(length, made.attempt.args, made.outcome)
            and _is_telling(standard, padded_inputs(case.op, made.attempt.args, axis, length))
            and all(
                explains(length, args, stack.call(call_of(case, Attempt(args))))
                for args in (case.other_inputs(1), ordinary.inputs())
            )
        ):
            return Cause("padding", f"Zeros that pad the axis {axis} to a whole tile count as values.")
    return None


def _is_telling(standard: Standard, args: Args) -> bool:
    """An emulation whose results are open, or all zero, would explain too much."""
    try:
        return not any(np.any(each.unjudged) for each in standard.expect(args)) and not all(
            standard.of(each).lets_zeros_through() for each in standard.expect(args)
        )
    except NoExpectation:
        return False


def _explains_other_values(cause: Cause, failure: CaseResult, stack: RemoteStack, standard: Standard) -> bool:
    """One result may fit by chance, so the suspect must also predict some that it has not seen."""
    case, ordinary = failure.case, replace(failure.case, probe="normal", option="")
    more = 8 * (case.op.elements(case.sizes) < _FEW_ELEMENTS)
    for args in (case.other_inputs(1), ordinary.inputs(), *map(ordinary.other_inputs, range(2, 2 + more))):
        outcome = stack.call(call_of(case, Attempt(args)))
        suspected = [
            altered for each, altered in altered_inputs(case.op, args, case.input_format) if each == cause
        ]
        if not any(measures.is_within(standard, each, outcome) for each in suspected or [args]):
            return False
    return True


def _by_calling_again(failure: CaseResult, stack: RemoteStack, standard: Standard) -> Cause | None:
    """The same values, with one circumstance of the call taken away."""
    case, made = failure.case, failure.finding.made
    assert made
    args, plain = made.attempt.args, Attempt(made.attempt.args)

    def is_right(attempt: Attempt, layout: str = "") -> bool:
        moved = replace(case, layout="dense") if layout else case
        return measures.is_within(standard, args, stack.call(call_of(moved, attempt)))

    if case.layout == "huge":
        return (
            Cause("huge", "The result is wrong only past 2^31 elements.")
            if is_right(plain, "dense")
            else None
        )
    if is_right(replace(plain, schedule=made.attempt.schedule)):
        return Cause(
            "state", "The result depends on earlier calls or on timing: made again, the call is right."
        )
    if made.attempt.schedule and is_right(plain):
        return Cause("schedule", f"The result is wrong under the schedule {made.attempt.schedule} only.")
    if (
        case.layout != "dense"
        and is_right(plain, "dense")
        and np.isnan(measures.accumulator_bits(case, stack))
    ):
        return Cause(
            "layout", f"The result is wrong on a view of the kind {case.layout!r}, and right on dense inputs."
        )
    return None


def _by_narrow_results(failure: CaseResult, standard: Standard) -> Cause | None:
    """The right results, flushed or cut to fewer bits, are these results."""
    finding, how = failure.finding, standard.how
    assert finding.made
    args, outcome = finding.made.attempt.args, finding.made.outcome
    flushing = replace(standard, how=Arithmetic(how.inputs, replace(how.behaviour, subnormals="flush")))
    if finding.observed == 0 and not how.flushes and measures.is_within(flushing, args, outcome):
        return Cause("flush", "Subnormal numbers become zero on the way, and no flushing is declared.")
    result, expected = outcome.results[finding.result], standard.expect(args)[finding.result]
    says = measures.cut_results(result.array(), standard.of(expected, result.dtype))
    return Cause("results", says) if says else None


def _by_easier_inputs(failure: CaseResult, stack: RemoteStack, standard: Standard) -> Cause | None:
    """The same call is right once the one hard thing about its first input is taken away."""
    case, finding = failure.case, failure.finding
    assert finding.made and finding.observed is not None
    first, *others = finding.made.attempt.args
    if not (is_real(first) and first.ndim and np.isfinite(x := wide(first)).all()):
        return None
    remedies: list[tuple[Cause, Array]] = []
    if case.probe == "large_mean":
        says = (
            "It cancels when a row's mean is far above its spread, and is right once the mean is taken off."
        )
        remedies.append((Cause("cancellation", says), x - np.rint(x.mean(axis=-1, keepdims=True))))
    elif case.probe in ("far_logits", "extreme_logits", "row_scales") and case.op.probes.get(
        "extreme_logits"
    ):
        says = "Logits far from zero go wrong, and are right once their row's maximum is taken off first."
        remedies += [(Cause("maximum", says), x - x.max(axis=-1, keepdims=True))] * (len(case.op.reals) == 1)
    if not np.isfinite(float(finding.observed)) and np.isfinite(finding.expected) and np.abs(x).max() > 4:
        says = f"An intermediate overflows, though the result fits {case.dtype}: smaller inputs are right."
        remedies.append((Cause("overflow", says), x / np.abs(x).max()))
    for cause, easier in remedies:
        args = (easier.astype(first.dtype), *others)
        if _is_telling(standard, args) and measures.is_within(
            standard, args, stack.call(call_of(case, Attempt(args)))
        ):
            return cause
    return None


def _by_measuring(failure: CaseResult, stack: RemoteStack, standard: Standard) -> Cause | None:
    """A narrow part is the cause if a probe measures it, and if allowing for it clears the failure."""
    case, made, how = failure.case, failure.finding.made, standard.how
    assert made

    def is_cleared_by(behaviour: Behaviour) -> bool:
        return measures.is_within(
            Standard(case.op, Arithmetic(how.inputs, behaviour)), made.attempt.args, made.outcome
        )

    if (bits := measures.input_bits(case, stack)) < how.operands.bits:
        summing = measures.accumulator_bits(case, stack)
        if not summing < how.accumulator.bits and is_cleared_by(
            replace(how.behaviour, input_precision=BFLOAT16.name)
        ):
            return Cause(
                "narrow inputs",
                f"The inputs keep {bits:.0f} significant bits; {how.operands.bits} are declared.",
            )
    if (bits := measures.accumulator_bits(case, stack)) < how.accumulator.bits:
        narrow = (each for each in (FLOAT16, BFLOAT16) if each.bits <= max(bits, BFLOAT16.bits))
        if any(is_cleared_by(replace(how.behaviour, accumulator=each.name)) for each in narrow):
            declared = min(how.accumulator.bits, FLOAT32.bits)
            return Cause(
                "accumulator", f"The running sum keeps {bits:.0f} significant bits; {declared} are declared."
            )
    return None
