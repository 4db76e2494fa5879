"""Why a call that a program made is wrong. Its inputs and weights are private, so none of them is told."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from basalt_cert.diagnose import rivals
from basalt_cert.diagnose.rivals import Seen
from basalt_cert.diagnose.severity import is_narrow_rounding
from basalt_cert.diagnose.shape import shape_of
from basalt_cert.diagnose.suspects import Cause, altered_values
from basalt_cert.judge.findings import Finding
from basalt_cert.judge.results import Severity, Witness
from basalt_cert.judge.verdict import Judgement
from basalt_cert.numerics.declarations import Behaviour
from basalt_cert.numerics.formats import is_real
from basalt_cert.trials.program_calls import ProgramCall
from basalt_cert.trials.recorded import Recorded


def _seen(result: Judgement[ProgramCall], behaviour: Behaviour) -> Seen:
    call, miss = result.case, result.finding.miss
    if miss and miss.args:
        return Seen(call.standard(behaviour), miss.args, miss.results)
    return Seen(
        call.standard(behaviour), call.args, [each.array() for each in result.calls[0].outcome.results]
    )


def explained(result: Judgement[ProgramCall], behaviour: Behaviour) -> Cause:
    return _cause_of(result.case.recorded, _seen(result, behaviour))


@np.errstate(all="ignore")
def severity_of_call(result: Judgement[ProgramCall], behaviour: Behaviour) -> Severity:
    if not result.case.is_everyday:
        return "fragile"
    is_rounding = result.finding.miss and is_narrow_rounding(_seen(result, behaviour), result.finding)
    return "imprecise" if is_rounding else "wrong"


@np.errstate(all="ignore")
def _cause_of(call: Recorded, seen: Seen) -> Cause:
    """`seen` is the call, or the sample of it that was judged. It cannot be made again with other inputs."""
    finding = seen.finding()
    if not (finding and finding.miss):
        return Cause(finding.fault, "The result has the wrong shape or dtype.") if finding else Cause("", "")
    cause = None
    if rivals.has_many_values(finding.miss.true):
        line = rivals.line_through(seen, finding.result)
        cause = rivals.line_cause(line) if line else None
    if not cause and len(call.steps) == 1:
        cause = rivals.unrivalled(rivals.fitting(_suspects(call, seen), finding))
    return cause or rivals.narrow_results(seen, finding) or Cause("", shape_of(finding.miss).size)


def _suspects(call: Recorded, seen: Seen) -> Iterator[tuple[Cause, Seen]]:
    args, standard = seen.args, seen.standard
    for cause, altered in altered_values(
        args, [each.name for each in standard.op.operands], standard.how.inputs
    ):
        yield cause, replace(seen, args=altered)
    if call.op.endswith("mm") and len(args) > 1 and is_real(b := args[-1]):
        terms = b.shape[-2]
        for kept in sorted({terms - 1, *(terms >> n << n for n in range(1, 8))} - {0, terms}, reverse=True):
            says = f"The end of the sum is dropped: only {kept} of its {terms} terms count."
            yield (
                Cause("tail", says),
                replace(seen, args=(*args[:-2], args[-2][..., :kept], b[..., :kept, :])),
            )


def witness_of_call(
    case: str, number: int, call: Recorded, finding: Finding, is_public: bool = False
) -> Witness:
    shapes = " and ".join(str(list(shape)) for shape in call.shapes[:4]) + (
        " and more" if call.shapes[4:] else ""
    )
    place = f"Call {number}, in {call.module or 'the model itself'}, on {shapes or 'no tensor'}"
    what = (
        f"y{finding.result or ''}{list(finding.cell) or ''} is the worst cell."
        if finding.miss
        else finding.text
    )
    if is_public and finding.observed is not None:  # Its inputs are kcert's own.
        options = [arg for step in call.steps[:1] for arg in (*step.args, *step.options.values())]
        plain = ", ".join(str(arg) for arg in options if isinstance(arg, int | float | str | list))
        digits = 9 if is_real(finding.observed) else 16
        observed, expected = (f"{float(each):.{digits}g}" for each in (finding.observed, finding.expected))
        what = f"y{list(finding.cell) or ''} is {observed}, expected {expected}."
        place += f", with {plain[:120]}" if plain and call.op.startswith("aten") else ""
    shape = shape_of(finding.miss) if finding.miss else None
    return Witness(
        case=case,
        fault=str(finding.fault),
        detail=f"{place}: {what}",
        cell=finding.cell,
        shape=shape,
        ops=call.narrowed,
        script=call.script,
        boundary=f"It narrows to {', '.join(call.narrowed)}." if call.narrowed else "",
    )
