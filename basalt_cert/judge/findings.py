"""What the judge can find wrong with a call."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

import numpy as np

from basalt_cert.numerics.formats import Array, finite, wide
from basalt_cert.ops.model import Args
from basalt_cert.trials.trial import Attempt
from basalt_cert.worker.protocol import Outcome


class Fault(StrEnum):
    VALUE = auto()
    BITS = auto()
    MALFORMED = auto()
    POLICY = auto()
    INCONSISTENT = auto()
    INPUTS = auto()
    GUARD_BANDS = auto()
    EARLIER_RESULT = auto()
    RAISED = auto()


@dataclass(frozen=True)
class CompletedCall:
    attempt: Attempt
    outcome: Outcome
    by_steps: Array | None = None  # what the stack's own unfused ops gave for the same inputs


@dataclass(frozen=True)
class Miss:
    """A result with wrong values, whole, or the sample of it that was judged."""

    observed: Array
    true: Array
    explained: Array  # how far rounding may take each cell
    is_wrong: Array
    picks: dict[int, Array]  # of a sample: by axis, its places in the whole
    args: Args = ()  # of a sample
    results: Sequence[Array] = ()
    is_spread: bool = False  # It lies inside the worst case, and outside the spread.

    @property
    @np.errstate(all="ignore")
    def relative_error(self) -> float:
        """The largest error over the largest true value; infinite for a wrong NaN or Inf."""
        errors = np.abs(wide(self.observed) - self.true)[self.is_wrong]
        if not np.isfinite(errors).all():
            return np.inf
        return float(errors.max(initial=0) / (np.abs(finite(self.true)).max() or np.finfo(np.float32).tiny))


@dataclass(frozen=True)
class Finding:
    fault: Fault
    text: str = ""
    cell: tuple[int, ...] = ()
    observed: Array | None = None  # one value, in the result's dtype
    expected: float = np.nan
    bound: float = np.nan
    result: int = 0  # its place among the op's results
    when: str = ""
    miss: Miss | None = None
    call: CompletedCall | None = None
    first: CompletedCall | None = None  # the call whose bits it should have had


def at_worst(fault: Fault, badness: Array, result: Array, expected: Array, bound: Array) -> Finding:
    cell = tuple(int(i) for i in np.unravel_index(np.argmax(badness), badness.shape))
    return Finding(fault, "", cell, np.asarray(result[cell]), float(expected[cell]), float(bound[cell]))
