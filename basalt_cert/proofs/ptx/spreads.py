"""Integers that are known in each of several blocks, but differ between them.

With these, one run stands for many blocks. A spread is a term, so whatever has no rule for it here treats it
as unknown, and the flag PER_BLOCK shows where it went.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from basalt_cert.proofs.ptx.numbers import INTEGER, signed
from basalt_cert.proofs.ptx.stops import NotAlike
from basalt_cert.proofs.ptx.terms import FREE, PER_BLOCK, WIDTH, Term, Value, make, remembered

COMPARISONS = ("ieq", "ult", "slt")


@dataclass(frozen=True, eq=False)
class Shifts:
    """For each block, its value less the first block's. Equal ones are one object."""

    each: tuple[int, ...]
    low: int
    high: int
    step: int  # divides them all


@remembered
def _shifts(each: tuple[int, ...]) -> Shifts | None:
    return Shifts(each, min(each), max(each), math.gcd(*each)) if any(each) else None


def _spread(first: int, shifts: Shifts | None, width: int) -> Value:
    first &= (1 << width) - 1
    return make("spread", f"b{width}", data=(first, shifts), flags=FREE | PER_BLOCK) if shifts else first


def spread_of(values: Sequence[int], width: int) -> Value:
    mask = (1 << width) - 1
    return _spread(values[0], _shifts(tuple(signed(v - values[0] & mask, width) for v in values)), width)


def is_known(value: Value) -> bool:
    return isinstance(value, int) or value.op == "spread"


def _values(value: Value, count: int, width: int) -> list[int]:
    if isinstance(value, int):
        return [value] * count
    first, shifts = value.data
    return [first + shift & (1 << width) - 1 for shift in shifts.each]


@remembered
def _mixed(a: Shifts, a_factor: int, b: Shifts, b_factor: int, width: int) -> Shifts | None:
    sums = (x * a_factor + y * b_factor for x, y in zip(a.each, b.each, strict=True))
    return _shifts(tuple(signed(total & (1 << width) - 1, width) for total in sums))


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
    return _block_by_block(op, width, a, b)


@remembered
def _block_by_block(op: str, width: int, a: Value, b: Value) -> Value:
    count, compute = len(next(x for x in (a, b) if isinstance(x, Term)).data[1].each), INTEGER[op]
    left, right = _values(a, count, width), _values(b, count, width)
    if op[1:] in ("div", "rem") and 0 in right:
        raise NotAlike
    results = [compute(width, x, y) for x, y in zip(left, right, strict=True)]
    if op not in COMPARISONS:
        return spread_of(results, width)
    if len(set(results)) > 1:
        raise NotAlike(results)
    return results[0]


def widened(term: Term, target: int, is_signed: bool) -> Value:
    (first, shifts), width = term.data, WIDTH[term.kind]
    if _extent(term, is_signed):
        return _spread(signed(first, width) if is_signed else first, shifts, target)
    values = _values(term, 0, width)
    return spread_of([signed(value, width) for value in values] if is_signed else values, target)


def sliced(term: Term, offset: int, width: int) -> Value:
    first, shifts = term.data
    if offset == 0:
        return _spread(first, _mixed(shifts, 1, shifts, 0, width), width)
    return spread_of([value >> offset for value in _values(term, 0, WIDTH[term.kind])], width)
