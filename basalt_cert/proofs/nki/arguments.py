"""The arguments in a proof file: tensors, ranges, literals, and objects of the kernel's own classes."""

import ast
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.formats import format_name
from basalt_cert.proofs.nki import scalars, syntax
from basalt_cert.proofs.nki.machine import DType, Storage, Tensor
from basalt_cert.proofs.nki.stops import Place
from basalt_cert.proofs.nki.terms import Int, interval
from basalt_cert.proofs.nki.tiles import DTYPES


@dataclass
class Builder:
    """Builds the arguments of one run. Each program of a launch gets the same tensors, and new objects."""

    values: Mapping[str, Int]
    place: Place
    outputs: frozenset[str]
    resolve: Callable[[str], Any]  # from a dotted name to what the kernel's file knows by it
    tensors: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # by parameter, and order within it

    def argument(self, name: str, given: Any) -> Any:
        made = 0

        def tensor(dtype: str, extents: ast.expr) -> Tensor:
            nonlocal made
            made += 1
            if (name, made) not in self.tensors:
                self.tensors[name, made] = self._tensor(name, dtype, extents)
            return self.tensors[name, made]

        def build(node: ast.expr) -> Any:
            match node:
                case ast.Subscript(ast.Name(dtype), extents):
                    return tensor(dtype, extents)
                case ast.Tuple(parts) | ast.List(parts):
                    return tuple(map(build, parts))
                case ast.Name(word) if word in DTYPES and word not in self.values:
                    return DTYPES[word]
                case ast.Constant() | ast.UnaryOp(ast.USub(), ast.Constant(float())):
                    return ast.literal_eval(node)
                case ast.Attribute() if dotted := _dotted(node):
                    return self.resolve(dotted)
                case ast.Call(maker, args, keywords) if _dotted(maker) and all(k.arg for k in keywords):
                    named = {str(keyword.arg): build(keyword.value) for keyword in keywords}
                    return _made(self.resolve(_dotted(maker)), [*map(build, args)], named, node)
            return integer(node, self.values)

        def walk(part: Any) -> Any:
            if isinstance(part, list):
                return tuple(map(walk, part))
            if not isinstance(part, str | int | float):
                raise InputError(f"a {type(part).__name__} is not a tensor, a range or a literal")
            return build(parse(part)) if isinstance(part, str) else part

        return walk(given)

    def _tensor(self, name: str, dtype: str, extents: ast.expr) -> Tensor:
        parts = extents.elts if isinstance(extents, ast.Tuple) else [extents]
        shape = tuple(integer(part, self.values) for part in parts)
        storage = Storage(
            f"`{name}`",
            "HBM",
            _dtype(dtype),
            self.place,
            shape,
            is_argument=name not in self.outputs,
            is_shared=True,
        )
        return Tensor(storage, shape, shape)


def _made(maker: Any, args: list[Any], named: dict[str, Any], node: ast.expr) -> Any:
    try:
        return maker(*args, **named)
    except (TypeError, ValueError) as error:  # from the call itself: the interpreter lets none out of a body
        raise InputError(f"`{ast.unparse(node)}` cannot be made: {error}") from error


def _dotted(node: ast.expr) -> str:
    """`a.b.c` as text, or nothing if `node` is not of that form."""
    if isinstance(node, ast.Attribute):
        return (owner := _dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def parse(text: str) -> ast.expr:
    try:
        return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise InputError(
            f'{text!r} is not a tensor such as "float32[M, 128]", a range or a literal'
        ) from error


def _dtype(spelling: str) -> DType:
    if spelling in DTYPES:
        return DTYPES[spelling]
    if re.fullmatch(r"tf32|tensorfloat32", spelling):
        return DTYPES["tfloat32"]
    return DTYPES[format_name(spelling, tuple(DTYPES))]


def integer(node: ast.expr, values: Mapping[str, Int]) -> Int:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.Name(name) if name in values:
            return values[name]
        case ast.Name(name):
            raise InputError(unknown("range", name, values) if values else f"{name!r} is not under [ranges]")
        case ast.UnaryOp(ast.USub(), operand):
            return -integer(operand, values)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.FloorDiv() as op, right):
            a, b = integer(left, values), integer(right, values)
            if isinstance(op, ast.FloorDiv) and interval(b)[0] < 1:
                raise InputError(f"the divisor in `{ast.unparse(node)}` must be positive")
            return scalars.OPERATORS[syntax.OPERATORS[type(op)]](a, b)
    raise InputError(f"`{ast.unparse(node)}` is not made of whole numbers, ranges and + - * //")
