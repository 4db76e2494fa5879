"""Sizes: formulas over an op's axes, and the values that an axis may take."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from msgspec import Struct

from basalt_cert.errors import InputError, unknown

Sizes: TypeAlias = Mapping[str, int]
MAX_SIZE, MAX_FORMULA, MAX_LISTED = 10**12, 100, 1000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.FloorDiv: operator.floordiv,
}


@dataclass(frozen=True)
class Formula:
    """Such as `N`, `2*N`, `K/G` or `N-1`."""

    text: str
    tree: ast.expr
    axes: tuple[str, ...]

    def __call__(self, sizes: Sizes) -> Any:
        return sizes[self.text] if self.text in sizes else _value(self.tree, sizes)

    def divisions(self, sizes: Sizes) -> list[tuple[str, int]]:
        """Each axis that is divided, with its divisor."""
        return [
            (node.left.id, _value(node.right, sizes))
            for node in ast.walk(self.tree)
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Div | ast.FloorDiv)
            if isinstance(node.left, ast.Name)
        ]


def _value(node: ast.expr, sizes: Sizes) -> Any:
    match node:
        case ast.Name(id=name):
            return sizes[name]
        case ast.Constant(value=int() | float() as number):
            return number
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, sizes)
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_value(left, sizes), _value(right, sizes))
    raise ValueError


@cache
def formula(text: str) -> Formula:
    text = text.strip()
    if len(text) > MAX_FORMULA:
        raise InputError(f"a size is longer than the limit of {MAX_FORMULA} characters")
    try:
        tree = ast.parse(text, mode="eval").body
        axes = tuple(dict.fromkeys(node.id for node in ast.walk(tree) if isinstance(node, ast.Name)))
        _value(tree, {axis: 1009 + 12 * number for number, axis in enumerate(axes)})
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, OverflowError):
        raise InputError(f"{text!r} is not a number, an axis or a formula such as 2*N") from None
    return Formula(text, tree, axes)


def size_range(value: object) -> range:
    match = re.fullmatch(r"\s*(\d{1,12})\s*(?:\.\.\s*(\d{1,12})\s*)?", str(value))
    sizes = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not sizes or sizes[0] < 1:
        raise InputError(f'{value!r} is not a size of 1 or more, nor a range such as "129..256"')
    return sizes


class Allowed(Struct, frozen=True, omit_defaults=True):
    """The sizes that one axis may take."""

    only: tuple[int, ...] = ()
    min: int = 1
    max: int = MAX_SIZE
    multiple_of: int = 1
    same_as: str = ""

    @property
    def sizes(self) -> "range | tuple[int, ...]":
        evenly = range(-(-self.min // self.multiple_of) * self.multiple_of, self.max + 1, self.multiple_of)
        return tuple(size for size in self.only if size in evenly) if self.only else evenly

    def nearest(self, size: int, skip: int = 0) -> int:
        """The first from `size` up, or else the largest; then `skip` further on, wrapping round."""
        sizes = self.sizes
        if isinstance(sizes, range):
            place = max(-(-(size - sizes.start) // sizes.step), 0)
        else:
            place = sum(each < size for each in sizes)
        return sizes[(min(place, len(sizes) - 1) + skip) % len(sizes)]

    def __and__(self, other: "Allowed") -> "Allowed":
        only = [size for size in self.only or other.only if size in (other.only or self.only)]
        return Allowed(
            tuple(only or [0] * bool(self.only)),
            max(self.min, other.min),
            min(self.max, other.max),
            math.lcm(self.multiple_of, other.multiple_of),
            self.same_as or other.same_as,
        )

    def __str__(self) -> str:
        if self.same_as or self.only:
            return self.same_as or "|".join(map(str, self.sizes))
        span = f"{self.sizes[0]}..{self.max if self.max < MAX_SIZE else ''}"
        return span + f" in steps of {self.multiple_of}" * (self.multiple_of > 1)


def allowed(said: object, axes: tuple[str, ...]) -> Allowed:
    """From a list, a range such as "1..4096", a table such as {"multiple_of": 128}, or another axis."""
    if isinstance(said, dict):
        for key in said.keys() - {"min", "max", "multiple_of"}:
            raise InputError(unknown("key", str(key), ("min", "max", "multiple_of")))
        limits: dict[str, Any] = {key: size_range(value)[0] for key, value in said.items()}
        found = Allowed(**limits)
    elif isinstance(said, list | tuple | range):
        if said[MAX_LISTED:]:
            raise InputError(
                f'lists more sizes than the limit of {MAX_LISTED:,}; give a range such as "1..4096"'
            )
        found = Allowed(only=tuple(sorted({size_range(size)[0] for size in said})) or (0,))
    elif isinstance(said, str) and said.isidentifier():
        if said not in axes:
            raise InputError(unknown("axis", said, axes))
        found = Allowed(same_as=said)
    else:
        found = Allowed(min=size_range(said)[0], max=size_range(said)[-1])
    if not found.sizes:
        raise InputError(f"{said!r} allows no size")
    return found
