"""What a reference says of a call: the true results, and how far an honest kernel's may lie from them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.numerics.bounded.namespaces import tracking_new_arrays
from basalt_cert.numerics.bounded.tracked import Tracked, as_bounded
from basalt_cert.numerics.bounded.value import Bounded, Trace, stored, tracing
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import BFLOAT16, FLOAT32, FORMATS, Array, finite, is_real, storage, wide
from basalt_cert.ops.model import Args, Op, Trait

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
    bits: Array | None = None  # for ops that only move data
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
    return Expected(
        x.value.astype(np.float64, copy=False),
        (x.dtype,),
        finite(roundoff),
        x.extent,
        x.terms,
        False if x.nan_ok is None else x.nan_ok,
        unknown if np.any(unknown) else False,
    )


def any_right_answer(
    nearest: Callable[[Sequence[Array]], Array], zeros: Sequence[Array], dtypes: tuple[str, ...]
) -> Expected:
    """It starts from the answer nearest to zeros, so that a case in which zeros are right is seen as such."""
    value = nearest(zeros)
    return Expected(value, dtypes, np.zeros(value.shape), np.abs(finite(value)), nearest=nearest)


def _several(result: Any) -> list[Any]:
    return list(result) if isinstance(result, tuple | list) else [result]


def run_bounded(op: Op, args: Args) -> list[Bounded]:
    """The reference on error-carrying values. It must run inside `tracing`."""
    if op.arrays == "torch":
        from basalt_cert.ops import torch_references

        return torch_references.run_bounded(op, args)
    given = [Tracked(stored(arg)) if isinstance(arg, np.ndarray) else arg for arg in args]
    if not op.is_users:
        return [part.bounded for part in _several(op.reference(*given))]
    with tracking_new_arrays(op.reference):
        results = _several(op.reference(*given))
    for result in results:
        if not isinstance(result, Tracked | np.ndarray | np.generic):
            raise InputError(f"returns a {type(result).__name__}, not an array or a tuple of arrays")
    return [as_bounded(result) for result in results]


@np.errstate(all="ignore")
def run_plain(op: Op, args: Args, real: str = FLOAT32.name) -> list[Array]:
    """The reference as written, with its real inputs widened."""
    widened = tuple(
        arg.astype(real) if is_real(arg) else np.array(arg) if isinstance(arg, np.ndarray) else arg
        for arg in args
    )
    if op.arrays == "torch":
        from basalt_cert.ops import torch_references

        return torch_references.run_plain(op, widened)
    return [np.asarray(part) for part in _several(op.reference(*widened))]


def traced(op: Op, how: Arithmetic, args: Args, turn: int = 0) -> tuple[list[Bounded], Trace]:
    with tracing(how) as trace:
        trace.turn = turn
        return run_bounded(op, args), trace


def expect(op: Op, how: Arithmetic, args: Args) -> Results:
    with tracing(how):
        if op.expect:
            return tuple(_several(op.expect(*args)))
        parts = run_bounded(op, args)
        results = tuple(replace(expected_of(part), dtypes=_dtypes(op, how, part)) for part in parts)
    if op.has(Trait.MOVES):
        return (replace(results[0], bits=op.reference(*args)),)
    return _with_rounded_parameters(op, how, args, results)


def _dtypes(op: Op, how: Arithmetic, part: Bounded) -> tuple[str, ...]:
    """A reference may compute in float64, and NumPy widens bfloat16 unasked. Neither binds the kernel."""
    widened = op.arrays == "numpy" and (how.inputs, part.dtype) == (BFLOAT16, FLOAT32.name)
    if widened or part.dtype == "float64":
        return (how.inputs.name, part.dtype) if op.is_users else (how.inputs.name,)
    return (part.dtype,)


class _PoweredInFloat32(float):
    def __pow__(self, exponent: Any, modulus: None = None) -> Any:
        return float(self) ** exponent * (1 - _POW_ULPS * FLOAT32.u)


def _with_rounded_parameters(op: Op, how: Arithmetic, args: Args, results: Results) -> Results:
    """Python works out 1 - 0.999**step in double precision, but a kernel may do so in float32."""
    has_exponent = any(type(arg) is int for arg in args)
    for place, arg in enumerate(args):
        if type(arg) is float and 0.5 < abs(arg) < 1.5 and float(np.float32(arg)) != arg:
            for nudged in (arg * (1 - 2 * FLOAT32.u), *[_PoweredInFloat32(arg)] * has_exponent):
                others = _true_values(op, how, (*args[:place], nudged, *args[place + 1 :]))
                results = tuple(
                    replace(each, roundoff=each.roundoff + np.abs(finite(other - each.value)))
                    for each, other in zip(results, others, strict=True)
                )
    return results


def _true_values(op: Op, how: Arithmetic, args: Args) -> list[Array]:
    """A plain run is much quicker, but would carry out the casts that a user's reference may hold."""
    if op.is_users or op.forward:
        return [part.value for part in traced(op, how, args)[0]]
    return run_plain(op, args, "float64")


def good_kernel(op: Op) -> Callable[..., Any]:
    """Good: the reference as written, in float32, with each result rounded once."""
    dtypes: dict[object, list[str]] = {}

    def good(*args: Any) -> Any:
        results = [op.reference(*args)] if op.has(Trait.MOVES) else run_plain(op, args)
        key = tuple(getattr(arg, "dtype", type(arg) if type(arg) in (int, float) else arg) for arg in args)
        if key not in dtypes:
            tested = next(
                (a for o, a in zip(op.operands, args, strict=True) if is_real(a) and not o.dtype), None
            )
            how = Arithmetic(FORMATS[tested.dtype.name] if tested is not None else FLOAT32)
            dtypes[key] = [each.dtypes[0] for each in expect(op, how, args)]
        parts = [_rounded(part, dtype) for part, dtype in zip(results, dtypes[key], strict=True)]
        return tuple(parts) if len(parts) > 1 else parts[0]

    return good


def _rounded(values: Array, dtype: str) -> Array:
    through = wide(values) if dtype == "float64" else values
    return np.array(
        through.astype(np.float32) if through.dtype == np.float64 != storage(dtype) else through,
        storage(dtype),
    )
