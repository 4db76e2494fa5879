"""The expression language of bounds and signatures: Python's syntax, a few nodes, and never `eval`."""

import ast
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any

import numpy as np

from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.formats import FORMATS, gamma

MAX_LENGTH = 1000
MAX_DEPTH = 32

FUNCTIONS: dict[str, tuple[int, Callable[..., Any]]] = {
    "abs": (1, np.abs),
    "sqrt": (1, np.sqrt),
    "log2": (1, np.log2),
    "min": (2, np.minimum),
    "max": (2, np.maximum),
    "where": (3, np.where),
    "isnan": (1, np.isnan),
    "isinf": (1, np.isinf),
    "u": (1, lambda format: format.u),
    "tiny": (1, lambda format: format.tiny),
    "ulp": (2, lambda x, format: format.ulp(np.asarray(x))),
    "gamma": (2, lambda n, format: gamma(n, format.u)),
}

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Mod: np.mod,
    ast.Pow: np.float_power,
    ast.USub: np.negative,
    ast.Not: np.logical_not,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


@dataclass(frozen=True)
class Expression:
    tree: ast.expr

    def evaluate(self, variables: Mapping[str, Any]) -> Any:
        with np.errstate(all="ignore"):
            return _evaluate(self.tree, variables)


@cache
def parse(text: str, variables: Collection[str]) -> Expression:
    if len(text) > MAX_LENGTH:
        raise InputError(f"longer than the limit of {MAX_LENGTH} characters")
    try:
        tree = ast.parse(" ".join(text.split()), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(f"not an expression: {getattr(error, 'msg', error)}") from error
    _check(tree, variables, 1)
    return Expression(tree)


def _check(node: ast.expr, variables: Collection[str], depth: int) -> None:
    if depth > MAX_DEPTH:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH}")
    for child in _operands(node, variables):
        _check(child, variables, depth + 1)


def _operands(node: ast.expr, variables: Collection[str]) -> list[ast.expr]:
    match node:
        case ast.Constant(value=str()):
            return []
        case ast.Constant(value=int() | float() as number) if abs(number) < 1e300:
            return []
        case ast.Name(id=name):
            if name not in variables and name not in FORMATS:
                raise InputError(unknown("name", name, [*variables, *FORMATS]))
            return []
        case ast.Call(func=ast.Name(id=name), args=args, keywords=[]):
            if name not in FUNCTIONS:
                raise InputError(unknown("function", name, FUNCTIONS))
            if len(args) != FUNCTIONS[name][0]:
                raise InputError(f"{name}() takes {FUNCTIONS[name][0]} arguments, not {len(args)}")
            return args
        case ast.BinOp(op=ast.BitXor()):
            raise InputError("write a power as 2**-24, not with ^")
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return [left, right]
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return [operand]
        case ast.Compare(left=left, ops=[op], comparators=[right]) if type(op) in _OPERATORS:
            return [left, right]
        case ast.BoolOp(values=values):
            return values
    raise InputError(f"{ast.unparse(node)[:60]!r} is not part of the expression language")


def _evaluate(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    def value(child: ast.expr) -> Any:
        return _evaluate(child, variables)

    match node:
        case ast.Constant(value=int() | float() as number):
            return float(number)
        case ast.Constant(value=text):
            return text
        case ast.Name(id=name):
            return FORMATS[name] if name in FORMATS else variables[name]
        case ast.Call(func=ast.Name(id=name), args=args):
            return FUNCTIONS[name][1](*map(value, args))
        case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
            return _OPERATORS[type(op)](value(left), value(right))
        case ast.UnaryOp(op=op, operand=operand):
            return _OPERATORS[type(op)](value(operand))
        case ast.BoolOp(op=op, values=values):
            combine = np.logical_and if isinstance(op, ast.And) else np.logical_or
            return reduce(combine, map(value, values))
    raise AssertionError(f"parse() let {ast.dump(node)} through")
