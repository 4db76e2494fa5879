"""Calls a kernel again, to read from outside how many significant bits it keeps."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.fitting import fitted, limits_of
from basalt_cert.contract.probes import probe_for
from basalt_cert.diagnose.rivals import Seen
from basalt_cert.judge.cases import call_of
from basalt_cert.judge.findings import Miss
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import BFLOAT16, FLOAT32, wide
from basalt_cert.ops.drafts import ACCUMULATOR_BITS
from basalt_cert.ops.model import Args, Trait
from basalt_cert.trials.cases import is_large, usual_standard
from basalt_cert.trials.trial import Attempt
from basalt_cert.worker.remote import RemoteStack

_FEWEST_BITS = 6  # The accumulator probe's own total needs that many.
_TERMS_ARE_LOST = 0.05  # A narrow sum is at least this far off on the first probe that is too wide for it.


def called(case: Case, stack: RemoteStack, args: Args | None = None, schedule: str | None = None) -> Seen:
    """The kernel's results for the case, or for other arguments in its layout. None if it raises."""
    args = case.inputs() if args is None else args
    outcome = stack.call(call_of(case, Attempt(args, schedule=schedule)))
    return Seen(
        usual_standard(case, stack.behaviour_in(case)), args, [each.array() for each in outcome.results]
    )


def ordinary(case: Case) -> Case:
    return case if case.filler.ordinary else replace(case, probe="normal", option="")


def with_long_axis(case: Case, stack: RemoteStack, length: int) -> Case:
    """At the nearest length that the op and the kernel take."""
    return _resized(case, stack, {**case.sizes, case.op.summed or case.op.roles[0].get("K", ""): length})


def at_most(case: Case, stack: RemoteStack, length: int) -> Case:
    return _resized(case, stack, {axis: min(size, length) for axis, size in case.sizes.items()})


def _resized(case: Case, stack: RemoteStack, sizes: dict[str, int]) -> Case:
    op = case.op
    return replace(case, sizes=fitted(op, sizes, limits_of(op, stack.domain(op.name))) or case.sizes)


def _most_bits(
    like: Case, stack: RemoteStack, probe: str, option: str, widths: range, least_error: float = 0
) -> float:
    """The widest probe that comes back right; NaN if none does, since width is then not the trouble."""

    def at(bits: int) -> Seen:
        case = replace(like, probe=probe, option=f"{option}.{bits}".lstrip("."))
        return replace(called(case, stack), standard=usual_standard(case, Behaviour()))

    survivors = bisect_left(widths, True, key=lambda bits: not at(bits).is_right())
    if 0 < survivors < len(widths):
        finding = at(widths[survivors]).finding()
        if not (finding and finding.miss and _largest_share(finding.miss) >= least_error):
            return np.nan
    return widths[survivors - 1] if survivors else np.nan


def _largest_share(miss: Miss) -> float:
    """Of a cell's own size, by which one is off."""
    return float(np.nanmax((np.abs(wide(miss.observed) - miss.true) / np.abs(miss.true))[miss.is_wrong]))


def _options(like: Case, name: str) -> list[str]:
    probe = probe_for(like.op, name)
    is_small = like.layout != "huge" and not is_large(like) and not like.op.is_heavy
    return list(probe.options(like.op)) if probe and is_small else []


def accumulator_bits(like: Case, stack: RemoteStack) -> float:
    """At the sizes and layout of `like`, since libraries switch paths by size."""
    widths = range(_FEWEST_BITS, ACCUMULATOR_BITS + 1)
    case = with_long_axis(like, stack, 8) if like.sizes.get(like.op.summed, 8) < 8 else like
    found = [
        _most_bits(case, stack, "exact.accumulator", each, widths, _TERMS_ARE_LOST)
        for each in _options(like, "exact.accumulator")
    ]
    bits = min((each for each in found if each >= BFLOAT16.bits), default=np.nan)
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
