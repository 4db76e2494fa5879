"""Removes the quantifier from "some iteration and some lane wrote this cell", by guessing which.

An index such as `512 * i + 128 * j + lane` is read like the digits of a number. Each guess is checked
by the condition that is returned, so a bad one loses a proof and can never give a false one.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from basalt_cert.proofs.nki.terms import (
    Atom,
    Int,
    Poly,
    Truth,
    below,
    every,
    interval,
    least,
    polynomial,
    some,
    substitution,
    terms_of,
    variables,
    without,
)

_MAX_BRANCHES = 3  # conditionals in one index whose sides are tried


@dataclass(frozen=True)
class _Goal:
    unknowns: dict[Atom, Int]  # each is to lie below its extent
    zeros: list[Int]
    claim: Truth

    def with_values(self, values: dict[Atom, Int], new: dict[Atom, Int] | None = None) -> "_Goal":
        put = substitution(values)
        inside = [
            every(value >= 0, value < put(self.unknowns[var]))
            for var, value in values.items()
            if var.op == "var"
        ]
        unknowns = {var: put(extent) for var, extent in self.unknowns.items() if var not in values}
        return _Goal(
            unknowns | (new or {}), [put(zero) for zero in self.zeros], every(put(self.claim), *inside)
        )

    def unknowns_in(self, *values: Int) -> list[Atom]:
        present = variables(*values)
        return [var for var in self.unknowns if var in present]


def witnessed(unknowns: dict[Atom, Int], zeros: list[Int], claim: Truth) -> Truth:
    """A condition that implies: for some values of `unknowns`, all of `zeros` are zero and `claim` holds."""
    return _solved(_Goal(unknowns, zeros, claim))


def _solved(goal: _Goal) -> Truth:
    wanted = every(goal.claim, *(zero == 0 for zero in goal.zeros))
    if wanted is False or not goal.unknowns:
        return wanted
    return some(*map(_solved, _attempts(goal)))


def _attempts(goal: _Goal) -> Iterator[_Goal]:
    if split := _split_into_digits(goal):
        yield split
        return
    open_zeros = [zero for zero in goal.zeros if goal.unknowns_in(zero)]
    guesses: list[tuple[Atom, Int]] = []
    if open_zeros:
        zero = min(open_zeros, key=lambda zero: len(goal.unknowns_in(zero)))
        for side in _sides(zero, goal, _MAX_BRANCHES):
            guesses += _leading_digit(side, goal) or _ends(goal.unknowns_in(zero)[0], goal)
    else:
        var = next(iter(goal.unknowns))
        guesses = _ends(var, goal) if var in variables(goal.claim, *goal.unknowns.values()) else [(var, 0)]
    distinct = {(var, value.key if isinstance(value, Poly) else value): value for var, value in guesses}
    for (var, _), value in distinct.items():
        if var not in variables(value):
            yield goal.with_values({var: value})


def _ends(var: Atom, goal: _Goal) -> list[tuple[Atom, Int]]:
    return [(var, 0), (var, goal.unknowns[var] - 1)]


def _atoms(value: Int) -> Iterator[Atom]:
    for monomial in terms_of(value):
        for atom in monomial:
            yield atom
            if atom.op != "var":
                yield from (inner for arg in atom.args[-2:] for inner in _atoms(arg))


def _split_into_digits(goal: _Goal) -> _Goal | None:
    """Where an unknown `t` appears as `t // d` or `t % d`, look for those two instead."""
    for atom in (atom for zero in goal.zeros for atom in _atoms(zero) if atom.op == "//"):
        dividend, divisor = atom.args
        for var in goal.unknowns_in(dividend):
            if (
                terms_of(dividend) == {(var,): 1}
                and not goal.unknowns_in(divisor)
                and interval(divisor)[1] > 1
            ):
                extent = goal.unknowns[var]
                high, low = below(extent), below(divisor)
                values = {atom: high.term, var: divisor * high.term + low.term}
                return goal.with_values(values, {high: extent, low: divisor})
    return None


def _sides(zero: Int, goal: _Goal, depth: int) -> Iterator[Int]:
    """`zero` with each conditional that hides an unknown replaced by one of its sides."""
    hiding = (atom for atom in _atoms(zero) if atom.op == "if" and goal.unknowns_in(atom.term))
    if not depth or (atom := next(hiding, None)) is None:
        yield zero
        return
    for side in atom.args[1:]:
        yield from _sides(substitution({atom: side})(zero), goal, depth - 1)


def _leading_digit(zero: Int, goal: _Goal) -> list[tuple[Atom, Int]]:
    """Guesses for the unknown with the largest stride in `zero`."""
    strides = {
        var: polynomial((without(m, var), factor) for m, factor in terms_of(zero).items() if var in m)
        for var in goal.unknowns_in(zero)
    }
    rest = zero - sum(stride * var.term for var, stride in strides.items())
    if not strides or goal.unknowns_in(rest, *strides.values()):
        return []
    var = max(strides, key=lambda var: max(map(abs, interval(strides[var]))))
    last = goal.unknowns[var] - 1
    if not isinstance(last, Poly) and last <= 1 and isinstance(strides[var], Poly):
        return _ends(var, goal)  # the two borders of a tile, which spares the solver a division
    falling = {var for var, stride in strides.items() if interval(stride)[1] <= 0}
    distance = -rest - sum(strides[var] * (goal.unknowns[var] - 1) for var in falling)
    digit = distance // (-strides[var] if var in falling else strides[var])
    if len(strides) > 1 and not goal.unknowns_in(last):
        digit = least(digit, last)  # Windows may overlap, and the last one then holds all that remains.
    return [(var, last - digit if var in falling else digit)]
