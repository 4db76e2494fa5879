"""Reduces a failure to a small case, and finds the sizes at which it switches on."""

import time
from dataclasses import dataclass

from basalt_cert.contract.model import MAX_ELEMENTS, Contract
from basalt_cert.errors import DeviceError
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.trial import CaseResult, run_case


@dataclass(frozen=True)
class Shrunk:
    failure: CaseResult
    boundary: str = ""


def shrink(contract: Contract, failure: CaseResult, stack: RemoteStack, seconds: float) -> Shrunk:
    deadline = time.monotonic() + seconds
    if failure.case.layout == "huge" or failure.case.op.elements(failure.case.sizes) > MAX_ELEMENTS:
        return Shrunk(failure)
    best, fault = failure, failure.finding.fault

    def attempt(axis: str, size: int) -> CaseResult:
        return run_case(contract, best.case.resized(axis, size), stack)

    op = failure.case.op
    long_axis = op.roles["K"]
    axes = [long_axis, *(axis for axis in op.friendly if axis != long_axis)]
    boundaries = []
    try:
        for axis in axes:
            # Double up from 1 to the first size that fails, then bisect. Faults are not monotonic in
            # size, so all that is claimed at the end is of two neighbouring sizes that were both run.
            holds = 0
            while (fails := best.case.sizes[axis]) > holds + 1 and time.monotonic() < deadline:
                size = max(2 * holds, 1) if 2 * holds < fails else (holds + fails) // 2
                result = attempt(axis, size)
                if (
                    result.status == "failed"
                    and result.finding.fault == fault
                    and result.case.sizes[axis] < fails
                ):
                    best = result
                else:
                    holds = size
        for axis in axes if time.monotonic() < deadline else axes[:1]:
            size = best.case.sizes[axis]
            if size > 1 and (smaller := attempt(axis, size - 1)).status == "held":
                boundaries.append(f"holds at {axis}={smaller.case.sizes[axis]}, fails at {axis}={size}")
    except DeviceError:
        pass  # What was found so far still stands.
    sentence = "; ".join(boundaries)
    return Shrunk(best, f"{sentence[0].upper()}{sentence[1:]}." if sentence else "")
