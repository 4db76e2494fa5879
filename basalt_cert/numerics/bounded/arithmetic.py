"""Rules for adding, multiplying and dividing, cell by cell."""

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.value import (
    Bounded,
    computed,
    either,
    error_after_rounding,
    floor_of,
    is_exact,
    step_of,
    total,
    trace,
    working,
)
from basalt_cert.numerics.formats import FORMATS, Array, finite, storage


def division_error() -> float:
    """OpenCL's 2.5 ULP, which also covers a reciprocal and a product, and what is declared."""
    return 5 * working().u + trace().how.declared_error("reciprocal")


def wrapped(value: Array, dtype: str) -> Array:
    """Whole numbers, wrapped round as that dtype does."""
    return value if dtype in ("int64", "bool", *FORMATS) else value.astype(storage(dtype)).astype(np.int64)


def whole(name: str, function: Any, dtype: str, *operands: Bounded) -> Bounded:
    """Arithmetic on integers and booleans, which is exact unless an operand is in doubt."""
    value = wrapped(np.asarray(function(*(x.value for x in operands))), dtype)
    unsure = either(*(None if x.error is None else x.error > 0 for x in operands))
    error = None if unsure is None else np.where(unsure, 1.0 if dtype == "bool" else np.inf, 0.0)
    return computed(name, value, dtype, error, stored=True)


def _is_derived(x: Bounded) -> bool:
    """Whether it came from an earlier step, so that a kernel may group the two steps otherwise."""
    return not x.stored and (x.value.ndim > 0 or x.error is not None)


def _depends_on_formula(value: Array, a: Bounded, b: Bounded) -> Any:
    """An infinite error where Inf - Inf or 0 x Inf arises midway: another formula gives the limit."""
    if (a.is_finite and b.is_finite) or not (_is_derived(a) or _is_derived(b)):
        return None
    return np.where(np.isnan(value) & ~np.isnan(a.value) & ~np.isnan(b.value), np.inf, 0.0)


def negative(x: Bounded) -> Bounded:
    return replace(x, value=-x.value)


def add(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    if dtype not in FORMATS:
        exact = whole("add", np.add, dtype, a, b)
        return exact if dtype == "bool" else replace(exact, error=_broadcast(total(a.error, b.error), exact))
    value, how = a.value + b.value, trace().how
    magnitude, grain = a.extent + b.extent, min(a.divisor, b.divisor)
    regrouping = None
    if _is_derived(a) or _is_derived(b):
        regrouping = max(step_of(a), step_of(b)) * np.abs(finite(value))
        # A long sum may start from what is added to it, as it does from a bias.
        for long, other in ((a, b), (b, a)):
            if long.terms > 1:
                regrouping = regrouping + how.summing(long.terms) * other.size
        regrouping = np.where(
            is_exact(a, magnitude, grain) | (a.extent == 0) | (b.extent == 0), 0, regrouping
        )
    error = total(
        error_after_rounding(a), error_after_rounding(b), regrouping, _depends_on_formula(value, a, b)
    )
    terms = a.terms + b.terms if max(a.terms, b.terms) > 1 else 1
    nan_ok = either(a.nan_ok, b.nan_ok)
    return computed("add", value, dtype, error, nan_ok, magnitude=magnitude, terms=terms, grain=grain)


def _broadcast(error: Array | None, like: Bounded) -> Array | None:
    return None if error is None else np.broadcast_to(error, like.shape)


def subtract(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    return add(a, negative(b), dtype)


def _is_power_of_two(x: Bounded) -> bool:
    return x.value.size == 1 and x.error is None and x.size.item() == x.divisor


def _is_decay(x: Bounded) -> bool:
    """A constant near 1. A kernel may apply it as `a - (1 - x) * a`, as optimisers and averages do."""
    return not x.stored and x.value.ndim == 0 and 0.5 < x.value.item() <= 1


def _meets_infinity(a: Bounded, b: Bounded, error_b: Array | None) -> tuple[Any, Any]:
    """Where an Inf of `a` times `b` may have either sign, and where it may be NaN."""
    if a.is_finite:
        return None, None
    infinite = np.isinf(a.value)
    may_be_nan = infinite & (_is_derived(b) or _is_decay(b))
    if error_b is None:
        return None, may_be_nan
    either_sign = infinite & (error_b > 0) & (b.size <= error_b)
    return np.where(either_sign, np.inf, 0.0), may_be_nan


def _distributed(long: Bounded, factor: Bounded, grain: float) -> Array | None:
    """A factor of a sum may be folded into its terms. They then round, even if the sum was exact."""
    if long.terms == 1:
        return None
    magnitude = long.extent * factor.size
    error = (step_of(long) + trace().how.summing(long.terms)) * magnitude
    was_exact = True if long.error is None else long.error == 0
    stays_exact = (factor.size <= factor.divisor) & (factor.error is None)
    return np.where(was_exact & ~stays_exact & ~np.asarray(is_exact(long, magnitude, grain)), error, 0.0)


def multiply(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    if dtype not in FORMATS:
        return whole("multiply", np.multiply, dtype, a, b)
    value, rescales = (
        a.value * b.value.astype(np.float64, copy=False),
        _is_power_of_two(a) or _is_power_of_two(b),
    )
    error_a, error_b = (
        error_after_rounding(a, by_terms=not rescales),
        error_after_rounding(b, by_terms=not rescales),
    )
    magnitude, grain = a.extent * b.extent, a.divisor * b.divisor
    error = total(
        None if error_a is None else error_a * total(b.size, error_b),
        None if error_b is None else error_b * a.size,
    )
    if _is_derived(a) or _is_derived(b):
        # Grouped otherwise, this product is an intermediate too, and another one may underflow.
        regrouping = min(step_of(a), step_of(b)) * a.size * b.size * (not rescales)
        underflow = 4 * max(floor_of(a), floor_of(b)) * (magnitude > 0)
        exact = is_exact(a if _is_derived(a) else b, magnitude, grain)
        error = total(error, np.where(exact, 0.0, regrouping + underflow))
    if not rescales:
        error = total(error, _distributed(a, b, grain), _distributed(b, a, grain))
    (unknown_a, nan_a), (unknown_b, nan_b) = _meets_infinity(a, b, error_b), _meets_infinity(b, a, error_a)
    error = total(error, unknown_a, unknown_b, _depends_on_formula(value, a, b))
    nan_ok = either(a.nan_ok, b.nan_ok, nan_a, nan_b)
    terms = max(a.terms, b.terms)
    if terms > 1 and not rescales:  # Each term's rounding has been charged, so only the result's is left.
        magnitude, grain = np.maximum(a.size * b.size, magnitude * (grain > 0)), grain
    return computed("multiply", value, dtype, error, nan_ok, magnitude=magnitude, terms=terms, grain=grain)


def reciprocal(x: Bounded, dtype: str) -> Bounded:
    value, error = 1 / x.value.astype(np.float64), error_after_rounding(x)
    if error is None and _is_power_of_two(x):
        return computed("reciprocal", value, dtype, None, x.nan_ok, grain=abs(value.item()))
    size = np.where(np.isfinite(value), np.abs(value), 0.0)
    moved = None
    if error is not None:
        near_zero = (error >= np.abs(x.value)) & (error > 0)
        moved = np.where(near_zero, np.inf, np.where(error > 0, size * error / (np.abs(x.value) - error), 0))
    return computed("reciprocal", value, dtype, total(division_error() * size, moved), x.nan_ok)


def divide(a: Bounded, b: Bounded, dtype: str) -> Bounded:
    """As a product with the reciprocal, which is the rougher of the two honest ways."""
    inverse = reciprocal(b, dtype)
    if inverse.size.max(initial=0) > inverse.format.largest:  # A true division does not overflow there.
        inverse = replace(inverse, dtype=working().name)
    return replace(multiply(a, inverse, dtype), value=np.asarray(a.value / b.value.astype(np.float64)))
