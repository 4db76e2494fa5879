"""NumPy's functions in terms of the rules. Importing this module makes `Tracked` arrays understand them."""

import string
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import arithmetic, functions, moments, selection, stable, sums
from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.tracked import (
    FUNCTIONS,
    UFUNC_METHODS,
    UFUNCS,
    Tracked,
    as_bounded,
    common_dtype,
)
from basalt_cert.numerics.bounded.value import Bounded, NoRule, along_last, constant, joined, stored
from basalt_cert.numerics.formats import Array, name_of

_COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_WHOLE = ("logical_and", "logical_or", "logical_xor", "logical_not", "invert", "left_shift", "right_shift")
_MOVES = (
    *("reshape", "transpose", "swapaxes", "moveaxis", "expand_dims", "squeeze", "ravel", "broadcast_to"),
    *("flip", "roll", "tile", "repeat", "copy", "tril", "triu", "diag", "diagonal", "atleast_2d"),
    "sliding_window_view",
    *("permute_dims", "matrix_transpose", "rot90", "fliplr", "flipud", "delete"),
)


def _on_whole_numbers(name: str, *args: Any) -> Bounded:
    *operands, dtype = args
    if any(x.is_real for x in operands):
        if name in functions.DIVISIONS:
            return functions.DIVISIONS[name](*args)
        raise NoRule(f"numpy.{name} of real numbers")
    return arithmetic.whole(name, getattr(np, name), dtype, *operands)


UFUNCS |= {name: partial(functions.apply, name) for name in functions.FUNCTIONS}
UFUNCS |= {name: lambda a, b, _, n=name: selection.compare(getattr(np, n), a, b) for name in _COMPARISONS}
UFUNCS |= {n: lambda x, _, n=n: selection.classify(getattr(np, n), x) for n in ("isnan", "isinf", "isfinite")}
UFUNCS |= {n: partial(functions.to_whole_number, getattr(np, n)) for n in ("rint", "floor", "ceil", "trunc")}
UFUNCS |= {
    name: partial(_on_whole_numbers, name)
    for name in (*_WHOLE, "bitwise_and", "bitwise_or", "bitwise_xor", *functions.DIVISIONS)
}
UFUNCS |= {
    "add": arithmetic.add,
    "subtract": arithmetic.subtract,
    "multiply": arithmetic.multiply,
    "divide": arithmetic.divide,
    "reciprocal": arithmetic.reciprocal,
    "power": functions.power,
    "tan": functions.tangent,
    "arctan2": functions.angle,
    "matmul": sums.matmul,
    "expit": partial(functions.apply, "sigmoid"),
    "square": lambda x, dtype: arithmetic.multiply(x, x, dtype),
    "positive": lambda x, _: x,
    "negative": lambda x, _: arithmetic.negative(x),
    "absolute": lambda x, _: selection.absolute(x),
    "fabs": lambda x, _: selection.absolute(x),
    "signbit": lambda x, _: selection.sign_bit(x),
    "sign": lambda x, _: selection.sign(x),
    "maximum": partial(selection.extreme, True),
    "minimum": partial(selection.extreme, False),
    "fmax": partial(selection.extreme, True, drops_nan=True),
    "fmin": partial(selection.extreme, False, drops_nan=True),
    "logaddexp": stable.logaddexp,
}


def _rule(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        FUNCTIONS.update(dict.fromkeys(names, rule))
        return rule

    return register


def _summed_in(x: Bounded, dtype: Any, otherwise: str = "int64") -> str:
    return name_of(np.dtype(dtype)) if dtype else x.dtype if x.is_real else otherwise


@_rule("sum")
def _sum(
    a: Any, axis: sums.Axes = None, dtype: Any = None, keepdims: bool = False, where: Any = True
) -> Bounded:
    x = as_bounded(a) if where is True else _where(where, a, 0)
    return sums.reduce_sum(x, axis, keepdims, _summed_in(x, dtype))


def _sum_pieces(a: Any, indices: Any, axis: int = 0) -> Bounded:
    x, starts = as_bounded(a), np.asarray(indices)
    longest = int(np.diff(starts, append=x.shape[axis]).max(initial=1))
    return sums.summed("sum", lambda v: np.add.reduceat(v, starts, axis), x, longest, _summed_in(x, None))


def _bincount(x: Any, weights: Any = None, minlength: int = 0) -> Bounded:
    counts = np.bincount(bins := np.asarray(x), minlength=minlength)
    if weights is None:
        return stored(counts)
    return sums.scattered(cast(as_bounded(weights), "float64"), bins, counts.shape)


@_rule("mean")
def _mean(a: Any, axis: sums.Axes = None, dtype: Any = None, keepdims: bool = False) -> Bounded:
    return sums.mean(x := as_bounded(a), axis, keepdims, _summed_in(x, dtype, "float64"))


def _along(a: Any, axis: int | None) -> tuple[Bounded, int]:
    return (as_bounded(a).moved(np.ravel), 0) if axis is None else (as_bounded(a), axis)


@_rule("cumsum")
def _cumsum(a: Any, axis: int | None = None, dtype: Any = None) -> Bounded:
    x, axis = _along(a, axis)
    return sums.cumsum(x, axis, _summed_in(x, dtype))


@_rule("cumprod")
def _cumprod(a: Any, axis: int | None = None, dtype: Any = None) -> Bounded:
    x, axis = _along(a, axis)
    return sums.multiplied_out(lambda v: v.cumprod(axis), x, x.shape[axis], _summed_in(x, dtype))


@_rule("prod")
def _prod(a: Any, axis: sums.Axes = None, dtype: Any = None, keepdims: bool = False) -> Bounded:
    x = as_bounded(a)
    count = sums.length_along(x.shape, axis)
    return sums.multiplied_out(lambda v: v.prod(axis, keepdims=keepdims), x, count, _summed_in(x, dtype))


def _ranked(
    method: str, a: Any, axis: sums.Axes = None, keepdims: bool = False, initial: Any = None
) -> Bounded:
    x = cast(as_bounded(a), "bool") if method in ("any", "all") else as_bounded(a)
    found = selection.extreme_along(x, axis, largest := method in ("max", "any"), keepdims)
    return (
        found if initial is None else selection.extreme(largest, found, as_bounded(initial, x.dtype), x.dtype)
    )


def _running(ufunc: Any, a: Any, axis: int = 0) -> Bounded:
    x = as_bounded(a)
    return selection.ranked(ufunc.__name__, lambda v: ufunc.accumulate(v, axis), x, x.shape[axis])


def _position(largest: bool, a: Any, axis: int | None = None, keepdims: bool = False) -> Bounded:
    return selection.position_of_extreme(*_along(a, axis), largest, keepdims)


@_rule("var")
def _var(
    a: Any, axis: sums.Axes = None, dtype: Any = None, ddof: float = 0, keepdims: bool = False
) -> Bounded:
    x = cast(x := as_bounded(a), _summed_in(x, dtype, "float64"))
    return along_last(partial(moments.variance, correction=ddof), x, axis, keepdims)


@_rule("std")
def _std(*args: Any, **options: Any) -> Bounded:
    return functions.apply("sqrt", spread := _var(*args, **options), spread.dtype)


@_rule("where")
def _where(condition: Any, a: Any, b: Any) -> Bounded:
    dtype = common_dtype(a, b)
    return selection.where(
        cast(as_bounded(condition), "bool"), as_bounded(a, dtype), as_bounded(b, dtype), dtype
    )


@_rule("dot")
def _dot(a: Any, b: Any) -> Any:
    return a * b if 0 in (np.ndim(a), np.ndim(b)) else _tensordot(a, b, ([-1], [-min(np.ndim(b), 2)]))


@_rule("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    pairs = (range(-axes, 0), range(axes)) if isinstance(axes, int) else map(np.atleast_1d, axes)
    left, right = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for i, j in zip(*pairs, strict=True):
        right[j] = left[i]
    output = "".join(letter for letter in left + right if (left + right).count(letter) == 1)
    return _einsum(f"{''.join(left)},{''.join(right)}->{output}", a, b)


@_rule("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = False, dtype: Any = None) -> Bounded:
    given, arrow, output = subscripts.replace(" ", "").partition("->")
    spare = "".join(letter for letter in string.ascii_letters if letter not in subscripts)
    counts = [
        np.ndim(x) - len(each.replace("...", "")) for each, x in zip(given.split(","), operands, strict=True)
    ]
    dots = spare[: max(counts)]
    inputs = [
        each.replace("...", dots[len(dots) - n :]) for each, n in zip(given.split(","), counts, strict=True)
    ]
    if not arrow:
        output = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = name_of(np.dtype(dtype)) if dtype else common_dtype(*operands)
    return sums.einsum(inputs, output.replace("...", dots), [as_bounded(x) for x in operands], result)


def _move(name: str, a: Any, *args: Any, **options: Any) -> Bounded:
    function = getattr(np, name, None) or getattr(np.lib.stride_tricks, name)
    return as_bounded(a).moved(lambda array: function(array, *args, **options))


def _join(name: str, arrays: Any, *args: Any, **options: Any) -> Bounded:
    dtype = common_dtype(*arrays)
    parts = [cast(as_bounded(part, dtype), dtype) for part in arrays]
    return joined(lambda each: getattr(np, name)(each, *args, **options), parts, dtype)


def _split(name: str, a: Any, *args: Any, **options: Any) -> list[Bounded]:
    def pieces(array: Array) -> Any:
        return getattr(np, name)(array, *args, **options)

    x = as_bounded(a)
    return [x.moved(lambda array, n=n: pieces(array)[n]) for n in range(len(pieces(x.value)))]  # type: ignore[misc]


def _take(name: str, a: Any, indices: Any, axis: Any = None) -> Bounded:
    return selection.indexed(
        as_bounded(a), lambda v, at: getattr(np, name)(v, at[0], axis), [as_bounded(indices)]
    )


@_rule("put_along_axis")
def _put_along_axis(arr: Tracked, indices: Any, values: Any, axis: int) -> None:
    index, before = as_bounded(indices), arr.bounded

    def put(arrays: list[Array]) -> Array:
        np.put_along_axis(changed := arrays[0].copy(), index.value, arrays[1], axis)
        return changed

    after = joined(put, [before, cast(as_bounded(values, before.dtype), before.dtype)], before.dtype)
    arr.bounded = selection.unknown_where(after, (index.errors > 0).any(axis, keepdims=True))


@_rule("pad")
def _pad(array: Any, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Bounded:
    x = as_bounded(array)
    if mode in ("edge", "reflect", "symmetric", "wrap"):
        return _move("pad", array, pad_width, mode)
    if mode != "constant":
        raise NoRule(f"numpy.pad with mode={mode!r}")
    fill = stored(0, x.dtype) if constant_values == 0 else constant(constant_values, x.dtype)
    return joined(lambda each: np.pad(each[0], pad_width, constant_values=each[1]), [x, fill], x.dtype)


def filled(a: Any, fill_value: Any, dtype: Any = None, shape: Any = None, order: Any = None) -> Bounded:
    name = name_of(np.dtype(dtype or a.dtype))
    fill = (
        stored(fill_value, name)
        if np.ndim(fill_value) == 0 and fill_value in (0, 1)
        else as_bounded(fill_value, name)
    )
    return cast(fill, name).moved(lambda one: np.broadcast_to(one, a.shape if shape is None else shape))


def _add_at(target: Any, index: Any, values: Any) -> None:
    if not isinstance(target, Tracked):
        raise NoRule("numpy.add.at on a plain NumPy array, which would lose the error bounds")
    cells = np.asarray(Tracked(stored(np.arange(target.size).reshape(target.shape)))[index])
    terms = as_bounded(values, target.bounded.dtype).moved(lambda array: np.broadcast_to(array, cells.shape))
    target.bounded = sums.added_into(target.bounded, cells, terms)


FUNCTIONS |= {name: partial(_move, name) for name in _MOVES}
FUNCTIONS |= {
    name: partial(_join, name) for name in ("concatenate", "stack", "hstack", "vstack", "column_stack")
}
FUNCTIONS |= {name: partial(_split, name) for name in ("split", "array_split", "hsplit", "vsplit")}
FUNCTIONS |= {name: partial(_take, name) for name in ("take", "take_along_axis")}
FUNCTIONS |= {name: partial(_ranked, name.removeprefix("a")) for name in ("amax", "amin")}
FUNCTIONS |= {name: partial(_ranked, name) for name in ("max", "min", "any", "all")}
FUNCTIONS |= {
    "argmax": partial(_position, True),
    "argmin": partial(_position, False),
    "sort": lambda a, axis=-1, **_: selection.sorted_values(*_along(a, axis), False),
    "argsort": lambda a, axis=-1, **_: selection.order(*_along(a, axis), False),
    "bincount": _bincount,
    "astype": lambda x, dtype, **_: x.astype(dtype),
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "result_type": lambda *operands: np.result_type(*(getattr(x, "dtype", x) for x in operands)),
    "full_like": filled,
    "ones_like": lambda a, *args, **options: filled(a, 1, *args, **options),
    **dict.fromkeys(("zeros_like", "empty_like"), lambda a, *args, **options: filled(a, 0, *args, **options)),
}
UFUNC_METHODS |= {
    ("add", "reduce"): lambda a, axis=0, **options: _sum(a, axis, **options),
    ("add", "accumulate"): lambda a, axis=0, **options: _cumsum(a, axis, **options),
    ("add", "reduceat"): _sum_pieces,
    ("add", "at"): _add_at,
    ("maximum", "reduce"): lambda a, axis=0, **options: _ranked("max", a, axis, **options),
    ("maximum", "accumulate"): partial(_running, np.maximum),
    ("minimum", "accumulate"): partial(_running, np.minimum),
    ("logaddexp", "accumulate"): lambda a, axis=0: along_last(stable.logcumsumexp, as_bounded(a), axis),
    ("logaddexp", "reduce"): lambda a, axis=0, keepdims=False: along_last(
        stable.logsumexp, as_bounded(a), axis, keepdims
    ),
}
