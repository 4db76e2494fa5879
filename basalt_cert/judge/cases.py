"""Runs cases in batches, and judges one batch while the device works on the next."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import MAX_ELEMENTS, Contract
from basalt_cert.errors import DeviceError
from basalt_cert.judge.bounds import NoExpectation
from basalt_cert.judge.claims import Assessment, Assessor, Fault, Finding, Made
from basalt_cert.judge.relations import COMPARE_BITS, RELATIONS, Attempt, Trial
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.ops.model import Args, Trait
from basalt_cert.ops.signature import Kind
from basalt_cert.processes import memory_to_spare
from basalt_cert.worker.guarded_buffer import HUGE_ELEMENTS
from basalt_cert.worker.protocol import Call, Outcome, Padding, Status
from basalt_cert.worker.remote import RemoteStack

_BATCH_CALLS, _BATCH_ELEMENTS = 48, 1 << 17
NO_ROOM = "this machine has too little memory"
_BYTES_AN_ELEMENT = 64  # of a case: three arrays, each drawn, sent and laid out


class Ending(StrEnum):
    HELD = auto()
    FAILED = auto()
    RAISED = auto()
    CRASHED = auto()  # or hung, or would not build; no later case is run
    DECLINED = auto()
    ABSENT = auto()  # the backward pass cannot be derived
    VACUOUS = auto()  # zeros would pass it
    EXCUSED = auto()  # zeros would pass it, but only through the stack's declarations
    WITHHELD = auto()  # it could stray on a GPU, or needs what this machine lacks


@dataclass(frozen=True)
class CaseResult:
    case: Case
    ending: Ending
    assessment: Assessment = field(default_factory=Assessment)
    calls: tuple[Made, ...] = ()
    sharp: bool = False  # zeros would have failed it; otherwise it tested only bits or side effects
    relied_on: tuple[str, ...] = ()
    calls_before: int = 0
    reason: str = ""  # for declining or withholding
    error: DeviceError | None = None

    @property
    def finding(self) -> Finding:
        assert self.assessment.finding
        return self.assessment.finding


@dataclass
class _Pending:
    """A case on its way through the worker."""

    case: Case
    settled: CaseResult | None = None  # if that is known without a call, or a call crashed
    strict: Assessor | None = None
    sharp: bool = False
    attempts: list[Attempt] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    calls_before: int = 0


def run_cases(
    contract: Contract, cases: Iterable[Case], stack: RemoteStack, stray: bool = False
) -> Generator[CaseResult, None, None]:
    """With `stray`, even a GPU gets the probes that may leave our memory."""
    batches = _batches(contract, cases, stack, stray)
    sent, is_spoiled = _submit(contract, next(batches, []), stack), False
    waits = contract.terms.postcondition.relation == "fused"  # Its steps need the worker in between.
    try:
        while sent:
            following = next(batches, [])
            answered, sent = _collect(sent, stack), []
            has_crashed = answered[-1].settled and answered[-1].settled.error
            # Each bad index that spoils the device costs a new worker, so one is enough.
            is_spoiled |= any(outcome.spoiled for each in answered for outcome in each.outcomes)
            following = [_spared(each) if is_spoiled else each for each in following if not has_crashed]
            if not waits:
                sent = _submit(contract, following, stack)
            for pending in answered:
                yield pending.settled or _judged(contract, pending, stack)
            if waits:
                sent = _submit(contract, following, stack)
    finally:
        _collect(sent, stack)


def run_case(contract: Contract, case: Case, stack: RemoteStack) -> CaseResult:
    [result] = run_cases(contract, [case], stack, stray=True)
    return result


def _batches(
    contract: Contract, cases: Iterable[Case], stack: RemoteStack, stray: bool
) -> Iterator[list[_Pending]]:
    """The first are small, so that little is wasted where only the first failure is wanted."""
    batch: list[_Pending] = []
    calls = elements = 0
    most = 2
    for case in cases:
        batch.append(pending := _prepared(contract, case, stack, stray))
        calls, elements = calls + len(pending.attempts), elements + case.op.elements(case.sizes)
        if calls >= most or elements >= _BATCH_ELEMENTS or (case.filler.bad_index and not stack.info.on_host):
            yield batch
            batch, calls, elements, most = [], 0, 0, min(2 * most, _BATCH_CALLS)
    if batch:
        yield batch


def _why_withheld(case: Case, stack: RemoteStack, stray: bool) -> str:
    if case.filler.strays and not stray and stack.device.kind != "cpu":
        return "it could stray on a GPU"
    if case.filler.bad_index > stack.info.index_bits:
        return "its index is wider than the stack's"
    if case.op.has(Trait.COLLECTIVE) and case.sizes[case.op.summed] > stack.info.ranks:
        return "this machine has too few ranks"
    elements = case.op.elements(case.sizes)
    return NO_ROOM if elements > MAX_ELEMENTS and _BYTES_AN_ELEMENT * elements > memory_to_spare() else ""


def _spared(pending: _Pending) -> _Pending:
    reason = "an earlier bad index already left the device unusable"
    withheld = _Pending(pending.case, CaseResult(pending.case, Ending.WITHHELD, reason=reason))
    return withheld if pending.case.filler.bad_index else pending


@np.errstate(all="ignore")
def _prepared(contract: Contract, case: Case, stack: RemoteStack, stray: bool) -> _Pending:
    if reason := _why_withheld(case, stack, stray):
        return _Pending(case, CaseResult(case, Ending.WITHHELD, reason=reason))
    # Whether a case is worth running never depends on the stack, so that all stacks get the same ones.
    strict, post = (
        Assessor(contract, case, stack.behaviour_in(case).strict()),
        contract.terms.postcondition,
    )
    vacuous = _Pending(case, CaseResult(case, Ending.VACUOUS))
    try:
        args = _inputs(case)
        expected = tuple(each.expected for each in strict.expectations(args))
    except NoExpectation:
        return vacuous
    if contract.terms.oracle.kind == "exact" and any(each.roundoff.any() for each in expected):
        return vacuous
    sharp = not strict.lets_zeros_through(args)
    if not (sharp or post.untouched or post.relation in COMPARE_BITS):
        return vacuous
    return _Pending(
        case,
        None,
        strict,
        sharp,
        list(RELATIONS[post.relation](Trial(contract, case, args, expected, stack))),
    )


def _inputs(case: Case) -> Args:
    try:
        return case.inputs()
    except Exception as error:
        # The shapes of the gradients come from a run of the user's reference.
        if case.op.is_users and case.op.forward:
            raise NoExpectation from error
        raise


def call_of(case: Case, attempt: Attempt, inspect: bool = False) -> Call:
    return Call(
        case.op.name,
        attempt.args,
        case.layout,
        attempt.schedule,
        inspect,
        attempt.watch,
        attempt.in_place,
        indexed=(case.op.forward or case.op).has(Trait.MOVES) and case.op.has(Trait.INDEXES),
        padding=_padding(case, attempt.args) if case.layout == "huge" else None,
    )


def _padding(case: Case, args: Args) -> Padding:
    op = case.op
    axis = op.roles[0]["K"] if op.has(Trait.MOVES) and op.has(Trait.INDEXES) else op.batch
    axes = {
        n: o.axes.index(axis)
        for n, o in enumerate(op.operands)
        if o.is_tensor and axis in o.axes and args[n] is not None
    }
    per_slice = max(args[place].size // args[place].shape[along] for place, along in axes.items())
    indices = [
        n for n, o in enumerate(op.operands) if o.kind == Kind.WHOLE and o.limits and axis in o.limits[1].axes
    ]
    return Padding(HUGE_ELEMENTS // per_slice + 1, axes, tuple(indices))


def _submit(contract: Contract, batch: list[_Pending], stack: RemoteStack) -> list[_Pending]:
    inspect = bool(contract.terms.postcondition.untouched)
    if calls := [call_of(each.case, attempt, inspect) for each in batch for attempt in each.attempts]:
        stack.submit(calls)
    return batch


def _collect(batch: list[_Pending], stack: RemoteStack) -> list[_Pending]:
    """The batch with its outcomes, up to the case at which the worker was lost."""
    for place, pending in enumerate(batch):
        pending.calls_before = stack.calls[pending.case.op.name]
        try:
            pending.outcomes = [stack.outcome() for _ in pending.attempts]
        except DeviceError as error:
            pending.settled = CaseResult(pending.case, Ending.CRASHED, error=error)
            return batch[: place + 1]
    return batch


@np.errstate(all="ignore")
def _judged(contract: Contract, pending: _Pending, stack: RemoteStack) -> CaseResult:
    case, strict = pending.case, pending.strict
    assert strict
    unmade = {Status.NO_ROOM: Ending.WITHHELD, Status.ABSENT: Ending.ABSENT, Status.DECLINED: Ending.DECLINED}
    unmade[Status.FIXED] = Ending.WITHHELD
    refusal = next((outcome for outcome in pending.outcomes if outcome.status in unmade), None)
    calls = [
        Made(*pair)
        for pair in zip(pending.attempts, pending.outcomes, strict=True)
        if pair[1].status not in unmade
    ]
    if pending.outcomes[0].status in unmade:
        calls = []
    elif contract.terms.postcondition.relation == "fused":
        calls[0] = replace(calls[0], by_steps=_by_steps(case, calls[0], stack))

    assessment, behaviour = strict.assess(calls), stack.behaviour_in(case)
    relied_on: tuple[str, ...] = ()
    if assessment.finding and behaviour.weaker():
        assessment = Assessor(contract, case, behaviour).assess(calls)
        if not assessment.finding:
            relied_on = _needed(contract, case, stack, calls)
            # A flushed zero is the right answer, but no other declaration makes zeros so.
            blunted = Assessor(contract, case, replace(behaviour, subnormals="preserve"))
            if pending.sharp and blunted.lets_zeros_through(calls[0].attempt.args):
                return CaseResult(case, Ending.EXCUSED, relied_on=relied_on)
    if refusal and not assessment.finding:
        return CaseResult(
            case, unmade[refusal.status], reason=NO_ROOM if refusal.status == Status.NO_ROOM else refusal.text
        )
    finding = assessment.finding
    ending = Ending.HELD if not finding else Ending.RAISED if finding.fault == Fault.RAISED else Ending.FAILED
    return CaseResult(case, ending, assessment, tuple(calls), pending.sharp, relied_on, pending.calls_before)


def _needed(contract: Contract, case: Case, stack: RemoteStack, calls: list[Made]) -> tuple[str, ...]:
    """The weaker declarations without which the calls fail; all of them if any one would do."""
    behaviour = stack.behaviour_in(case)
    strict, weaker = behaviour.strict(), behaviour.weaker()

    def fails_without(key: str) -> bool:
        return bool(
            Assessor(contract, case, replace(behaviour, **{key: getattr(strict, key)})).assess(calls).finding
        )

    needed = (list(filter(fails_without, weaker)) if len(weaker) > 1 else []) or weaker
    return tuple(f"{key} = {getattr(behaviour, key)}" for key in needed)


class _StepFailed(Exception):
    """A step gave no usable result. That is for the step's own checks to report."""


def _by_steps(case: Case, whole: Made, stack: RemoteStack) -> Array | None:
    """A step that is declared to be rougher than the fused op may honestly differ from it."""
    steps, declared = case.op.steps, stack.behaviour_in(case)

    def is_comparable(op: str) -> bool:
        return (
            stack.offers(op, case.dtype)
            and stack.behaviour(op, case.dtype) == declared
            and not stack.domain(op)
        )

    def step(op: str, shape: tuple[int, ...], *operands: Array) -> Array:
        results = stack.call(Call(op, tuple(map(case.input_format.store, operands)), case.layout)).results
        if [(each.dtype, each.shape) for each in results] != [(case.dtype, shape)]:
            raise _StepFailed
        return wide(results[0].array())

    if steps and whole.outcome.results and all(map(is_comparable, steps.ops)):
        with suppress(_StepFailed, DeviceError):
            return np.asarray(steps.run(step, *whole.attempt.args))
    return None
