"""Floating-point formats and the arithmetic of their spacing."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from basalt_cert.errors import InputError, unknown

Array: TypeAlias = NDArray[Any]

VAST = 2.0**500  # stands for any finite number too large for float64
_EXPONENT_BITS = 0x7FF << 52
_COARSEST_GRAIN = (1023 + 200) << 52  # the bits of 2^200


@dataclass(frozen=True)
class Format:
    name: str
    bits: int  # significant bits, the hidden one included
    min_exponent: int  # of the smallest normal number
    largest: float

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        return storage(self.name)

    @cached_property
    def u(self) -> float:
        """Unit roundoff: the relative error of one rounding to nearest."""
        return 2.0**-self.bits

    @cached_property
    def tiny(self) -> float:
        """The smallest normal number."""
        return 2.0**self.min_exponent

    @cached_property
    def least(self) -> float:
        """The smallest subnormal number."""
        return 2.0 ** (self.min_exponent - self.bits + 1)

    @cached_property
    def overflow(self) -> float:
        """Values from here on round past the largest number."""
        return self.largest + float(self.ulp(np.asarray(self.largest))) / 2

    @property
    def has_infinity(self) -> bool:
        return not self.name.endswith(("fn", "fnuz"))

    def ulp(self, x: Array) -> Array:
        # Clearing the sign and the fraction of a double leaves the power of two below it.
        power = (np.asarray(x, np.float64).view(np.int64) & _EXPONENT_BITS).view(np.float64)
        return np.asarray(np.minimum(np.maximum(power, self.tiny), 2.0**1023) * 2.0 ** (1 - self.bits))

    def round(self, x: Array) -> Array:
        """Nearest, ties to even, in one step and with no limit on the exponent above."""
        ulp = self.ulp(x)
        return np.asarray(np.rint(x / ulp) * ulp)

    def is_subnormal(self, x: Array) -> Array:
        return np.asarray((x != 0) & (np.abs(x) < self.tiny))

    def store(self, x: Array) -> Array:
        # Through float32 on purpose: libraries differ on whether they round a double once or twice.
        return np.asarray(x, np.float32 if self.bits <= 24 else np.float64).astype(self.dtype, copy=False)


FLOAT32 = Format("float32", 24, -126, (2 - 2.0**-23) * 2.0**127)
# The oracle is itself float64. So it may err as much as the kernel, which costs one bit, and it needs room
# above and below, which leaves float32's range.
FLOAT64 = Format("float64", 52, FLOAT32.min_exponent, FLOAT32.largest)
TF32 = Format("tf32", 11, -126, (2 - 2.0**-10) * 2.0**127)
FLOAT16 = Format("float16", 11, -14, 65504.0)
BFLOAT16 = Format("bfloat16", 8, -126, (2 - 2.0**-7) * 2.0**127)
E4M3 = Format("float8_e4m3fn", 4, -6, 448.0)
E5M2 = Format("float8_e5m2", 3, -14, 57344.0)
# MI300's. They have no Inf, and their one NaN has the bits of -0.
E4M3_FNUZ = Format("float8_e4m3fnuz", 4, -7, 240.0)
E5M2_FNUZ = Format("float8_e5m2fnuz", 3, -15, 57344.0)

FORMATS = {f.name: f for f in (FLOAT64, FLOAT32, TF32, FLOAT16, BFLOAT16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ)}
DTYPES = (FLOAT32.name, FLOAT16.name, BFLOAT16.name)
OPTIONAL_DTYPES = (FLOAT64.name,)  # tested only where they are asked for
OCP_FP8_DTYPES = (E4M3.name, E5M2.name)
FNUZ_DTYPES = (E4M3_FNUZ.name, E5M2_FNUZ.name)  # optional too, but on a card that computes in them
FP8_DTYPES = OCP_FP8_DTYPES + FNUZ_DTYPES

_SPELLINGS = {
    **dict.fromkeys(("fp64", "f64", "double"), FLOAT64.name),
    **dict.fromkeys(("fp32", "f32", "float", "single"), FLOAT32.name),
    **dict.fromkeys(("fp16", "f16", "half"), FLOAT16.name),
    **dict.fromkeys(("e4m3", "fp8_e4m3", "float8_e4m3"), E4M3.name),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), E5M2.name),
    **dict.fromkeys(("e4m3fnuz", "fp8_e4m3fnuz"), E4M3_FNUZ.name),
    **dict.fromkeys(("e5m2fnuz", "fp8_e5m2fnuz"), E5M2_FNUZ.name),
    "bf16": BFLOAT16.name,
    "tensorfloat32": TF32.name,
}


def format_name(spelling: str, among: tuple[str, ...] = DTYPES + OPTIONAL_DTYPES + FP8_DTYPES) -> str:
    """The proper name for any usual spelling of a format."""
    plain = spelling.strip().lower().rpartition(".")[2]
    name = _SPELLINGS.get(plain, plain)
    if name not in among:
        raise InputError(unknown("dtype", spelling, among))
    return name


@cache
def storage(name: str) -> np.dtype[Any]:
    """The NumPy dtype of that name, those of `ml_dtypes` included."""
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name, name))
    return dtype


@cache
def name_of(dtype: np.dtype[Any]) -> str:
    """`dtype.name`, which NumPy works out afresh, and slowly, each time."""
    return dtype.name


def wide(x: Array) -> Array:
    return x.astype(np.float64)


def is_real(x: object) -> bool:
    """Whether it is an array of floating-point numbers, those of `ml_dtypes` included."""
    return isinstance(x, np.ndarray) and name_of(x.dtype) in FORMATS


def finite(x: Array) -> Array:
    """`x` with zero for NaN and Inf, so that a special value does not spoil other cells' bounds."""
    ordinary = np.isfinite(x)
    return x if np.count_nonzero(ordinary) == ordinary.size else np.where(ordinary, x, 0.0)


def bits_of(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def quantum(x: Array) -> float:
    """The largest power of two that divides every finite value."""
    words = np.abs(np.atleast_1d(x)).view(np.int64)
    # Clearing the lowest set bit takes off that bit's value. A power of two is its own lowest bit.
    cleared = ((words & (words - 1)) * (words << 12 != 0)).view(np.float64)
    grains = words.view(np.float64) - cleared
    # As unsigned numbers less one, zeros and NaN are the largest. A masked minimum is three times as slow.
    least = (grains.view(np.uint64) - 1).min(initial=_COARSEST_GRAIN - 1) + 1
    return float(least.view(np.float64))


def gamma(n: float, u: float) -> float:
    """The worst relative error of `n` roundings in a row: (1 + u)^n - 1."""
    return math.expm1(min(n * math.log1p(u), 100.0))
