"""What each operation means on known numbers: integers as bits, floats as mpmath's reals."""

import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import mpmath

from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, largest

Real: TypeAlias = Any  # mpmath has no types

mp = mpmath.mp.clone()
mp.prec = 400
# What is left of a sum below this share of its operands is the noise of our own finite precision.
_NOISE = mp.ldexp(1, -330)
_HUGE = mp.ldexp(1, 200)


def signed(bits: int, width: int) -> int:
    return bits - (bits >> width - 1 << width)


def _quotient(a: int, b: int) -> int:
    if b == 0:  # PTX leaves this open. The solver's choice keeps the two in step.
        return -1 if a >= 0 else 1
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


# Functions of the width and the operands. The caller cuts the result to the width.
INTEGER: dict[str, Callable[..., int]] = {
    "iadd": lambda _, a, b: a + b,
    "isub": lambda _, a, b: a - b,
    "imul": lambda _, a, b: a * b,
    "and": lambda _, a, b: a & b,
    "or": lambda _, a, b: a | b,
    "xor": lambda _, a, b: a ^ b,
    "shl": lambda w, a, b: a << min(b, w),
    "ushr": lambda w, a, b: a >> min(b, w),
    "sshr": lambda w, a, b: signed(a, w) >> min(b, w),
    "udiv": lambda _, a, b: _quotient(a, b),
    "urem": lambda _, a, b: a - b * _quotient(a, b),
    "sdiv": lambda w, a, b: _quotient(signed(a, w), signed(b, w)),
    "srem": lambda w, a, b: a - b * _quotient(signed(a, w), signed(b, w)),
    "umin": lambda _, a, b: min(a, b),
    "umax": lambda _, a, b: max(a, b),
    "smin": lambda w, a, b: min(signed(a, w), signed(b, w)),
    "smax": lambda w, a, b: max(signed(a, w), signed(b, w)),
    "ieq": lambda _, a, b: int(a == b),
    "ult": lambda _, a, b: int(a < b),
    "slt": lambda w, a, b: int(signed(a, w) < signed(b, w)),
    "popc": lambda _, a: a.bit_count(),
    "clz": lambda w, a: w - a.bit_length(),
    "brev": lambda w, a: int(f"{a:0{w}b}"[::-1], 2),
}


def decode(bits: int, kind: str) -> Real:
    exponent_bits, fraction_bits = FLOATS[kind]
    sign = -1 if bits >> WIDTH[kind] - 1 else 1
    exponent, fraction = divmod(bits & (1 << WIDTH[kind] - 1) - 1, 1 << fraction_bits)
    if exponent << fraction_bits | fraction > largest(kind):
        return mp.nan if fraction else sign * mp.inf
    bias = (1 << exponent_bits - 1) - 1
    whole = fraction | bool(exponent) << fraction_bits
    return mp.ldexp(sign * whole, max(exponent, 1) - bias - fraction_bits)


def encode(number: Real, kind: str, mode: str = "rn") -> int:
    """The bits of `number`, rounded in one of PTX's modes. Zero has no sign here."""
    exponent_bits, fraction_bits = FLOATS[kind]
    x = mp.mpf(number)
    infinity, sign = largest(kind) + 1, int(x < 0) << WIDTH[kind] - 1
    if mp.isnan(x):
        return infinity | 1 << fraction_bits - 1
    if not x or mp.isinf(x):
        return sign | infinity if x else 0
    bias = (1 << exponent_bits - 1) - 1
    exponent = max(int(mp.frexp(x)[1]) - 1, 1 - bias)
    steps = abs(int(REAL[ROUNDINGS[mode]](mp.ldexp(x, fraction_bits - exponent))))
    stays_finite = mode in ("rz", "rp" if sign else "rm")
    return sign | min((exponent + bias - 1 << fraction_bits) + steps, infinity - stays_finite)


def _add(a: Real, b: Real) -> Real:
    total = a + b
    return mp.zero if abs(total) < abs(a) * _NOISE else total


def _equal(a: Real, b: Real) -> bool:
    return bool(a == b or _add(a, -b) == 0)


def _whole(rounding: Callable[[Real], Real]) -> Callable[[Real], Real]:
    def rounded(x: Real) -> Real:
        if not mp.isfinite(x):
            return x
        return mp.nint(x) if _equal(x, mp.nint(x)) else rounding(x)

    return rounded


def _real(function: Callable[..., Real]) -> Callable[..., Real]:
    """NaN outside the domain, and an infinite argument in place of one that would take for ever."""

    def guarded(*args: Real) -> Real:
        if any(mp.isnan(x) for x in args):
            return mp.nan
        try:
            result = function(*(mp.sign(x) * mp.inf if abs(x) > _HUGE else x for x in args))
        except (ArithmeticError, ValueError):
            return mp.nan
        return result if isinstance(result, mp.mpf) else mp.nan

    return guarded


ROUNDINGS = {"rn": "rint", "rz": "trunc", "rm": "floor", "rp": "ceil"}

REAL: dict[str, Callable[..., Real]] = {
    "cvt": lambda a: a,
    "neg": operator.neg,
    "abs": abs,
    "add": _add,
    "mul": operator.mul,
    "fma": lambda a, b, c: _add(a * b, c),
    "div": lambda a, b: a / b if b else a * mp.inf,
    "min": lambda a, b: b if mp.isnan(a) or b < a else a,
    "max": lambda a, b: b if mp.isnan(a) or b > a else a,
    "copysign": lambda sign, size: -abs(size) if sign < 0 else abs(size),
    "eq": _equal,
    "lt": lambda a, b: a < b and not _equal(a, b),
    "le": lambda a, b: a < b or _equal(a, b),
    "rint": _whole(mp.nint),
    "floor": _whole(mp.floor),
    "ceil": _whole(mp.ceil),
    "trunc": _whole(lambda x: mp.floor(x) if x > 0 else mp.ceil(x)),
    "sqrt": lambda a: mp.sqrt(a) if a >= 0 else mp.nan,
    "log": lambda a: mp.log(a) if a >= 0 else mp.nan,
    "log2": lambda a: REAL["log"](a) / mp.ln2,
    "log10": lambda a: REAL["log"](a) / mp.ln10,
    "log1p": lambda a: REAL["log"](1 + a),
    "exp2": _real(lambda a: mp.power(2, a)),
    "exp10": _real(lambda a: mp.power(10, a)),
    **{
        name: _real(getattr(mp, name))
        for name in ("exp", "expm1", "tanh", "sinh", "cosh", "erf", "erfc", "sin", "cos")
    },
}
