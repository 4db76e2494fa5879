"""What a reference says of a call: the true results, and how far an honest kernel's may lie from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.value import Bounded, tracing
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import BFLOAT16, FLOAT32, FORMATS, Array, finite, is_real, storage, wide
from basalt_cert.numerics.spread.limits import deviation
from basalt_cert.numerics.spread.rounding import scale_of_rows
from basalt_cert.ops.model import Args, Op, Trait
from basalt_cert.ops.parameters import with_a_parameter_off
from basalt_cert.ops.references import Replays, replays, run_plain, several, traced

_REWRITE_ROUNDINGS = 1024  # of the working format; an eighth of one rounding to 11 bits
_TIMES_THE_SPREAD = 48
_NOT_ARITHMETIC = (
    "index",
    "move",
    "cast",
    "where",
    "extreme",
    "compare",
    "classify",
    "max",
    "sort",
    "argsort",
)
_POW_ULPS = 16  # OpenCL's limit


@dataclass(frozen=True)
class Expected:
    """One result."""

    value: Array
    dtypes: tuple[str, ...]  # that it may have, the usual one first
    roundoff: Array  # the worst error of an honest kernel, before its result is rounded to the dtype
    magnitude: Array  # the sum of the terms' absolute values
    terms: int = 1
    nan_ok: Array | bool = False  # cells where some honest formulas give NaN and others the limit
    unjudged: Array | bool = False
    bits: Array | None = None  # for ops that only move data, and for vast whole numbers
    question: "Question | None" = None
    # Where many answers are right, as with a tie: from all of a kernel's results, the nearest right one.
    nearest: Callable[[Sequence[Array]], Array] | None = None

    def given(self, results: Sequence[Array]) -> "Expected":
        return replace(self, value=self.nearest(results)) if self.nearest else self


@dataclass(frozen=True)
class Question:
    """A point on which the field has several legal answers. None stands for raising an exception."""

    topic: str
    answers: dict[str, Expected | None]
    judged: bool = True


Results = tuple[Expected, ...]


def expected_of(x: Bounded) -> Expected:
    roundoff = x.errors
    unknown = x.error is not None and np.isinf(x.error)
    is_past_float64 = x.dtype == "int64" and x.size.max(initial=0) >= 2.0**53
    return Expected(
        x.value.astype(np.float64, copy=False),
        (x.dtype,),
        finite(roundoff),
        x.extent,
        x.terms,
        False if x.nan_ok is None else x.nan_ok,
        unknown if np.any(unknown) else False,
        x.value if is_past_float64 and not roundoff.any() else None,
    )


def any_right_answer(
    nearest: Callable[[Sequence[Array]], Array], zeros: Sequence[Array], dtypes: tuple[str, ...]
) -> Expected:
    """It starts from the answer nearest to zeros, so that a case in which zeros are right is seen as such."""
    value = nearest(zeros)
    return Expected(value, dtypes, np.zeros(value.shape), np.abs(finite(value)), nearest=nearest)


def expect(op: Op, how: Arithmetic, args: Args) -> Results:
    """By the error rules. Raises `NoRule` where the reference has a primitive that lacks one."""
    if op.expect:
        with tracing(how):
            return tuple(several(op.expect(*args)))
    parts, trace = traced(op, how, args)
    results = tuple(replace(expected_of(part), dtypes=_dtypes(op, how, part.dtype)) for part in parts)
    if op.has(Trait.MOVES):
        return (replace(results[0], bits=op.reference(*args)),)
    if sum(name not in _NOT_ARITHMETIC for name, _ in trace.steps) > 1:
        results = tuple(_with_room_for_rewrites(each, how) for each in results)
    return _with_rounded_parameters(op, how, args, results)


def _with_room_for_rewrites(expected: Expected, how: Arithmetic) -> Expected:
    """The rules follow the reference's own steps, and a kernel may take others. What is exact stays so."""
    if expected.dtypes[0] not in FORMATS:
        return expected
    room = _REWRITE_ROUNDINGS * how.working.u * expected.magnitude
    return replace(expected, roundoff=expected.roundoff + room * (expected.roundoff > 0))


@np.errstate(all="ignore")
def expect_by_replays(op: Op, how: Arithmetic, args: Args, found: Replays) -> Results:
    """Where the rules would say nothing, or take too long: many times the spread of the replays."""
    has_infinity = any(is_real(arg) and np.isinf(arg).any() for arg in args)
    has_nan = any(is_real(arg) and np.isnan(arg).any() for arg in args)
    results = []
    for truth, dtype, rounded in zip(found.truth, found.dtypes, found.rounded, strict=True):
        if np.iscomplexobj(truth):
            raise InputError("returns complex numbers; return their real and imaginary parts")
        value = wide(truth)
        spread, size = deviation(value, [wide(each) for each in rounded]), np.abs(finite(value))
        # A NaN or an Inf is demanded only where every replay has it, and no formula could do without it.
        is_special = ~np.isfinite(value)
        agreed = np.all([(each == value) | (np.isnan(each) & np.isnan(value)) for each in rounded], axis=0)
        is_demanded = is_special & agreed & (np.isinf(value) | (has_nan and not has_infinity))
        roundoff = _TIMES_THE_SPREAD * finite(spread)
        if dtype in FORMATS:
            roundoff += _REWRITE_ROUNDINGS * how.working.u * np.maximum(size, scale_of_rows(value) / 16)
        unjudged = ~is_demanded & ~np.isfinite(spread + value)
        is_past_float64 = dtype in ("int64", "uint64") and size.max(initial=0) >= 2.0**53
        bits = truth if is_past_float64 and not roundoff.any() else None
        results.append(Expected(value, _dtypes(op, how, dtype), roundoff, size, unjudged=unjudged, bits=bits))
    return tuple(results)


def _dtypes(op: Op, how: Arithmetic, held: str) -> tuple[str, ...]:
    """A reference may compute in float64, and NumPy widens bfloat16 unasked. Neither binds the kernel."""
    widened = op.arrays == "numpy" and (how.inputs, held) == (BFLOAT16, FLOAT32.name)
    if widened or held == "float64":
        return (how.inputs.name, held) if op.is_users else (how.inputs.name,)
    return (held,)


def _with_rounded_parameters(op: Op, how: Arithmetic, args: Args, results: Results) -> Results:
    for nudged in with_a_parameter_off(op, how, args, _POW_ULPS):
        results = tuple(
            replace(each, roundoff=each.roundoff + np.abs(finite(other - each.value)))
            for each, other in zip(results, _true_values(op, how, nudged), strict=True)
        )
    return results


def _true_values(op: Op, how: Arithmetic, args: Args) -> list[Array]:
    """A plain run is much quicker, but would carry out the casts that a user's reference may hold."""
    if op.is_users or op.forward:
        return [part.value for part in traced(op, how, args)[0]]
    return run_plain(op, args, "float64")


def result_dtypes(op: Op, how: Arithmetic, args: Args) -> list[str]:
    if op.by_replays:
        return [_dtypes(op, how, held)[0] for held in replays(op, how, args, 0).dtypes]
    return [each.dtypes[0] for each in expect(op, how, args)]


def good_kernel(op: Op) -> Callable[..., Any]:
    """Good: the reference as written, in the working format, with each result rounded once."""
    dtypes: dict[object, list[str]] = {}

    def good(*args: Any) -> Any:
        tested = (a for o, a in zip(op.operands, args, strict=True) if is_real(a) and not o.dtype)
        usual = FORMATS[op.dtypes[0]] if op.example else FLOAT32
        how = Arithmetic(next((FORMATS[each.dtype.name] for each in tested), usual))
        results = [op.reference(*args)] if op.has(Trait.MOVES) else run_plain(op, args, how.working.name)
        key = tuple(getattr(arg, "dtype", type(arg) if type(arg) in (int, float) else arg) for arg in args)
        if key not in dtypes:
            dtypes[key] = result_dtypes(op, how, args)
        parts = [_rounded(part, dtype) for part, dtype in zip(results, dtypes[key], strict=True)]
        for place in reversed(op.writes):
            args[place][...] = parts.pop()
        return parts[0] if len(parts) == 1 else tuple(parts)

    return good


def _rounded(values: Array, dtype: str) -> Array:
    return np.array(FORMATS[dtype].store(values) if dtype in FORMATS else values, storage(dtype))
