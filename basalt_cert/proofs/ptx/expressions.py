"""Arithmetic in a proof file, such as `(n + 127) // 128`. It is read, and never run."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from itertools import pairwise
from typing import Any

from basalt_cert.errors import InputError, unknown

MAX_LENGTH = 1000
_MAX_EXPONENT, _MAX_MAGNITUDE = 64, 1 << 128

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "min": min,
    "max": max,
    "cdiv": lambda a, b: -(-a // b),
    "next_power_of_2": lambda a: 1 << operator.index(max(a, 1) - 1).bit_length(),
}


@cache
def parse(text: str) -> ast.expr:
    if len(text) > MAX_LENGTH:
        raise InputError(f"an expression has at most {MAX_LENGTH:,} characters")
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        raise InputError(f"{text!r} is not an expression, such as '(n + 127) // 128'") from None


def evaluate(text: str, values: Mapping[str, int]) -> int | float:
    try:
        result = _value(parse(text), values)
    except (ArithmeticError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{text!r} has no value: {error}") from None
    return int(result) if isinstance(result, bool) else result


def whole(text: str, values: Mapping[str, int]) -> int:
    if not isinstance(result := evaluate(text, values), int):
        raise InputError(f"{text!r} is {result}, and no whole number; `//` divides whole numbers")
    return result


def _value(node: ast.expr, values: Mapping[str, int]) -> int | float:
    match node:
        case ast.Constant(int() | float() as number):
            return number
        case ast.Name(name):
            if name not in values:
                raise InputError(unknown("range", name, values) if values else f"[ranges] has no {name!r}")
            return values[name]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _apply(op, _value(operand, values))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _apply(op, _value(left, values), _value(right, values))
        case ast.Compare(first, ops, others) if all(type(op) in _OPERATORS for op in ops):
            pairs = pairwise(_value(side, values) for side in (first, *others))
            return all(_apply(op, *pair) for op, pair in zip(ops, pairs, strict=True))
        case ast.IfExp(test, yes, no):
            return _value(yes if _value(test, values) else no, values)
        case ast.Call(ast.Name(name), args, []) if name in _FUNCTIONS:
            result: int | float = _FUNCTIONS[name](*(_value(arg, values) for arg in args))
            return result
    raise InputError(
        f"{ast.unparse(node)!r} is not arithmetic, a comparison, or one of {', '.join(_FUNCTIONS)}"
    )


def _apply(op: ast.AST, *operands: float) -> int | float:
    if isinstance(op, ast.Pow | ast.LShift) and abs(operands[1]) > _MAX_EXPONENT:
        raise ValueError(f"an exponent is at most {_MAX_EXPONENT}")
    result = _OPERATORS[type(op)](*operands)
    if not isinstance(result, int | float) or abs(result) > _MAX_MAGNITUDE:
        raise ValueError("it is too large, or not real")
    return result
