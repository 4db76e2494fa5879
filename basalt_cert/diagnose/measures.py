"""Reads from outside how many significant bits a kernel keeps."""

from bisect import bisect_left
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.expression import parse
from basalt_cert.contract.fitting import fitted, limits_of
from basalt_cert.contract.model import BOUND_VARIABLES
from basalt_cert.contract.probes import probe_for
from basalt_cert.judge.bounds import Expectation, NoExpectation, Standard
from basalt_cert.judge.cases import call_of
from basalt_cert.judge.relations import Attempt
from basalt_cert.judge.sampling import SAMPLED_FROM
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import FLOAT32, Array, is_real, name_of
from basalt_cert.ops.drafts import ACCUMULATOR_BITS
from basalt_cert.ops.expected import Expected
from basalt_cert.ops.model import Args, Trait
from basalt_cert.stacks.calibration.derived import cut
from basalt_cert.worker.protocol import Outcome
from basalt_cert.worker.remote import RemoteStack

_FEWEST_BITS = 6  # The accumulator probe's own total needs that many.
_MANY_VALUES = 16  # Fewer results may be round numbers by chance.


def is_within(standard: Standard, args: Args, outcome: Outcome, are_padded: bool = False) -> bool:
    """Whether the outcome is a right one for those inputs. Of padded ones, only the first results count."""
    try:
        expected = standard.expect(args)
    except (NoExpectation, ArithmeticError, IndexError, ValueError):
        return False  # A suspect's inputs need not be valid ones.
    results = [packed.array() for packed in outcome.results]
    if are_padded and [result.ndim for result in results] == [each.value.ndim for each in expected]:
        expected = tuple(_corner(each, result.shape) for each, result in zip(expected, results, strict=True))
    return [result.shape for result in results] == [each.value.shape for each in expected] and all(
        name_of(result.dtype) in each.dtypes
        and standard.of(each.given(results), name_of(result.dtype)).ratios(result).max() <= 1
        for result, each in zip(results, expected, strict=True)
    )


def _corner(expected: Expected, shape: tuple[int, ...]) -> Expected:
    corner = tuple(map(slice, shape))
    arrays = {name: part for name, part in vars(expected).items() if isinstance(part, np.ndarray)}
    cropped: dict[str, Any] = {
        name: np.broadcast_to(part, expected.value.shape)[corner] for name, part in arrays.items()
    }
    return replace(expected, **cropped)


def cut_results(result: Array, right: Expectation) -> str:
    """What to say if the result is the right one, cut to fewer bits than its dtype has."""
    if not is_real(result) or np.unique(result).size < _MANY_VALUES:
        return ""
    declared = right.format.bits
    bits = next(n for n in count(1) if n == declared or np.array_equal(cut(result, n), result, True))
    cutting = parse(f"roundoff + rounding + underflow + abs(reference) * 2**{1 - bits}", BOUND_VARIABLES)
    explains = _FEWEST_BITS < bits < declared and replace(right, formula=cutting).ratios(result).max() <= 1
    return f"The results keep {bits} significant bits; {declared} are declared." * bool(explains)


def holds(case: Case, stack: RemoteStack, behaviour: Behaviour) -> bool:
    args = case.inputs()
    outcome = stack.call(call_of(case, Attempt(args)))
    return is_within(Standard(case.op, Arithmetic(case.input_format, behaviour)), args, outcome)


def _most_bits(like: Case, stack: RemoteStack, probe: str, option: str, widths: range) -> float:
    """The widest probe that comes back right; NaN if none does, since width is then not the trouble."""

    def is_wrong(bits: int) -> bool:
        return not holds(
            replace(like, probe=probe, option=f"{option}.{bits}".lstrip(".")), stack, Behaviour()
        )

    survivors = bisect_left(widths, True, key=is_wrong)
    return widths[survivors - 1] if survivors else np.nan


def _options(like: Case, name: str) -> list[str]:
    probe = probe_for(like.op, name)
    is_small = like.layout != "huge" and like.op.elements(like.sizes) < SAMPLED_FROM
    return list(probe.options(like.op)) if probe and is_small else []


def accumulator_bits(like: Case, stack: RemoteStack) -> float:
    """At the sizes and layout of `like`, since libraries switch paths by size."""
    op, widths = like.op, range(_FEWEST_BITS, ACCUMULATOR_BITS + 1)
    longer = {**like.sizes, op.summed: max(like.sizes.get(op.summed, 0), 8)}
    case = replace(like, sizes=fitted(op, longer, limits_of(op, stack.domain(op.name))) or like.sizes)
    found = [
        _most_bits(case, stack, "exact.accumulator", each, widths)
        for each in _options(like, "exact.accumulator")
    ]
    bits = min((each for each in found if not np.isnan(each)), default=np.nan)
    return FLOAT32.bits if bits == ACCUMULATOR_BITS else bits


def input_bits(like: Case, stack: RemoteStack) -> float:
    if not like.op.has(Trait.ACCUMULATES) or like.op.has(Trait.FUSES):
        return np.nan
    widths = range(2, like.input_format.bits + 1)
    found = [
        _most_bits(like, stack, "exact.input_width", each, widths)
        for each in _options(like, "exact.input_width")
    ]
    return float(np.min(found)) if found else np.nan
