"""Sums and products of two tensors, with NumPy's broadcasting."""

from typing import Any

import numpy as np

from basalt_cert.ops.model import Args, Variant
from basalt_cert.ops.shipped.define import Define, gradient_of, shipped
from basalt_cert.ops.shipped.real_sizes import CELLWISE

_WHOLE = np.s_[...]
# What is kept of `a` and of `b`, which are drawn as [R, N].
_BROADCASTS = {
    "none": (_WHOLE, _WHOLE),
    "row": (_WHOLE, np.s_[0]),
    "column": (_WHOLE, np.s_[:, :1]),
    "outer": (np.s_[:, :1], np.s_[:1]),
    "scalar": (np.s_[0, :1], _WHOLE),
    "no_axis": (_WHOLE, np.s_[0, 0, ...]),
}


def _cut_down(variant: Variant, args: Args) -> Args:
    kept = zip(args, _BROADCASTS[variant["broadcast"]], strict=False)
    return *(np.asarray(arg[part], order="C") for arg, part in kept), *args[2:]


def _binary(**more: Any) -> Define:
    return shipped(
        {"a": "[R, N]", "b": "[R, N]"},
        {"R": 4, "N": 32},
        long_axis="N",
        rows="R",
        own_variants=lambda dtype: {kind: {"broadcast": kind} for kind in _BROADCASTS},
        arrange=_cut_down,
        real_sizes=CELLWISE,
        **more,
    )


def _summed_to(like: Any, gradient: Any) -> Any:
    shape = (1, 1, *like.shape)[-2:]
    axes = tuple(axis for axis in (0, 1) if shape[axis] < gradient.shape[axis])
    return (gradient.sum(axis=axes) if axes else gradient).reshape(like.shape)


@_binary()
def add(a: Any, b: Any) -> Any:
    return a + b


@gradient_of(add, "[R, N]")
def add_backward(a: Any, b: Any, dy: Any) -> Any:
    return _summed_to(a, dy), _summed_to(b, dy)


@_binary(homogeneous={"a": 1, "b": 1})
def mul(a: Any, b: Any) -> Any:
    return a * b


@gradient_of(mul, "[R, N]")
def mul_backward(a: Any, b: Any, dy: Any) -> Any:
    return _summed_to(a, dy * b), _summed_to(b, dy * a)
