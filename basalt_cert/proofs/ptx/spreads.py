"""Integers that are known in each of several blocks, but differ between them.

With these, one run stands for many blocks. A spread is a term, so whatever has no rule for it here treats it
as unknown, and the flag PER_BLOCK shows where it went.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from basalt_cert.proofs.ptx.numbers import INTEGER, signed
from basalt_cert.proofs.ptx.stops import NotAlike
from basalt_cert.proofs.ptx.terms import FREE, PER_BLOCK, WIDTH, Term, Value, make, remembered

# A number for each block, as signed. They are int64, whose arithmetic wraps, or past 64 bits Python's own.
Numbers: TypeAlias = np.ndarray[Any, Any]

COMPARISONS = ("ieq", "ult", "slt")
# What gives the same as `numbers.INTEGER` where nothing is negative, and much faster.
_AT_ONCE: dict[str, np.ufunc] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "imul": np.multiply,
    "isub": np.subtract,
    "ieq": np.equal,
    **dict.fromkeys(("slt", "ult"), np.less),
    **dict.fromkeys(("sdiv", "udiv"), np.floor_divide),
    **dict.fromkeys(("srem", "urem"), np.remainder),
    **dict.fromkeys(("sshr", "ushr"), np.right_shift),
    **dict.fromkeys(("smin", "umin"), np.minimum),
    **dict.fromkeys(("smax", "umax"), np.maximum),
}
_FOR_ANY_SIGN = ("and", "or", "xor", "imul", "isub", "ieq", "slt", "smin", "smax")


@dataclass(frozen=True, eq=False)
class Shifts:
    """For each block, its value less the first block's. Equal ones are one object."""

    each: Numbers
    low: int
    high: int
    step: int  # divides them all


@remembered
def _namesakes(count: int, low: int, high: int, last: int) -> list[Shifts]:
    return []


def _shifts(each: Numbers) -> Shifts | None:
    low, high = int(each.min()), int(each.max())
    if low == high:
        return None
    known = _namesakes(len(each), low, high, int(each[-1]))
    if not (
        found := next(
            (other for other in known if other.each.dtype == each.dtype and np.array_equal(other.each, each)),
            None,
        )
    ):
        known.append(found := Shifts(each, low, high, abs(int(np.gcd.reduce(each)))))
    return found


def _wrapped(numbers: Numbers, width: int) -> Numbers:
    """Their low bits."""
    if numbers.dtype != object and width <= 64:
        return numbers << 64 - width >> 64 - width
    wide: Numbers = (numbers.astype(object) + (1 << width - 1)) % (1 << width) - (1 << width - 1)
    return wide.astype(np.int64) if width <= 64 else wide


def _spread(first: int, shifts: Shifts | None, width: int) -> Value:
    first &= (1 << width) - 1
    return make("spread", f"b{width}", data=(first, shifts), flags=FREE | PER_BLOCK) if shifts else first


def spread_of(values: Sequence[int] | Numbers, width: int) -> Value:
    numbers = _wrapped(values if isinstance(values, np.ndarray) else np.array(values, object), width)
    return _spread(int(numbers[0]), _shifts(_wrapped(numbers - numbers[0], width)), width)


def is_known(value: Value) -> bool:
    return isinstance(value, int) or value.op == "spread"


def _values(value: Value, width: int) -> Numbers:
    """Just one, if they are all the same."""
    first, shifts = (value, None) if isinstance(value, int) else value.data
    numbers = np.array([signed(first, width)], np.int64 if width <= 64 else object)
    return _wrapped(shifts.each + numbers, width) if shifts else numbers


def _unsigned(numbers: Numbers, width: int) -> Numbers:
    bits: Numbers = (numbers if width < 64 else numbers.astype(object)) & (1 << width) - 1
    return bits


@remembered
def _mixed(a: Shifts, a_factor: int, b: Shifts, b_factor: int, width: int) -> Shifts | None:
    x, y = (each if width <= 64 else each.astype(object) for each in (a.each, b.each))
    total = x * signed(a_factor % (1 << width), width)
    return _shifts(_wrapped(total + y * b_factor if b_factor else total, width))


def _extent(term: Term, is_signed: bool) -> tuple[int, int] | None:
    """The least and the greatest of its values, unless they wrap round."""
    (first, shifts), width = term.data, WIDTH[term.kind]
    first, floor = (signed(first, width), -(1 << width - 1)) if is_signed else (first, 0)
    low, high = first + shifts.low, first + shifts.high
    return (low, high) if floor <= low and high < floor + (1 << width) else None


def combined(op: str, width: int, a: Value, b: Value) -> Value:
    """One of `numbers.INTEGER`, on two known values of which one at least is a spread.

    A comparison that does not go the same way in all blocks raises NotAlike, with the way it goes in each.
    """
    if isinstance(a, Term) and isinstance(b, int):
        first, shifts = a.data
        if op in ("iadd", "isub") or (op in ("or", "xor") and b < shifts.step & -shifts.step):
            return _spread(INTEGER[op](width, first, b), shifts, width)
        if op in ("imul", "shl"):
            factor = INTEGER[op](width, 1, b)
            return _spread(first * factor, _mixed(shifts, factor, shifts, 0, width), width)
        if op in COMPARISONS and (extent := _extent(a, op == "slt")):
            limit = signed(b, width) if op == "slt" else b
            if not extent[0] <= limit <= extent[1]:
                return INTEGER[op](width, first, b)
    elif isinstance(a, Term) and isinstance(b, Term) and op in ("iadd", "isub"):
        sign = 1 if op == "iadd" else -1
        return _spread(a.data[0] + sign * b.data[0], _mixed(a.data[1], 1, b.data[1], sign, width), width)
    if isinstance(a, Term) and isinstance(b, int) and (low := _low_part(op, a, b)):
        rest = combined(op, width, _spread(a.data[0] - low, a.data[1], width), b)
        own = low & b if op == "and" else low if op[1:] == "rem" else 0
        return rest + own if isinstance(rest, int) else _spread(rest.data[0] + own, rest.data[1], width)
    return _block_by_block(op, width, a, b)


def _low_part(op: str, a: Term, b: int) -> int:
    """What of `a` the operation can treat apart. A block's threads mostly share the rest, and its cost."""
    first, shifts = a.data
    aligned = shifts.step & -shifts.step
    if op == "and" or op[1:] == "shr":
        return int(first % (aligned if op == "and" else min(aligned, 1 << min(b, WIDTH[a.kind]))))
    extent = _extent(a, is_signed=True)
    is_plain_division = (
        op[1:] in ("div", "rem") and signed(b, WIDTH[a.kind]) > 0 and extent and extent[0] >= 0
    )
    return int(first % math.gcd(shifts.step, b)) if is_plain_division else 0


@remembered
def _block_by_block(op: str, width: int, a: Value, b: Value) -> Value:
    left, right = _values(a, width), _values(b, width)
    if op[1:] in ("div", "rem") and not right.all():
        raise NotAlike
    if op in _FOR_ANY_SIGN or (op in _AT_ONCE and min(left.min(), right.min()) >= 0):
        results = _AT_ONCE[op](left, right)
    else:
        operands = (_unsigned(side, width).astype(object) for side in (left, right))
        results = np.frompyfunc(INTEGER[op], 3, 1)(width, *operands)
    if op not in COMPARISONS:
        return spread_of(results, width)
    if results.any() and not results.all():
        raise NotAlike(results)
    return int(results[0])


@remembered
def widened(term: Term, target: int, is_signed: bool) -> Value:
    (first, shifts), width = term.data, WIDTH[term.kind]
    if _extent(term, is_signed):
        shifts = shifts if target <= 64 else _mixed(shifts, 1, shifts, 0, target)
        return _spread(signed(first, width) if is_signed else first, shifts, target)
    values = _values(term, width)
    return spread_of(values if is_signed else _unsigned(values, width), target)


def sliced(term: Term, offset: int, width: int) -> Value:
    first, shifts = term.data
    if offset == 0:
        return _spread(first, _mixed(shifts, 1, shifts, 0, width), width)
    shifted = combined("sshr", WIDTH[term.kind], term, offset)
    return shifted & (1 << width) - 1 if isinstance(shifted, int) else sliced(shifted, 0, width)
