"""Turns the cases of one contract, op and dtype into a scored check."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from basalt_cert.certificate.model import Check, Traits, Witness
from basalt_cert.contract.coarse import coarse
from basalt_cert.contract.model import Contract
from basalt_cert.contract.plan import cases_of
from basalt_cert.runner.calibrate import Calibrator
from basalt_cert.runner.explain import diagnose, witness
from basalt_cert.runner.fingerprint import fingerprint
from basalt_cert.runner.privacy import scrub
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.settings import Settings
from basalt_cert.runner.shrink import Shrunk, shrink
from basalt_cert.runner.tally import Tally, run_cases
from basalt_cert.runner.worker import HungError

SHRINK_SECONDS = 3.0
MAX_HANGS_IN_A_ROW = 3  # of one op; its other checks are then not run, or one loop would cost an hour


class Checker:
    def __init__(self, stack: RemoteStack, calibrator: Calibrator, settings: Settings) -> None:
        self.stack, self._calibrator, self._settings = stack, calibrator, settings
        self._hangs: Counter[str] = Counter()
        self._accused: set[tuple[str, str]] = set()

    def check(self, contract: Contract, op: str, dtype: str) -> Check:
        settings = self._settings
        if self._hangs[op] >= MAX_HANGS_IN_A_ROW:
            reason = f"Not run: {op} hung in {MAX_HANGS_IN_A_ROW} checks in a row."
            return Check(op=op, dtype=dtype, verdict="not_run", diagnosis=reason)
        cases = cases_of(contract, op, dtype, settings.level, settings.seed)
        cases = coarse(cases) if settings.coarse_for(self.stack) else cases
        undefined = self.stack.behaviour(op, dtype).out_of_bounds == "undefined"
        if undefined and any(case.probe.startswith("index.") for case in cases):
            reason = "A bad index is declared to be undefined behaviour, so there is nothing to certify."
            return Check(op=op, dtype=dtype, verdict="unsupported", diagnosis=reason)
        tally = run_cases(contract, cases, self.stack, stray=settings.stray)
        self._hangs[op] = self._hangs[op] + 1 if tally.error and isinstance(tally.error[1], HungError) else 0
        return Check(op=op, dtype=dtype, **self._conclusion(contract, tally), **_figures(tally))

    def fingerprint(self, op: str, checks: Sequence[Check]) -> dict[str, Traits]:
        return fingerprint(self.stack, op, checks)

    def _conclusion(self, contract: Contract, tally: Tally) -> dict[str, Any]:
        if tally.failure:
            return self._accusation(contract, tally)
        diagnosis, found = "", None
        if tally.error:
            case, error = tally.error
            text = scrub(str(error)).rstrip(".")
            diagnosis = f"{text[:1].upper()}{text[1:]}."
            found = Witness(case=case.id, fault="error", detail="No result came back to be judged.")
        elif tally.decline:
            reason = f" ({scrub(tally.decline.reason)})" if tally.decline.reason else ""
            declined = tally.counts["declined"]
            diagnosis = (
                f"Declined {declined} of {declined + tally.judged} cases{reason}: {tally.decline.case.id}."
            )
        elif tally.verdict == "unsupported":
            diagnosis = "Every case was withheld: it could stray on a GPU, or this machine cannot hold it."
        elif tally.verdict == "uncalibrated":
            diagnosis = "No case is sharp: zeros would pass them all."
        return {"verdict": tally.verdict, "diagnosis": diagnosis, "witness": found}

    def _accusation(self, contract: Contract, tally: Tally) -> dict[str, Any]:
        first = tally.failure
        assert first
        if not self._calibrator.control(contract, first.case):
            reason = f"Good on the host does not meet {first.case.id} either, so the contract is at fault."
            return {"verdict": "uncalibrated", "diagnosis": reason}
        diagnosis = diagnose(contract, first, self.stack)
        kernel = first.case.op.name, first.case.dtype
        seconds = SHRINK_SECONDS / (6 if kernel in self._accused else 1)  # often the same fault again
        self._accused.add(kernel)
        small = Shrunk(first) if tally.after_case else shrink(contract, first, self.stack, seconds)
        if small.failure is not first and not self._calibrator.control(contract, small.failure.case):
            small = Shrunk(first)
        origin = "" if small.failure is first else first.case.id
        found = witness(
            small.failure, boundary=small.boundary, shrunk_from=origin, after_case=tally.after_case
        )
        return {"verdict": "fail", "diagnosis": diagnosis, "witness": found}


def _figures(tally: Tally) -> dict[str, Any]:
    ratio = float(f"{tally.worst_ratio:.4g}") if math.isfinite(tally.worst_ratio) else "inf"
    return {
        "cases": tally.judged,
        **{status: tally.counts[status] for status in ("failed", "declined", "vacuous", "withheld")},
        "relied_on": tuple(sorted(tally.relied_on)),
        "worst_ratio": ratio if tally.judged else None,
        "observed": tally.observed(),
        **{name: digest.hexdigest() for name, digest in tally.digests.items()},
    }
