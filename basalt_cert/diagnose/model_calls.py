"""Why a model's op call is wrong. A cause is named only if its emulation gives that result."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from basalt_cert.diagnose.explain import witness_of
from basalt_cert.diagnose.measures import cut_results
from basalt_cert.diagnose.suspects import Cause, altered_values
from basalt_cert.judge.claims import Fault, at_worst
from basalt_cert.judge.model_calls import Judged, NotJudged, expectations, relative_error
from basalt_cert.judge.results import Witness
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FLOAT32, Array, finite, is_real, wide
from basalt_cert.worker.protocol import OpCall

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution")
_SUSPICIOUS = 2.0**-15  # Products in float32 err by far less, and those of 11-bit inputs by far more.
_CLOSER = 16  # An honest result is never this much nearer to a narrowed product than to the true one.


@np.errstate(all="ignore")
def hidden_narrowing(call: OpCall, judged: Judged, how: Arithmetic) -> tuple[Judged, Cause] | None:
    """A long sum's bound is wide enough to hide inputs that were cut short. Emulating the cut shows them."""
    is_wide_product = call.op.split(".")[1] in _PRODUCTS and how.operands == FLOAT32
    if not is_wide_product or judged.relative_error < _SUSPICIOUS:
        return None
    arrays = [packed.array() for packed in call.arrays]
    _, result, right = expectations(call, arrays, how)[0]
    for cause, altered in _suspects(call, arrays, how):
        if cause.key != "narrow inputs":
            continue
        emulated = expectations(call, altered, how)[0][2].expected.value
        if _CLOSER * relative_error(result, emulated) < judged.relative_error:
            # What its own roundings amount to, as measured against the emulation.
            roundoff = np.full(result.shape, np.abs(finite(result - emulated)).max() + FLOAT32.least)
            ratios = np.abs(finite(result - right.expected.value)) / roundoff
            finding = at_worst(Fault.VALUE, ratios, result, right.expected.value, roundoff)
            return Judged(float(ratios.max()), finding), cause
    return None


@np.errstate(all="ignore")
def cause_of(call: OpCall, judged: Judged, how: Arithmetic) -> Cause:
    assert judged.finding
    if judged.finding.fault != Fault.VALUE:
        return Cause(judged.finding.fault, "The result has the wrong shape or dtype.")
    arrays = [packed.array() for packed in call.arrays]
    for cause, altered in _suspects(call, arrays, how):
        with suppress(NotJudged):
            found = expectations(call, altered, how)[:1]
            if all(each.ratios(y).max() <= 1 and not each.lets_zeros_through() for _, y, each in found):
                return cause
    _, result, right = next(
        each for each in expectations(call, arrays, how) if each[0] == judged.finding.result
    )
    if says := cut_results(result, right):
        return Cause("results", says)
    value = finite(right.expected.value)
    gain = float((finite(wide(result)) * value).sum() / (value * value).sum())
    if gain > 0 and right.ratios(wide(result) / gain).max() <= 1:
        return Cause("gain", f"The result is the right one times {gain:.4g}.")
    return Cause("", f"{judged.wrong_share:.2%} of the cells that were judged lie outside the derived bound.")


def _suspects(call: OpCall, arrays: list[Array], how: Arithmetic) -> Iterator[tuple[Cause, list[Array]]]:
    names = [f"number {place + 1}" for place in range(len(arrays))]
    for cause, altered in altered_values(tuple(arrays), names, how.inputs):
        yield cause, list(altered)
    if call.op.split(".")[1].endswith("mm") and is_real(b := arrays[-1]):
        terms = b.shape[-2]
        for kept in sorted({terms - 1, *(terms >> n << n for n in range(1, 8))} - {0, terms}, reverse=True):
            says = f"The end of the sum is dropped: only {kept} of its {terms} terms count."
            yield Cause("tail", says), [*arrays[:-2], arrays[-2][..., :kept], b[..., :kept, :]]


def witness_of_call(case: str, number: int, call: OpCall, judged: Judged) -> Witness:
    assert judged.finding
    found = witness_of(case, judged.finding, f"y{judged.finding.result or ''}")
    shapes = " and ".join(str(list(shape)) for shape in call.shapes)
    place = f"Call {number}, in {call.module or 'the model itself'}, on {shapes}"
    return replace(found, detail=f"{place}: {'in a sample of it, ' * call.is_sample}{found.detail}")
