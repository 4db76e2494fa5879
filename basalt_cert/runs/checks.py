"""Turns the cases of one contract, op and dtype into a scored check."""

import dataclasses
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

from msgspec.structs import replace

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.diagnose.explain import diagnose, witness
from basalt_cert.diagnose.severity import severity_of
from basalt_cert.diagnose.shrink import Shrunk, shrink
from basalt_cert.errors import DeviceError, HungError, OutOfMemoryError
from basalt_cert.files import text_digest
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.cases import FIXED_SHAPES, NO_ROOM, CaseResult, CaseRunner, bytes_for
from basalt_cert.judge.results import Check, Witness
from basalt_cert.judge.tally import Tally, tally_cases
from basalt_cert.judge.verdict import Ending
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.model import Op
from basalt_cert.ops.references import ReferenceHung
from basalt_cert.privacy import scrub
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import is_portable
from basalt_cert.stacks.model import FILE
from basalt_cert.trials.store import shared_store
from basalt_cert.version import __version__
from basalt_cert.worker.protocol import Call
from basalt_cert.worker.remote import RemoteStack

CUT_GRADIENT = "The reference has a gradient, and the kernel cuts it"
SHRINK_ELEMENTS = 1 << 22
MAX_HANGS_IN_A_ROW = 3  # of one op; its other checks are then not run, or one loop would cost an hour


def is_coarse(stack: RemoteStack, settings: Settings) -> bool:
    return stack.info.compiles_each_shape and settings.level != "thorough"


class Checker:
    def __init__(
        self,
        stack: RemoteStack,
        calibrator: Calibrator,
        settings: Settings,
        shapes: Mapping[str, tuple[Sizes, ...]],
        only_shapes: bool = False,
    ) -> None:
        self._only_shapes = only_shapes
        self.stack, self._calibrator, self._settings, self._shapes = stack, calibrator, settings, shapes
        self.calibrated_ops: set[tuple[str, str]] = set()  # of a user's, by contract
        self._hangs: Counter[str] = Counter()
        self._accused: set[tuple[str, str]] = set()

    def check(self, contract: Contract, op: Op, dtype: str) -> Check:
        blank = Check(op=op.name, dtype=dtype, verdict="not_run", diagnosis="")
        if self._hangs[op.name] >= MAX_HANGS_IN_A_ROW:
            return replace(blank, diagnosis=f"Not run: it hung in {MAX_HANGS_IN_A_ROW} checks in a row.")
        try:
            return self._check(contract, op, dtype)
        except ReferenceHung as hung:
            self._hangs[op.name] += 1
            return replace(blank, diagnosis=f"Not run, through no fault of the kernel: {hung}.")

    def _cases(self, contract: Contract, op: Op, dtype: str) -> list[Case]:
        settings, stack = self._settings, self.stack
        choices = Choices(
            settings.level,
            settings.seed,
            stack.domain(op.name),
            shapes=self._shapes.get(op.name) or self._shapes.get(op.family, ()),
            only_shapes=self._only_shapes,
            coarse=is_coarse(stack, settings),
            one_path=is_portable(stack.spec) and settings.level != "thorough",
        )
        return cases_of(contract, op, dtype, choices)

    def _tally(self, contract: Contract, cases: Sequence[Case]) -> Tally[Case]:
        runner = CaseRunner(
            contract, self.stack, self._settings.stray, self._settings.seed, True, shared_store()
        )
        return tally_cases(runner, cases, is_fair=partial(self._calibrator.is_fair, contract))

    def _check(self, contract: Contract, op: Op, dtype: str) -> Check:
        stack, cases = self.stack, self._cases(contract, op, dtype)
        blank = Check(op=op.name, dtype=dtype, verdict="unsupported", diagnosis="")
        bad_indices = sum(bool(case.filler.bad_index) for case in cases)
        if bad_indices and stack.behaviour(op.name, dtype).out_of_bounds == "undefined":
            reason = "A bad index is declared to be undefined behaviour, so there is nothing to certify."
            return replace(blank, diagnosis=reason, excused=bad_indices)
        if contract.terms.postcondition.relation == "scheduled" and stack.spec.kind == FILE:
            self._find_configurations(cases)
        tally = self._tally(contract, cases)
        withheld = tally.firsts.get(Ending.WITHHELD)
        if (
            op.given_sizes
            and withheld
            and withheld.reason == FIXED_SHAPES
            and not (tally.judged or tally.lacks_room)
        ):
            cases = [dataclasses.replace(cases[0], sizes=op.given_sizes)]  # Nobody gains by taking no others.
            tally = self._tally(contract, cases)
        is_hung = tally.error and isinstance(tally.error.error, HungError)
        self._hangs[op.name] = self._hangs[op.name] + 1 if is_hung else 0
        if tally.counts[Ending.ABSENT] and not tally.judged:
            return replace(blank, diagnosis=_cut_gradient(tally) if stack.spec.kind == FILE else "")
        check = tally.check(op.name, dtype)
        if domain := stack.domain(op.name):
            check = replace(check, relied_on=(*check.relied_on, f"domain: {domain}"))
        check = replace(
            check,
            ordinary=sum(case.filler.ordinary for case in cases),
            untested=_untested(contract, cases, stack),
            cases_digest=_cases_digest(contract, cases),
        )
        return self._accusation(contract, check, tally) if tally.failure else _concluded(check, tally)

    def _find_configurations(self, cases: Sequence[Case]) -> None:
        """Only a call shows whether a kernel is autotuned. What goes wrong in it will do so again."""
        for case in (case for case in cases[:1] if not self.stack.calls[case.op.name]):
            with suppress(DeviceError):
                self.stack.call(Call(case.op.name, case.inputs()))

    def _accusation(self, contract: Contract, check: Check, tally: Tally[Case]) -> Check:
        failures = [each for each in tally.failures.values() if self._calibrator.control(contract, each.case)]
        if not failures:
            assert tally.failure
            reason = (
                f"Good on the host does not meet {tally.failure.case.id} either, so the contract is at fault."
            )
            return replace(check, verdict="uncalibrated", diagnosis=reason)
        first, kernel = failures[0], (check.op, check.dtype)
        cause = diagnose(contract, first, self.stack)
        budget = SHRINK_ELEMENTS // (6 if kernel in self._accused else 1)  # often the same fault again
        self._accused.add(kernel)
        small = Shrunk(first) if tally.after_case else shrink(contract, first, self.stack, budget)
        if small.failure is not first and not self._calibrator.control(contract, small.failure.case):
            small = Shrunk(first)
        if not cause.key and small.failure is not first:  # A small case has fewer faults at once.
            cause = max(cause, diagnose(contract, small.failure, self.stack), key=lambda each: bool(each.key))
        origin = "" if small.failure is first else first.case.id
        return replace(
            check,
            verdict="fail",
            diagnosis=cause.says,
            cause=str(cause.key),
            severity=severity_of(contract, tally, str(cause.key), self.stack),
            # The smallest case has too few cells to show what the fault looks like.
            witness=replace(
                witness(small.failure, small.boundary, origin, tally.after_case), shape=witness(first).shape
            ),
            other_witnesses=tuple(map(witness, failures[1:])),
        )


def _sentence(text: str) -> str:
    text = scrub(text).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def error_text(result: CaseResult) -> str:
    return _sentence(str(result.error) if result.error else f"the kernel raised {result.finding.text}")


def _concluded(check: Check, tally: Tally[Case]) -> Check:
    if tally.error and isinstance(tally.error.error, OutOfMemoryError):
        return replace(check, diagnosis="Not run: the device is out of memory. Free some, or give --jobs 1.")
    if tally.error:
        call = tally.error.assessment.finding and tally.error.finding.call
        traceback = scrub(call.outcome.traceback) if call else ""
        found = Witness(
            case=tally.error.case.id,
            fault="error",
            detail="No result came back to be judged.",
            traceback=traceback,
        )
        return replace(check, diagnosis=error_text(tally.error), witness=found)
    if decline := tally.firsts.get(Ending.DECLINED) or tally.firsts.get(Ending.ABSENT):
        reason = f" ({scrub(decline.reason)})" if decline.reason else ""
        total = check.declined + tally.judged
        return replace(
            check, diagnosis=f"Declined {check.declined} of {total} cases{reason}: {decline.case.id}."
        )
    if tally.lacks_room:
        return replace(check, diagnosis=_lack_of_room(tally.lacks_room))
    if check.verdict == "unsupported" and check.excused:
        return replace(check, diagnosis="Under its declarations, zeros would pass every case.")
    if check.verdict == "unsupported" and check.withheld and not check.cases:
        return replace(check, diagnosis=f"Every case was withheld: {tally.firsts[Ending.WITHHELD].reason}.")
    if check.verdict == "unsupported":
        return replace(check, diagnosis="No case is sharp: zeros would pass them all.")
    return check


def _cut_gradient(tally: Tally[Case]) -> str:
    return f"{CUT_GRADIENT}: {scrub(tally.firsts[Ending.ABSENT].reason).rstrip('.')}."


def _lack_of_room(case: Case) -> str:
    if not case.op.given_sizes:
        return f"Not run in full: {NO_ROOM} for its largest cases."
    return (
        f"Not run at the problem's own size: {NO_ROOM}. For a conclusion, run it with "
        f"{bytes_for(case) / 2**30:,.0f} GiB free, or make the problem's inputs smaller."
    )


def _untested(contract: Contract, cases: Sequence[Case], stack: RemoteStack) -> tuple[str, ...]:
    """Cases of a layout that the stack cannot be given are run on dense inputs."""
    if example := cases[0].op.example if cases else None:
        return ("other layouts",) if example.varies else ("other shapes", "other layouts")
    layouts = dict.fromkeys(case.layout for case in cases if case.layout not in stack.info.layouts)
    lacks_guards = "guard_bands" in contract.terms.postcondition.untouched and not stack.info.has_guards
    return *(f"{layout} layout" for layout in layouts), *(["guard bands"] if lacks_guards else [])


def _cases_digest(contract: Contract, cases: Sequence[Case]) -> str:
    terms = contract.terms
    judging = (
        __version__,
        terms.postcondition.relation,
        terms.postcondition.untouched,
        terms.tolerance.bound,
        terms.oracle.kind,
    )
    protocol = (
        terms.protocol.repeats,
        terms.protocol.scales,
        [contract.may_sum_in_dtype(case.op) for case in cases[:1]],
    )
    return text_digest(repr((judging, protocol, [case.id for case in cases if case.seed is None])))[:32]
