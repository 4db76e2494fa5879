"""Adds up the trials of one check, whatever their source."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Generic

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.errors import OutOfMemoryError
from basalt_cert.files import text_digest
from basalt_cert.judge.cases import NO_ROOM, CaseRunner
from basalt_cert.judge.claims import Assessment
from basalt_cert.judge.findings import Fault, Finding
from basalt_cert.judge.results import Check, FailedCase, Verdict, rounded
from basalt_cert.judge.verdict import Ending, Judgement, Source
from basalt_cert.privacy import scrub
from basalt_cert.worker.protocol import Outcome

MAX_WITNESSES = 3  # of failures that look different, in one check
_MARGINAL = 3  # times its limit, below which a result that varies may fail in one run and hold in the next


@dataclass
class Tally(Generic[Source]):
    counts: Counter[Ending] = field(default_factory=Counter)
    firsts: dict[Ending, Judgement[Source]] = field(default_factory=dict)
    failures: dict[object, Judgement[Source]] = field(default_factory=dict)  # the first of each look
    gravest: dict[bool, Judgement[Source]] = field(default_factory=dict)  # on everyday inputs, and on others
    failed_cases: list[FailedCase] = field(default_factory=list)
    sharp: int = 0
    sampled: int = 0
    lacks_room: Source | None = None  # the first case that did
    after_case: str = ""
    worst_ratio: float = 0.0
    resolutions: dict[int, float] = field(default_factory=dict)  # the finest so far, by result
    relied_on: set[str] = field(default_factory=set)
    unruled: set[str] = field(default_factory=set)
    recorded: dict[str, set[str]] = field(default_factory=dict)
    answers: dict[str, tuple[frozenset[str], str]] = field(default_factory=dict)  # and the case that set them
    digests: dict[str, "hashlib._Hash"] = field(default_factory=dict)

    @property
    def judged(self) -> int:
        return self.counts[Ending.HELD] + self.counts[Ending.FAILED]

    @property
    def failure(self) -> Judgement[Source] | None:
        return self.firsts.get(Ending.FAILED)

    @property
    def error(self) -> Judgement[Source] | None:
        return self.firsts.get(Ending.CRASHED) or self.firsts.get(Ending.RAISED)

    @property
    def resolution(self) -> float | None:
        """Of the coarsest result. One that has been all zeros has none."""
        return max(self.resolutions.values(), default=None)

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
        return "pass" if self.sharp else "unsupported"

    def add(self, result: Judgement[Source]) -> None:
        result = self._consistent(result)
        found = result.assessment
        self.counts[result.ending] += 1
        self.firsts.setdefault(result.ending, result)
        self.sharp += result.is_sharp
        self.sampled += result.trial.is_large
        if result.reason == NO_ROOM:
            self.lacks_room = self.lacks_room or result.case
        self.worst_ratio = max(self.worst_ratio, found.worst_ratio)
        for place, resolution in enumerate(found.resolutions):
            if resolution:
                self.resolutions[place] = min(resolution, self.resolutions.get(place, math.inf))
        self.relied_on.update(result.relied_on)
        self.unruled.update(filter(None, [found.unruled]))
        for topic, answer in found.recorded.items():
            self.recorded.setdefault(topic, set()).add(answer)
        if result.ending == Ending.FAILED and len(self.failures) < MAX_WITNESSES:
            self.failures.setdefault(_look(result.finding), result)
        if result.ending == Ending.FAILED:
            kind = result.case.is_everyday
            self.gravest[kind] = max(self.gravest.get(kind, result), result, key=_gravity)
        if found.finding and result.case.seed is None:
            self.failed_cases.append(_failed_case(result.case.id, found.finding, found.worst_ratio))
        if result.calls:
            digests = {"inputs": result.trial.digest, "outputs": _digest_of(result.calls[0].outcome)}
            for prefix in ("", "fixed_") if result.case.seed is None else ("",):
                for name, digest in digests.items():
                    self.digests.setdefault(prefix + name, hashlib.sha256()).update(digest)

    def _consistent(self, result: Judgement[Source]) -> Judgement[Source]:
        """Where several answers are legal, a stack must keep to one."""
        for topic, fitting in result.assessment.answers.items():
            before, case = self.answers.get(topic, (fitting, ""))
            if not fitting & before:
                self.after_case = self.after_case if self.failure else case
                text = f"The answer for {topic} is {min(fitting)!r} here, but was {min(before)!r} before."
                finding = Finding(Fault.INCONSISTENT, text, call=result.assessment.answered)
                return replace(result, ending=Ending.FAILED, assessment=Assessment(finding))
            self.answers[topic] = fitting & before, case if case and before <= fitting else result.case.id
        return result

    def observed(self) -> dict[str, str]:
        agreed = {topic: " or ".join(sorted(names)) for topic, (names, _) in self.answers.items()}
        seen = {topic: ", ".join(sorted(names)) for topic, names in self.recorded.items()}
        return agreed | {
            t: "different bits" if "different bits" in said else said for t, said in seen.items()
        }

    def check(self, op: str, dtype: str) -> Check:
        """Its verdict and its figures, with no words yet."""
        counts, digests = self.counts, {name: digest.hexdigest() for name, digest in self.digests.items()}
        return Check(
            op=op,
            dtype=dtype,
            verdict=self.verdict,
            diagnosis="",
            cases=self.judged,
            failed=counts[Ending.FAILED],
            declined=counts[Ending.DECLINED] + counts[Ending.ABSENT],
            vacuous=counts[Ending.VACUOUS] + counts[Ending.VACUOUS_AS_DECLARED],
            excused=counts[Ending.VACUOUS_AS_DECLARED],
            withheld=counts[Ending.WITHHELD],
            sampled=self.sampled,
            relied_on=tuple(sorted(self.relied_on)),
            assumed=tuple(map(scrub, sorted(self.unruled))),
            worst_ratio=rounded(self.worst_ratio, 4) if self.judged else None,
            resolution=None if self.failure else self.resolution,
            observed=self.observed(),
            failed_cases=tuple(self.failed_cases),
            inputs_digest=digests.get("inputs", ""),
            outputs_digest=digests.get("outputs", ""),
            fixed_inputs_digest=digests.get("fixed_inputs", ""),
            fixed_outputs_digest=digests.get("fixed_outputs", ""),
        )


def _failed_case(case: str, finding: Finding, ratio: float) -> FailedCase:
    is_marginal = finding.fault == Fault.BITS or (bool(finding.miss) and ratio < _MARGINAL)
    error = finding.miss.relative_error if finding.miss else 0.0 if is_marginal else math.inf
    return FailedCase(text_digest(case)[:8], rounded(error, 2), is_marginal)


def _gravity(result: Judgement[Source]) -> float:
    finding = result.finding
    return finding.miss.relative_error if finding.miss else -1 if finding.fault == Fault.BITS else math.inf


def _look(finding: Finding) -> object:
    """What a failure looks like: its kind, and whether NaN or Inf was seen or was wanted."""
    values = (np.nan if finding.observed is None else float(finding.observed), finding.expected)
    return finding.fault, *((bool(np.isnan(value)), bool(np.isinf(value))) for value in values)


def _digest_of(outcome: Outcome) -> bytes:
    digest = hashlib.sha256(b"" if outcome.results else outcome.status.encode())
    for packed in outcome.results:
        values = packed.array().astype(np.float64 if packed.dtype == "float64" else np.float32, copy=False)
        # One NaN for all: payloads are not judged, so they must not part two digests.
        is_nan = np.isnan(values)
        digest.update(
            (np.where(is_nan, values.dtype.type(np.nan), values) if is_nan.any() else values).tobytes()
        )
    return digest.digest()


def tally_cases(
    runner: CaseRunner,
    cases: Iterable[Case],
    stop_early: bool = False,
    is_fair: Callable[[Case], bool] = lambda case: True,
) -> Tally[Case]:
    """A failure on a case that is not fair is left out. That is asked until one has been found that is."""
    tally = Tally[Case]()
    with closing(runner.run(cases)) as results:
        for result in results:
            is_unfair = result.ending == Ending.FAILED and not (tally.failure or is_fair(result.case))
            tally.add(Judgement(result.case, Ending.VACUOUS) if is_unfair else result)
            if result.ending == Ending.ABSENT or (stop_early and (tally.failure or tally.error)):
                break
    return tally
