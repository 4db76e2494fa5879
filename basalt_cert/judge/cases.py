"""Takes a contract's cases through trial, worker and judge. A batch is judged while the next one runs."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import MAX_ELEMENTS, Contract
from basalt_cert.errors import DeviceError
from basalt_cert.judge.findings import CompletedCall, Fault
from basalt_cert.judge.values import good_enough
from basalt_cert.judge.verdict import Ending, Judgement, judge
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.ops.model import Args, Trait
from basalt_cert.ops.signature import Kind
from basalt_cert.processes import memory_to_spare
from basalt_cert.stacks.model import CALIBRATION
from basalt_cert.stacks.portable import BACKENDS
from basalt_cert.trials.cases import standard_of, trial_of
from basalt_cert.trials.relations import Offer
from basalt_cert.trials.store import Store
from basalt_cert.trials.trial import Attempt, Trial
from basalt_cert.worker.guarded_buffer import HUGE_ELEMENTS
from basalt_cert.worker.protocol import Call, Outcome, Padding, Status
from basalt_cert.worker.remote import RemoteStack

CaseResult: TypeAlias = Judgement[Case]
NO_ROOM = "this machine has too little memory"
FIXED_SHAPES = "it takes only the problem's shapes"
_NO_EMPTIES = "the kernel takes no empty tensor"
_BATCH_CALLS, _BATCH_ELEMENTS = 48, 1 << 17
_BYTES_AN_ELEMENT = 64  # of a case: three arrays, each drawn, sent and laid out
_MOST_MEASURED = 6  # cases of a check, in which faults are planted to find its resolution
_REFUSALS_OF_EMPTIES = (Fault.RAISED, Fault.MALFORMED)
_UNMADE = {
    Status.NO_ROOM: Ending.WITHHELD,
    Status.FIXED: Ending.WITHHELD,
    Status.ABSENT: Ending.ABSENT,
    Status.DECLINED: Ending.DECLINED,
}


@dataclass
class _Pending:
    """A case on its way through the worker."""

    case: Case
    trial: Trial = field(default_factory=Trial)
    settled: CaseResult | None = None  # if that is known without a call, or a call crashed
    key: str = ""  # under which its trial is still to be stored
    outcomes: list[Outcome] = field(default_factory=list)
    calls_before: int = 0


@dataclass
class CaseRunner:
    contract: Contract
    stack: RemoteStack
    stray: bool = False  # Even a GPU gets the probes that may leave our memory.
    seed: int = 0  # of the samples of large calls
    measures: bool = False  # It finds the resolution, on as many ordinary cases as it takes.
    store: Store | None = None
    _measured: int = 0

    def run(self, cases: Iterable[Case]) -> Generator[CaseResult, None, None]:
        batches = self._batches(cases)
        sent, is_spoiled = self._submit(next(batches, [])), False
        waits = self.contract.terms.postcondition.relation == "fused"  # Its steps need the worker in between.
        try:
            while sent:
                following = next(batches, [])
                answered, sent = self._collect(sent), []
                if answered[-1].settled and answered[-1].settled.error:
                    following = []
                # Each bad index that spoils the device costs a new worker, so one is enough.
                is_spoiled |= any(outcome.spoiled for each in answered for outcome in each.outcomes)
                following = list(map(_without_bad_index, following)) if is_spoiled else following
                if not waits:
                    sent = self._submit(following)
                for pending in answered:
                    yield pending.settled or self._judged(pending)
                if self.store:
                    self.store.keep((each.key, each.trial) for each in answered if each.key)
                if waits:
                    sent = self._submit(following)
        finally:
            self._collect(sent)

    def _batches(self, cases: Iterable[Case]) -> Iterator[list[_Pending]]:
        """The first are small, so that little is wasted where only the first failure is wanted."""
        batch: list[_Pending] = []
        calls = elements = 0
        most = _BATCH_CALLS if self.measures else 2
        for case in cases:
            batch.append(pending := self._prepared(case))
            calls, elements = calls + len(pending.trial.attempts), elements + case.op.elements(case.sizes)
            may_spoil = case.filler.bad_index and not self.stack.info.on_host
            if calls >= most or elements >= _BATCH_ELEMENTS or may_spoil:
                yield batch
                batch, calls, elements, most = [], 0, 0, min(2 * most, _BATCH_CALLS)
        if batch:
            yield batch

    def _prepared(self, case: Case) -> _Pending:
        if reason := self._why_withheld(case):
            return _Pending(case, settled=Judgement(case, Ending.WITHHELD, reason=reason))
        offer = Offer()
        if self.contract.terms.postcondition.relation in ("scheduled", "ranks_agree"):
            offer = Offer(self.stack.schedules(case.op.name), self.stack.domain(case.op.name))
        store = self.store if case.seed is None and not case.op.is_users else None
        key = f"{self.contract.digest[:16]} {case.id} {offer.schedules} {offer.domain}"
        if store and (trial := store.get(key)):
            key = ""
        else:
            trial = trial_of(self.contract, case, offer)
            key = key if store and store.takes(trial) else ""
        return _Pending(case, trial, None if trial.attempts else Judgement(case, Ending.VACUOUS), key)

    def _why_withheld(self, case: Case) -> str:
        stack = self.stack
        if case.filler.strays and not self.stray and stack.device.kind != "cpu":
            return "it could stray on a GPU"
        is_rocm = stack.device.details.get("architecture", "").startswith("gfx") and not stack.info.on_host
        if (
            case.filler.bad_index
            and is_rocm
            and not self.stray
            and stack.spec.kind not in (*BACKENDS, *CALIBRATION)
        ):
            return "ROCm's checks of an index abort, and have hung a machine"
        if case.is_empty and not stack.info.holds_empty_tensors:
            return _NO_EMPTIES
        if case.filler.bad_index > stack.info.index_bits:
            return "its index is wider than the stack's"
        if case.op.has(Trait.COLLECTIVE) and case.sizes[case.op.summed] > stack.info.ranks:
            return "this machine has too few ranks"
        return (
            NO_ROOM
            if case.op.elements(case.sizes) > MAX_ELEMENTS and bytes_for(case) > memory_to_spare()
            else ""
        )

    def _submit(self, batch: list[_Pending]) -> list[_Pending]:
        inspect = bool(self.contract.terms.postcondition.untouched)
        if calls := [
            call_of(each.case, attempt, inspect) for each in batch for attempt in each.trial.attempts
        ]:
            self.stack.submit(calls)
        return batch

    def _collect(self, batch: list[_Pending]) -> list[_Pending]:
        """The batch with its outcomes, up to the case at which the worker was lost."""
        for place, pending in enumerate(batch):
            pending.calls_before = self.stack.calls[pending.case.op.name]
            try:
                pending.outcomes = [self.stack.outcome() for _ in pending.trial.attempts]
            except DeviceError as error:
                pending.settled = Judgement(pending.case, Ending.CRASHED, error=error)
                return batch[: place + 1]
        return batch

    def _judged(self, pending: _Pending) -> CaseResult:
        case, outcomes = pending.case, pending.outcomes
        refusal = next((outcome for outcome in outcomes if outcome.status in _UNMADE), None)
        if refusal is outcomes[0]:
            if case.is_empty:
                return Judgement(case, Ending.WITHHELD, reason=_NO_EMPTIES)
            return _refused(case, outcomes[0])
        pairs = zip(pending.trial.attempts, outcomes, strict=True)
        calls = [
            CompletedCall(attempt, outcome) for attempt, outcome in pairs if outcome.status not in _UNMADE
        ]
        if self.contract.terms.postcondition.relation == "fused":
            calls[0] = replace(calls[0], by_steps=_by_steps(case, calls[0], self.stack))
        standard_under, behaviour = partial(standard_of, self.contract, case), self.stack.behaviour_in(case)
        measure = (
            self.measures and case.filler.ordinary and not case.is_empty and self._measured < _MOST_MEASURED
        )
        result = judge(case, pending.trial, calls, standard_under, behaviour, self.seed, measure)
        if case.is_empty and result.assessment.finding and result.finding.fault in _REFUSALS_OF_EMPTIES:
            return Judgement(case, Ending.WITHHELD, reason=_NO_EMPTIES)
        if found := result.assessment.resolutions:
            is_enough = max(found) <= good_enough(standard_under(behaviour))
            self._measured += _MOST_MEASURED if is_enough else 1
        if refusal and not result.assessment.finding:
            return _refused(case, refusal)
        return replace(result, calls_before=pending.calls_before) if result.assessment.finding else result


def run_case(contract: Contract, case: Case, stack: RemoteStack, seed: int = 0) -> CaseResult:
    [result] = CaseRunner(contract, stack, stray=True, seed=seed).run([case])
    return result


def bytes_for(case: Case) -> int:
    return _BYTES_AN_ELEMENT * case.op.elements(case.sizes)


def _refused(case: Case, refusal: Outcome) -> CaseResult:
    reasons = {Status.NO_ROOM: NO_ROOM, Status.FIXED: FIXED_SHAPES}
    return Judgement(case, _UNMADE[refusal.status], reason=reasons.get(refusal.status, refusal.text))


def _without_bad_index(pending: _Pending) -> _Pending:
    if not pending.case.filler.bad_index:
        return pending
    reason = "an earlier bad index already left the device unusable"
    return _Pending(pending.case, settled=Judgement(pending.case, Ending.WITHHELD, reason=reason))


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


class _StepFailed(Exception):
    """A step gave no usable result. That is for the step's own checks to report."""


@np.errstate(all="ignore")
def _by_steps(case: Case, whole: CompletedCall, stack: RemoteStack) -> Array | None:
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
