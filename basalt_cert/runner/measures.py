"""Reads from outside how many significant bits a kernel keeps."""

from bisect import bisect_left
from dataclasses import replace

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import FLOAT32, wide
from basalt_cert.numerics.probes.exact import ACCUMULATOR_BITS
from basalt_cert.numerics.probes.registry import SUMS
from basalt_cert.runner.remote import RemoteStack

MEASURABLE = ("matmul", "conv2d", *SUMS)
_FEWEST_BITS = 6  # The accumulator probe's own total needs that many.


@np.errstate(all="ignore")
def _is_exact(case: Case, stack: RemoteStack) -> bool:
    args = case.inputs()
    result = stack.call(case.op.name, args, case.result_format.name, case.layout).result
    expected = case.op.oracle(Arithmetic(case.input_format, Behaviour()), *args).value
    return result is not None and np.array_equal(wide(result.array()), case.result_format.round(expected))


def _most_bits(like: Case, stack: RemoteStack, probe: str, prefix: str, widths: range) -> float:
    """The widest probe that comes back exact; NaN if none does, since width is then not the trouble."""

    def inexact(bits: int) -> bool:
        return not _is_exact(replace(like, probe=probe, option=f"{prefix}{bits}"), stack)

    survivors = bisect_left(widths, True, key=inexact)
    return widths[survivors - 1] if survivors else np.nan


def accumulator_bits(like: Case, stack: RemoteStack) -> float:
    """At the sizes and layout of `like`, since libraries switch paths by size."""
    if like.op.name not in MEASURABLE:
        return np.nan
    case = like.resized(like.op.summed, max(like.sizes[like.op.summed], 8))
    bits = _most_bits(case, stack, "exact.accumulator", "", range(_FEWEST_BITS, ACCUMULATOR_BITS + 1))
    return FLOAT32.bits if bits == ACCUMULATOR_BITS else bits


def input_bits(like: Case, stack: RemoteStack) -> float:
    if like.op.name not in MEASURABLE:
        return np.nan
    widths = range(2, like.input_format.bits + 1)
    return float(
        np.min([_most_bits(like, stack, "exact.input_width", f"{o.name}.", widths) for o in like.op.reals])
    )
