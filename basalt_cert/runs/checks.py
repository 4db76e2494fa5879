"""Turns the cases of one contract, op and dtype into a scored check."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import Choices, cases_of
from basalt_cert.diagnose.explain import diagnose, witness
from basalt_cert.diagnose.shrink import Shrunk, shrink
from basalt_cert.errors import HungError, OutOfMemoryError
from basalt_cert.files import text_digest
from basalt_cert.judge.calibration import Calibrator
from basalt_cert.judge.cases import NO_ROOM, CaseResult, Ending
from basalt_cert.judge.results import Check, FirstEdition, Witness
from basalt_cert.judge.tally import Tally, tally_cases
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.model import Op
from basalt_cert.privacy import scrub
from basalt_cert.runs.settings import Settings
from basalt_cert.runs.subjects import is_portable
from basalt_cert.worker.remote import RemoteStack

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
        settings, stack, domain = self._settings, self.stack, self.stack.domain(op.name)
        blank = Check(op=op.name, dtype=dtype, verdict="unsupported", diagnosis="")
        if self._hangs[op.name] >= MAX_HANGS_IN_A_ROW:
            return replace(
                blank,
                verdict="not_run",
                diagnosis=f"Not run: it hung in {MAX_HANGS_IN_A_ROW} checks in a row.",
            )
        shapes = self._shapes.get(op.name) or self._shapes.get(op.family, ())
        one_path = is_portable(stack.spec) and settings.level != "thorough"
        choices = Choices(
            settings.level,
            settings.seed,
            domain,
            shapes,
            self._only_shapes,
            is_coarse(stack, settings),
            one_path,
        )
        cases = cases_of(contract, op, dtype, choices)
        if stack.behaviour(op.name, dtype).out_of_bounds == "undefined" and any(
            c.filler.bad_index for c in cases
        ):
            reason = "A bad index is declared to be undefined behaviour, so there is nothing to certify."
            return replace(blank, diagnosis=reason, excused=sum(bool(c.filler.bad_index) for c in cases))
        tally = tally_cases(
            contract, cases, stack, False, settings.stray, partial(self._calibrator.is_fair, contract)
        )
        is_hung = tally.error and isinstance(tally.error.error, HungError)
        self._hangs[op.name] = self._hangs[op.name] + 1 if is_hung else 0
        if tally.counts[Ending.ABSENT] and not tally.judged:
            return blank
        check = replace(
            _with_figures(blank, tally),
            relied_on=(*sorted(tally.relied_on), *[f"domain: {domain}"] * bool(domain)),
            untested=_untested(contract, cases, stack),
            cases_digest=_cases_digest(contract, cases),
            first_edition=_first_edition(contract, cases, tally),
        )
        return self._accusation(contract, check, tally) if tally.failure else _concluded(check, op, tally)

    def _accusation(self, contract: Contract, check: Check, tally: Tally) -> Check:
        failures = [each for each in tally.failures.values() if self._calibrator.control(contract, each.case)]
        if not failures:
            assert tally.failure
            reason = (
                f"Good on the host does not meet {tally.failure.case.id} either, so the contract is at fault."
            )
            return replace(check, verdict="uncalibrated", diagnosis=reason, first_edition=None)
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
            witness=witness(small.failure, small.boundary, origin, tally.after_case),
            other_witnesses=tuple(map(witness, failures[1:])),
        )


def _sentence(text: str) -> str:
    text = scrub(text).rstrip(".")
    return f"{text[:1].upper()}{text[1:]}."


def error_text(result: CaseResult) -> str:
    return _sentence(str(result.error) if result.error else f"the kernel raised {result.finding.text}")


def _concluded(check: Check, op: Op, tally: Tally) -> Check:
    check = replace(check, verdict=tally.verdict)
    if tally.error and isinstance(tally.error.error, OutOfMemoryError):
        return replace(check, diagnosis="Not run: the device is out of memory. Free some, or give --jobs 1.")
    if tally.error:
        made = tally.error.assessment.finding and tally.error.finding.made
        traceback = scrub(made.outcome.traceback) if made else ""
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
    if check.verdict == "not_run":
        return replace(check, diagnosis=f"Not run in full: {NO_ROOM} for its largest cases.")
    if check.verdict == "unsupported" and check.excused:
        return replace(check, diagnosis="Under its declarations, zeros would pass every case.")
    if check.verdict == "unsupported":
        return replace(check, diagnosis=f"Every case was withheld: {tally.firsts[Ending.WITHHELD].reason}.")
    if check.verdict == "uncalibrated":
        # For an op that we have not seen, that says only that this contract has nothing to ask of it.
        verdict = "uncalibrated" if op.since == 1 and not check.relied_on else "unsupported"
        return replace(check, verdict=verdict, diagnosis="No case is sharp: zeros would pass them all.")
    return check


def rounded_ratio(ratio: float) -> Any:
    return float(f"{ratio:.4g}") if math.isfinite(ratio) else "inf"


def _with_figures(check: Check, tally: Tally) -> Check:
    counts = tally.counts
    return replace(
        check,
        cases=tally.judged,
        failed=counts[Ending.FAILED],
        declined=counts[Ending.DECLINED] + counts[Ending.ABSENT],
        vacuous=counts[Ending.VACUOUS] + counts[Ending.EXCUSED],
        excused=counts[Ending.EXCUSED],
        withheld=counts[Ending.WITHHELD],
        worst_ratio=rounded_ratio(tally.worst_ratio) if tally.judged else None,
        observed=tally.observed(),
        **{name: digest.hexdigest() for name, digest in tally.digests.items()},
    )


def _untested(contract: Contract, cases: Sequence[Case], stack: RemoteStack) -> tuple[str, ...]:
    """Cases of a layout that the stack cannot be given are run on dense inputs."""
    layouts = dict.fromkeys(case.layout for case in cases if case.layout not in stack.info.layouts)
    lacks_guards = "guard_bands" in contract.terms.postcondition.untouched and not stack.info.has_guards
    return *(f"{layout} layout" for layout in layouts), *["guard bands"] * lacks_guards


def _cases_digest(contract: Contract, cases: Sequence[Case]) -> str:
    terms = contract.terms
    judging = (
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


def _first_edition(contract: Contract, cases: Sequence[Case], tally: Tally) -> FirstEdition | None:
    earlier, old = tally.first_edition, [case for case in cases if case.since == 1]
    if not earlier or len(old) in (0, len(cases)) or cases[0].op.since != 1:
        return None
    fixed = {name: digest.hexdigest() for name, digest in earlier.digests.items() if name.startswith("fixed")}
    return FirstEdition(verdict=earlier.verdict, cases_digest=_cases_digest(contract, old), **fixed)
