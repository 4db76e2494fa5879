"""Judges one comparison of two tensors. Either may be the reference, since tests write it both ways."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from msgspec import Struct
from msgspec.structs import replace

from basalt_cert.diagnose.program_calls import explained, severity_of_call
from basalt_cert.diagnose.shape import shape_of
from basalt_cert.judge.program_calls import judge_call
from basalt_cert.judge.results import COARSEST_RESOLUTION, Severity, Witness
from basalt_cert.judge.verdict import Ending, Judgement
from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.numerics.declarations import Declaration, behaviour_of
from basalt_cert.numerics.formats import FORMATS
from basalt_cert.ops.aten_names import multiplies_matrices
from basalt_cert.stacks.torch.switches import declarations_for
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Packed
from basalt_cert.worker.watching.evidence import obstacle_in
from basalt_cert.worker.watching.history import MAX_BYTES, History
from basalt_cert.worker.watching.sides import Side, dtype_under_test, recorded


class Comparison(Struct, kw_only=True):
    place: str  # the test's file and line
    dtype: str = ""
    held: bool  # by the test's own tolerance
    lets_through: float = 0.0  # the gain in every cell that its tolerance allows
    verdict: Literal["pass", "fail", "not_run"] = "not_run"
    says: str = ""  # the diagnosis, or why it was not judged
    cause: str = ""
    severity: Severity | None = None
    resolution: float | None = None
    relied_on: tuple[str, ...] = ()
    witness: Witness | None = None


class Comparer:
    def __init__(self, declarations: Sequence[Declaration]) -> None:
        self._declarations = declarations
        self._measured: dict[tuple[str, str], float] = {}  # resolutions, by place and dtype

    def judged(self, history: History, blank: Comparison, actual: Any, expected: Any) -> Comparison:
        if history.is_full:
            return replace(blank, says=f"the test makes more than {MAX_BYTES >> 30} GiB of tensors")
        if obstacle := obstacle_in([actual, expected]):
            return replace(blank, says=obstacle)
        uses = history.use(actual), history.use(expected)
        first, second = Side.of(*uses), Side.of(*uses[::-1])
        ways = [(second, first, expected, actual), (first, second, actual, expected)]
        if not (usable := [way for way in ways if not way[0].obstacle]):
            reasons = second.obstacle, first.obstacle
            return replace(blank, says=max(reasons, key=lambda why: ("made from" in why, "stored" in why)))
        found = []
        for reference, kernel, own, values in usable:
            own, values = torch.broadcast_tensors(own.detach(), values.detach())
            found.append(self._one_way(blank, reference, kernel, own, values))
            if found[-1].verdict == "pass":
                return found[-1]
        return next((each for each in found if each.verdict == "fail"), found[0])

    def _one_way(self, blank: Comparison, reference: Side, kernel: Side, own: Any, values: Any) -> Comparison:
        result, tested = dtype_under_test(kernel, values)
        blank, known = replace(blank, dtype=tested), self._measured.get((blank.place, tested))
        if known and _is_one_rounding_apart(own, values, result):
            return replace(blank, verdict="pass", resolution=known)
        call = ProgramCall(blank.place, recorded(reference, kernel, values))
        # What PyTorch declares of a product holds for a kernel that is made of PyTorch's products.
        multiplies = any(multiplies_matrices(str(each.op)) for each in kernel.calls)
        declared = [*(declarations_for(values) if multiplies else ()), *self._declarations]
        behaviour = behaviour_of(declared, "matmul", tested)
        found = judge_call(call, behaviour, measure=not known)
        if found.reason:
            return replace(blank, says=found.reason)
        if found.ending != Ending.FAILED:
            return self._passed(blank, found, known)
        # A kernel that PyTorch did not see may have written to this side, whose steps then mean nothing.
        itself = replace(call.recorded, results=(Packed.of(to_array(own.to(getattr(torch, result)))),))
        if judge_call(ProgramCall(blank.place, itself), behaviour).ending != Ending.HELD:
            return replace(blank, says="the reference side is not what its own calls give")
        finding, cause = found.finding, explained(found, behaviour)
        detail = (
            f"At {blank.place}, cell {list(finding.cell)} is the worst." if finding.miss else finding.text
        )
        shape = shape_of(finding.miss) if finding.miss else None
        witness = Witness(
            case=blank.place, fault=str(finding.fault), detail=detail, cell=finding.cell, shape=shape
        )
        return replace(
            blank,
            verdict="fail",
            says=cause.says,
            cause=str(cause.key),
            witness=witness,
            severity=severity_of_call(found, behaviour),
        )

    def _passed(self, blank: Comparison, found: Judgement[ProgramCall], known: float | None) -> Comparison:
        resolution = known or max(found.assessment.resolutions, default=0.0)
        if resolution > COARSEST_RESOLUTION:
            return replace(blank, says="an error of 10% would not have been caught")
        self._measured[blank.place, blank.dtype] = resolution
        return replace(blank, verdict="pass", resolution=resolution or None, relied_on=found.relied_on)


def _is_one_rounding_apart(own: Any, values: Any, dtype: str) -> bool:
    """Then the kernel is as good as the reference, and no replay could find fault with it."""
    return bool(torch.allclose(values.double(), own.double(), 2 * FORMATS[dtype].u, 0, equal_nan=True))


def gain_allowed(expected: Any, rtol: float, atol: float) -> float:
    largest = float(expected.detach().double().nan_to_num(0, 0, 0).abs().max())
    return rtol + atol / largest if largest else 0.0
