"""The error-carrying value, and the trace that a reference leaves as it runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from basalt_cert.errors import KcertError
from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import FORMATS, FP8_DTYPES, Array, Format, name_of, quantum


class NoRule(KcertError):
    """A reference used a primitive whose error is not known. The message is the primitive's name."""


class IsRandom(NoRule):
    """A reference drew random numbers, and so has no one right result."""


class Undecided(Exception):
    """A reference branched on a value that rounding may tip either way."""


@dataclass
class Trace:
    """The arithmetic that a reference is held to, and what it was seen to do."""

    how: Arithmetic
    steps: list[tuple[str, int]] = field(default_factory=list)  # each primitive, with its result's size
    reductions: list[tuple[str, int]] = field(default_factory=list)  # each kind, with its length
    ties_are_open: bool = False  # in a backward pass, where either side of a kink has a right gradient
    has_open_order: bool = False  # some cells came in an order that is up to the kernel, as from a partition
    has_tested_nan: bool = False  # so a NaN that is left out may be left out on purpose, not by a mask
    turn: int = 0  # by how many places those are rotated


_TRACE: ContextVar[Trace] = ContextVar("trace")


@contextmanager
def tracing(how: Arithmetic) -> Iterator[Trace]:
    token = _TRACE.set(Trace(how))
    try:
        with np.errstate(all="ignore"):
            yield _TRACE.get()
    finally:
        _TRACE.reset(token)


def trace() -> Trace:
    return _TRACE.get()


def working() -> Format:
    return trace().how.working


@dataclass(frozen=True, eq=False)
class Bounded:
    """An array of true values, and how far an honest kernel's may lie from them. None stands for zeros."""

    value: Array  # float64, int64 or bool
    dtype: str  # in which the reference holds it
    error: Array | None = None  # before it is rounded to a dtype; infinite where nothing can be said
    stored: bool = False  # it is a number of its dtype already, as an input is
    magnitude: Array | None = None  # the sum of its terms' sizes, where that is more than its own size
    terms: int = 1  # of the sum that made it
    grain: float = 0.0  # a power of two that divides every term; 0 if none is known
    nan_ok: Array | None = None  # cells where some honest formulas give NaN, and others the limit

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def is_real(self) -> bool:
        return self.dtype in FORMATS

    @property
    def format(self) -> Format:
        """No kernel is asked for more than the working format, whatever the reference computes in."""
        return FORMATS[self.dtype] if self.is_real and self.dtype != "float64" else working()

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.count_nonzero(np.isfinite(self.value)) == self.value.size)

    @cached_property
    def size(self) -> Array:
        """Absolute values, with zero for NaN and Inf, so that those spoil no other cell's bound."""
        size = np.abs(self.value, dtype=np.float64)
        return size if self.is_finite else np.where(np.isfinite(size), size, 0.0)

    @property
    def extent(self) -> Array:
        return self.size if self.magnitude is None else self.magnitude

    @cached_property
    def divisor(self) -> float:
        """The grain, which for stored values is read off their bits."""
        return quantum(self.size) if self.stored else self.grain

    @property
    def errors(self) -> Array:
        return np.zeros(self.shape) if self.error is None else self.error

    def moved(self, move: Callable[[Any], Any]) -> "Bounded":
        """The result of a function that only picks and places cells."""
        return joined(lambda arrays: move(arrays[0]), [self], self.dtype)


def stored(values: Any, dtype: str = "") -> Bounded:
    """An input, or any other array whose values are exact."""
    array = np.asarray(values)
    dtype = dtype or name_of(array.dtype)
    if array.dtype.kind in "cOSU":
        raise NoRule(f"an array of {dtype}")
    wide = np.float64 if dtype in FORMATS else bool if dtype == "bool" else np.int64
    return Bounded(array.astype(wide, copy=False), dtype, stored=True)


def constant(values: Any, dtype: str) -> Bounded:
    """A number in the reference's text, which a kernel may round like any other intermediate."""
    if dtype not in FORMATS:
        return stored(values, dtype)
    value = np.asarray(values, np.float64)
    return Bounded(value, dtype, grain=quantum(value))


def joined(move: Callable[[list[Any]], Any], parts: Sequence[Bounded], dtype: str) -> Bounded:
    """The result of a function that only picks and places the cells of several arrays."""

    def each(name: str, otherwise: Callable[[Bounded], Array]) -> Array | None:
        arrays = [getattr(part, name) for part in parts]
        if all(array is None for array in arrays):
            return None
        return np.asarray(
            move([otherwise(p) if a is None else a for p, a in zip(parts, arrays, strict=True)])
        )

    all_stored = all(part.stored for part in parts)
    return Bounded(
        np.asarray(move([part.value for part in parts])),
        dtype,
        each("error", lambda part: part.errors),
        all_stored,
        each("magnitude", lambda part: part.size),
        max(part.terms for part in parts),
        0.0 if all_stored else min(part.divisor for part in parts),
        each("nan_ok", lambda part: np.zeros(part.shape, bool)),
    )


def total(*errors: Any) -> Any:
    """The sum of those that are not None; None if there is none."""
    present = [error for error in errors if error is not None]
    return sum(present[1:], present[0]) if present else None


def either(*flags: Any) -> Any:
    return total(*flags)  # On booleans, NumPy's sum is "or".


def settled(error: Any, shape: tuple[int, ...]) -> Array | None:
    """An error as an array of that shape. One that cannot be worked out is infinite, and never zero."""
    if error is None:
        return None
    error = np.asarray(error, np.float64)
    if np.count_nonzero(np.isnan(error)):
        error = np.where(np.isnan(error), np.inf, error)
    return error if error.shape == shape else np.broadcast_to(error, shape)


def computed(name: str, value: Any, dtype: str, error: Any, nan_ok: Any = None, **known: Any) -> Bounded:
    """The result of the primitive `name`. `known` holds further fields of `Bounded`."""
    value = np.asarray(value)
    trace().steps.append((name, value.size))
    flags = np.broadcast_to(nan_ok, value.shape) if nan_ok is not None and np.any(nan_ok) else None
    return Bounded(value, dtype, settled(error, value.shape), nan_ok=flags, **known)


def step_of(x: Bounded) -> float:
    """The relative error of rounding it. A kernel may keep any intermediate in the dtype under test."""
    step = trace().how.step
    return step if x.dtype in FP8_DTYPES else max(step, x.format.u)


def floor_of(x: Bounded) -> float:
    """The absolute error of a rounding that underflows. Range, unlike precision, follows the reference."""
    return trace().how.underflow(x.format)


def is_exact(x: Bounded, magnitude: Array, grain: float) -> Array | bool:
    """Where every partial result, in any order, is a number of the narrowest format that may hold it."""
    if grain < max(floor_of(x), trace().how.floor):
        return False
    return magnitude < min(grain / step_of(x), x.format.largest)


def error_after_rounding(x: Bounded, by_terms: bool = False) -> Array | None:
    """The error of `x` as the next primitive receives it, once it may have been rounded.

    Rounding is charged at the size of its terms, which covers every regrouping of them. A long sum is kept
    wide and rounded once, unless `by_terms` says that a kernel may apply the next step to each term.
    """
    how = trace().how
    if x.stored:
        weakened = x.is_real and (how.flushes or how.operands != how.inputs)
        return total(x.error, how.slack(x.value) if weakened else None)  # type: ignore[no-any-return]
    reach = total(x.size if x.terms > 1 and not by_terms else x.extent, x.error)
    rounding = step_of(x) * reach + floor_of(x) * (reach > 0)
    exact = is_exact(x, x.extent, x.grain)
    if exact is not False:
        exact = exact if x.error is None else exact & (x.error == 0)
        rounding = np.where(exact, 0.0, rounding)
        if not rounding.any():
            return None
    # Where the reference itself may overflow, an honest kernel may give anything.
    if reach.size and reach.max() > x.format.largest:
        rounding = np.where(reach > x.format.largest, np.inf, rounding)
    return np.asarray(total(rounding, x.error))


def error_array(x: Bounded) -> Array:
    """`error_after_rounding`, as an array."""
    error = error_after_rounding(x)
    return np.zeros(x.shape) if error is None else error


def along_last(
    rule: Callable[[Bounded], Bounded],
    x: Bounded,
    axis: int | Sequence[int] | None,
    keepdims: bool | None = None,
) -> Bounded:
    """A rule for the last axis, applied to other axes. `keepdims` is None unless the rule reduces them."""
    ndim = x.value.ndim
    axes = list(range(ndim)) if axis is None else sorted(a % max(ndim, 1) for a in np.atleast_1d(axis))
    if axes == [ndim - 1] and keepdims is not False:
        return rule(x)
    ends = range(ndim - len(axes), ndim)
    shape = np.moveaxis(x.value, axes, ends).shape
    outer = shape[: ndim - len(axes)]
    result = rule(x.moved(lambda array: np.moveaxis(array, axes, ends).reshape(*outer, -1)))
    if keepdims is None:
        return result.moved(lambda array: np.moveaxis(array.reshape(shape), ends, axes))
    return result.moved(lambda a: np.expand_dims(a.reshape(outer), axes) if keepdims else a.reshape(outer))
