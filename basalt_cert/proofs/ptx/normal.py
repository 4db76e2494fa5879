"""A term's normal form. Two terms with one normal form are equal wherever both are defined.

Integers use the same polynomials, as unbounded numbers: what is equal in those is equal in their low bits.
"""

from fractions import Fraction

from basalt_cert.proofs.ptx.constants import Meaning, fraction, meaning
from basalt_cert.proofs.ptx.functions import Functions
from basalt_cert.proofs.ptx.numbers import decode, signed
from basalt_cert.proofs.ptx.polynomials import Poly, as_number, minus, number, scaled, total
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import FLOATS, NON_FINITE, WIDTH, Term

_SUMS = ("add", "fma", "iadd")
_SETS = ("and", "or", "smin", "smax", "umin", "umax")  # Order, grouping and repeats make no difference.
_FORMAT_MATTERS = ("bits", "float", "rounded")


class Normaliser:
    """For terms that have been through `infinities.finite`."""

    def __init__(self, limit: int, reads_constants: bool, deadline: Deadline) -> None:
        self.ring = Functions(limit, deadline)
        self.meanings: dict[Term, Meaning] = {}  # the constants that were read as what they round from
        self._reads_constants = reads_constants
        self._forms: dict[Term, Poly] = {}
        self._sets: dict[tuple[str, str, int], frozenset[int]] = {}

    def equal(self, a: Term, b: Term) -> bool:
        return self.ring.is_zero(minus(self.form(a), self.form(b)))

    def form(self, term: Term) -> Poly:
        if term not in self._forms:
            self.ring.work += 1
            self._forms[term] = self._form(term)
        return self._forms[term]

    def _form(self, term: Term) -> Poly:
        if term.op == "var":
            return self.ring.atom("var", term)
        if term.op == "const":
            return self._constant(term, self._reads_constants)
        if term.op in _SUMS:
            return self._sum(term)
        if term.op == "select":
            return self._select(*term.args)
        if term.op in ("lt", "le", "eq"):
            return self._comparison(term)
        args = [self.form(arg) for arg in term.args]
        known = self._real(term.op, *args) if term.kind in FLOATS else self._discrete(term, *args)
        return self._opaque(term, args) if known is None else known

    def _constant(self, term: Term, as_meant: bool) -> Poly:
        if term.kind not in FLOATS:
            return number(term.data if term.kind == "pred" else signed(term.data, WIDTH[term.kind]))
        value, ring = decode(term.data, term.kind), self.ring
        if term.flags & NON_FINITE:
            return ring.atom("non-finite", str(value))
        if not as_meant or not (meant := meaning(term)):
            return number(fraction(value))
        self.meanings[term] = meant
        size = ring.sqrt(number(meant.ratio)) if meant.is_root else number(meant.ratio)
        return scaled(
            ring.times(size, ring.power(ring.log(number(2)), meant.ln2_power)), 1 if value > 0 else -1
        )

    def _sum(self, root: Term) -> Poly:
        """A whole tree of additions at once, since a form for each partial sum would take quadratic time."""
        parts, stack, entered = [], [root], set()
        while stack:
            term = stack.pop()
            if term.op not in _SUMS or term in self._forms or term in entered:
                parts.append(self.form(term))
                continue
            entered.add(term)
            if term.op == "fma":
                parts.append(self.ring.times(self.form(term.args[0]), self.form(term.args[1])))
            stack += term.args[2:] if term.op == "fma" else term.args
        self.ring.work += len(parts)
        return total(parts)

    def _margin(self, comparison: Term) -> Poly:
        """The right side less the left. A threshold is taken to the bit."""
        left, right = [
            self._constant(arg, as_meant=False) if arg.op == "const" else self.form(arg)
            for arg in comparison.args
        ]
        return self.ring.expanded(minus(right, left))

    def _comparison(self, term: Term) -> Poly:
        margin = self._margin(term)
        if term.op == "le":
            return minus(number(1), self.ring.is_above_zero(scaled(margin, -1)))
        return self.ring.is_above_zero(margin) if term.op == "lt" else self.ring.equals_zero(margin)

    def _select(self, condition: Term, yes: Term, no: Term) -> Poly:
        test = self.form(condition)
        if (decided := as_number(test)) is not None:
            return self.form(yes if decided else no)
        is_ordering = (
            condition.op in ("lt", "le") and yes.kind in FLOATS and not (yes.flags | no.flags) & NON_FINITE
        )
        return self.ring.choose(
            test, self.form(yes), self.form(no), self._margin(condition) if is_ordering else None
        )

    def _real(self, op: str, a: Poly, *others: Poly) -> Poly | None:
        ring, one, b = self.ring, number(1), others[0] if others else {}
        match op:
            case "cvt":
                return a
            case "neg":
                return scaled(a, -1)
            case "mul":
                return ring.times(a, b)
            case "div":
                return ring.times(a, ring.inverse(b))
            case "max":
                return ring.maximum(a, b)
            case "min":
                return ring.minimum(a, b)
            case "abs":
                return ring.maximum(a, scaled(a, -1))
            case "copysign":
                sign = minus(one, scaled(ring.is_above_zero(scaled(a, -1)), 2))
                return ring.times(sign, ring.maximum(b, scaled(b, -1)))
            case "sqrt":
                return ring.sqrt(a)
            case "exp":
                return ring.exp(a)
            case "exp2" | "exp10":
                return ring.exp(ring.distributed(a, ring.log(number(int(op[3:])))))
            case "expm1":
                return minus(ring.exp(a), one)
            case "log":
                return ring.log(a)
            case "log2" | "log10":
                return ring.distributed(ring.log(a), ring.inverse(ring.log(number(int(op[3:])))))
            case "log1p":
                return ring.log(total([one, a]))
            case "tanh":
                return minus(one, scaled(ring.inverse(total([one, ring.exp(scaled(a, 2))])), 2))
            case "sinh" | "cosh":
                falling = scaled(ring.exp(scaled(a, -1)), 1 if op == "cosh" else -1)
                return scaled(total([ring.exp(a), falling]), Fraction(1, 2))
            case "erf" | "sin":
                return ring.odd(op, a)
            case "cos":
                return ring.even(op, a)
            case "erfc":
                return minus(one, ring.odd("erf", a))
        return None

    def _discrete(self, term: Term, a: Poly, *others: Poly) -> Poly | None:
        b = others[0] if others else {}
        match term.op:
            case "not":
                return minus(number(1), a)
            case "both":
                if as_number(a) is not None or as_number(b) is not None:
                    return self.ring.distributed(a, b)
                return self._set("test", term, a, b)
            case "isub":
                return minus(a, b)
            case "imul":
                return self.ring.times(a, b)
            case "shl" if term.args[1].op == "const" and term.args[1].data < WIDTH[term.kind]:
                return scaled(a, 1 << term.args[1].data)
            case "ieq" if self.ring.key(a) == self.ring.key(b):
                return number(1)
            case op if op in _SETS:
                return self._set(op, term, a, b)
        return None

    def _set(self, atom_kind: str, term: Term, a: Poly, b: Poly) -> Poly:
        keys = self.ring.key(a), self.ring.key(b)
        members = frozenset[int]().union(*(self._sets.get((term.op, term.kind, key), (key,)) for key in keys))
        result = self.ring.atom(atom_kind, (term.kind, members))
        self._sets[term.op, term.kind, self.ring.intern(result)] = members
        return result

    def _opaque(self, term: Term, args: list[Poly]) -> Poly:
        """An atom that is equal to another only if their arguments are."""
        kinds = [t.kind for t in (term, *term.args) if t.kind not in FLOATS or term.op in _FORMAT_MATTERS]
        keys = [self.ring.key(arg) for arg in args]
        commutes = term.op in ("xor", "ieq") or (
            term.op == "as_rounded" and term.data[0] in ("add", "mul", "fma")
        )
        order = sorted(keys[:2]) + keys[2:] if commutes else keys
        return self.ring.atom("test" if term.kind == "pred" else "call", (term.op, term.data, *kinds, *order))
