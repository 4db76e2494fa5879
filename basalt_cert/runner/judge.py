"""Holds one result against the oracle and the contract's bound."""

from dataclasses import dataclass, replace

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.model import Contract
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import Array, Format, bits_of, wide
from basalt_cert.numerics.ops import Args
from basalt_cert.numerics.oracles.reference import Reference, finite


@dataclass(frozen=True)
class Expectation:
    reference: Reference
    bound: Array
    format: Format
    behaviour: Behaviour

    def ratios(self, result: Array) -> Array:
        """Residual over bound by cell. Above 1 is a violation, and so is what cannot be compared."""
        reference, observed = self.reference, wide(result)
        expected = reference.value
        residual = np.abs(observed - expected)
        if reference.bits is None and not residual.any():
            return np.asarray(residual)
        if not np.isfinite(residual).all():
            residual = self._special_residuals(observed, residual)
        if self.behaviour.subnormals == "flush":
            residual = np.where(
                (observed == 0) & (np.abs(expected) - self.bound < self.format.tiny), 0, residual
            )
        ratios = np.where(residual == 0, 0.0, residual / self.bound)
        if reference.bits is not None:
            alike = (observed == expected) | (np.isnan(observed) & np.isnan(expected))
            ratios = np.where(alike & (bits_of(result) != bits_of(reference.bits)), np.inf, ratios)
        return np.where(reference.unjudged, 0.0, np.where(np.isnan(ratios), np.inf, ratios))

    def _special_residuals(self, observed: Array, residual: Array) -> Array:
        expected = self.reference.value
        # A result may overflow if the bound reaches past the largest number.
        overflowed = np.isinf(observed) & np.isfinite(expected) & (np.sign(observed) == np.sign(expected))
        residual = np.where(overflowed, np.maximum(self.format.overflow - np.abs(expected), 0), residual)
        agreed = (observed == expected) | (np.isnan(observed) & (np.isnan(expected) | self.reference.nan_ok))
        if self.behaviour.nan == "mask":
            agreed |= np.isnan(expected)
        return np.where(agreed, 0.0, residual)

    def lets_zeros_through(self) -> bool:
        reference = self.reference
        if reference.question and None in reference.question.answers.values():
            return False
        return not (~(np.abs(reference.value) <= self.bound) & ~np.asarray(reference.unjudged)).any()


def arithmetic(contract: Contract, case: Case, behaviour: Behaviour) -> Arithmetic:
    how = Arithmetic(case.input_format, behaviour)
    if case.op.name in contract.terms.tolerance.may_sum_in_dtype and how.inputs.bits < how.accumulator.bits:
        return Arithmetic(how.inputs, replace(behaviour, accumulator=how.inputs.name))
    return how


def expect(contract: Contract, case: Case, args: Args, behaviour: Behaviour) -> Expectation:
    reference = case.op.oracle(arithmetic(contract, case, behaviour), *args)
    return bounded(contract, case, reference, behaviour)


def bounded(contract: Contract, case: Case, reference: Reference, behaviour: Behaviour) -> Expectation:
    format, value = case.result_format, finite(reference.value)
    size = np.abs(value)
    # With no roundoff and a representable result, there is nothing to round: the bits must be right.
    exact = reference.roundoff == 0
    if exact.any():
        exact &= format.round(value) == value
    variables = {
        "reference": value,
        "roundoff": reference.roundoff,
        "rounding": np.where(exact, 0.0, format.ulp(size + reference.roundoff)),
        "underflow": np.where((size - reference.roundoff < format.tiny) & (size > 0), format.tiny, 0.0),
        "magnitude": finite(reference.magnitude),
        "K": reference.terms,
        "dtype": format,
        "accumulator": arithmetic(contract, case, behaviour).accumulator,
    }
    bound = np.asarray(contract.bound.evaluate(variables), np.float64)
    # A bound that is negative or NaN allows nothing, so that Good fails and the contract is uncalibrated.
    return Expectation(reference, np.fmax(bound, np.zeros(value.shape)), format, behaviour)
