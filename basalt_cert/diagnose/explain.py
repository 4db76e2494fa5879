"""Puts a failure into words: its confirmed cause or the contract's signature, and the witness."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from basalt_cert.contract.model import Contract
from basalt_cert.diagnose import measures
from basalt_cert.diagnose.causes import confirmed_cause
from basalt_cert.diagnose.shape import shape_of
from basalt_cert.diagnose.suspects import Cause
from basalt_cert.errors import DeviceError
from basalt_cert.judge.cases import CaseResult
from basalt_cert.judge.findings import Fault, Finding, Miss
from basalt_cert.judge.results import Value, Witness
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FORMATS, VAST, Array, bits_of, is_real, name_of, wide
from basalt_cert.privacy import scrub
from basalt_cert.trials.cases import is_large
from basalt_cert.worker.remote import RemoteStack

_WHEN_NO_SIGNATURE_FITS = {
    Fault.VALUE: "A result lies outside the derived bound.",
    Fault.BITS: "Two results that must have the same bits differ.",
}
_MOST_VALUES = 8  # of one input, in a witness


class _Facts(dict[str, Any]):
    """A signature's variables. Those that take more calls are measured only if one asks."""

    def __init__(self, known: dict[str, Any], measured: dict[str, Callable[[], float]]) -> None:
        super().__init__(known)
        self._measured = measured

    def __missing__(self, name: str) -> float:
        try:
            self[name] = self._measured[name]()
        except DeviceError:
            self[name] = np.nan
        return float(self[name])


class _AsText:
    def __init__(self, facts: _Facts) -> None:
        self._facts = facts

    def __getitem__(self, name: str) -> str:
        value = self._facts[name]
        return value if isinstance(value, str) else number(value)


@np.errstate(all="ignore")
def diagnose(contract: Contract, failure: CaseResult, stack: RemoteStack) -> Cause:
    """Its key is empty unless an experiment has confirmed it. A user's own contract has the first word."""
    cause, finding = None, failure.finding
    if failure.case.is_empty:
        return Cause("empty", "The result is wrong where an operand is empty.")
    with suppress(DeviceError):
        cause = confirmed_cause(failure, stack)
        if not cause and contract.is_shipped and (miss := _on_ordinary_values(failure, stack)):
            return Cause("", f"Even on ordinary values, t{shape_of(miss).size[1:]}")
    said = _signature(contract, failure, stack) if not (cause and contract.is_shipped) else ""
    if cause:
        return Cause(cause.key, said or cause.says)
    is_finite = finding.miss and np.isfinite(finding.miss.relative_error)
    size = shape_of(finding.miss).size if finding.miss and is_finite and contract.is_shipped else ""
    return Cause("", f"{said} {size}".strip() or _WHEN_NO_SIGNATURE_FITS[finding.fault])


def _on_ordinary_values(failure: CaseResult, stack: RemoteStack) -> Miss | None:
    """Then the probe has nothing to do with it, and a signature that speaks of the probe would mislead."""
    case = failure.case
    if failure.finding.fault != Fault.VALUE or case.layout == "huge":
        return None
    if case.filler.ordinary:
        return failure.finding.miss
    finding = None if is_large(case) else measures.called(measures.ordinary(case), stack).finding()
    return finding.miss if finding else None


def _signature(contract: Contract, failure: CaseResult, stack: RemoteStack) -> str:
    case, finding = failure.case, failure.finding
    how = Arithmetic(case.input_format, stack.behaviour_in(case))
    seen = "" if finding.observed is None else name_of(finding.observed.dtype)
    result_format = FORMATS.get(seen, case.input_format)
    known = {
        "op": case.op.name,
        "dtype": case.dtype,
        "probe": case.probe,
        "layout": case.layout,
        "fault": str(finding.fault),
        "observed": np.nan if finding.observed is None else float(finding.observed),
        "expected": finding.expected,
        "bound": finding.bound,
        "tiny": max(result_format.tiny, case.input_format.tiny),
        "declared_bits": how.accumulator.bits,
        "declared_input_bits": how.operands.bits,
    }
    measured: dict[str, Callable[[], float]] = {
        "accumulator_bits": lambda: measures.accumulator_bits(case, stack),
        "input_bits": lambda: measures.input_bits(case, stack),
    }
    facts = _Facts(known, measured)
    # Signatures read values. The other faults say all that there is to say themselves.
    if finding.fault in (Fault.VALUE, Fault.BITS, Fault.POLICY):
        for signature in contract.terms.signature:
            if signature.condition.evaluate(facts):
                return signature.says.format_map(_AsText(facts))
    return ""


def number(value: float) -> str:
    if abs(value) == VAST:
        return number(value * np.inf)
    return f"{value:.9g}".replace("nan", "NaN").replace("inf", "Inf")


def _value(value: float, stored: Array | None = None) -> Value:
    bits = "" if stored is None else f"0x{int(bits_of(stored)):0{2 * stored.itemsize}x}"
    mantissa, p, exponent = value.hex().partition("p")
    return Value(number(value), f"{mantissa.rstrip('0').rstrip('.')}{p}{exponent}", bits)


def _result_name(failure: CaseResult) -> str:
    finding = failure.finding
    return failure.case.op.result_name(
        finding.result, len(finding.call.outcome.results) if finding.call else 1
    )


def detail(failure: CaseResult) -> str:
    return _sentence(failure.finding, _result_name(failure))


def _sentence(finding: Finding, name: str) -> str:
    if finding.observed is None:
        sentence = scrub(finding.text).rstrip(".")
    else:
        observed, expected = number(float(finding.observed)), number(finding.expected)
        wanted = f"exactly {expected}" if finding.bound == 0 else f"{expected} +/- {finding.bound:.2g}"
        if observed == expected and float(finding.observed) != finding.expected and finding.bound:
            observed, wanted = repr(float(finding.observed)), f"{finding.expected!r} +/- {finding.bound:.2g}"
        elif observed == expected:
            wanted = "the input's own bits"
        elif not abs(finding.expected) < VAST:
            wanted = expected
        sentence = f"{name}{list(finding.cell) or ''} is {observed}, expected {wanted}"
    return f"{sentence}, {finding.when}." if finding.when else f"{sentence}."


def _inputs_at(failure: CaseResult) -> str:
    """Small inputs whole. Of the others, where a NaN or an Inf was put, or the value at the failing cell."""
    finding, parts = failure.finding, []
    if not finding.call:
        return ""
    shapes = [result.shape for result in finding.call.outcome.results]
    for operand, arg in zip(failure.case.op.operands, finding.call.attempt.args, strict=True):
        if not isinstance(arg, np.ndarray) and failure.case.op.example:
            parts += [f"args(numpy.random.default_rng({arg}))"] if failure.case.op.example.varies else []
        elif not isinstance(arg, np.ndarray):
            parts.append(f"{operand.name} = {arg!r}")
        elif arg.size <= _MOST_VALUES:
            parts.append(f"{operand.name} = [{', '.join(number(float(value)) for value in arg.flat)}]")
        elif is_real(arg) and len(specials := np.argwhere(~np.isfinite(wide(arg)))):
            more = f", and {len(specials) - 1:,} more" if len(specials) > 1 else ""
            parts.append(
                f"{operand.name}{specials[0].tolist()} = {number(float(arg[tuple(specials[0])]))}{more}"
            )
        elif finding.observed is not None and arg.shape == shapes[finding.result]:
            parts.append(f"{operand.name}{list(finding.cell)} = {number(float(arg[finding.cell]))}")
    return "; ".join(parts)


def _witness_of(case: str, finding: Finding, result_name: str) -> Witness:
    observed = finding.observed
    return Witness(
        case=case,
        fault=str(finding.fault),
        detail=_sentence(finding, result_name),
        cell=finding.cell,
        observed=None if observed is None else _value(float(observed), observed),
        expected=None if observed is None else _value(finding.expected),
        bound="" if observed is None else number(finding.bound),
        shape=shape_of(finding.miss) if finding.miss else None,
    )


def witness(failure: CaseResult, boundary: str = "", shrunk_from: str = "", after_case: str = "") -> Witness:
    return replace(
        _witness_of(failure.case.id, failure.finding, _result_name(failure)),
        calls_before=failure.calls_before,
        boundary=boundary,
        shrunk_from=shrunk_from,
        after_case=after_case,
        inputs=scrub(_inputs_at(failure)),
    )
