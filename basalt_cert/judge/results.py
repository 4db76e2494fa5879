"""What judging gives, as it stands in a certificate. Add fields with defaults, and never change one."""

import math
from collections.abc import Iterable
from typing import Literal, TypeAlias

from msgspec import Struct, field

Verdict: TypeAlias = Literal["pass", "fail", "error", "uncalibrated", "unsupported", "not_run"]
Severity: TypeAlias = Literal["wrong", "fragile", "imprecise"]
Role: TypeAlias = Literal["baseline", "bad", "good"]
Traits: TypeAlias = dict[str, float | int | str]
Figure: TypeAlias = float | Literal["inf"]  # JSON has no infinity.

COARSEST_RESOLUTION = 0.1  # An op that was judged less sharply has no conclusion.
WORST_FIRST: tuple[Verdict, ...] = ("fail", "error", "uncalibrated", "pass", "not_run", "unsupported")
GRAVEST_FIRST: tuple[Severity, ...] = ("wrong", "fragile", "imprecise")
JUDGED: tuple[Verdict, ...] = ("pass", "fail", "error")
WRONG: tuple[Verdict, ...] = ("fail", "error")


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return min(verdicts, key=WORST_FIRST.index, default="not_run")


def rounded(figure: float, digits: int) -> Figure:
    return float(f"{figure:.{digits}g}") if math.isfinite(figure) else "inf"


class Record(Struct, frozen=True, kw_only=True):
    pass


class Sparse(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """For records that come by the hundred."""


class Value(Sparse, frozen=True):
    decimal: str
    hex: str
    bits: str = ""


class Shape(Sparse, frozen=True, kw_only=True):
    """What wrong values look like."""

    looks_like: Literal["gain", "offset", "noise", "region", "special"]
    error: Figure  # beside the size of the result
    explained: Figure  # the share that rounding explains
    size: str  # those two, in words
    where: str = ""  # the rows or columns that are wrong, unless they are all over
    picture: tuple[str, ...] = ()  # rows of digits: how many ninths of that patch of cells are wrong


class Witness(Sparse, frozen=True, kw_only=True):
    case: str
    fault: str
    detail: str
    cell: tuple[int, ...] = ()
    observed: Value | None = None
    expected: Value | None = None
    bound: str = ""
    boundary: str = ""
    shrunk_from: str = ""
    after_case: str = ""  # for an inconsistency: the case that gave the other answer
    calls_before: int = 0  # for faults that need a warm process
    inputs: str = ""  # at the failing cell
    traceback: str = ""
    shape: Shape | None = None
    ops: tuple[str, ...] = ()  # the fewest of a graph that show the fault
    script: str = ""  # that shows it with those alone


class FailedCase(Struct, frozen=True, array_like=True):
    """A fixed case that failed, so that a later run can tell this defect from a new one in the same check."""

    digest: str  # of its ID
    error: Figure  # the largest, over the largest true value
    is_marginal: bool  # A kernel whose results vary may hold it in another run.


class Check(Sparse, frozen=True, kw_only=True):
    op: str
    dtype: str
    verdict: Verdict
    diagnosis: str
    cases: int = 0  # that were run and judged
    failed: int = 0
    declined: int = 0
    vacuous: int = 0  # left out, since zeros would have passed them
    withheld: int = 0  # left out: they could stray on a GPU, or need more than the machine has
    relied_on: tuple[str, ...] = ()  # the weaker declarations without which it would have failed
    worst_ratio: Figure | None = None  # residual over bound
    inputs_digest: str = ""
    outputs_digest: str = ""
    fixed_inputs_digest: str = ""
    fixed_outputs_digest: str = ""
    observed: dict[str, str] = field(default_factory=dict)
    witness: Witness | None = None
    cause: str = ""  # a short name for it, if an experiment has confirmed one
    other_witnesses: tuple[Witness, ...] = ()  # of failures that look different from the first
    excused: int = 0  # of the vacuous cases, those that only a declaration made so
    untested: tuple[str, ...] = ()  # what the contract asks about and this stack cannot be asked
    cases_digest: str = ""  # of its fixed cases and of how they are judged
    # The smallest relative error, in every cell alike, that would have failed it on ordinary inputs.
    resolution: float | None = None
    ordinary: int = 0  # how many of its planned cases have ordinary inputs
    sampled: int = 0  # large cases, which were screened whole and judged on a sample
    assumed: tuple[str, ...] = ()  # primitives with no error rule, taken to be accurate to a few roundings
    failed_cases: tuple[FailedCase, ...] = ()
    severity: Severity | None = None  # of a failure, by its worst case
    waived: str = ""  # the reason for which this failure did not change the exit status


class CalibrationKernel(Sparse, frozen=True, kw_only=True):
    role: Role
    name: str
    device: str
    smoke: Verdict
    contract: Verdict
    mechanism: str = ""
    digest: str = ""  # of a user's own file
    case: str = ""  # the first that it failed


class Calibration(Record, frozen=True):
    baseline: Verdict = "not_run"
    bad: Verdict = "not_run"
    good: Verdict = "not_run"
    calibrated: bool = False
    note: str = ""
    kernels: tuple[CalibrationKernel, ...] = ()


def resolutions(checks: Iterable[Check]) -> dict[tuple[str, str], float]:
    """Of each op and dtype that passed: the finest of its checks, since one that fails is enough."""
    found: dict[tuple[str, str], float] = {}
    failed = set()
    for check in checks:
        kernel = check.op, check.dtype
        if check.verdict in WRONG:
            failed.add(kernel)
        elif check.resolution and check.verdict == "pass":
            found[kernel] = min(check.resolution, found.get(kernel, math.inf))
    return {kernel: resolution for kernel, resolution in found.items() if kernel not in failed}


def gravity(check: Check) -> int:
    """To sort by: wrong results first, then errors, then what is less grave, and last what did not fail."""
    if check.verdict == "fail":
        return 2 * GRAVEST_FIRST.index(check.severity or "wrong")
    return 1 if check.verdict == "error" else 6 + WORST_FIRST.index(check.verdict)
