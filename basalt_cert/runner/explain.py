"""Puts a failure into words: the contract's signature, and the witness."""

from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_cert.certificate.model import Value, Witness
from basalt_cert.contract.model import Contract
from basalt_cert.errors import DeviceError
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, bits_of
from basalt_cert.runner import measures
from basalt_cert.runner.privacy import scrub
from basalt_cert.runner.remote import RemoteStack
from basalt_cert.runner.trial import CaseResult

_WHEN_NO_SIGNATURE_FITS = {
    "value": "A result lies outside the derived bound.",
    "bits": "Two results that must have the same bits differ.",
    "malformed": "The result is not a finished array of the right shape and dtype on its device.",
    "policy": "The declared policy is not the one followed.",
    "inconsistent": "Of several legal answers, it gives one here and another there.",
    "inputs": "The kernel overwrites its input.",
    "guard_bands": "The kernel writes outside its buffers.",
    "earlier_result": "The kernel reuses its result's memory, or is still writing it when it returns.",
}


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


def diagnose(contract: Contract, failure: CaseResult, stack: RemoteStack) -> str:
    case, finding = failure.case, failure.finding
    how = Arithmetic(case.input_format, stack.behaviour(case.op.name, case.dtype))
    known = {
        "op": case.op.name,
        "dtype": case.dtype,
        "probe": case.probe,
        "layout": case.layout,
        "fault": finding.fault,
        "observed": np.nan if finding.observed is None else float(finding.observed),
        "expected": finding.expected,
        "bound": finding.bound,
        "tiny": max(case.result_format.tiny, case.input_format.tiny),
        "declared_bits": how.accumulator.bits,
        "declared_input_bits": how.operands.bits,
    }
    measured: dict[str, Callable[[], float]] = {
        "accumulator_bits": lambda: measures.accumulator_bits(case, stack),
        "input_bits": lambda: measures.input_bits(case, stack),
    }
    facts = _Facts(known, measured)
    # Signatures read values. The other faults say all that there is to say themselves.
    if finding.fault in ("value", "bits", "policy"):
        for signature in contract.terms.signature:
            if signature.condition.evaluate(facts):
                return signature.says.format_map(_AsText(facts))
    return _WHEN_NO_SIGNATURE_FITS[finding.fault]


def number(value: float) -> str:
    return f"{value:.9g}".replace("nan", "NaN").replace("inf", "Inf")


def _value(value: float, stored: Array | None = None) -> Value:
    bits = "" if stored is None else f"0x{int(bits_of(stored)):0{2 * stored.itemsize}x}"
    mantissa, p, exponent = value.hex().partition("p")
    return Value(number(value), f"{mantissa.rstrip('0').rstrip('.')}{p}{exponent}", bits)


def detail(failure: CaseResult) -> str:
    case, finding = failure.case, failure.finding
    if finding.observed is None:
        sentence = scrub(finding.text).rstrip(".")
    else:
        observed, expected = number(float(finding.observed)), number(finding.expected)
        wanted = f"exactly {expected}" if finding.bound == 0 else f"{expected} +/- {finding.bound:.2g}"
        if observed == expected:
            wanted = "the input's own bits"
        elif not np.isfinite(finding.expected):
            wanted = expected
        sentence = f"{case.op.cell_name(case.sizes, finding.cell)} is {observed}, expected {wanted}"
    return f"{sentence}, {finding.when}." if finding.when else f"{sentence}."


def witness(failure: CaseResult, **more: str) -> Witness:
    finding = failure.finding
    observed = finding.observed
    return Witness(
        case=failure.case.id,
        fault=finding.fault,
        detail=detail(failure),
        cell=finding.cell,
        observed=None if observed is None else _value(float(observed), observed),
        expected=None if observed is None else _value(finding.expected),
        bound="" if observed is None else number(finding.bound),
        calls_before=failure.calls_before,
        **more,
    )
