"""What results are held to: worst-case limits cell by cell, and the spread of honest rounding."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from basalt_cert.contract.expression import Expression, parse
from basalt_cert.contract.model import BOUND_VARIABLES, USUAL_BOUND
from basalt_cert.errors import describe
from basalt_cert.numerics.bounded.value import IsRandom, NoRule, Undecided
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    FORMATS,
    Array,
    Format,
    bits_of,
    finite,
    is_real,
    wide,
)
from basalt_cert.numerics.spread.limits import ENOUGH_REPLAYS, Spread, spread_of
from basalt_cert.numerics.spread.rounding import Inputs
from basalt_cert.ops.expected import Expected, Results, expect, expect_by_replays
from basalt_cert.ops.masks import with_causal_leaks
from basalt_cert.ops.model import Args, Op
from basalt_cert.ops.references import Replays, replays

_USUAL_BOUND = parse(USUAL_BOUND, BOUND_VARIABLES)
_SECOND_LOOK_REPLAYS, _FEW_REPLAYS, _HOSTILE_REPLAYS = 24, 4, 2
_MANY_CELLS = 1 << 16  # Their rows say more of a cell's spread than more replays would.


class NoExpectation(Exception):
    """The reference raised on these inputs, or has no one right result for them. The message says why."""


@dataclass(frozen=True)
class Limits:
    """The worst case of one result. See `Expected` for the fields that they share."""

    value: Array
    bound: Array
    dtype: str
    dtypes: tuple[str, ...]
    nan_ok: Array | bool = False
    unjudged: Array | bool = False
    bits: Array | None = None
    nearest: Callable[[Sequence[Array]], Array] | None = None
    is_exact: bool = False  # nothing rounds before the result does
    flushes: bool = False
    masks_nan: bool = False
    # Where the field has several legal answers: the topic, and the limits of each. None stands for raising.
    topic: str = ""
    answers: dict[str, "Limits | None"] = field(default_factory=dict)
    is_only_recorded: bool = False

    @property
    def format(self) -> Format:
        return FORMATS.get(self.dtype, FLOAT32)

    def given(self, results: Sequence[Array]) -> "Limits":
        return replace(self, value=self.nearest(results)) if self.nearest else self

    def ratios(self, result: Array) -> Array:
        """Residual over bound by cell. Above 1 is a violation, and so is what cannot be compared."""
        observed = wide(result)
        residual = np.asarray(np.abs(observed - self.value))
        largest = residual.max(initial=0)
        if self.bits is None and largest == 0:
            return residual
        if not np.isfinite(largest):
            residual = self._special_residuals(observed, residual)
        if self.flushes:
            may_vanish = np.abs(self.value) - self.bound < self.format.tiny
            residual = np.where((observed == 0) & may_vanish, 0, residual)
        ratios = np.divide(residual, self.bound, out=np.zeros(residual.shape), where=residual != 0)
        if self.bits is not None:
            alike = (observed == self.value) | (np.isnan(observed) & np.isnan(self.value))
            ratios = np.where(alike & (bits_of(result) != bits_of(self.bits)), np.inf, ratios)
        if not np.isfinite(largest):
            ratios = np.where(np.isnan(ratios), np.inf, ratios)
        return ratios if self.unjudged is False else np.where(self.unjudged, 0.0, ratios)

    def _special_residuals(self, observed: Array, residual: Array) -> Array:
        value = self.value
        # A result may overflow if the bound reaches past the largest number.
        overflowed = np.isinf(observed) & np.isfinite(value) & (np.sign(observed) == np.sign(value))
        residual = np.where(overflowed, np.maximum(self.format.overflow - np.abs(value), 0), residual)
        agreed = (observed == value) | (np.isnan(observed) & (np.isnan(value) | self.nan_ok))
        if self.masks_nan:
            agreed |= np.isnan(value)
        return np.where(agreed, 0.0, residual)

    def lets_zeros_through(self) -> bool:
        if None in self.answers.values():
            return False
        return bool(((np.abs(self.value) <= self.bound) | self.unjudged).all())

    @property
    def can_spread(self) -> bool:
        """Whether rounding at random says anything of it that the worst case does not."""
        is_choice = self.nearest or self.answers or self.bits is not None
        return (
            self.dtype in FORMATS and self.format.bits >= BFLOAT16.bits and not (is_choice or self.is_exact)
        )


@dataclass
class Expectation:
    """What is expected of the results for one set of arguments."""

    limits: tuple[Limits, ...]  # none for a call so large that only a sample of it is worked out
    spreads: tuple[Spread | None, ...] | None = None  # worked out once they are needed
    unruled: str = ""  # a primitive whose accuracy had to be assumed

    def lets_zeros_through(self) -> bool:
        spreads = [each for each in self.spreads or () if each]
        return all(each.lets_zeros_through() for each in self.limits) and not any(
            each.excess(np.zeros(each.value.shape)).ratio > 1 for each in spreads
        )


@dataclass(frozen=True)
class Standard:
    """Works out what is expected of one op. It never sees a result before it has."""

    op: Op
    how: Arithmetic
    bound: Expression = _USUAL_BOUND
    inputs: Inputs = Inputs.HOSTILE  # The spread serves all others.
    is_second_look: bool = False  # before anyone is accused: more replays, and a search for causal masks
    by_freivalds: bool = False  # It screens a large product, in place of a run in float64.

    def expectation(self, args: Args, dtypes: Sequence[str] = ()) -> Expectation:
        """For results of those dtypes, or else of their usual ones. Raises `NoExpectation`."""
        results, found, unruled = self._expected(args)
        if self.is_second_look:
            results = with_causal_leaks(self.op, args, results)
        limits = tuple(map(self.limits_of, results, dtypes or [each.dtypes[0] for each in results]))
        expectation = Expectation(limits, None, unruled)
        if self.inputs is not Inputs.HOSTILE and (found or expectation.lets_zeros_through()):
            expectation.spreads = self.spreads(args, limits, found)
        return expectation

    def expect(self, args: Args) -> Results:
        return self._expected(args)[0]

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """A user's reference may raise on some inputs. One of ours may not."""
        try:
            yield
        except Exception as error:
            if self.op.is_users and not isinstance(error, NoExpectation):
                raise NoExpectation(_reason(error)) from error
            raise

    def _expected(self, args: Args) -> tuple[Results, Replays | None, str]:
        op, unruled = self.op, self.op.unruled
        with self.blaming():
            try:
                if not op.by_replays:
                    return expect(op, self.how, args), None, ""
            except IsRandom:
                raise
            except NoRule as missing:
                unruled = str(missing)
            except IndexError:  # A rule lacks this form of its op. A reference's own error will come again.
                if not op.is_users:
                    raise
            except Undecided:  # Replays follow a near tie both ways.
                if self.inputs is Inputs.HOSTILE:
                    raise
            found = self._replays(args)
            return expect_by_replays(op, self.how, args, found), found, unruled

    def _replays(self, args: Args) -> Replays:
        is_large = max(map(np.size, args), default=0) > _MANY_CELLS or self.op.is_heavy
        if self.is_second_look:
            count = _SECOND_LOOK_REPLAYS
        elif self.inputs is Inputs.HOSTILE:
            count = _HOSTILE_REPLAYS
        else:
            count = _FEW_REPLAYS if is_large else ENOUGH_REPLAYS
        return replays(self.op, self.how, args, count, self.inputs)

    def spreads(
        self, args: Args, limits: Sequence[Limits], found: Replays | None = None
    ) -> tuple[Spread | None, ...]:
        """None for a result that has no spread, and for all if the reference cannot be replayed."""
        if not found and any(each.can_spread for each in limits):
            with suppress(NoExpectation), self.blaming():
                found = self._replays(args)
        if not found:
            return (None,) * len(limits)
        return tuple(
            self._spread(each, wide(truth), rounded)
            if each.can_spread and truth.shape == each.value.shape
            else None
            for each, truth, rounded in zip(limits, found.truth, found.rounded, strict=True)
        )

    def is_plainly_right(self, limits: Limits, observed: Array) -> bool:
        """Whether it lies within the least spread that any reference has, so that no replay is needed."""
        errors = np.abs(observed - limits.value)
        if (errors <= 2 * limits.format.u * np.abs(limits.value)).all():
            return True
        return self._spread(limits, limits.value, []).excess(observed).ratio <= 1

    def is_sharp(self, expected: Expectation, args: Args) -> bool:
        """Zeros would fail it; or, on a program's own inputs, they are the right answer."""
        if not expected.lets_zeros_through():
            return True
        return self.inputs is Inputs.REAL and all(
            self.rounds_little(each, args) for each in expected.limits[:1]
        )

    def rounds_little(self, limits: Limits, args: Args) -> bool:
        """Whether the bound is small beside the inputs, as it is for a result that cancels or vanishes."""
        largest = max((np.abs(finite(wide(arg))).max(initial=0) for arg in args if is_real(arg)), default=0)
        return not np.all(limits.unjudged) and bool(limits.bound.max(initial=0) <= 0.1 * max(largest, 1))

    def _spread(self, limits: Limits, truth: Array, rounded: Sequence[Array]) -> Spread:
        result = min(limits.format, self.how.results, key=lambda each: each.bits)
        return spread_of(truth, rounded, self.how, result)

    def limits_of(self, expected: Expected, dtype: str) -> Limits:
        question = expected.question
        answers = question.answers if question else {}
        unjudged = expected.unjudged
        if dtype == FLOAT64.name and (beyond := np.abs(finite(expected.value)) > FLOAT64.largest).any():
            unjudged = unjudged | beyond  # It is tested within float32's range.
        return Limits(
            expected.value,
            self._bound(expected, dtype),
            dtype,
            expected.dtypes,
            expected.nan_ok,
            unjudged,
            expected.bits,
            expected.nearest,
            is_exact=not expected.roundoff.any() and expected.unjudged is False,
            flushes=self.how.flushes,
            masks_nan=self.how.behaviour.nan == "mask",
            topic=question.topic if question else "",
            answers={name: self.limits_of(each, dtype) if each else None for name, each in answers.items()},
            is_only_recorded=bool(question and not question.judged),
        )

    def _bound(self, expected: Expected, dtype: str) -> Array:
        if dtype not in FORMATS:
            return expected.roundoff
        format, value = FORMATS[dtype], finite(expected.value)
        size, roundoff, declared = np.abs(value), expected.roundoff, self.how.results
        if declared.bits < format.bits:
            roundoff = roundoff + np.where(size + roundoff > 0, declared.ulp(size + roundoff), 0.0)
        rounding = format.ulp(size + roundoff)
        if not roundoff.all():
            # With no roundoff and a representable result, there is nothing to round: the bits must be right.
            rounding = np.where((roundoff == 0) & (format.round(value) == value), 0.0, rounding)
        low = size - roundoff < format.tiny
        variables = {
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
        return np.asarray(np.fmax(self.bound.evaluate(variables), np.zeros(value.shape)))


def _reason(error: Exception) -> str:
    if isinstance(error, IsRandom):
        return "it is random"
    if isinstance(error, NoRule):
        return f"there is no error rule for {error}"
    if isinstance(error, Undecided):
        return "rounding decides what it does"
    return f"it cannot be followed on the host ({describe(error)[:120]})"
