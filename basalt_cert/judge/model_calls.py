"""Judges one op call of a model against the bound that is derived from the inputs it really received."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from basalt_cert.errors import describe
from basalt_cert.judge.bounds import Expectation
from basalt_cert.judge.claims import Fault, Finding, at_worst
from basalt_cert.judge.fused_calls import STEPS
from basalt_cert.numerics.bounded.aten.shadow import shadowing, to_array, to_tensor
from basalt_cert.numerics.bounded.value import NoRule, Undecided, tracing
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import DTYPES, FLOAT32, FORMATS, Array, finite, is_real, name_of, wide
from basalt_cert.ops.expected import expected_of
from basalt_cert.worker.protocol import OpCall


class NotJudged(Exception):
    """The message says why."""


@dataclass(frozen=True)
class Judged:
    worst_ratio: float
    finding: Finding | None = None
    wrong_share: float = 0.0  # of the cells of the result that is wrong
    relative_error: float = 0.0  # of the first result as a whole, where it is within its bound


def relative_error(result: Array, value: Array) -> float:
    return float(np.linalg.norm(finite(wide(result) - value)) / (np.linalg.norm(finite(value)) or np.inf))


def arithmetic_of(call: OpCall, behaviour: Behaviour) -> Arithmetic:
    return Arithmetic(FORMATS[call.dtype] if call.dtype in DTYPES else FLOAT32, behaviour)


def _made_again(call: OpCall, arrays: Sequence[Array]) -> list[Any]:
    def restored(arg: Any) -> Any:
        if isinstance(arg, dict):
            return to_tensor(arrays[arg["array"]]) if "array" in arg else getattr(torch, arg["torch"])
        return list(map(restored, arg)) if isinstance(arg, list) else arg

    op: Any = reduce(getattr, call.op.split("."), torch.ops)
    args, options = restored(call.args), {name: restored(each) for name, each in (call.options or {}).items()}
    with torch.no_grad():
        if steps := STEPS.get(op.overloadpacket.__name__):
            return [steps(**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **options)]
        return list(tree_leaves(op(*args, **options)))


def expectations(
    call: OpCall, arrays: Sequence[Array], how: Arithmetic
) -> list[tuple[int, Array, Expectation]]:
    """Each result that has cells: its place, its values, and what is expected of it."""
    try:
        with tracing(how):
            with shadowing() as shadows:
                made = _made_again(call, arrays)
            parts = [shadows.read(each) if torch.is_tensor(each) else None for each in made]
    except NoRule as missing:
        is_random = "same result each time" in str(missing)
        raise NotJudged("it is random" if is_random else f"there is no error rule for {missing}") from None
    except Undecided:
        raise NotJudged("rounding decides what it does") from None
    except Exception as error:  # Such as an op that only this device has.
        raise NotJudged(f"it cannot be followed on the host ({describe(error)[:120]})") from None
    return [
        (place, packed.array(), Expectation(expected_of(part), packed.dtype, how))
        for place, (packed, part) in enumerate(zip(call.results, parts, strict=False))
        if packed and part and packed.data and part.value.size
    ]


@np.errstate(all="ignore")
def judge_call(call: OpCall, behaviour: Behaviour) -> Judged:
    if call.obstacle:
        raise NotJudged(call.obstacle)
    arrays, worst = [packed.array() for packed in call.arrays], 0.0
    found = expectations(call, arrays, arithmetic_of(call, behaviour))
    for place, result, expectation in found:
        expected = expectation.expected
        if (result.shape, name_of(result.dtype)) != (expected.value.shape, expected.dtypes[0]):
            if place:  # What a kernel saves for the backward pass is its own affair.
                continue
            wanted = f"{expected.dtypes[0]}{list(expected.value.shape)}"
            text = f"The result is {result.dtype}{list(result.shape)}, not {wanted}."
            return Judged(np.inf, Finding(Fault.MALFORMED, text))
        ratios = expectation.ratios(result)
        worst = max(worst, float(ratios.max()))
        if worst > 1:
            _require_sound_rule(call, arrays, place, expectation)
            finding = at_worst(Fault.VALUE, ratios, result, expected.value, expectation.bound)
            return Judged(worst, replace(finding, result=place), float((ratios > 1).mean()))
    if found and all(each.lets_zeros_through() and not _is_zero(each) for _, _, each in found[:1]):
        raise NotJudged("its bound is as large as its result")
    if not found and any(packed is None or packed.data for packed in call.results or [None]):
        raise NotJudged("it returns no tensor")
    errors = [relative_error(result, each.expected.value) for _, result, each in found[:1]]
    return Judged(worst, relative_error=max(errors, default=0.0))


def _is_zero(expectation: Expectation) -> bool:
    """Zeros are the right answer, and so no sign of a blunt bound."""
    return not (expectation.expected.value.any() or np.any(expectation.expected.unjudged))


def _require_sound_rule(call: OpCall, arrays: Sequence[Array], place: int, expectation: Expectation) -> None:
    """Nobody is accused unless a plain run in float64 agrees with the rule."""
    try:
        plain = to_array(_made_again(call, [wide(each) if is_real(each) else each for each in arrays])[place])
    except RuntimeError as error:
        raise NotJudged(f"it looks wrong, but cannot be run in float64 ({describe(error)[:120]})") from None
    if not expectation.ratios(expectation.format.store(plain) if is_real(plain) else plain).max() <= 1:
        raise NotJudged("kcert's rule for it disagrees with a run in float64")
