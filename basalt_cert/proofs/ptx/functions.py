"""Functions of polynomials, each in one canonical form: exp, log, sqrt, max and selection."""

from fractions import Fraction
from math import isqrt

from basalt_cert.proofs.ptx.polynomials import (
    ONE,
    Monomial,
    Number,
    Poly,
    Ring,
    as_number,
    minus,
    number,
    scaled,
    total,
)
from basalt_cert.proofs.ptx.stops import Deadline

PIECEWISE = ("test", "choice", "max")
# A maximum that starts from -FLT_MAX is one that starts from -inf, given that nothing overflows.
_LOWEST = -((1 << 128) - (1 << 104))


def _magnitude(number: Number) -> Number:
    return -number if number < 0 else number


def _prime_powers(value: Number) -> dict[int, int]:
    """Of a positive rational. What is left after the small primes counts as one, or as a square."""
    powers: dict[int, int] = {}
    for whole, sign in ((value.numerator, 1), (value.denominator, -1)):
        for prime in range(2, 200):
            while whole % prime == 0:
                whole //= prime
                powers[prime] = powers.get(prime, 0) + sign
        if whole > 1:
            powers |= {isqrt(whole): 2 * sign} if isqrt(whole) ** 2 == whole else {whole: sign}
    return powers


class Functions(Ring):
    """A ring whose atoms include these functions."""

    def __init__(self, limit: int, deadline: Deadline) -> None:
        super().__init__(limit, deadline)
        self.maxima: dict[int, frozenset[int]] = {}  # the arguments of each maximum that was formed

    def _unit(self, a: Poly) -> tuple[Number, Poly]:
        """An expanded, non-zero polynomial as a positive number times one that leads with 1 or -1."""
        size = _magnitude(a[self.leader(a)])
        return size, scaled(a, 1 / Fraction(size))

    def sole_atom(self, monomial: Monomial, kind: str) -> object:
        """What the atom holds, if the monomial is just one atom of this kind."""
        powers, exponent = monomial
        if len(powers) == 1 and not exponent and powers[0][1] == 1 and self.atoms[powers[0][0]].kind == kind:
            return self.atoms[powers[0][0]].of
        return None

    def exp(self, a: Poly) -> Poly:
        rest, result = {}, number(1)
        for monomial, c in self.expanded(a).items():
            inside = self.sole_atom(monomial, "log")
            if isinstance(inside, int) and c.denominator == 1 and -64 <= c <= 64:
                result = self.distributed(result, self.power(self.factored(self.polys[inside]), int(c)))
            else:
                rest[monomial] = c
        return self.distributed(result, {((), self.intern(rest)): 1})

    def log(self, a: Poly) -> Poly:
        factored = self.factored(a)
        if not factored:
            return self.atom("undefined", "log")
        (((powers, exponent), c),) = factored.items()
        # Only what is surely positive can be split off.
        positive = tuple(pair for pair in powers if self._is_positive(pair[0]))
        rest: Poly = {(tuple(pair for pair in powers if pair not in positive), 0): 1 if c > 0 else -1}
        factors = [(number(prime), power) for prime, power in _prime_powers(_magnitude(c)).items()]
        factors += [(self.polys[self.atoms[atom].of], power) for atom, power in positive]
        factors += [] if rest == number(1) else [(rest, 1)]
        logs = [scaled(self.atom("log", self.key(factor)), power) for factor, power in factors]
        return total([self.polys[exponent], *logs])

    def _is_positive(self, atom: int) -> bool:
        kind, of = self.atoms[atom]
        return kind == "sum" and all(c > 0 and not powers for (powers, _), c in self.polys[of].items())

    def sqrt(self, a: Poly) -> Poly:
        if not (a := self.expanded(a)):
            return a
        size, unit = self._unit(a)
        result = unit if unit == number(1) else self.atom("root", self.intern(unit))
        for prime, power in _prime_powers(size).items():
            result = scaled(result, Fraction(prime) ** (power // 2))
            if power % 2:
                result = self.distributed(result, self.atom("root", self.intern(number(prime))))
        return result

    def odd(self, name: str, a: Poly) -> Poly:
        """A function for which f(-x) is -f(x)."""
        if not (a := self.expanded(a)):
            return a
        sign = 1 if a[self.leader(a)] > 0 else -1
        return scaled(self.atom(name, self.intern(scaled(a, sign))), sign)

    def even(self, name: str, a: Poly) -> Poly:
        """A function for which f(-x) is f(x), and f(0) is 1."""
        odd = self.odd(name, a)
        return dict.fromkeys(odd, 1) or number(1)

    def maximum(self, a: Poly, b: Poly) -> Poly:
        """Nested maxima become one set, so their order and grouping make no difference."""
        members = self._members(self.key(a)) | self._members(self.key(b))
        self.work += len(members)
        known = {key: value for key in members if (value := as_number(self.polys[key])) is not None}
        members = members.difference(known)
        if known and (max(known.values()) > _LOWEST or not members):
            members |= {max(known, key=known.__getitem__)}
        if len(members) > 2:
            result = self.atom("max", members)
        else:  # Written as low + size * max(0, unit), so that shifting or scaling both arguments is seen.
            low, *high = (self.polys[key] for key in sorted(members, key=self.weight))
            if not high:
                return low
            size, unit = self._unit(minus(high[0], low))
            result = total([low, scaled(self.atom("max", frozenset((0, self.intern(unit)))), size)])
        self.maxima[self.intern(result)] = members
        return result

    def _members(self, key: int) -> frozenset[int]:
        if key in self.maxima:
            return self.maxima[key]
        a = self.polys[key]
        inner = [(m, members) for m in a if isinstance(members := self.sole_atom(m, "max"), frozenset)]
        if len(inner) != 1 or a[inner[0][0]] < 0:
            return frozenset((key,))
        monomial, members = inner[0]
        rest = minus(a, {monomial: a[monomial]})
        return frozenset(self.intern(total([rest, scaled(self.polys[m], a[monomial])])) for m in members)

    def minimum(self, a: Poly, b: Poly) -> Poly:
        return scaled(self.maximum(scaled(a, -1), scaled(b, -1)), -1)

    def is_above_zero(self, a: Poly) -> Poly:
        value = as_number(a := self.expanded(a))
        return (
            self.atom("test", (">", self.intern(self._unit(a)[1])))
            if value is None
            else number(int(value > 0))
        )

    def equals_zero(self, a: Poly) -> Poly:
        value = as_number(a := self.expanded(a))
        if value is not None:
            return number(int(value == 0))
        return self.atom("test", ("=", self.intern(scaled(a, 1 / Fraction(a[self.leader(a)])))))

    def choose(self, test: Poly, yes: Poly, no: Poly, margin: Poly | None) -> Poly:
        """`yes` where `test` is 1. If there is a `margin`, the test says whether it is positive."""
        if (decided := as_number(test)) is not None:
            return yes if decided else no
        if margin and (extreme := self._as_extreme(yes, no, margin)) is not None:
            return extreme
        if ONE in test:
            test, yes, no = minus(number(1), test), no, yes
        common = dict(yes.items() & no.items())
        yes, no = minus(yes, common), minus(no, common)
        if self.has(yes, "test", "choice") or self.has(no, "test", "choice"):
            # Multiplying out a chain of selections would double its length at each link.
            return total([common, self.atom("choice", (self.intern(test), self.key(yes), self.key(no)))])
        return total([common, no, self.distributed(test, minus(yes, no))])

    def _as_extreme(self, yes: Poly, no: Poly, margin: Poly) -> Poly | None:
        gain, leader = self.expanded(minus(yes, no)), next(iter(margin))
        ratio = Fraction(gain.get(leader, 0)) / margin[leader]
        if gain == scaled(margin, ratio):
            return self.maximum(yes, no) if ratio > 0 else self.minimum(yes, no)
        # One sum under two scales, as where an online softmax branches on a new maximum.
        if len(yes) > 1 and len(no) > 1:
            for (powers, yes_scale), c in self.factored(yes).items():
                for (other_powers, no_scale), other_c in self.factored(no).items():
                    if (powers, c) == (other_powers, other_c):
                        scale = self._as_extreme(self.polys[yes_scale], self.polys[no_scale], margin)
                        return None if scale is None else self.distributed({(powers, 0): c}, self.exp(scale))
        return None
