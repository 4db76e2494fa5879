"""Runs the cases of one check and adds them up."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from basalt_cert.certificate.model import Verdict
from basalt_cert.contract.case import Case
from basalt_cert.contract.model import MAX_ELEMENTS, Contract
from basalt_cert.errors import DeviceError
from basalt_cert.numerics.probes import PROBES
from basalt_cert.runner.arena import memory_to_spare
from basalt_cert.runner.claims import Assessment, Finding
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.trial import CaseResult, run_case

_BYTES_AN_ELEMENT = 64  # of a case: three arrays, each drawn, sent and laid out


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    failure: CaseResult | None = None  # the first
    after_case: str = ""
    error: tuple[Case, Exception | str] | None = None
    decline: CaseResult | None = None
    worst_ratio: float = 0.0
    relied_on: set[str] = field(default_factory=set)
    recorded: dict[str, set[str]] = field(default_factory=dict)
    answers: dict[str, tuple[frozenset[str], str]] = field(default_factory=dict)  # and the case that set them
    digests: dict[str, "hashlib._Hash"] = field(default_factory=dict)

    @property
    def judged(self) -> int:
        return self.counts["held"] + self.counts["failed"]

    @property
    def verdict(self) -> Verdict:
        if self.failure:
            return "fail"
        if self.error:
            return "error"
        if self.decline:
            return "unsupported"
        if self.counts["sharp"]:
            return "pass"
        return "unsupported" if self.counts["withheld"] and not self.judged else "uncalibrated"

    def observed(self) -> dict[str, str]:
        agreed = {topic: " or ".join(sorted(names)) for topic, (names, _) in self.answers.items()}
        seen = {topic: ", ".join(sorted(names)) for topic, names in self.recorded.items()}
        return agreed | {
            t: "different bits" if "different bits" in said else said for t, said in seen.items()
        }

    def add(self, result: CaseResult) -> None:
        result = self._consistent(result)
        self.counts[result.status] += 1
        self.counts["sharp"] += result.sharp
        self.worst_ratio = max(self.worst_ratio, result.assessment.worst_ratio)
        self.relied_on.update(result.relied_on)
        for topic, answer in result.assessment.recorded.items():
            self.recorded.setdefault(topic, set()).add(answer)
        if result.status == "failed":
            self.failure = self.failure or result
        elif result.status == "raised":
            self.error = self.error or (result.case, f"the kernel raised {result.finding.text}")
        elif result.status == "declined":
            self.decline = self.decline or result
        if result.args:
            self._digest(result)

    def _consistent(self, result: CaseResult) -> CaseResult:
        """Where several answers are legal, a stack must keep to one."""
        for topic, fitting in result.assessment.answers.items():
            before, case = self.answers.get(topic, (fitting, ""))
            if not fitting & before:
                self.after_case = self.after_case if self.failure else case
                text = f"The answer for {topic} is {min(fitting)!r} here, but was {min(before)!r} before."
                return replace(
                    result,
                    status="failed",
                    assessment=Assessment(
                        Finding("inconsistent", text=text, claim=result.assessment.answered)
                    ),
                )
            self.answers[topic] = fitting & before, case if case and before <= fitting else result.case.id
        return result

    def _digest(self, result: CaseResult) -> None:
        inputs = hashlib.sha256()
        for arg in result.args:
            inputs.update(arg.tobytes() if isinstance(arg, np.ndarray) else repr(arg).encode())
        parts = {"inputs": inputs.digest(), "outputs": hashlib.sha256(result.output).digest()}
        for prefix in ("", "fixed_") if result.case.seed is None else ("",):
            for name, digest in parts.items():
                self.digests.setdefault(f"{prefix}{name}_digest", hashlib.sha256()).update(digest)


def _out_of_reach(case: Case, stack: RemoteStack, stray: bool) -> bool:
    return (
        (PROBES[case.probe][case.op.name].strays and not stray and stack.device.kind != "cpu")
        or (case.probe == "index.past_32_bits" and stack.info.index_bits < 64)
        or case.sizes.get("P", 0) > stack.info.ranks
        or (
            (elements := case.op.elements(case.sizes)) > MAX_ELEMENTS
            and _BYTES_AN_ELEMENT * elements > memory_to_spare()
        )
    )


def run_cases(
    contract: Contract,
    cases: Iterable[Case],
    stack: RemoteStack,
    stop_early: bool = False,
    stray: bool = False,
) -> Tally:
    """With `stray`, even a GPU gets the probes that may leave our memory."""
    tally = Tally()
    for case in cases:
        if _out_of_reach(case, stack, stray):
            tally.counts["withheld"] += 1
            continue
        try:
            tally.add(run_case(contract, case, stack))
        except DeviceError as error:
            tally.error = case, error
            break
        if stop_early and (tally.failure or tally.error):
            break
    return tally
