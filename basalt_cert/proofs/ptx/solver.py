"""Z3, for what the normal form leaves: case analysis and bit-vector arithmetic.

Whatever Z3 has no theory for becomes an unknown function. So `unsat` is a proof, while a model is only a
suggestion, to be evaluated before anyone believes it.
"""

import operator
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import reduce
from itertools import pairwise
from typing import Any, TypeAlias

import z3

from basalt_cert.proofs.ptx.constants import fraction
from basalt_cert.proofs.ptx.functions import PIECEWISE
from basalt_cert.proofs.ptx.normal import Normaliser
from basalt_cert.proofs.ptx.numbers import decode, encode, mp
from basalt_cert.proofs.ptx.polynomials import ONE, Monomial
from basalt_cert.proofs.ptx.stops import Undecided
from basalt_cert.proofs.ptx.terms import FLOATS, NON_FINITE, WIDTH, Input, Term

Expr: TypeAlias = Any

_MAX_TERMS = 200_000


def _floor(a: Expr) -> Expr:
    return z3.ToReal(z3.ToInt(a))


def _magnitude(a: Expr) -> Expr:
    return z3.If(a < 0, -a, a)


def _bit_count(a: Expr) -> Expr:
    return reduce(operator.add, [z3.LShR(a, bit) & 1 for bit in range(a.size())])


_OPERATIONS: dict[str, Callable[..., Expr]] = {
    **dict.fromkeys(("add", "iadd"), operator.add),
    **dict.fromkeys(("mul", "imul"), operator.mul),
    **dict.fromkeys(("div", "sdiv"), operator.truediv),
    **dict.fromkeys(("eq", "ieq"), operator.eq),
    **dict.fromkeys(("lt", "slt"), operator.lt),
    **dict.fromkeys(("min", "smin"), lambda a, b: z3.If(a < b, a, b)),
    **dict.fromkeys(("max", "smax"), lambda a, b: z3.If(a < b, b, a)),
    "cvt": lambda a: a,
    "neg": operator.neg,
    "abs": _magnitude,
    "copysign": lambda sign, size: z3.If(sign < 0, -_magnitude(size), _magnitude(size)),
    "fma": lambda a, b, c: a * b + c,
    "floor": _floor,
    "ceil": lambda a: -_floor(-a),
    "trunc": lambda a: z3.If(a < 0, -_floor(-a), _floor(a)),
    "le": operator.le,
    "not": z3.Not,
    "both": z3.And,
    "select": z3.If,
    "isub": operator.sub,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shl": operator.lshift,
    "sshr": operator.rshift,
    "ushr": z3.LShR,
    "udiv": z3.UDiv,
    "urem": z3.URem,
    "srem": z3.SRem,
    "ult": z3.ULT,
    "umin": lambda a, b: z3.If(z3.ULT(a, b), a, b),
    "umax": lambda a, b: z3.If(z3.ULT(a, b), b, a),
    "popc": _bit_count,
    "concat": lambda *parts: z3.Concat(*parts[::-1]),
}


def _sort(kind: str) -> Expr:
    return (
        z3.RealSort() if kind in FLOATS else z3.BoolSort() if kind == "pred" else z3.BitVecSort(WIDTH[kind])
    )


class Query:
    """With a normaliser, each product in a smooth subterm is one unknown, and most queries become linear."""

    def __init__(self, normaliser: Normaliser | None = None) -> None:
        self._normaliser = normaliser
        self._solver = z3.Solver()
        self._exprs: dict[Term, Expr] = {}
        self._products: dict[Monomial, Expr] = {ONE: z3.RealVal(1)}

    def solve(self, condition: Term, seconds: float) -> dict[Term, int] | None:
        """None if the condition cannot hold; else bits for its variables, which may or may not satisfy it."""
        self._solver.add(self._expr(condition))
        self._relate_indices()
        self._solver.set(timeout=max(int(1000 * seconds), 1))
        answer = self._solver.check()
        if answer == z3.unknown:
            raise Undecided
        if answer == z3.unsat:
            return None
        model = self._solver.model()
        return {
            term: _bits(model.eval(expr, model_completion=True), term.kind)
            for term, expr in self._exprs.items()
            if term.op == "var"
        }

    def _relate_indices(self) -> None:
        by_buffer = defaultdict[str, list[tuple[Input, Expr]]](list)
        for term, expr in self._exprs.items():
            if isinstance(term.data, Input) and (term.data.is_distinct or term.data.is_sorted):
                by_buffer[term.data.buffer].append((term.data, expr))
        for cells in by_buffer.values():
            cells.sort(key=lambda pair: pair[0].cell)
            if not cells[0][0].is_sorted:
                self._solver.add(z3.Distinct([expr for _, expr in cells]))
                continue
            # The least value of a cell grows by one for each before it, if they are distinct too.
            self._solver.add([z3.ULE(x - a.low, y - b.low) for (a, x), (b, y) in pairwise(cells)])

    def _expr(self, term: Term) -> Expr:
        if term not in self._exprs:
            if len(self._exprs) > _MAX_TERMS:
                raise Undecided
            self._exprs[term] = self._translate(term)
        return self._exprs[term]

    def _translate(self, term: Term) -> Expr:
        op, kind = term.op, term.kind
        if op == "const":
            return _constant(term)
        if op == "var":
            return self._variable(term)
        if kind in FLOATS and self._normaliser:
            with suppress(Undecided):
                return self._linear(term, self._normaliser)
        args = [self._expr(arg) for arg in term.args]
        if op in _OPERATIONS:
            return _OPERATIONS[op](*args)
        if op == "slice":
            return z3.Extract(term.data + WIDTH[kind] - 1, term.data, args[0])
        if op == "sext":
            return z3.SignExt(WIDTH[kind] - args[0].size(), args[0])
        if op == "from_int":
            return z3.ToReal(z3.BV2Int(args[0], term.data == "s"))
        name = " ".join((op, str(term.data), kind, *(arg.kind for arg in term.args)))
        result = z3.Function(name, *(arg.sort() for arg in args), _sort(kind))(*args)
        if op in ("exp", "exp2", "exp10"):
            self._solver.add(result > 0)
        if op == "sqrt":
            self._solver.add(z3.Implies(args[0] >= 0, z3.And(result >= 0, result * result == args[0])))
        return result

    def _variable(self, term: Term) -> Expr:
        unknown = z3.FreshConst(_sort(term.kind))
        if term.kind not in FLOATS and isinstance(term.data, Input):
            self._solver.add(z3.ULE(unknown - term.data.low, term.data.high - term.data.low))
        return unknown

    def _linear(self, term: Term, normaliser: Normaliser) -> Expr:
        ring = normaliser.ring
        form = ring.expanded(normaliser.form(term))
        if ring.has(form, *PIECEWISE, "non-finite") or term.op in ("from_int", "floor", "ceil", "trunc"):
            raise Undecided
        for monomial in form.keys() - self._products.keys():
            source = ring.sole_atom(monomial, "var")
            self._products[monomial] = self._expr(source) if isinstance(source, Term) else z3.FreshReal()
        return z3.Sum(
            [z3.RealVal(0), *(z3.RealVal(c) * self._products[monomial] for monomial, c in form.items())]
        )


def _constant(term: Term) -> Expr:
    if term.kind not in FLOATS:
        return (
            z3.BoolVal(bool(term.data)) if term.kind == "pred" else z3.BitVecVal(term.data, WIDTH[term.kind])
        )
    value = decode(term.data, term.kind)
    return z3.Real(str(value)) if term.flags & NON_FINITE else z3.RealVal(fraction(value))


def _bits(value: Expr, kind: str) -> int:
    if kind not in FLOATS:
        return int(z3.is_true(value)) if kind == "pred" else int(value.as_long())
    exact: Fraction = (value.approx(30) if z3.is_algebraic_value(value) else value).as_fraction()
    return encode(mp.mpf(exact.numerator) / exact.denominator, kind)
