"""An op's inputs, as `@op(inputs=...)` writes them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, OPTIONAL_DTYPES, format_name
from basalt_cert.ops.axes import Formula, Sizes, formula

MAX_INPUTS, MAX_RANK, MAX_VALUES, MAX_LENGTH = 32, 8, 32, 1000
WHOLE_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64")
_TENSOR = re.compile(r"\s*([\w.]*)\s*\[([^\[\]]*)\]\s*(?:in\s+(.+?)\s*\.\.\s*([^.].*?)\s*)?")


class Kind(Enum):
    REAL = auto()
    WHOLE = auto()  # a tensor of integers or booleans
    GIVEN = auto()  # a tensor of an example, which no probe may fill with values of its own
    GRADIENT = auto()  # of one of the results, and so of its shape and dtype
    PARAMETER = auto()
    SIZE = auto()  # the size of an axis, as a plain integer


@dataclass(frozen=True)
class Operand:
    name: str
    kind: Kind
    dims: tuple[Formula, ...] = ()
    dtype: str = ""  # empty for the dtype under test
    limits: tuple[Formula, Formula] | None = None  # of its values, inclusive
    values: tuple[Any, ...] = ()  # of a parameter
    draw: Callable[[Any], Any] | None = None  # its ordinary value, where the usual one will not do

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """Its dimensions as text, so that an axis is among them only where it is a dimension by itself."""
        return tuple(dim.text for dim in self.dims)

    @property
    def is_tensor(self) -> bool:
        return self.kind in (Kind.REAL, Kind.WHOLE, Kind.GIVEN)

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple([dim(sizes) for dim in self.dims])


def operand(name: str, said: object) -> Operand:
    if isinstance(said, Operand):
        return said
    if isinstance(said, list | tuple):
        return Operand(name, Kind.PARAMETER, values=_parameter_values(said))
    if isinstance(said, str) and len(said) > MAX_LENGTH:
        raise InputError(f"is longer than the limit of {MAX_LENGTH:,} characters")
    if not (isinstance(said, str) and (match := _TENSOR.fullmatch(said))):
        raise InputError(f'{said!r} is neither a tensor such as "[R, N]" nor a list of values such as [1e-5]')
    dtype, dims, low, high = match.groups()
    dtype = dtype.lower().rpartition(".")[2]
    if dtype and dtype not in WHOLE_DTYPES:
        dtype = format_name(dtype, DTYPES + OPTIONAL_DTYPES + FP8_DTYPES + WHOLE_DTYPES)
    sizes = tuple(map(formula, dims.rstrip(", ").split(","))) if dims.strip() else ()
    if len(sizes) > MAX_RANK:
        raise InputError(f"has more dimensions than the limit of {MAX_RANK}")
    for size in sizes:
        if re.search(r"\.|\d[eE]", size.text) or (not size.axes and size({}) < 1):
            raise InputError(f"{size.text!r} is not a size of 1 or more")
    limits = (formula(low), formula(high)) if low else None
    if limits and not (limits[0].axes or limits[1].axes) and limits[0]({}) > limits[1]({}):
        raise InputError(f"the range {low}..{high} is empty")
    return Operand(name, Kind.WHOLE if dtype in WHOLE_DTYPES else Kind.REAL, sizes, dtype, limits)


def _parameter_values(values: list[Any] | tuple[Any, ...]) -> tuple[Any, ...]:
    if not 0 < len(values) <= MAX_VALUES:
        raise InputError(f"a parameter needs 1 to {MAX_VALUES} values to try")
    for value in values:
        if value is not None and type(value) not in (bool, int, float, str):
            raise InputError(f"{value!r} is not a number, a string, True, False or None")
    return tuple(values)


def parse_inputs(inputs: object) -> tuple[Operand, ...]:
    if not isinstance(inputs, Mapping) or not 0 < len(inputs) <= MAX_INPUTS:
        raise InputError(f'inputs must be a dict of 1 to {MAX_INPUTS} entries, such as {{"x": "[R, N]"}}')
    operands = []
    for name, said in inputs.items():
        try:
            operands.append(operand(str(name), said))
        except InputError as error:
            raise InputError(f"input {name!r}: {error}") from None
    if not any(each.is_tensor for each in operands):
        raise InputError("inputs holds no tensor")
    axes = axes_of(operands)
    for each in operands:
        if each.kind == Kind.PARAMETER and each.name in axes:
            raise InputError(f"{each.name!r} is both a parameter and an axis")
        for axis in (axis for limit in each.limits or () for axis in limit.axes if axis not in axes):
            raise InputError(f"input {each.name!r}: {unknown('axis', axis, axes)}")
    return tuple(operands)


def axes_of(operands: list[Operand] | tuple[Operand, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(axis for each in operands for dim in each.dims for axis in dim.axes))
