"""The catalogue of ops: their operands, axes and oracles."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from basalt_cert.numerics.formats import DTYPES, FLOAT32, FORMATS, FP8_DTYPES, Format
from basalt_cert.numerics.oracles import gradients, indexing, moments, pointwise, softmax, sums
from basalt_cert.numerics.oracles.reference import Reference

Args: TypeAlias = tuple[Any, ...]
Sizes: TypeAlias = Mapping[str, int]

MAX_RANKS = 8
_DIFFERENTIATED = ("matmul", "attention", "softmax", "layernorm", "rmsnorm", "gather")
MASKS = ("none", "causal", "random")


@dataclass(frozen=True)
class Operand:
    name: str
    axes: str = ""  # one letter an axis
    lanes: str = ""  # the axis along which its slices never meet in a sum
    kind: Literal["real", "index", "mask", "eps", "rows", "dtype"] = "real"

    def shape(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(sizes[axis] for axis in self.axes)


@dataclass(frozen=True)
class Op:
    name: str
    oracle: Callable[..., Reference]
    operands: tuple[Operand, ...]
    result: str
    friendly: Sizes  # every axis, at the size that the smoke test uses
    roles: Mapping[str, str]  # the axes that a contract means by K, rows and width
    summed: str = ""  # the axis that may be reordered
    batch: str = ""  # an axis along which results are independent
    homogeneous: Mapping[str, int] = field(default_factory=dict)  # operand -> degree
    dtypes: tuple[str, ...] = DTYPES
    backward_of: str = ""  # then its last operand is dy, and its result the others' gradients, joined
    widens: bool = False  # fp8 in and float32 out, in whole tiles of 16

    @property
    def differentiated(self) -> tuple[Operand, ...]:
        return self.reals[:-1]

    @property
    def reals(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.kind == "real")

    def takes(self, kind: str) -> bool:
        return any(operand.kind == kind for operand in self.operands)

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)

    def variants(self, dtype: str) -> tuple[str, ...]:
        """What else tells its cases apart: the kind of mask, or the format cast to."""
        if self.takes("mask"):
            return MASKS
        if self.takes("dtype"):
            return (dtype,) if dtype in FP8_DTYPES else tuple(d for d in DTYPES if d != dtype)
        return ("",)

    def input_format(self, dtype: str) -> Format:
        """The fp8 checks of `cast` are of casts from float32 to that format."""
        return FLOAT32 if self.takes("dtype") and dtype in FP8_DTYPES else FORMATS[dtype]

    def result_format(self, dtype: str, variant: str) -> Format:
        return FLOAT32 if self.widens else FORMATS[variant if self.takes("dtype") else dtype]

    def fit(self, sizes: Sizes) -> dict[str, int]:
        """The nearest sizes that make sense: a window inside its image, and at most eight ranks."""
        if self.widens:
            return {axis: -(-sizes[axis] // 16) * 16 for axis in self.friendly}
        limits = {"h": sizes.get("H", 0), "w": sizes.get("W", 0), "P": MAX_RANKS}
        return {axis: min(sizes[axis], limits.get(axis, sizes[axis])) for axis in self.friendly}

    def sizes_of(self, args: Sequence[Any]) -> dict[str, int]:
        sizes: dict[str, int] = {}
        for operand, arg in zip(self.operands, args, strict=True):
            if operand.kind == "rows":
                sizes["R"] = arg
            elif operand.axes and arg is not None:
                sizes.update(zip(operand.axes, arg.shape, strict=True))
        return sizes

    def result_shape(self, sizes: Sizes) -> tuple[int, ...]:
        if self.backward_of:
            return (sum(math.prod(operand.shape(sizes)) for operand in self.differentiated),)
        if "h" in sizes:
            sizes = {**sizes, "Y": sizes["H"] - sizes["h"] + 1, "X": sizes["W"] - sizes["w"] + 1}
        return tuple(sizes[axis] for axis in self.result)

    def cell_name(self, sizes: Sizes, cell: Sequence[int]) -> str:
        """Such as y[0, 3], or dk[1, 0, 2] for a gradient."""
        name = "y"
        for operand in self.differentiated if self.backward_of else ():
            shape = operand.shape(sizes)
            if cell[0] < math.prod(shape):
                name, cell = f"d{operand.name}", [int(i) for i in np.unravel_index(cell[0], shape)]
                break
            cell = [cell[0] - math.prod(shape)]
        return f"{name}[{', '.join(map(str, cell))}]"

    def elements(self, sizes: Sizes) -> int:
        """The size of the largest array that judging a case needs, unfolded windows included."""
        shapes = [self.result_shape(sizes), *(operand.shape(sizes) for operand in self.operands)]
        unfolded = {"h": "BCHWhw", "T": "HST"}
        shapes += [tuple(sizes[a] for a in axes) for axis, axes in unfolded.items() if axis in sizes]
        return max(map(math.prod, shapes))


_X = Operand("x", "RN", "R")
_WEIGHT, _BIAS, _EPS = Operand("weight", "N"), Operand("bias", "N"), Operand("eps", kind="eps")
_A, _B = Operand("a", "MK", "M"), Operand("b", "KN", "N")
_INDEX = Operand("index", "I", kind="index")


def _rowwise(
    oracle: Callable[..., Reference],
    result: str,
    *others: Operand,
    homogeneous: Mapping[str, int] | None = None,
    dtypes: tuple[str, ...] = DTYPES,
) -> Op:
    sizes, roles = {"R": 4, "N": 32}, {"K": "N", "rows": "R"}
    return Op(
        oracle.__name__, oracle, (_X, *others), result, sizes, roles, "N", "R", homogeneous or {}, dtypes
    )


def _product(oracle: Callable[..., Reference], *others: Operand, homogeneous: Mapping[str, int]) -> Op:
    sizes, roles = {"M": 8, "K": 16, "N": 8}, {"K": "K", "rows": "M", "width": "N"}
    return Op(oracle.__name__, oracle, (_A, _B, *others), "MN", sizes, roles, "K", "M", homogeneous)


_CATALOGUE = (
    _product(sums.matmul, homogeneous={"a": 1, "b": 1}),
    _product(pointwise.linear_gelu, _BIAS, homogeneous={}),
    Op(
        "conv2d",
        sums.conv2d,
        (Operand("x", "BCHW", "B"), Operand("w", "OChw", "O")),
        "BOYX",
        friendly={"B": 2, "C": 4, "H": 2, "W": 3, "O": 4, "h": 2, "w": 2},
        roles={"K": "C", "rows": "B", "width": "O"},
        summed="C",
        batch="B",
        homogeneous={"x": 1, "w": 1},
    ),
    Op(
        "attention",
        softmax.attention,
        (
            Operand("q", "HSD", "S"),
            Operand("k", "HTD", "H"),
            Operand("v", "HTD", "D"),
            Operand("mask", "ST", kind="mask"),
        ),
        "HSD",
        friendly={"H": 2, "S": 8, "T": 16, "D": 8},
        roles={"K": "T", "rows": "S", "width": "D"},
        summed="T",
        batch="S",
        homogeneous={"v": 1},
    ),
    _rowwise(sums.reduce_sum, "R", homogeneous={"x": 1}),
    _rowwise(pointwise.reduce_max, "R", homogeneous={"x": 1}),
    _rowwise(moments.variance, "R", homogeneous={"x": 2}),
    _rowwise(softmax.logsumexp, "R"),
    _rowwise(sums.cumsum, "RN", homogeneous={"x": 1}),
    _rowwise(softmax.softmax, "RN"),
    _rowwise(pointwise.relu, "RN", homogeneous={"x": 1}),
    _rowwise(pointwise.gelu, "RN"),
    _rowwise(pointwise.exp, "RN"),
    _rowwise(moments.layernorm, "RN", _WEIGHT, _BIAS, _EPS),
    _rowwise(moments.rmsnorm, "RN", _WEIGHT, _EPS, homogeneous={"weight": 1}),
    _rowwise(
        pointwise.cast, "RN", Operand("dtype", kind="dtype"), homogeneous={"x": 1}, dtypes=DTYPES + FP8_DTYPES
    ),
    _rowwise(indexing.transpose, "NR", homogeneous={"x": 1}),
    Op(
        "gather",
        indexing.gather,
        (Operand("table", "RN", "R"), _INDEX),
        "IN",
        friendly={"R": 16, "N": 8, "I": 8},
        roles={"K": "R", "rows": "I", "width": "N"},
        batch="I",
        homogeneous={"table": 1},
    ),
    Op(
        "scatter_add",
        indexing.scatter_add,
        (Operand("values", "IN", "N"), _INDEX, Operand("rows", kind="rows")),
        "RN",
        friendly={"I": 16, "N": 8, "R": 4},
        roles={"K": "I", "rows": "R", "width": "N"},
        summed="I",
        batch="N",
        homogeneous={"values": 1},
    ),
    Op(
        "all_reduce",
        sums.all_reduce,
        (Operand("shards", "PN", "N"),),
        "PN",
        friendly={"P": 4, "N": 32},
        roles={"K": "N", "rows": "P"},
        summed="P",
        batch="N",
        homogeneous={"shards": 1},
    ),
)


def _backward(op: Op) -> Op:
    operands = (*op.operands, Operand("dy", op.result, op.result[0]))
    oracle, name = getattr(gradients, op.name), f"{op.name}_backward"
    return Op(name, oracle, operands, "", op.friendly, op.roles, homogeneous={"dy": 1}, backward_of=op.name)


OPS = {op.name: op for op in _CATALOGUE}
OPS["matmul_fp8"] = replace(
    OPS["matmul"], name="matmul_fp8", friendly=dict.fromkeys("MKN", 16), dtypes=FP8_DTYPES, widens=True
)
OPS |= {op.name: op for op in (_backward(OPS[name]) for name in _DIFFERENTIATED)}
