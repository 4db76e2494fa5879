"""Replays of a NumPy reference. Its arrays hold float64, remember their own dtype, and round at random."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import FORMATS, FP8_DTYPES, Array, name_of
from basalt_cert.numerics.spread.rounding import Rounding, is_mask

_ROUNDING: ContextVar[Rounding] = ContextVar("rounding")
_EXACT = {
    np.negative,
    np.positive,
    np.absolute,
    np.fabs,
    np.maximum,
    np.minimum,
    np.fmax,
    np.fmin,
    np.copysign,
}
_ARITHMETIC = {np.multiply, np.divide, np.square, np.reciprocal}
_ORDERINGS = {np.less, np.less_equal, np.greater, np.greater_equal}
_STEPPED = {np.rint, np.floor, np.ceil, np.trunc, np.sign, np.signbit, np.floor_divide, np.remainder, np.fmod}
_PRODUCTS = {"einsum", "dot", "vdot", "inner", "tensordot", "bincount", "convolve", "correlate", "trace"}
_OPAQUE_MODULES = ("numpy.linalg", "numpy.fft")


@contextmanager
def rounding_as(rounding: Rounding) -> Iterator[None]:
    token = _ROUNDING.set(rounding)
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        _ROUNDING.reset(token)


class _Whole(np.ndarray[Any, Any]):
    """Whole numbers that came from real ones. Cast back, they rejoin the replay."""

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        x, name = np.asarray(self), name_of(np.dtype(dtype))
        return replayed(x.astype(np.float64), "float32").astype(dtype) if name in FORMATS else x.astype(dtype)


class Replayed(np.ndarray[Any, Any]):
    held: str  # the dtype in which the reference holds it

    def __array_finalize__(self, source: Any) -> None:
        self.held = getattr(source, "held", "float32")

    def __getitem__(self, key: Any) -> Any:
        return replayed(np.asarray(self)[key], self.held)

    def astype(self, dtype: Any, *_: Any, **__: Any) -> Any:
        rounding, x, name = _ROUNDING.get(), np.asarray(self), name_of(np.dtype(dtype))
        if name not in FORMATS:
            return np.asarray(x + rounding.margin(x) if x.dtype.kind == "f" else x).astype(dtype).view(_Whole)
        if name in FP8_DTYPES:
            return replayed(FORMATS[name].round(x + rounding.margin(x)), rounding.how.inputs.name)
        # Its arrays say that they are float64, so that is also what a cast to their own dtype asks for.
        name = rounding.how.inputs.name if name == "float64" else name
        is_narrower = rounding.unit(name) > rounding.unit(self.held) and not is_mask(x)
        return replayed(rounding.narrowed(x, name) if is_narrower else x.copy(), name)

    def _ranked(self, axis: int | None) -> Array:
        return _ROUNDING.get().ranked(np.asarray(self), axis)

    def argmax(self, axis: Any = None, out: Any = None, **options: Any) -> Any:
        return self._ranked(axis).argmax(axis, **options)

    def argmin(self, axis: Any = None, out: Any = None, **options: Any) -> Any:
        return self._ranked(axis).argmin(axis, **options)

    def argsort(self, axis: Any = -1, *args: Any, **options: Any) -> Any:
        return self._ranked(axis).argsort(axis, *args, **options)

    def argpartition(self, kth: Any, axis: Any = -1, *args: Any, **options: Any) -> Any:
        return self._ranked(axis).argpartition(kth, axis, *args, **options)

    def dot(self, other: Any, out: Any = None) -> Any:
        return np.dot(self, other)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, out: Any = None, **options: Any) -> Any:
        held, given = _held(inputs), _plain(inputs)
        if (dtype := options.get("dtype")) and name_of(np.dtype(dtype)) in FORMATS:
            held, options["dtype"] = name_of(np.dtype(dtype)), np.float64
        if method == "at":
            return _added_at(ufunc, held, *given)
        if out and "where" in options:
            options["out"] = np.array(out[0])
        if method == "__call__" and ufunc is not np.matmul:
            y = _elementwise(ufunc, held, given, options)
        elif ufunc in (np.add, np.matmul):
            y = _summed(getattr(ufunc, method), held, given, options)
        else:
            y = getattr(ufunc, method)(*given, **options)
            if ufunc not in _EXACT and _is_real(y):
                y = _ROUNDING.get().step(np.asarray(y), held, math.sqrt(max(np.shape(given[0]), default=1)))
        if not out:
            return replayed(y, held)
        np.asarray(out[0])[...] = y
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        held = _held([*args, *(each for arg in args if isinstance(arg, list | tuple) for each in arg)])
        if function.__name__ in _PRODUCTS:
            return replayed(
                _summed(
                    function, held, _plain(args), dict(zip(options, _plain(options.values()), strict=True))
                ),
                held,
            )
        if function.__module__.startswith(_OPAQUE_MODULES):
            return opaque(lambda *given: function(*given, **options), *args)
        return replayed(super().__array_function__(function, types, args, options), held)


def replayed(result: Any, held: str) -> Any:
    """Real arrays become `Replayed`, and all else stays as it is."""
    if type(result) in (tuple, list):
        return type(result)(replayed(part, held) for part in result)
    if isinstance(result, Replayed) or not _is_real(result):
        return result
    made = np.asarray(result).view(Replayed)
    made.held = held
    return made


def _is_real(x: Any) -> bool:
    return isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "fc"


def _plain(values: Any) -> list[Any]:
    return [np.asarray(each) if isinstance(each, Replayed) else each for each in values]


def _held(values: Any) -> str:
    dtypes = (each.held for each in values if isinstance(each, Replayed))
    return min(dtypes, key=_ROUNDING.get().unit, default="float32")


def _elementwise(ufunc: Any, held: str, given: list[Any], options: dict[str, Any]) -> Any:
    rounding = _ROUNDING.get()
    if ufunc in _ORDERINGS:
        return ufunc(rounding.compared_with(np.asarray(given[0], np.float64), given[1]), given[1], **options)
    if ufunc in (np.equal, np.not_equal):
        apart = np.asarray(given[0] - given[1])
        return ufunc(
            np.where(np.abs(apart) < rounding.margin(apart), given[1], given[0]), given[1], **options
        )
    if ufunc in _STEPPED:
        given = [given[0] + rounding.margin(np.asarray(given[0], np.float64)), *given[1:]]
    elif ufunc in _ARITHMETIC or ufunc in (np.add, np.subtract):
        given = [rounding.constant(each, held) if isinstance(each, float) else each for each in given]
    y = ufunc(*given, **options)
    if getattr(y, "dtype", None) == np.dtype(object):  # as np.frompyfunc gives
        y = y.astype(np.float64)
    if ufunc in _EXACT or ufunc in _STEPPED or not _is_real(y):
        return y
    if ufunc in (np.add, np.subtract):
        return rounding.added(np.asarray(y), given[0], held)
    if ufunc in (np.divide, np.reciprocal):
        return rounding.quotient(np.asarray(y), held)
    if ufunc in _ARITHMETIC:
        return rounding.step(np.asarray(y), held)
    return rounding.function(np.asarray(y), np.asarray(given[0]), held, ufunc.__name__)


def _summed(add: Callable[..., Any], held: str, given: list[Any], options: dict[str, Any]) -> Any:
    rounding = _ROUNDING.get()

    def with_reals(change: Callable[[Array], Array]) -> Any:
        named = {name: change(each) if _is_real(each) else each for name, each in options.items()}
        return np.asarray(add(*(change(each) if _is_real(each) else each for each in given), **named))

    y = with_reals(rounding.factor)
    if not (rounding.turn and _is_real(y)):
        return y
    terms = int(np.abs(with_reals(np.ones_like)).max(initial=1))
    return rounding.summed(y, np.abs(with_reals(np.abs)), terms, held, may_sort=add == np.add.reduce)


def _added_at(ufunc: Any, held: str, target: Array, index: Any, values: Any) -> None:
    def add(start: Array, terms: Any) -> Array:
        ufunc.at(totals := np.array(start), index, terms)
        return totals

    target[...] = _summed(add, held, [target, values], {})


def compound(function: Callable[..., Any], x: Replayed) -> Any:
    """An elementwise function whose usual formula cancels."""
    rounding, plain = _ROUNDING.get(), np.asarray(x)
    return replayed(rounding.compound(function(rounding.step(plain, x.held)), plain, x.held), x.held)


def opaque(function: Callable[..., Any], *args: Any) -> Any:
    """One that we do not see into is taken to be right for inputs that are a few roundings off."""
    rounding, held = _ROUNDING.get(), _held(args)
    given = [rounding.step(each, held, 2) if _is_real(each) else each for each in _plain(args)]
    terms = max((max(np.shape(each), default=1) for each in given if _is_real(each)), default=1)

    def rounded(y: Any) -> Any:
        return replayed(rounding.fused(np.asarray(y), terms, held), held) if _is_real(y) else y

    result = function(*given)
    if not isinstance(result, tuple):
        return rounded(result)
    return getattr(result, "_make", tuple)(map(rounded, result))


def as_log_of_sum(y: Replayed) -> Any:
    return replayed(_ROUNDING.get().log_of_sum(y.view(np.ndarray), y.held), y.held)
