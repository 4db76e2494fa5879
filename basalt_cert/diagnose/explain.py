"""Puts a failure into words: its confirmed cause or the contract's signature, and the witness."""

import dataclasses
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from msgspec.structs import replace

from basalt_cert.contract.model import Contract
from basalt_cert.diagnose import measures
from basalt_cert.diagnose.causes import confirmed_cause
from basalt_cert.diagnose.suspects import Cause
from basalt_cert.errors import DeviceError
from basalt_cert.judge.cases import CaseResult
from basalt_cert.judge.claims import Fault, Finding
from basalt_cert.judge.results import Value, Witness
from basalt_cert.judge.sampling import SAMPLED_FROM
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FORMATS, Array, bits_of, name_of
from basalt_cert.privacy import scrub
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
    cause = None
    with suppress(DeviceError):
        cause = confirmed_cause(failure, stack)
        if not cause and contract.is_shipped and _is_wrong_on_ordinary_values(failure, stack):
            return Cause("", "The result is wrong at this shape, even on ordinary values.")
    said = _signature(contract, failure, stack) if not (cause and contract.is_shipped) else ""
    if cause:
        return Cause(cause.key, said or cause.says)
    return Cause("", said or _WHEN_NO_SIGNATURE_FITS[failure.finding.fault])


def _is_wrong_on_ordinary_values(failure: CaseResult, stack: RemoteStack) -> bool:
    """Then the probe has nothing to do with it, and a signature that speaks of the probe would mislead."""
    case = failure.case
    if (
        failure.finding.fault != Fault.VALUE
        or case.layout == "huge"
        or case.op.elements(case.sizes) >= SAMPLED_FROM
    ):
        return False
    return not measures.holds(
        dataclasses.replace(case, probe="normal", option=""), stack, stack.behaviour_in(case)
    )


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
    return f"{value:.9g}".replace("nan", "NaN").replace("inf", "Inf")


def _value(value: float, stored: Array | None = None) -> Value:
    bits = "" if stored is None else f"0x{int(bits_of(stored)):0{2 * stored.itemsize}x}"
    mantissa, p, exponent = value.hex().partition("p")
    return Value(number(value), f"{mantissa.rstrip('0').rstrip('.')}{p}{exponent}", bits)


def _result_name(failure: CaseResult) -> str:
    finding = failure.finding
    return failure.case.op.result_name(
        finding.result, len(finding.made.outcome.results) if finding.made else 1
    )


def detail(failure: CaseResult) -> str:
    return _sentence(failure.finding, _result_name(failure))


def _sentence(finding: Finding, name: str) -> str:
    if finding.observed is None:
        sentence = scrub(finding.text).rstrip(".")
    else:
        observed, expected = number(float(finding.observed)), number(finding.expected)
        wanted = f"exactly {expected}" if finding.bound == 0 else f"{expected} +/- {finding.bound:.2g}"
        if observed == expected:
            wanted = "the input's own bits"
        elif not np.isfinite(finding.expected):
            wanted = expected
        sentence = f"{name}{list(finding.cell) or ''} is {observed}, expected {wanted}"
    return f"{sentence}, {finding.when}." if finding.when else f"{sentence}."


def _inputs_at(failure: CaseResult) -> str:
    """Small inputs whole, and of the others the value at the failing cell, where they have its shape."""
    finding, parts = failure.finding, []
    if not finding.made:
        return ""
    shapes = [result.shape for result in finding.made.outcome.results]
    for operand, arg in zip(failure.case.op.operands, finding.made.attempt.args, strict=True):
        if not isinstance(arg, np.ndarray):
            parts.append(f"{operand.name} = {arg!r}")
        elif arg.size <= _MOST_VALUES:
            parts.append(f"{operand.name} = [{', '.join(number(float(value)) for value in arg.flat)}]")
        elif finding.observed is not None and arg.shape == shapes[finding.result]:
            parts.append(f"{operand.name}{list(finding.cell)} = {number(float(arg[finding.cell]))}")
    return "; ".join(parts)


def witness_of(case: str, finding: Finding, result_name: str) -> Witness:
    observed = finding.observed
    return Witness(
        case=case,
        fault=str(finding.fault),
        detail=_sentence(finding, result_name),
        cell=finding.cell,
        observed=None if observed is None else _value(float(observed), observed),
        expected=None if observed is None else _value(finding.expected),
        bound="" if observed is None else number(finding.bound),
    )


def witness(failure: CaseResult, boundary: str = "", shrunk_from: str = "", after_case: str = "") -> Witness:
    return replace(
        witness_of(failure.case.id, failure.finding, _result_name(failure)),
        calls_before=failure.calls_before,
        boundary=boundary,
        shrunk_from=shrunk_from,
        after_case=after_case,
        inputs=scrub(_inputs_at(failure)),
    )
