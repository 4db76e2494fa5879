"""Tensors as arrays of terms, and the arithmetic on their cells."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch

from basalt_cert.proofs.ptx.evaluate import as_computed
from basalt_cert.proofs.ptx.isa.floats import compare
from basalt_cert.proofs.ptx.numbers import encode
from basalt_cert.proofs.ptx.spec import KINDS
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Value, both, either, make, negate
from basalt_cert.proofs.ptx.values import Binary, as_bits, as_float, convert, integer, real, resize, select

Array: TypeAlias = np.ndarray[Any, Any]  # of values

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def kind_of(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    if name != "bool" and name not in KINDS:
        raise Refused(f"the dtype {name} is not modelled")
    return KINDS.get(name, "pred")


def working(dtype: Any) -> Any:
    """PyTorch computes narrow floats as float32."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def each(function: Callable[..., Value], *arrays: Array) -> Array:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


@dataclass(frozen=True)
class Cells:
    array: Array
    dtype: Any

    def to(self, dtype: Any) -> Array:
        return self.array if dtype == self.dtype else each(_conversion(self.dtype, dtype), self.array)


def known_cells(tensor: Any) -> Cells:
    bits = tensor.detach().contiguous().reshape(-1).view(_BITS[tensor.element_size()]).tolist()
    values = [value % (1 << WIDTH[kind_of(tensor.dtype)]) for value in bits]
    return Cells(np.array(values, object).reshape(tensor.shape), tensor.dtype)


def number(value: float, dtype: Any) -> int:
    kind = kind_of(dtype)
    if kind in FLOATS:
        return encode(value, kind)
    return int(bool(value)) if kind == "pred" else int(value) % (1 << WIDTH[kind])


def operand(given: Cells | float, dtype: Any) -> Array:
    return given.to(dtype) if isinstance(given, Cells) else np.array(number(given, dtype), object)


def _sign(dtype: Any) -> str:
    return "s" if dtype.is_signed else "u"


def _conversion(source: Any, target: Any) -> Callable[[Value], Value]:
    old, new = kind_of(source), kind_of(target)
    if old == "pred":
        return lambda a: select(a, number(1, target), 0, WIDTH[new])
    if new == "pred":
        return lambda a: comparison("ne", source)(a, 0)
    if old in FLOATS and new in FLOATS:
        return lambda a: convert(a, old, new)
    if new in FLOATS:
        return lambda a: as_computed(make("from_int", new, as_bits(a, WIDTH[old]), data=_sign(source)))
    if old in FLOATS:
        return lambda a: as_computed(
            make("to_int", new, make("trunc", old, as_float(a, old)), data=_sign(target))
        )
    return lambda a: resize(a, WIDTH[old], WIDTH[new], source.is_signed)


def binary(name: str, dtype: Any) -> Binary:
    """One of add, sub, mul, div, min, max, and, or and xor."""
    kind = kind_of(dtype)
    if kind in FLOATS and name == "sub":
        return lambda a, b: real("add", kind, a, real("neg", kind, b))
    if kind in FLOATS:
        return lambda a, b: real(name, kind, a, b)
    if kind == "pred":
        logic: dict[str, Binary] = dict.fromkeys(("and", "mul", "min"), both)
        return (logic | {"xor": lambda a, b: select(a, negate(b), b, 1)}).get(name, either)
    prefix = "i" if name in ("add", "sub", "mul") else "" if name in ("and", "or", "xor") else _sign(dtype)
    return integer(prefix + name, WIDTH[kind])


def comparison(name: str, dtype: Any) -> Binary:
    kind = kind_of(dtype)
    if name == "ne":
        return lambda a, b: negate(comparison("eq", dtype)(a, b))
    if kind in FLOATS:
        return lambda a, b: compare(name, kind, a, b)
    equal, less = integer("ieq", WIDTH[kind]), integer(f"{_sign(dtype)}lt", WIDTH[kind])
    orderings: dict[str, Binary] = {
        "eq": equal,
        "lt": less,
        "gt": lambda a, b: less(b, a),
        "le": lambda a, b: negate(less(b, a)),
        "ge": lambda a, b: negate(less(a, b)),
    }
    return orderings[name]


def chosen(condition: Array, yes: Array, no: Array, dtype: Any) -> Array:
    width = WIDTH[kind_of(dtype)]
    return each(lambda c, a, b: select(c, a, b, width), condition, yes, no)
