"""What an oracle returns."""

from dataclasses import dataclass

import numpy as np

from basalt_cert.numerics.formats import Array


@dataclass(frozen=True)
class Reference:
    value: Array
    roundoff: Array  # the worst error of an honest kernel, before its result is rounded to the dtype
    magnitude: Array  # the sum of the terms' absolute values
    terms: int = 1
    nan_ok: Array | bool = False  # cells where some honest formulas give NaN and others the limit
    unjudged: Array | bool = False
    bits: Array | None = None  # for ops that only move data
    question: "Question | None" = None


@dataclass(frozen=True)
class Question:
    """A point on which the field has several legal answers. None stands for raising an exception."""

    topic: str
    answers: dict[str, Reference | None]
    judged: bool = True


def exactly(value: Array, bits: Array | None = None) -> Reference:
    return Reference(value, np.zeros(value.shape), np.abs(value), bits=bits)


def finite(x: Array) -> Array:
    """`x` with zero for NaN and Inf, so that a special value does not spoil other cells' bounds."""
    ordinary = np.isfinite(x)
    return x if ordinary.all() else np.where(ordinary, x, 0.0)
