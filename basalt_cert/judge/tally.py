"""Adds up the cases of one check."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.errors import OutOfMemoryError
from basalt_cert.judge.cases import NO_ROOM, CaseResult, Ending, run_cases
from basalt_cert.judge.claims import Assessment, Fault, Finding, Made
from basalt_cert.judge.results import Verdict
from basalt_cert.worker.remote import RemoteStack

MAX_WITNESSES = 3  # of failures that look different, in one check


@dataclass
class Tally:
    counts: Counter[Ending] = field(default_factory=Counter)
    firsts: dict[Ending, CaseResult] = field(default_factory=dict)
    failures: dict[object, CaseResult] = field(default_factory=dict)  # the first of each look
    sharp: int = 0
    lacks_room: bool = False
    after_case: str = ""
    worst_ratio: float = 0.0
    relied_on: set[str] = field(default_factory=set)
    recorded: dict[str, set[str]] = field(default_factory=dict)
    answers: dict[str, tuple[frozenset[str], str]] = field(default_factory=dict)  # and the case that set them
    digests: dict[str, Any] = field(default_factory=dict)
    first_edition: "Tally | None" = None  # the same, on the cases of its contract's first version

    @property
    def judged(self) -> int:
        return self.counts[Ending.HELD] + self.counts[Ending.FAILED]

    @property
    def failure(self) -> CaseResult | None:
        return self.firsts.get(Ending.FAILED)

    @property
    def error(self) -> CaseResult | None:
        return self.firsts.get(Ending.CRASHED) or self.firsts.get(Ending.RAISED)

    @property
    def verdict(self) -> Verdict:
        if self.failure:
            return "fail"
        if self.error:
            return "not_run" if isinstance(self.error.error, OutOfMemoryError) else "error"
        if self.counts[Ending.DECLINED] or self.counts[Ending.ABSENT]:
            return "unsupported"
        if self.lacks_room:
            return "not_run"
        if self.sharp:
            return "pass"
        left_out = self.counts[Ending.EXCUSED] or (self.counts[Ending.WITHHELD] and not self.judged)
        return "unsupported" if left_out else "uncalibrated"

    def observed(self) -> dict[str, str]:
        agreed = {topic: " or ".join(sorted(names)) for topic, (names, _) in self.answers.items()}
        seen = {topic: ", ".join(sorted(names)) for topic, names in self.recorded.items()}
        return agreed | {
            t: "different bits" if "different bits" in said else said for t, said in seen.items()
        }

    def add(self, result: CaseResult) -> None:
        result = self._consistent(result)
        digests = _digests(result.calls[0]) if result.calls else {}
        self._count(result, digests)
        if self.first_edition and result.case.since == 1:
            self.first_edition._count(result, digests)

    def _count(self, result: CaseResult, digests: dict[str, bytes]) -> None:
        self.counts[result.ending] += 1
        self.firsts.setdefault(result.ending, result)
        self.sharp += result.sharp
        self.lacks_room |= result.reason == NO_ROOM
        self.worst_ratio = max(self.worst_ratio, result.assessment.worst_ratio)
        self.relied_on.update(result.relied_on)
        for topic, answer in result.assessment.recorded.items():
            self.recorded.setdefault(topic, set()).add(answer)
        if result.ending == Ending.FAILED and len(self.failures) < MAX_WITNESSES:
            self.failures.setdefault(_look(result.finding), result)
        for prefix in ("", "fixed_") if result.case.seed is None else ("",):
            for name, digest in digests.items():
                self.digests.setdefault(f"{prefix}{name}_digest", hashlib.sha256()).update(digest)

    def _consistent(self, result: CaseResult) -> CaseResult:
        """Where several answers are legal, a stack must keep to one."""
        for topic, fitting in result.assessment.answers.items():
            before, case = self.answers.get(topic, (fitting, ""))
            if not fitting & before:
                self.after_case = self.after_case if self.failure else case
                text = f"The answer for {topic} is {min(fitting)!r} here, but was {min(before)!r} before."
                finding = Finding(Fault.INCONSISTENT, text, made=result.assessment.answered)
                return replace(result, ending=Ending.FAILED, assessment=Assessment(finding))
            self.answers[topic] = fitting & before, case if case and before <= fitting else result.case.id
        return result


def _look(finding: Finding) -> object:
    """What a failure looks like: its kind, and whether NaN or Inf was seen or was wanted."""
    values = (np.nan if finding.observed is None else float(finding.observed), finding.expected)
    return finding.fault, *((bool(np.isnan(value)), bool(np.isinf(value))) for value in values)


def _digests(first: Made) -> dict[str, bytes]:
    inputs, outputs = hashlib.sha256(), hashlib.sha256()
    for arg in first.attempt.args:
        inputs.update(arg.tobytes() if isinstance(arg, np.ndarray) else repr(arg).encode())
    for packed in first.outcome.results:
        values = packed.array().astype(np.float32, copy=False)
        # One NaN for all: payloads are not judged, so they must not part two digests.
        is_nan = np.isnan(values)
        outputs.update((np.where(is_nan, np.float32(np.nan), values) if is_nan.any() else values).tobytes())
    if not first.outcome.results:
        outputs.update(first.outcome.status.encode())
    return {"inputs": inputs.digest(), "outputs": outputs.digest()}


def tally_cases(
    contract: Contract,
    cases: Iterable[Case],
    stack: RemoteStack,
    stop_early: bool = False,
    stray: bool = False,
    is_fair: Callable[[Case], bool] = lambda case: True,
) -> Tally:
    """A failure on a case that is not fair is left out. That is asked until one has been found that is."""
    tally = Tally(first_edition=None if stop_early else Tally())
    with closing(run_cases(contract, cases, stack, stray)) as results:
        for result in results:
            is_unfair = result.ending == Ending.FAILED and not (tally.failure or is_fair(result.case))
            tally.add(CaseResult(result.case, Ending.VACUOUS) if is_unfair else result)
            if result.ending == Ending.ABSENT or (stop_early and (tally.failure or tally.error)):
                break
    return tally
