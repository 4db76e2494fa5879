"""Holds one result against the reference and the contract's bound."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from basalt_cert.contract.case import Case
from basalt_cert.contract.expression import Expression, parse
from basalt_cert.contract.model import BOUND_VARIABLES, Contract
from basalt_cert.numerics.bounded.value import NoRule
from basalt_cert.numerics.declarations import Arithmetic, Behaviour
from basalt_cert.numerics.formats import FLOAT32, FORMATS, Array, Format, bits_of, finite, wide
from basalt_cert.ops.expected import Expected, Results, expect
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.users import blaming

USUAL_BOUND = parse("roundoff + rounding + underflow", BOUND_VARIABLES)


class NoExpectation(Exception):
    """A user's reference raised on these inputs, or branched on a value that rounding decides."""


@dataclass(frozen=True)
class Standard:
    """What the results of one op are held to."""

    op: Op
    how: Arithmetic
    bound: Expression = USUAL_BOUND

    def expect(self, args: Args) -> Results:
        try:
            return expect(self.op, self.how, args)
        except NoRule:
            with blaming(self.op.name, self.op.reference):
                raise
        except Exception as error:
            if self.op.is_users:
                raise NoExpectation from error
            raise

    def of(self, expected: Expected, dtype: str = "") -> "Expectation":
        return Expectation(expected, dtype or expected.dtypes[0], self.how, self.bound)


def standard_of(contract: Contract, case: Case, behaviour: Behaviour) -> Standard:
    how = Arithmetic(case.input_format, behaviour)
    if contract.may_sum_in_dtype(case.op) and how.inputs.bits < how.accumulator.bits:
        how = Arithmetic(how.inputs, replace(behaviour, accumulator=how.inputs.name))
    return Standard(case.op, how, contract.bound)


@dataclass(frozen=True)
class Expectation:
    expected: Expected
    dtype: str
    how: Arithmetic
    formula: Expression = USUAL_BOUND

    @cached_property
    def format(self) -> Format:
        return FLOAT32 if self.dtype == "float64" else FORMATS.get(self.dtype, FLOAT32)

    @cached_property
    def bound(self) -> Array:
        expected, format, value = self.expected, self.format, finite(self.expected.value)
        if self.dtype not in FORMATS:
            return expected.roundoff
        size, roundoff = np.abs(value), expected.roundoff
        if (declared := FORMATS[self.how.behaviour.result_precision]).bits < format.bits:
            roundoff = roundoff + np.where(size + roundoff > 0, declared.ulp(size + roundoff), 0.0)
        rounding = format.ulp(size + roundoff)
        if not roundoff.all():
            # With no roundoff and a representable result, there is nothing to round: the bits must be right.
            rounding = np.where((roundoff == 0) & (format.round(value) == value), 0.0, rounding)
        low = size - roundoff < format.tiny
        variables: dict[str, Any] = {
            "reference": value,
            "roundoff": roundoff,
            "rounding": rounding,
            "underflow": np.where(low & (size > 0), format.tiny, 0.0) if low.any() else 0.0,
            "magnitude": expected.magnitude,
            "K": expected.terms,
            "dtype": format,
            "accumulator": self.how.accumulator,
        }
        # A bound that is negative or NaN allows nothing, so that Good fails and the contract is uncalibrated.
        return np.asarray(np.fmax(self.formula.evaluate(variables), np.zeros(value.shape)))

    def ratios(self, result: Array) -> Array:
        """Residual over bound by cell. Above 1 is a violation, and so is what cannot be compared."""
        expected, observed = self.expected, wide(result)
        residual = np.asarray(np.abs(observed - expected.value))
        largest = residual.max(initial=0)
        if expected.bits is None and largest == 0:
            return residual
        if not np.isfinite(largest):
            residual = self._special_residuals(observed, residual)
        if self.how.flushes:
            may_vanish = np.abs(expected.value) - self.bound < self.format.tiny
            residual = np.where((observed == 0) & may_vanish, 0, residual)
        ratios = np.where(residual == 0, 0.0, residual / self.bound)
        if expected.bits is not None:
            alike = (observed == expected.value) | (np.isnan(observed) & np.isnan(expected.value))
            ratios = np.where(alike & (bits_of(result) != bits_of(expected.bits)), np.inf, ratios)
        if not np.isfinite(largest):
            ratios = np.where(np.isnan(ratios), np.inf, ratios)
        return ratios if expected.unjudged is False else np.where(expected.unjudged, 0.0, ratios)

    def _special_residuals(self, observed: Array, residual: Array) -> Array:
        value = self.expected.value
        # A result may overflow if the bound reaches past the largest number.
        overflowed = np.isinf(observed) & np.isfinite(value) & (np.sign(observed) == np.sign(value))
        residual = np.where(overflowed, np.maximum(self.format.overflow - np.abs(value), 0), residual)
        agreed = (observed == value) | (np.isnan(observed) & (np.isnan(value) | self.expected.nan_ok))
        if self.how.behaviour.nan == "mask":
            agreed |= np.isnan(value)
        return np.where(agreed, 0.0, residual)

    def lets_zeros_through(self) -> bool:
        expected = self.expected
        if expected.question and None in expected.question.answers.values():
            return False
        return bool(((np.abs(expected.value) <= self.bound) | expected.unjudged).all())
