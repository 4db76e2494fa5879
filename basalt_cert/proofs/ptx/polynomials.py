"""Sums of products of atoms and one exponential, with rational coefficients.

An atom is anything that this algebra does not look into. Powers may be negative, which is how we divide.
A long sum that is multiplied or inverted becomes an atom too, so that it can cancel without being expanded.
"""

import random
from collections.abc import Hashable, Iterable
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from basalt_cert.proofs.ptx.stops import Deadline, Undecided

Number: TypeAlias = int | Fraction
Powers: TypeAlias = tuple[tuple[int, int], ...]  # sorted pairs of an atom's number and its power
Monomial: TypeAlias = tuple[Powers, int]  # times exp of the polynomial with this number
Poly: TypeAlias = dict[Monomial, Number]  # never changed once it is returned

ONE: Monomial = ((), 0)
_SHORT = 4  # A sum of up to this many terms is multiplied out at once.
_LONG = 32
_MAX_DENOMINATORS = 12


class Atom(NamedTuple):
    """Three kinds have rules here: "sum" and "root" of a numbered polynomial, and "test", which is 0 or 1."""

    kind: str
    of: Any


def number(value: Number) -> Poly:
    return {ONE: int(value) if value.denominator == 1 else value} if value else {}


def as_number(a: Poly) -> Number | None:
    return a.get(ONE, 0) if a.keys() <= {ONE} else None


def scaled(a: Poly, factor: Number) -> Poly:
    if factor.denominator == 1:
        factor = int(factor)  # Integers are many times faster.
    return a if factor == 1 else {monomial: c * factor for monomial, c in a.items() if factor}


def total(parts: Iterable[Poly]) -> Poly:
    result: Poly = {}
    for poly in parts:
        if not result:
            result = poly.copy()
            continue
        for monomial, c in poly.items():
            if monomial not in result or (c := result[monomial] + c):
                result[monomial] = c
            else:
                del result[monomial]
    return result


def minus(a: Poly, b: Poly) -> Poly:
    return {} if a == b else total((a, scaled(b, -1)))


def _merged(a: Powers, b: Powers) -> Powers:
    if not a or not b or a[-1][0] < b[0][0]:
        return a + b
    powers = dict(a)
    for atom, power in b:
        powers[atom] = powers.get(atom, 0) + power
    return tuple(sorted(pair for pair in powers.items() if pair[1]))


def _inverted(powers: Powers) -> Powers:
    return tuple((atom, -power) for atom, power in powers)


class Ring:
    """Numbers atoms and polynomials, and multiplies. A product of more than `limit` terms stays factored."""

    def __init__(self, limit: int, deadline: Deadline) -> None:
        self.limit, self.deadline = limit, deadline
        self.work = 0  # terms made so far
        self.met_limit = False
        self.atoms: list[Atom] = []
        self.polys: list[Poly] = [{}]
        self._numbers: dict[Hashable, int] = {frozenset(): 0}
        self._sums: dict[tuple[int, int, int], int] = {}
        self._factored: dict[int, tuple[Poly, Poly]] = {}  # by id; holding the key keeps that id in use
        self._weights: dict[Hashable, float] = {}
        self._random = random.Random(0)

    def atom(self, kind: str, of: Hashable) -> Poly:
        atom = Atom(kind, of)
        if atom not in self._numbers:
            self._numbers[atom] = len(self.atoms)
            self.atoms.append(atom)
        return {(((self._numbers[atom], 1),), 0): 1}

    def intern(self, a: Poly) -> int:
        """The number of an expanded polynomial."""
        self.work += len(a)
        found = self._numbers.setdefault(frozenset(a.items()), len(self.polys))
        if found == len(self.polys):
            self.polys.append(a)
        return found

    def key(self, a: Poly) -> int:
        return self.intern(self.expanded(a))

    def weight(self, key: int) -> float:
        """An arbitrary linear measure. The order that it gives is unchanged by adding one thing to all."""
        if key not in self._weights:
            terms = self.polys[key].items()
            self._weights[key] = sum(c * self._weights.setdefault(m, self._random.random()) for m, c in terms)
        return self._weights[key]

    def leader(self, a: Poly) -> Monomial:
        return min(a, key=lambda monomial: (monomial[0], self.weight(monomial[1])))

    def has(self, a: Poly, *kinds: str) -> bool:
        return any(self.atoms[atom].kind in kinds for powers, _ in a for atom, _ in powers)

    def times(self, a: Poly, b: Poly) -> Poly:
        def divides(poly: Poly) -> bool:
            return any(power < 0 for powers, _ in poly for _, power in powers)

        def could_cancel(poly: Poly, other: Poly) -> bool:
            # Factoring `x - mean` would expand the mean again for each x.
            atoms = (self.atoms[atom] for powers, _ in poly for atom, power in powers if power > 0)
            is_light = all(kind != "sum" or len(self.polys[of]) <= _LONG for kind, of in atoms)
            return len(poly) > 1 and divides(other) and is_light

        if len(a) > _SHORT or could_cancel(a, b):
            a = self.factored(a)
        if len(b) > _SHORT or could_cancel(b, a):
            b = self.factored(b)
        return self.distributed(a, b)

    def inverse(self, a: Poly) -> Poly:
        factored = a if len(a) == 1 else self.factored(a)
        if not factored:
            raise Undecided
        (((powers, exponent), c),) = factored.items()
        return {(_inverted(powers), self._exponent(0, exponent, -1)): number(1 / Fraction(c))[ONE]}

    def power(self, a: Poly, exponent: int) -> Poly:
        result, base = number(1), a if exponent >= 0 else self.inverse(a)
        for _ in range(abs(exponent)):
            result = self.distributed(result, base)
        return result

    def distributed(self, a: Poly, b: Poly) -> Poly:
        if len(a) > len(b):
            a, b = b, a
        self.work += len(a) * len(b)
        return total([self._shifted(b, monomial, c) for monomial, c in a.items()])

    def _shifted(self, a: Poly, by: Monomial, factor: Number) -> Poly:
        if len(a) > _SHORT:
            self.deadline.check()
        return {
            (_merged(powers, by[0]), self._exponent(exponent, by[1], 1)): c if factor == 1 else c * factor
            for (powers, exponent), c in a.items()
        }

    def _exponent(self, a: int, b: int, sign: int) -> int:
        if not b or (not a and sign == 1):
            return a or b
        if (a, b, sign) not in self._sums:
            self._sums[a, b, sign] = self.intern(total((self.polys[a], scaled(self.polys[b], sign))))
        return self._sums[a, b, sign]

    def factored(self, a: Poly) -> Poly:
        """As one term: what all terms have in common, times an atom for the rest.

        The rest is scaled so that its leading term has the coefficient 1 and no exponential. That is what
        cancels a softmax's maximum, whichever was subtracted.
        """
        if id(a) not in self._factored:
            self._factored[id(a)] = a, self._factor(self.expanded(a))
        return self._factored[id(a)][1]

    def _factor(self, a: Poly) -> Poly:
        if len(a) <= 1:
            return a
        shared = dict(next(iter(a))[0])
        for powers, _ in a:
            shared = {
                atom: min(p, shared[atom], key=abs) for atom, p in powers if p * shared.get(atom, 0) > 0
            }
        common = tuple(shared.items())
        rest = self._shifted(a, (_inverted(common), 0), 1) if common else a
        leader = self.leader(rest)
        primitive = self.distributed(rest, self.inverse({((), leader[1]): rest[leader]}))
        return self._shifted(self.atom("sum", self.intern(primitive)), (common, leader[1]), rest[leader])

    def expanded(self, a: Poly) -> Poly:
        """With sums multiplied out, and roots and tests to the first power."""
        done: Poly = {}
        cofactors: dict[tuple[int, int], Poly] = {}
        for (powers, exponent), c in a.items():
            pair = next(filter(self._is_reducible, reversed(powers)), None)
            if pair is None:
                done[powers, exponent] = c
            else:
                cofactors.setdefault(pair, {})[tuple(p for p in powers if p != pair), exponent] = c
        if not cofactors:
            return a
        return total([done, *[self._reduced(*pair, cofactor) for pair, cofactor in cofactors.items()]])

    def _is_reducible(self, pair: tuple[int, int]) -> bool:
        kind, power = self.atoms[pair[0]].kind, pair[1]
        return power > 0 if kind == "sum" else power != 1 if kind == "root" else kind == "test" and power > 1

    def _reduced(self, atom: int, power: int, cofactor: Poly) -> Poly:
        kind, of = self.atoms[atom]
        if kind == "test":
            return self.expanded(self._shifted(cofactor, (((atom, 1),), 0), 1))
        inside, cofactor = self.polys[of], self.expanded(cofactor)
        if kind == "root":
            odd = self.atom(kind, of) if power % 2 else number(1)
            squares = self.power(self.factored(inside), power // 2)
            return self.expanded(self.distributed(cofactor, self.distributed(squares, odd)))
        is_small = len(cofactor) * len(inside) ** min(power, 64) <= self.limit
        if is_small or (power == 1 and len(cofactor) == 1 and not self._has_kept_sum(cofactor)):
            return self.expanded(self.distributed(cofactor, self.power(inside, power)))
        self.met_limit = True
        return self._shifted(self._factor(cofactor), (((atom, power),), 0), 1)

    def _has_kept_sum(self, a: Poly) -> bool:
        return any(self._is_reducible(pair) for powers, _ in a for pair in powers)

    def is_zero(self, a: Poly) -> bool:
        """True only if it is. Denominators are cleared one by one, the outermost first."""
        for _ in range(_MAX_DENOMINATORS):
            a = self.expanded(a)
            below = [(n, -p) for powers, _ in a for n, p in powers if p < 0 and self.atoms[n].kind == "sum"]
            if not below:
                break
            a = self._shifted(a, ((max(below),), 0), 1)
        return not a
