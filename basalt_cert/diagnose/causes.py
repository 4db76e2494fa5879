"""Why a case's result is wrong. A cause is named only if it predicts other results too, and has no rival."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.diagnose import measures, rivals
from basalt_cert.diagnose.measures import called, ordinary
from basalt_cert.diagnose.rivals import Seen
from basalt_cert.diagnose.suspects import Cause, altered_inputs, padded_inputs
from basalt_cert.judge.cases import CaseResult
from basalt_cert.judge.findings import Fault, Finding
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, Array, is_real, wide
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.references import several
from basalt_cert.trials.cases import SAMPLED_FROM, is_large, usual_standard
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
    case, call = failure.case, failure.finding.call
    if failure.finding.fault in _SEEN:
        return Cause(failure.finding.fault, _SEEN[failure.finding.fault])
    is_dear = is_large(case) or case.op.is_heavy or math.prod(case.sizes.values()) > _MOST_WORK
    if failure.finding.fault != Fault.VALUE or not call or is_dear:
        return None
    results = [packed.array() for packed in call.outcome.results]
    seen = Seen(usual_standard(case, stack.behaviour_in(case)), call.attempt.args, results)
    if not (finding := seen.finding()):  # Only a contract's own, tighter bound rejects it.
        return _by_measuring(case, seen, stack) or rivals.narrow_results(seen, failure.finding)
    return (
        _by_calling_again(case, seen, call.attempt.schedule, stack)
        or _by_a_line(case, finding, stack)
        or _by_emulating(case, seen, finding, stack)
        or _by_measuring(case, seen, stack)
        or rivals.narrow_results(seen, finding)
        or _by_easier_inputs(case, seen, finding, stack)
    )


def _by_calling_again(case: Case, seen: Seen, schedule: str | None, stack: RemoteStack) -> Cause | None:
    """The same values, with one circumstance of the call taken away."""
    dense = replace(case, layout="dense")
    if case.layout == "huge":
        is_right = called(dense, stack, seen.args).is_right()
        return Cause("huge", "The result is wrong only past 2^31 elements.") if is_right else None
    if called(case, stack, seen.args, schedule).is_right():
        return Cause(
            "state", "The result depends on earlier calls or on timing: made again, the call is right."
        )
    if schedule and called(case, stack, seen.args).is_right():
        return Cause("schedule", f"The result is wrong under the schedule {schedule} only.")
    is_right_when_dense = case.layout != "dense" and called(dense, stack, seen.args).is_right()
    if is_right_when_dense and not measures.accumulator_bits(case, stack) < FLOAT32.bits:
        return Cause(
            "layout", f"The result is wrong on a view of the kind {case.layout!r}, and right on dense inputs."
        )
    return None


def _unseen(case: Case, stack: RemoteStack) -> Iterator[Seen]:
    """One result may fit by chance, so a suspect must also predict these."""
    plain = ordinary(case)
    yield called(case, stack, case.other_inputs(1))
    for number in range(2, 11 if case.op.elements(case.sizes) < _FEW_ELEMENTS else 3):
        yield called(plain, stack, plain.other_inputs(number))


def _by_a_line(case: Case, finding: Finding, stack: RemoteStack) -> Cause | None:
    """A plain gain or offset comes first, since many a blunt experiment would take it for something else."""
    line = rivals.line_through(called(ordinary(case), stack), finding.result)
    if not (line and finding.miss and line.leaves(wide(finding.miss.observed), finding.miss.true) < 1 / 2):
        return None
    longer = ordinary(
        measures.with_long_axis(case, stack, 3 + case.sizes.get(case.op.roles[0].get("K", ""), 0))
    )
    for seen in chain([called(longer, stack)], _unseen(ordinary(case), stack)):
        other = rivals.line_through(seen, finding.result)
        if not (other and other.is_like(line)):
            return None
    return rivals.line_cause(line)


def _suspects(case: Case, seen: Seen) -> Iterator[tuple[Cause, Seen]]:
    """Each fault that can be emulated, as the call for which the results would then be right."""
    for cause, altered in altered_inputs(case.op, seen.args, case.input_format):
        yield cause, replace(seen, args=altered)
    for says, reference in case.op.mistakes.items():
        mistaken = replace(case.op, reference=reference, expect=None)
        yield Cause("formula", says), replace(seen, standard=replace(seen.standard, op=mistaken))
    yield from _paddings(case, seen)


def _by_emulating(case: Case, seen: Seen, finding: Finding, stack: RemoteStack) -> Cause | None:
    misfits = rivals.fitting(_suspects(case, seen), finding)
    # A known mistake may show only on hard values, so it need not predict others. It also claims less than
    # an ignored parameter, which it may look like.
    if formulas := {cause: left for cause, left in misfits.items() if cause.key == "formula"}:
        misfits = {cause: left for cause, left in misfits.items() if not cause.key.startswith("parameter")}
    for other in _unseen(case, stack) if misfits.keys() - formulas.keys() else ():
        suspects = [(cause, each) for cause, each in _suspects(case, other) if cause in misfits]
        for cause in misfits.keys() - formulas.keys():
            if not any(each.is_right() for each in [s for c, s in suspects if c == cause] or [other]):
                del misfits[cause]
        if not misfits:
            break
    return rivals.unrivalled(misfits)


def _paddings(case: Case, seen: Seen) -> Iterator[tuple[Cause, Seen]]:
    """The zeros that fill a row's last tile are taken for values."""
    op = case.op
    if not (op.has(Trait.REDUCES) and seen.results and (axis := op.roles[0].get("K"))):
        return
    if any(axis in dim.axes and dim.text != axis for operand in op.operands for dim in operand.dims):
        return  # Padding would change what a dimension such as K/G means.
    if any(np.isnan(arg).any() for arg in seen.args if is_real(arg)):
        return  # Beside a NaN any index may be right, one in the padding too.
    size, cause = (
        case.sizes[axis],
        Cause("padding", f"Zeros that pad the axis {axis} to a whole tile count as values."),
    )
    standard = replace(seen.standard, op=_cropped(op, [each.shape for each in seen.results]))
    tiles = (1 << power for power in range(2, max(size.bit_length(), _WIDEST_TILE_BITS) + 1))
    for length in sorted({size + -size % tile for tile in tiles} - {size}):
        if op.elements({**case.sizes, axis: length}) < SAMPLED_FROM:
            yield cause, Seen(standard, padded_inputs(op, seen.args, axis, length), seen.results)


def _cropped(op: Op, shapes: list[tuple[int, ...]]) -> Op:
    """The op, with only the first cells of its results."""

    def reference(*args: object) -> list[object]:
        parts = several(op.reference(*args))
        return [part[tuple(map(slice, shape))] for part, shape in zip(parts, shapes, strict=True)]

    return op if op.forward else replace(op, reference=reference, expect=None)


def _by_measuring(case: Case, seen: Seen, stack: RemoteStack) -> Cause | None:
    """A narrow part is the cause if a probe measures it, and if allowing for it clears the failure."""
    how = seen.standard.how

    def is_cleared_by(**declared: str) -> bool:
        """On short sums too, where the allowance is small and would hide no other fault."""
        short = ordinary(measures.with_long_axis(case, stack, 2))
        narrowed = Arithmetic(how.inputs, replace(how.behaviour, **declared))
        calls = (seen, called(ordinary(case), stack), called(short, stack))
        return all(replace(each, standard=replace(each.standard, how=narrowed)).is_right() for each in calls)

    summing = measures.accumulator_bits(case, stack)
    if summing < how.accumulator.bits:
        narrow = (each for each in (FLOAT16, BFLOAT16) if each.bits <= summing)
        if any(is_cleared_by(accumulator=each.name) for each in narrow):
            declared = min(how.accumulator.bits, FLOAT32.bits)
            says = f"The running sum keeps {summing:.0f} significant bits; {declared} are declared."
            return Cause("accumulator", says) if summing < declared else None
    elif (math.isnan(summing) or case.op.forward) and is_cleared_by(accumulator=how.inputs.name):
        return None  # A narrow sum, which could not be measured, would look like narrow inputs.
    elif BFLOAT16.bits <= (bits := measures.input_bits(case, stack)) < how.operands.bits and is_cleared_by(
        input_precision=BFLOAT16.name
    ):
        return Cause(
            "narrow inputs", f"The inputs keep {bits:.0f} significant bits; {how.operands.bits} are declared."
        )
    return None


def _by_easier_inputs(case: Case, seen: Seen, finding: Finding, stack: RemoteStack) -> Cause | None:
    """The same call is right once the one hard thing about its first input is taken away."""
    first, *others = seen.args
    if (
        not (is_real(first) and first.ndim and np.isfinite(x := wide(first)).all())
        or finding.observed is None
    ):
        return None

    def is_right_on(easier: Array) -> bool:
        again = called(case, stack, (easier.astype(first.dtype), *others))
        expected = again.expectation()
        return bool(expected and not expected.lets_zeros_through() and again.is_right())

    # Only a NaN or an Inf shows that something has left the format's range. A finite error has other causes.
    leaves_range = not np.isfinite(float(finding.observed)) and np.isfinite(finding.expected)
    has_logits = "extreme_logits" in case.op.probes and len(case.op.reals) == 1
    if has_logits and leaves_range and np.abs(x).max() > 8 and is_right_on(x - x.max(axis=-1, keepdims=True)):
        says = (
            "Logits far from zero overflow or underflow, and are right once their row's maximum is taken off."
        )
        return Cause("maximum", says)
    if case.probe == "large_mean" and is_right_on(x - np.rint(x.mean(axis=-1, keepdims=True))):
        says = (
            "It cancels when a row's mean is far above its spread, and is right once the mean is taken off."
        )
        if is_right_on(x * np.resize([1, -1], x.shape[-1])):  # so it is not their size that does it
            return Cause("cancellation", says)
    if leaves_range and np.abs(x).max() > 4 and is_right_on(x / np.abs(x).max()):
        says = f"An intermediate overflows, though the result fits {case.dtype}: smaller inputs are right."
        return Cause("overflow", says)
    return None
