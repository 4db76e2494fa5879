"""Why a result is wrong. A cause is named only if the suspected fault, emulated, gives that result."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from basalt_cert.diagnose import measures
from basalt_cert.judge.bounds import NoExpectation, Standard
from basalt_cert.judge.cases import CaseResult, call_of
from basalt_cert.judge.claims import Fault
from basalt_cert.judge.relations import Attempt
from basalt_cert.judge.sampling import SAMPLED_FROM
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import BFLOAT16, FLOAT16, FLOAT32, TF32, Array, Format, is_real, wide
from basalt_cert.ops.inference import along
from basalt_cert.ops.model import Args, Op, Trait
from basalt_cert.stacks.calibration.derived import cut, flushed
from basalt_cert.worker.remote import RemoteStack


@dataclass(frozen=True)
class Cause:
    key: str  # the same for every check that has this defect
    says: str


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
    if finding.fault != Fault.VALUE or not finding.made or case.op.elements(case.sizes) >= SAMPLED_FROM:
        return None
    standard = Standard(case.op, Arithmetic(case.input_format, stack.behaviour_in(case)))
    args, outcome = finding.made.attempt.args, finding.made.outcome
    if measures.is_within(standard, args, outcome):  # Only a contract's own, tighter bound rejects it.
        return _by_measuring(failure, stack, standard)
    if cause := _by_calling_again(failure, stack, standard):
        return cause
    for cause, altered in _altered_inputs(case.op, args, case.input_format):
        if measures.is_within(standard, altered, outcome) and _is_telling(standard, altered):
            return cause
    return _by_measuring(failure, stack, standard)


def _is_telling(standard: Standard, args: Args) -> bool:
    """An emulation whose results are open, or all zero, would explain too much."""
    try:
        return not any(np.any(each.unjudged) for each in standard.expect(args)) and not all(
            standard.of(each).lets_zeros_through() for each in standard.expect(args)
        )
    except NoExpectation:
        return False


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
        return Cause("state", "The result depends on earlier calls: the same call, made again, is right.")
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


def _altered_inputs(op: Op, args: Args, format: Format) -> Iterator[tuple[Cause, Args]]:
    """Faults that amount to working on other inputs."""
    reals = [place for place, arg in enumerate(args) if is_real(arg)]

    def changed(change: Callable[[Array], Array], places: list[int]) -> Iterator[Args]:
        altered = tuple(
            np.asarray(change(arg), arg.dtype) if n in places else arg for n, arg in enumerate(args)
        )
        if any(altered[n].tobytes() != args[n].tobytes() for n in places):
            yield altered

    for fill, words in ((0.0, "zero"), (-np.inf, "-Inf"), (np.inf, "+Inf")):
        cause = Cause("nan", f"A NaN is dropped: the result is that for {words} in its place.")
        yield from ((cause, a) for a in changed(partial(_in_place_of_nan, fill), reals))
    yield from (
        (Cause("flush", "Subnormal inputs become zero, and no flushing is declared."), a)
        for a in changed(flushed, reals)
    )
    for narrow in (each for each in (TF32, FLOAT16, BFLOAT16) if each.bits < format.bits):
        cause = Cause(
            "inputs", f"The inputs keep {narrow.bits} significant bits; {format.bits} are declared."
        )
        for places in [reals, *([place] for place in reals if len(reals) > 1)]:
            for rounding in (partial(cut, bits=narrow.bits), lambda x, f=narrow: f.round(wide(x))):
                yield from ((cause, a) for a in changed(rounding, places))
    for place, operand in enumerate(op.operands):
        usual = [0.0, 1.0] if type(args[place]) is float else []
        for value in dict.fromkeys([*operand.values, *usual]) if operand.values else ():
            if value != args[place]:
                says = f"The parameter {operand.name} is ignored: the result is that for {value}."
                yield Cause(f"parameter {operand.name}", says), (*args[:place], value, *args[place + 1 :])
        for value in (1, 0) if place in reals[1:] else ():
            cause = Cause(
                f"operand {operand.name}", f"The input {operand.name} is ignored, as if it were all {value}."
            )
            yield from ((cause, a) for a in changed(partial(np.full_like, fill_value=value), [place]))
    yield from _without_tail(op, args)


def _in_place_of_nan(fill: float, x: Array) -> Array:
    return np.where(np.isnan(x), x.dtype.type(fill), x)


def _without_tail(op: Op, args: Args) -> Iterator[tuple[Cause, Args]]:
    lengths = [
        a.shape[o.axes.index(op.summed)]
        for o, a in zip(op.operands, args, strict=True)
        if is_real(a) and op.summed in o.axes
    ]
    for length in lengths[:1] if op.has(Trait.REDUCES) else ():
        for kept in sorted(
            {length - 1, *(length >> n << n for n in range(1, length.bit_length()))} - {0, length}
        )[::-1]:
            says = f"The end of the axis {op.summed} is dropped: only {kept} of its {length} values count."
            yield Cause("tail", says), along(op, args, op.summed, np.arange(kept))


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
                "inputs", f"The inputs keep {bits:.0f} significant bits; {how.operands.bits} are declared."
            )
    if (bits := measures.accumulator_bits(case, stack)) < how.accumulator.bits:
        narrow = (each for each in (FLOAT16, BFLOAT16) if each.bits <= max(bits, BFLOAT16.bits))
        if any(is_cleared_by(replace(how.behaviour, accumulator=each.name)) for each in narrow):
            declared = min(how.accumulator.bits, FLOAT32.bits)
            return Cause(
                "accumulator", f"The running sum keeps {bits:.0f} significant bits; {declared} are declared."
            )
    return None
