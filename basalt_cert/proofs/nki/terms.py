"""Symbolic integers and conditions.

An integer is a polynomial in normal form that knows its interval, and becomes a plain `int` as soon
as it is constant. So `(k + 1) * 128 - k * 128` is 128, and most checks never reach the solver.

The functions here also take NumPy arrays, which lets one model of NKI serve both kinds of run.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property, reduce
from typing import Any, Literal, NoReturn, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from basalt_cert.proofs.nki.stops import Undecided

Int: TypeAlias = Any  # an int, a Poly or an array of ints
Truth: TypeAlias = Any  # a bool, a Cond or an array of bools
Monomial: TypeAlias = tuple["Atom", ...]

COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

# Answers when Python asks whether a condition is true.
referee: ContextVar[Callable[["Cond"], bool]] = ContextVar("referee")

_serials = itertools.count()
_atoms: WeakValueDictionary[Hashable, "Atom"] = WeakValueDictionary()


class Atom:
    """A variable, a floor division of `args`, or a choice `args[1] if args[0] else args[2]`."""

    def __init__(self, op: Literal["var", "//", "if"], args: tuple[Any, ...], lo: int, hi: int) -> None:
        self.op, self.args, self.lo, self.hi = op, args, lo, hi
        self.serial = next(_serials)
        self.variables: frozenset[Atom] = frozenset([self]) if op == "var" else variables(*args)

    @property
    def term(self) -> "Poly":
        return Poly({(self,): 1})


class Poly:
    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms

    @cached_property
    def key(self) -> Hashable:
        return frozenset(self.terms.items())

    @cached_property
    def variables(self) -> frozenset[Atom]:
        return frozenset().union(*(atom.variables for monomial in self.terms for atom in monomial))

    @cached_property
    def interval(self) -> tuple[int, int]:
        lo = hi = 0
        for monomial, factor in self.terms.items():
            ends = [factor]
            for atom in monomial:
                ends = [end * bound for end in (min(ends), max(ends)) for bound in (atom.lo, atom.hi)]
            lo, hi = lo + min(ends), hi + max(ends)
        return lo, hi

    def __add__(self, other: Int) -> Int:
        return polynomial([*self.terms.items(), *terms_of(other).items()])

    def __mul__(self, other: Int) -> Int:
        return polynomial(
            (tuple(sorted(left + right, key=lambda atom: atom.serial)), a * b)
            for left, a in self.terms.items()
            for right, b in terms_of(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return _quotient(self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return _quotient(other, self)

    def __mod__(self, other: Int) -> Int:
        return self - self // other * other

    def __rmod__(self, other: Int) -> Int:
        return other - other // self * self

    def __ge__(self, other: Int) -> Truth:
        return _sign(">=", self - other)

    def __gt__(self, other: Int) -> Truth:
        return _sign(">=", self - other - 1)

    def __le__(self, other: Int) -> Truth:
        return _sign(">=", other - self)

    def __lt__(self, other: Int) -> Truth:
        return _sign(">=", other - self - 1)

    def __eq__(self, other: object) -> Truth:
        return _sign("==", self - other) if isinstance(other, int | float | Poly) else False

    def __ne__(self, other: object) -> Truth:
        return negate(self == other)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __index__(self) -> NoReturn:
        raise Undecided("this needs a fixed number", self.variables)

    __hash__ = __float__ = __index__


class Cond:
    """`args[0]` compared with zero, or a conjunction or disjunction of `args`."""

    def __init__(self, op: str, args: tuple[Any, ...]) -> None:
        self.op, self.args = op, args
        self.key: Hashable = (op, frozenset(arg.key for arg in args))
        self.variables = variables(*args)

    def __bool__(self) -> bool:
        return referee.get()(self)

    def __eq__(self, other: object) -> bool:
        return bool(self) == other

    def __hash__(self) -> int:
        return hash(bool(self))


def variable(lo: int, hi: int) -> Atom:
    return Atom("var", (), lo, max(lo, hi))


def below(extent: Int) -> Atom:
    """A new variable that counts from zero. Its interval is only a hull: also state `< extent`."""
    return variable(0, interval(extent)[1] - 1)


def variables(*values: object) -> frozenset[Atom]:
    return frozenset().union(*(value.variables for value in values if isinstance(value, Poly | Cond)))


def interval(value: Int) -> tuple[int, int]:
    return value.interval if isinstance(value, Poly) else (value, value)


def same(a: Int, b: Int) -> bool:
    """Equal as written. False only means that they may differ."""
    return bool(_key(a) == _key(b))


def _key(value: Any) -> Any:
    return value.key if isinstance(value, Poly | Cond) else value


def terms_of(value: Int) -> dict[Monomial, int]:
    if isinstance(value, Poly):
        return value.terms
    if not isinstance(value, int):
        raise Undecided(f"a symbolic integer meets a {type(value).__name__}")
    return {(): int(value)}


def polynomial(terms: Iterable[tuple[Monomial, int]]) -> Int:
    total: dict[Monomial, int] = {}
    for monomial, factor in terms:
        total[monomial] = total.get(monomial, 0) + factor
    total = {monomial: factor for monomial, factor in total.items() if factor}
    return Poly(total) if any(total) else total.get((), 0)


def _atom(op: Literal["//", "if"], args: tuple[Any, ...], lo: int, hi: int) -> Int:
    return lo if lo == hi else _atoms.setdefault((op, *map(_key, args)), Atom(op, args, lo, hi)).term


def _quotient(a: Int, b: Int) -> Int:
    """Python's floor division, made total by `a // 0 == 0`."""
    if not isinstance(b, Poly) and b <= 0:
        return _quotient(-a, -b) if b else 0
    if not isinstance(a, Poly) and not isinstance(b, Poly):
        return a // b
    if interval(b)[0] < 1:
        size = max(map(abs, interval(a)))
        return _atom("//", (a, b), 0 if min(interval(a)[0], interval(b)[0]) >= 0 else -size, size)
    whole = _exact_part(a, b)
    rest = a - whole * b
    ends = [x // y for x in interval(rest) for y in interval(b)]
    return whole + _atom("//", (rest, b), min(ends), max(ends))


def _exact_part(a: Int, b: Int) -> Int:
    """The quotient of those terms of `a` that `b` divides."""
    if not isinstance(b, Poly):
        return polynomial((m, factor // b) for m, factor in terms_of(a).items() if not m or factor % b == 0)
    match list(b.terms.items()):
        case [((atom,), scale)]:
            return polynomial(
                (without(monomial, atom), factor // scale)
                for monomial, factor in terms_of(a).items()
                if atom in monomial and factor % scale == 0
            )
    return 0


def without(monomial: Monomial, atom: Atom) -> Monomial:
    at = monomial.index(atom)
    return monomial[:at] + monomial[at + 1 :]


def _sign(op: str, value: Int) -> Truth:
    lo, hi = interval(value)
    if op == ">=":
        return lo >= 0 if lo >= 0 or hi < 0 else Cond(op, (value,))
    if lo == hi or lo > 0 or hi < 0:
        return (lo == 0) == (op == "==")
    return Cond(op, (value,))


def _join(op: Literal["and", "or"], truths: Iterable[Truth]) -> Truth:
    neutral = op == "and"
    parts: dict[Hashable, Cond] = {}
    arrays = []
    for truth in truths:
        if isinstance(truth, Cond):
            parts.update((part.key, part) for part in (truth.args if truth.op == op else (truth,)))
        elif not isinstance(truth, np.ndarray):
            if bool(truth) != neutral:
                return not neutral
        elif not truth.all():
            arrays.append(truth)
        elif not neutral:  # An array that is all true is not broadcast against the others, which is slow.
            return True
    if arrays:
        return reduce(operator.and_ if neutral else operator.or_, arrays)
    return Cond(op, tuple(parts.values())) if len(parts) > 1 else next(iter(parts.values()), neutral)


def every(*truths: Truth) -> Truth:
    return _join("and", truths)


def some(*truths: Truth) -> Truth:
    return _join("or", truths)


def negate(truth: Truth) -> Truth:
    if not isinstance(truth, Cond):
        return ~truth if isinstance(truth, np.ndarray) else not truth
    if truth.op in ("and", "or"):
        return (some if truth.op == "and" else every)(*map(negate, truth.args))
    if truth.op == ">=":
        return truth.args[0] < 0
    return Cond("!=" if truth.op == "==" else "==", truth.args)


def implies(premise: Truth, claim: Truth) -> Truth:
    return some(negate(premise), claim)


def equal(a: Iterable[Int], b: Iterable[Int]) -> Truth:
    return every(*(x == y for x, y in zip(a, b, strict=True)))


def choose(truth: Truth, a: Int, b: Int) -> Int:
    if not isinstance(truth, Cond):
        return a if truth else b
    if same(a, b):
        return a
    ends = interval(a) + interval(b)
    return _atom("if", (truth, a, b), min(ends), max(ends))


def lookup(table: Sequence[int], i: Int) -> Int:
    """`table[i]`, for an `i` that is in range."""
    if not isinstance(i, Poly):
        return np.asarray(table)[i] if isinstance(i, np.ndarray) else table[i]
    return reduce(lambda rest, at: choose(i == at, table[at], rest), range(1, len(table)), table[0])


def least(a: Int, b: Int) -> Int:
    return choose(a <= b, a, b)


def greatest(a: Int, b: Int) -> Int:
    return choose(a >= b, a, b)


def substitution(values: Mapping[Atom, Int]) -> Callable[[Any], Any]:
    """A function that puts `values` in place of atoms, all at once, in an integer or a condition."""
    touched = frozenset().union(*(atom.variables for atom in values))
    done: dict[Atom, Int] = dict(values)

    def in_atom(atom: Atom) -> Int:
        if atom not in done:
            if atom.op == "var" or atom.variables.isdisjoint(touched):
                done[atom] = atom.term
            else:
                done[atom] = (_quotient if atom.op == "//" else choose)(*map(apply, atom.args))
        return done[atom]

    def apply(value: Any) -> Any:
        if not isinstance(value, Poly | Cond) or value.variables.isdisjoint(touched):
            return value
        if isinstance(value, Poly):
            return sum(math.prod(map(in_atom, m), start=factor) for m, factor in value.terms.items())
        if value.op in ("and", "or"):
            return (every if value.op == "and" else some)(*map(apply, value.args))
        return _sign(value.op, apply(value.args[0]))

    return apply
