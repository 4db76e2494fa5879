"""Asks Z3 whether a condition can hold."""

import time
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import z3

from basalt_cert.proofs.nki.stops import Exhausted, Undecided
from basalt_cert.proofs.nki.terms import Atom, Cond, Poly, Truth, every, interval, variables

Model: TypeAlias = dict[Atom, int]

# Z3's own count of work, so that a busy machine gives the same answers as an idle one.
_EFFORT = 6_000_000
# Its nonlinear engine does not always count.
_SECONDS_A_QUERY = 4.0


class Solver:
    def __init__(self, deadline: float) -> None:
        self._deadline = deadline
        self._z3 = z3.SimpleSolver()
        self._z3.set("rlimit", _EFFORT)

    def example(self, truth: Truth, wanted: Iterable[Atom] = ()) -> Model | None:
        """Values of `wanted` with which `truth` holds, or None if it never does."""
        if not isinstance(truth, Cond):
            return {var: var.lo for var in wanted} if truth else None
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise Exhausted("the time is up")
        self._z3.set("timeout", 1 + int(1000 * min(left, _SECONDS_A_QUERY)))
        self._z3.push()
        try:
            self._z3.add(z3.parse_smt2_string(_Script(truth).text))
            answer = self._z3.check()
            if answer == z3.unknown:
                raise Undecided("the solver cannot decide this", truth.variables)
            if answer == z3.unsat:
                return None
            model = self._z3.model()
            return {
                var: model.eval(z3.Int(_name(var)), True).as_long() if var in truth.variables else var.lo
                for var in wanted
            }
        finally:
            self._z3.pop()

    def smallest(self, truth: Truth, order: list[Atom], wanted: Iterable[Atom] = ()) -> Model | None:
        """The example that comes first in dictionary order of the variables in `order`."""
        wanted = [*order, *wanted]
        best = self.example(truth, wanted)
        if best is None:
            return None
        for var in order:
            lo = probe = var.lo  # Most failures show at the very start of a range, so look there first.
            while lo < best[var]:
                if (better := self.example(every(truth, var.term <= probe), wanted)) is None:
                    lo = probe + 1
                else:
                    best = better
                probe = (lo + best[var] - 1) // 2
            truth = every(truth, var.term == best[var])
        return best


def _name(atom: Atom) -> str:
    return f"v{atom.serial}"


def _number(value: int) -> str:
    return str(int(value)) if value >= 0 else f"(- {-value})"


class _Script:
    """A condition as SMT-LIB text, which Z3 reads many times faster than its Python API builds terms."""

    def __init__(self, truth: Cond) -> None:
        self._names: dict[Hashable, str] = {}
        self._bindings: list[str] = []
        body = self._term(truth)
        declarations = [
            f"(declare-const {_name(var)} Int)(assert (<= {_number(var.lo)} {_name(var)} {_number(var.hi)}))"
            for var in sorted(variables(truth), key=lambda var: var.serial)
        ]
        closing = ")" * len(self._bindings)
        self.text = f"{''.join(declarations)}(assert {''.join(self._bindings)}{body}{closing})"

    def _term(self, value: Any) -> str:
        if isinstance(value, Poly):
            products = (
                f"(* {_number(factor)} {' '.join(map(self._atom, monomial))})"
                if monomial
                else _number(factor)
                for monomial, factor in value.terms.items()
            )
            return f"(+ 0 {' '.join(products)})"
        if not isinstance(value, Cond):
            return _number(value)
        args = " ".join(map(self._term, value.args))
        if value.op in ("and", "or"):
            return f"({value.op} {args})"
        return {">=": f"(>= {args} 0)", "==": f"(= {args} 0)", "!=": f"(not (= {args} 0))"}[value.op]

    def _atom(self, atom: Atom) -> str:
        if atom.op == "var":
            return _name(atom)
        if atom not in self._names:
            *first, a, b = map(self._term, atom.args)
            if atom.op == "if":
                text = f"(ite {first[0]} {a} {b})"
            elif interval(atom.args[1])[0] > 0:
                text = f"(div {a} {b})"
            else:  # SMT-LIB rounds as Python does only when the divisor is positive.
                text = f"(ite (> {b} 0) (div {a} {b}) (ite (< {b} 0) (div (- {a}) (- {b})) 0))"
            self._names[atom] = _name(atom)
            self._bindings.append(f"(let (({_name(atom)} {text})) ")
        return self._names[atom]
