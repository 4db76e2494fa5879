"""Tries explanations of a wrong result against each other. It needs no further call of the kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from basalt_cert.contract.expression import parse
from basalt_cert.contract.model import BOUND_VARIABLES, USUAL_BOUND
from basalt_cert.diagnose.shape import Line, best_line, gain_in_words, rms
from basalt_cert.diagnose.suspects import Cause
from basalt_cert.judge.findings import Finding
from basalt_cert.judge.values import compare
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, is_real, wide
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.model import Args
from basalt_cert.stacks.calibration.derived import cut
from basalt_cert.trials.limits import Expectation, NoExpectation, Standard

_CLOSER = 4  # A suspect must leave an error so many times smaller than the one that it is to explain.
_MANY_VALUES = 16  # Fewer results may fit a line, or be round numbers, by chance.
_FEWEST_BITS = 6


@dataclass(frozen=True)
class Seen:
    """One call, and what came back."""

    standard: Standard
    args: Args
    results: Sequence[Array]

    def expectation(self) -> Expectation | None:
        try:
            return self.standard.expectation(self.args)
        except (NoExpectation, ArithmeticError, IndexError, ValueError):
            return None  # A suspect's inputs need not be valid ones.

    def finding(self) -> Finding | None:
        expected = self.expectation()
        return compare(self.standard, self.args, expected, self.results).finding if expected else None

    def is_right(self) -> bool:
        expected = self.expectation()
        return bool(expected and not compare(self.standard, self.args, expected, self.results).finding)


def misfit(suspect: Seen, finding: Finding) -> float | None:
    """The share of the error that is left if the suspect is true; None unless it explains the result.

    To lie inside the suspect's limits is not enough, since those may be blunt.
    """
    expected, miss = suspect.expectation(), finding.miss
    if not (expected and miss) or expected.lets_zeros_through():
        return None
    worst_case = replace(suspect.standard, inputs=Inputs.HOSTILE)
    if compare(worst_case, suspect.args, expected, suspect.results).finding:
        return None
    limits, observed = expected.limits[finding.result].given(suspect.results), wide(miss.observed)
    if np.any(limits.unjudged & miss.is_wrong):
        return None
    before, after = ((observed - true)[miss.is_wrong] for true in (miss.true, limits.value))
    is_finite = np.isfinite(before)
    left = rms(np.nan_to_num(after[is_finite])) / rms(before[is_finite]) if before[is_finite].any() else 0.0
    return left if left <= 1 / _CLOSER and suspect.is_right() else None


def fitting(suspects: Iterable[tuple[Cause, Seen]], finding: Finding) -> dict[Cause, float]:
    """Those that explain the result, each with its misfit."""
    found: dict[Cause, float] = {}
    for cause, suspect in suspects:
        if cause not in found and (left := misfit(suspect, finding)) is not None:
            found[cause] = left
    return found


def unrivalled(misfits: dict[Cause, float]) -> Cause | None:
    """The one that fits best, unless one of another kind fits as well."""
    if not misfits:
        return None
    best = min(misfits, key=misfits.__getitem__)
    rivals = (left for cause, left in misfits.items() if cause.key != best.key)
    return None if any(left <= 2 * misfits[best] for left in rivals) else best


def line_through(seen: Seen, place: int) -> Line | None:
    """The gain or offset that explains a result of ordinary inputs, as closely as rounding allows."""
    expected = seen.expectation()
    if not expected or [each.shape for each in seen.results] != [
        each.value.shape for each in expected.limits
    ]:
        return None
    limits, observed = expected.limits[place], wide(seen.results[place])
    if not is_real(seen.results[place]) or not (line := best_line(observed, limits.value)):
        return None
    spread = seen.standard.spreads(seen.args, expected.limits)[place]
    allowed = np.where(limits.unjudged, np.inf, limits.bound)
    allowed = np.minimum(allowed, spread.cell_limit / 2) if spread else allowed
    fitted = line.gain * limits.value + line.offset
    allowed = 1.5 * abs(line.gain) * allowed + 2 * limits.format.ulp(np.abs(fitted) + abs(line.offset))
    return None if (np.abs(observed - fitted) > allowed).any() else line


def has_many_values(values: Array) -> bool:
    return np.unique(values).size >= _MANY_VALUES


def line_cause(line: Line) -> Cause:
    if line.offset:
        return Cause("offset", "The result is the right one plus a constant.")
    return Cause("gain", f"The result is {gain_in_words(line.gain)}, in every cell alike.")


def narrow_results(seen: Seen, finding: Finding) -> Cause | None:
    """The right results, flushed or cut to fewer bits, are these results."""
    standard, how, result = seen.standard, seen.standard.how, seen.results[finding.result]
    flushing = replace(standard, how=Arithmetic(how.inputs, replace(how.behaviour, subnormals="flush")))
    if finding.observed == 0 and not how.flushes and replace(seen, standard=flushing).is_right():
        return Cause("flush", "Subnormal numbers become zero on the way, and no flushing is declared.")
    if not (is_real(result) and has_many_values(result) and (expected := seen.expectation())):
        return None
    declared = expected.limits[finding.result].format.bits
    if (
        np.array_equal(np.rint(true := expected.limits[finding.result].value), true, True)
        and np.abs(true).max() < 256
    ):
        return None  # Small whole numbers have few bits anyway.
    bits = next(n for n in count(1) if n == declared or np.array_equal(cut(result, n), result, True))
    cutting = parse(f"{USUAL_BOUND} + abs(reference) * 2**{1 - bits}", BOUND_VARIABLES)
    lenient = replace(seen, standard=replace(standard, bound=cutting, inputs=Inputs.HOSTILE))
    if _FEWEST_BITS < bits < declared and lenient.is_right():
        return Cause("results", f"The results keep {bits} significant bits; {declared} are declared.")
    return None
