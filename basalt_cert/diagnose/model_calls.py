"""Why a model's op call is wrong. A cause is named only if its emulation gives that result."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from basalt_cert.diagnose.explain import witness_of
from basalt_cert.diagnose.measures import cut_results
from basalt_cert.diagnose.suspects import Cause, altered_values
from basalt_cert.judge.claims import Fault
from basalt_cert.judge.model_calls import Judged, NotJudged, expectations
from basalt_cert.judge.results import Witness
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, finite, is_real, wide
from basalt_cert.worker.protocol import OpCall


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
