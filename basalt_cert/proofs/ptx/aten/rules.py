"""The ATen ops that the others decompose into. A rule gets the dtype to work in, and the op's arguments."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np
import torch

from basalt_cert.proofs.ptx.aten.cells import (
    Array,
    Cells,
    binary,
    chosen,
    comparison,
    each,
    kind_of,
    number,
    operand,
)
from basalt_cert.proofs.ptx.numbers import signed
from basalt_cert.proofs.ptx.ranges import MAX_CASES, bounds
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Value, negate
from basalt_cert.proofs.ptx.values import integer, real, select

Operand: TypeAlias = Cells | float
Axes: TypeAlias = int | Sequence[int] | None

_FUNCTIONS = "sqrt exp exp2 expm1 log log2 log10 log1p tanh sinh cosh erf erfc sin cos floor ceil trunc"
_MAX_POWER = 64


def _function(name: str, dtype: Any, x: Operand, decimals: int = 0) -> Array:
    if decimals:
        raise Refused("rounding to decimals is not modelled")
    cells = operand(x, dtype)
    return each(partial(real, name, kind_of(dtype)), cells) if dtype.is_floating_point else cells


def _binary(name: str, dtype: Any, a: Operand, b: Operand, alpha: float = 1) -> Array:
    right = operand(b, dtype) if alpha == 1 else _binary("mul", dtype, b, alpha)
    return each(binary(name, dtype), operand(a, dtype), right)


def _signed(name: str, dtype: Any, x: Cells) -> Array:
    """`neg` or `abs`."""
    if dtype.is_floating_point:
        return _function(name, dtype, x)
    negated = Cells(_binary("sub", dtype, 0, x), dtype)
    if name == "neg":
        return negated.array
    return _binary("max", dtype, x, negated) if dtype.is_signed else x.array


def _divide(dtype: Any, a: Operand, b: Operand, rounding_mode: str | None = None) -> Array:
    quotient = Cells(_binary("div", dtype, a, b), dtype)
    if dtype.is_floating_point:
        return _function(rounding_mode, dtype, quotient) if rounding_mode else quotient.array
    if rounding_mode == "trunc":
        return quotient.array
    rest = Cells(_binary("sub", dtype, a, Cells(_binary("mul", dtype, quotient, b), dtype)), dtype)
    signs_differ = _compare("lt", dtype, Cells(_binary("xor", dtype, rest, b), dtype), 0)
    is_too_high = each(binary("and", torch.bool), _compare("ne", dtype, rest, 0), signs_differ)
    return _binary("sub", dtype, quotient, Cells(is_too_high, torch.bool))


def _remainder(rounding: str, dtype: Any, a: Operand, b: Operand) -> Array:
    whole = _binary("mul", dtype, Cells(_divide(dtype, a, b, rounding), dtype), b)
    return _binary("sub", dtype, a, Cells(whole, dtype))


def _power(dtype: Any, base: Operand, exponent: Operand) -> Array:
    if isinstance(exponent, Cells) or (2 * exponent) % 1 or abs(exponent) > _MAX_POWER:
        if isinstance(base, Cells) or base <= 0 or not dtype.is_floating_point:
            raise Refused("a power is modelled only of a positive number, or with a whole or half exponent")
        logarithm = Cells(_function("log", dtype, base), dtype)
        return _function("exp", dtype, Cells(_binary("mul", dtype, exponent, logarithm), dtype))
    factors = [operand(base, dtype)] * int(abs(exponent)) + (
        [_function("sqrt", dtype, base)] if exponent % 1 else []
    )
    product = reduce(partial(each, binary("mul", dtype)), factors or [operand(1, dtype)])
    return _binary("div", dtype, 1, Cells(product, dtype)) if exponent < 0 else product


def _clamp(dtype: Any, x: Cells, min: Operand | None = None, max: Operand | None = None) -> Array:
    raised = x if min is None else Cells(_binary("max", dtype, x, min), dtype)
    return raised.to(dtype) if max is None else _binary("min", dtype, raised, max)


def _compare(name: str, _: Any, a: Operand, b: Operand) -> Array:
    like = [torch.empty((1,) * x.array.ndim, dtype=x.dtype) if isinstance(x, Cells) else x for x in (a, b)]
    common = torch.result_type(*like)
    dtype = torch.uint8 if common == torch.bool else common
    return each(comparison(name, dtype), operand(a, dtype), operand(b, dtype))


def _sign(dtype: Any, x: Cells) -> Array:
    above, below = (Cells(_compare(name, dtype, x, 0), torch.bool) for name in ("gt", "lt"))
    return _binary("sub", dtype, above, below)


def _along(x: Array, axes: Axes) -> Array:
    """With these axes as one, the last. None or an empty list is all of them."""
    x = np.atleast_1d(x)
    taken = [axes] if isinstance(axes, int) else list(axes or range(x.ndim))
    moved = np.moveaxis(x, taken, range(-len(taken), 0))
    return moved.reshape(*moved.shape[: -len(taken)], math.prod(moved.shape[-len(taken) :]))


def _reduction(name: str, working_dtype: Any, x: Cells, axes: Axes = None, *_: Any, **__: Any) -> Array:
    rows = _along(x.to(working_dtype), axes)
    if not rows.shape[-1]:
        return np.full(rows.shape[:-1], number(name in ("mul", "and"), working_dtype), object)
    return np.asarray(np.frompyfunc(binary(name, working_dtype), 2, 1).reduce(rows, -1), object)


def _running(name: str, working_dtype: Any, x: Cells, axis: int, **_: Any) -> Array:
    cells = np.atleast_1d(x.to(working_dtype))
    return np.asarray(np.frompyfunc(binary(name, working_dtype), 2, 1).accumulate(cells, axis), object)


def _place_of(name: str, _: Any, x: Cells, axis: int | None = None, keepdim: bool = False) -> Array:
    """Of the first maximum or minimum."""
    best, *others = np.moveaxis(_along(x.array, axis)[None], -1, 0)
    place, beats = np.zeros(best.shape, object), comparison("gt" if name == "max" else "lt", x.dtype)
    for index, other in enumerate(others, 1):
        wins = each(beats, other, best)
        best, place = (
            chosen(wins, other, best, x.dtype),
            chosen(wins, np.array(index, object), place, torch.int64),
        )
    return place


def _extreme(name: str, dtype: Any, x: Cells, other: Cells | int | None = None, keepdim: bool = False) -> Any:
    """`max` and `min` take a tensor, two, or one and an axis."""
    if isinstance(other, Cells):
        return _binary(name, dtype, x, other)
    values = _reduction(name, dtype, x, other)
    return values if other is None else (values, _place_of(name, dtype, x, other))


def _variance(
    dtype: Any, x: Cells, axes: Axes = None, correction: float | None = None, keepdim: bool = False
) -> Array:
    rows = Cells(_along(x.to(dtype), axes), dtype)
    count = rows.array.shape[-1]
    mean = _binary("div", dtype, Cells(_reduction("add", dtype, rows, -1)[..., None], dtype), count)
    squares = _power(dtype, Cells(_binary("sub", dtype, rows, Cells(mean, dtype)), dtype), 2)
    total = Cells(_reduction("add", dtype, Cells(squares, dtype), -1), dtype)
    return _binary("div", dtype, total, max(count - (1 if correction is None else correction), 0))


def _product(dtype: Any, a: Cells, b: Cells, *_: Any) -> Array:
    """Of matrices, batches of them, or vectors."""
    left, right, kind = np.atleast_2d(a.to(dtype)), b.to(dtype), kind_of(dtype)
    right = right[:, None] if right.ndim == 1 else right
    add, times = binary("add", dtype), binary("mul", dtype)
    fused = partial(real, "fma", kind) if kind in FLOATS else lambda x, y, total: add(total, times(x, y))
    total = np.zeros((*left.shape[:-1], right.shape[-1]), object)
    for k in range(left.shape[-1]):
        total = each(fused, left[..., :, k, None], right[..., None, k, :], total)
    return total


def _places(index: Cells, length: int) -> Array:
    """As 64-bit numbers, once it is sure that all are in range."""

    def checked(value: Value) -> Value:
        if isinstance(value, int):
            return signed(value, 64) % length  # The real op has checked it.
        if bounds(value)[1] >= length or length > MAX_CASES:
            raise Refused(f"an index from the data needs a min and max inside its axis, of up to {MAX_CASES}")
        return value

    return each(checked, index.to(torch.int64))


def _gather(dtype: Any, x: Cells, axis: int, index: Cells, sparse_grad: bool = False) -> Array:
    rows = np.moveaxis(np.atleast_1d(x.to(dtype)), axis, -1)
    places = np.moveaxis(np.atleast_1d(_places(index, rows.shape[-1])), axis, -1)
    result, equal = np.empty(places.shape, object), integer("ieq", 64)
    for at, place in np.ndenumerate(places):
        row = rows[at[:-1]]
        cell = row[place if isinstance(place, int) else 0]
        for option in () if isinstance(place, int) else range(1, len(row)):
            cell = select(equal(place, option), row[option], cell, WIDTH[kind_of(dtype)])
        result[at] = cell
    return np.moveaxis(result, -1, axis)


def _scatter(
    adds: bool, dtype: Any, x: Cells, axis: int, index: Cells, source: Operand, reduce: str | None = None
) -> Array:
    if reduce:
        raise Refused("a scatter that reduces is modelled only as scatter_add")
    rows = np.moveaxis(np.atleast_1d(x.to(dtype)).copy(), axis, -1)
    places = np.moveaxis(np.atleast_1d(_places(index, rows.shape[-1])), axis, -1)
    given = operand(source, dtype)
    given = np.moveaxis(given, axis, -1) if given.ndim else np.broadcast_to(given, places.shape)
    add, equal = binary("add", dtype), integer("ieq", 64)
    for at, place in np.ndenumerate(places):
        row = rows[at[:-1]]
        for option in [place] if isinstance(place, int) else range(len(row)):
            new = add(row[option], given.item(at)) if adds else given.item(at)
            row[option] = select(equal(place, option), new, row[option], WIDTH[kind_of(dtype)])
    return np.moveaxis(rows, -1, axis)


def _join(dtype: Any, parts: list[Cells], axis: int = 0) -> Array:
    return np.concatenate([part.to(dtype) for part in parts if part.array.size], axis)


RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(_function, name) for name in _FUNCTIONS.split()},
    **{name: partial(_binary, name) for name in ("add", "sub", "mul")},
    **{name: partial(_signed, name) for name in ("neg", "abs")},
    **{name: partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{
        f"{family}_{name}": partial(_binary, name)
        for family in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    **{name: partial(_extreme, name) for name in ("max", "min")},
    **{f"{name}imum": partial(_binary, name) for name in ("max", "min")},
    **{f"a{name}": partial(_reduction, name) for name in ("max", "min")},
    **{f"arg{name}": partial(_place_of, name) for name in ("max", "min")},
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product),
    "round": partial(_function, "rint"),
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": partial(_remainder, "floor"),
    "fmod": partial(_remainder, "trunc"),
    "reciprocal": lambda dtype, x: _binary("div", dtype, 1, x),
    "rsqrt": lambda dtype, x: _power(dtype, x, -0.5),
    "pow": _power,
    "clamp": _clamp,
    "relu": lambda dtype, x: _binary("max", dtype, x, 0),
    "sign": _sign,
    "isnan": lambda dtype, x: _compare("ne", dtype, x, x),
    "logical_not": lambda dtype, x: each(negate, x.to(torch.bool)),
    "bitwise_not": lambda dtype, x: _binary("xor", dtype, x, -1),
    "where": lambda dtype, test, a, b: chosen(
        test.to(torch.bool), operand(a, dtype), operand(b, dtype), dtype
    ),
    "sum": partial(_reduction, "add"),
    "prod": partial(_reduction, "mul"),
    "any": partial(_reduction, "or"),
    "all": partial(_reduction, "and"),
    "cumsum": partial(_running, "add"),
    "var": _variance,
}
# These only move cells, so they work in the result's own dtype.
MOVERS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy"), lambda own, x, **_: x.to(own)),
    **dict.fromkeys(("copy", "fill"), lambda dtype, _, source, *__: operand(source, dtype)),
    "zero": lambda dtype, _: operand(0, dtype),
    "cat": _join,
    "flip": lambda dtype, x, axes: np.flip(x.array, tuple(axes)) if x.array.ndim else x.array,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
}
