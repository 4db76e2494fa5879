"""Holds the results of one call against what is expected of them, and finds how sharp that was."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from basalt_cert.judge.findings import Fault, Finding, Miss, at_worst
from basalt_cert.numerics.formats import FORMATS, Array, finite, name_of, wide
from basalt_cert.numerics.spread.limits import Spread, least_gain
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.model import Args
from basalt_cert.trials.limits import Expectation, Limits, Standard
from basalt_cert.trials.sampling import Sample, blocks_of_product, sample_of, true_results

BLUNT = 1.0  # the resolution of a result in which no gain would have been caught
_FINEST = 1e-7  # Whole numbers and exact results count as this sharp.
_GAINS = [
    float(f"{digits}e{power}") for power in range(-16, 0) for digits in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
]


@dataclass(frozen=True)
class Compared:
    finding: Finding | None = None
    worst_ratio: float = 0.0
    resolutions: tuple[float, ...] = ()  # by result, if they were asked for; 0 for one that is all zeros
    unruled: str = ""
    is_sharp: bool = True  # Only of a sample is that not known beforehand.


def malformed(
    results: Sequence[Array], shapes: Sequence[tuple[int, ...]], limits: Sequence[Limits] = ()
) -> str:
    if len(results) != len(shapes):
        return f"The kernel returned {len(results)} results, not {len(shapes)}."
    for result, each in zip(results, limits, strict=False):
        if name_of(result.dtype) not in each.dtypes:
            return f"The kernel returned {name_of(result.dtype)}, not {each.dtypes[0]}."
    for result, shape in zip(results, shapes, strict=True):
        if result.shape != shape:
            return f"The result has shape {result.shape}, not {shape}."
    return ""


def compare(
    standard: Standard, args: Args, expected: Expectation, results: Sequence[Array], measure: bool = False
) -> Compared:
    """With `measure`, results that hold have faults planted in them, to find their resolution."""
    if problem := malformed(results, [each.value.shape for each in expected.limits], expected.limits):
        return Compared(Finding(Fault.MALFORMED, problem))
    dtypes, worst = [name_of(result.dtype) for result in results], 0.0
    if dtypes != [each.dtype for each in expected.limits]:
        expected = standard.expectation(args, dtypes)
    for place, result in enumerate(results):
        ratio, finding = within_limits(result, expected.limits[place].given(results))
        if not finding and standard.inputs is not Inputs.HOSTILE:
            excess, finding = _within_spread(standard, args, expected, place, result)
            ratio = max(ratio, excess)
        worst = max(worst, ratio)
        if finding:
            return Compared(replace(finding, result=place), worst, unruled=expected.unruled)
    places = range(len(results)) if measure else ()
    return Compared(
        None,
        worst,
        tuple(_resolution(standard, args, expected, n, results) for n in places),
        expected.unruled,
    )


def compare_large(
    standard: Standard, args: Args, results: Sequence[Array], seed: str, measure: bool
) -> Compared:
    """Every cell is screened, and a sample that holds the most suspect ones is judged."""
    samples: Iterator[Sample]
    if standard.by_freivalds:
        problem = malformed(results, [(len(args[0]), args[1].shape[1])])
        samples = blocks_of_product(standard, args[0], args[1], results[0])
    else:
        truth = true_results(standard, args)
        problem = malformed(results, [each.shape for each in truth])
        samples = iter([] if problem else [sample_of(standard, args, results, truth, seed)])
    if problem:
        return Compared(Finding(Fault.MALFORMED, problem))
    first = None
    for sample in samples:
        expected = standard.expectation(sample.args)
        found = compare(standard, sample.args, expected, sample.results, measure and not first)
        if finding := found.finding:
            picks = dict(sample.picks[finding.result])
            miss = finding.miss and replace(
                finding.miss, picks=picks, args=sample.args, results=sample.results
            )
            return replace(
                found,
                finding=replace(finding, cell=sample.whole_cell(finding.result, finding.cell), miss=miss),
            )
        first = first or replace(found, is_sharp=standard.is_sharp(expected, sample.args))
    assert first
    return first


def within_limits(result: Array, limits: Limits) -> tuple[float, Finding | None]:
    ratios = limits.ratios(result)
    if (worst := float(ratios.max(initial=0))) <= 1:
        return worst, None
    finding = at_worst(Fault.VALUE, ratios, result, limits.value, limits.bound)
    return worst, replace(finding, miss=Miss(result, limits.value, limits.bound, ratios > 1, {}))


def _spread(standard: Standard, args: Args, expected: Expectation, place: int) -> Spread | None:
    if expected.spreads is None:
        expected.spreads = standard.spreads(args, expected.limits)
    return expected.spreads[place]


def _within_spread(
    standard: Standard, args: Args, expected: Expectation, place: int, result: Array
) -> tuple[float, Finding | None]:
    """Its ratio counts only where it fails, so that no figure depends on which spreads were at hand."""
    limits, observed = expected.limits[place], wide(result)
    if not limits.can_spread or standard.is_plainly_right(limits, observed):
        return 0.0, None
    spread = _spread(standard, args, expected, place)
    if not spread or (excess := spread.excess(observed)).ratio <= 1:
        return 0.0, None
    errors, cell = np.abs(observed - spread.value), excess.cell
    explained = 2 / spread.weight  # Nineteen in twenty honest errors are smaller.
    bound = min(float(spread.cell_limit[cell]), float(errors[cell]) / excess.ratio)
    miss = Miss(
        result,
        spread.value,
        explained,
        np.array(errors > min(excess.ratio, 2) * explained),
        {},
        is_spread=True,
    )
    miss.is_wrong[cell] = True
    return excess.ratio, Finding(
        Fault.VALUE, "", cell, np.asarray(result[cell]), float(spread.value[cell]), bound, miss=miss
    )


def good_enough(standard: Standard) -> float:
    """A resolution that no spread would improve by much."""
    return max(1.75 * least_gain(standard.how, standard.how.results), 512 * standard.how.working.u)


def _resolution(
    standard: Standard, args: Args, expected: Expectation, place: int, results: Sequence[Array]
) -> float:
    """The smallest gain that, planted in every cell of this very result, up or down, would have failed it."""
    result, limits = results[place], expected.limits[place].given(results)
    size = np.where(limits.unjudged, 0.0, np.abs(finite(limits.value)))
    sizes = np.abs(finite(limits.value))
    is_zero = ((sizes <= 1e-6 * limits.bound) | (sizes < limits.format.tiny)).all()  # or it has underflowed
    if is_zero and standard.rounds_little(limits, args):
        return 0.0  # Such as the gradient of a bias that a norm takes off again.
    estimate = float(np.min(limits.bound / size, initial=math.inf, where=size > 0))
    if limits.dtype not in FORMATS or limits.nearest or not size.size:
        return min(max(estimate, _FINEST), BLUNT)
    wants_spread = limits.can_spread and estimate > good_enough(standard)
    if spread := _spread(standard, args, expected, place) if wants_spread else None:
        estimate = min(estimate, spread.least_gain)

    def is_caught(gain: float) -> bool:
        planted = limits.format.store(wide(result) * (1 + gain))
        return limits.ratios(planted).max() > 1 or bool(spread and spread.excess(wide(planted)).ratio > 1)

    tried = (gain for gain in _GAINS if gain >= max(estimate, limits.format.u) * 0.8)
    return next((gain for gain in tried if is_caught(gain) and is_caught(-gain)), BLUNT)
