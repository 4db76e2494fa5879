"""Finds inlined math routines, such as `expf`, and puts the function in their place.

No routine is spelled out here. NVRTC compiles each one, the executor turns it into a term with one
variable, and that term is the pattern. Only an exact match counts, constants included.
"""

import math
from contextlib import suppress

from basalt_cert.errors import DeviceError
from basalt_cert.proofs.ptx.execute import Call, execute
from basalt_cert.proofs.ptx.numbers import decode, mp
from basalt_cert.proofs.ptx.parser import parse
from basalt_cert.proofs.ptx.sources import ptx_of_routines
from basalt_cert.proofs.ptx.spec import Buffer, Launch
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import (
    BITWISE,
    COMMUTATIVE,
    EXPONENTIAL,
    NON_FINITE,
    Term,
    make,
    remake,
    remembered,
)
from basalt_cert.proofs.ptx.values import as_kind, convert

FUNCTIONS = ("exp", "exp10", "expm1", "log", "log2", "log10", "log1p", "tanh", "sinh", "cosh", "erf", "erfc")

Bindings = dict[Term, Term]


class Routines:
    def __init__(self) -> None:
        self.found: set[str] = set()
        self._done: dict[Term, Term] = {}

    def named(self, term: Term) -> Term:
        if not term.flags & (BITWISE | EXPONENTIAL):
            return term
        if term not in self._done:
            self._done[term] = self._rewrite(term)
        return self._done[term]

    def _rewrite(self, term: Term) -> Term:
        if call := self._call(term):
            return call
        if term.op == "fma":  # A routine's last multiplication may be fused with the caller's addition.
            a, b, c = term.args
            if call := self._call(make("mul", term.kind, a, b)):
                return make("add", term.kind, call, self.named(c))
            if a.op == "neg" and (call := self._call(make("mul", term.kind, a.args[0], b))):
                return make("add", term.kind, make("neg", term.kind, call), self.named(c))
        if term.op == "select" and (scaled := self._scaled_call(term)):
            return scaled
        return remake(term, [self.named(arg) for arg in term.args])

    def _scaled_call(self, term: Term) -> Term | None:
        """A positive factor leaves an infinity alone, so the compiler moves it into a routine's other arm."""
        condition, *arms = term.args
        for special, product in (arms, arms[::-1]):
            if special.op == "const" and special.flags & NON_FINITE and product.op == "mul":
                for inner, factor in (product.args, product.args[::-1]):
                    if factor.op == "const" and 0 < decode(factor.data, factor.kind) < mp.inf:
                        bare = remake(term, [condition, *(inner if arm is product else arm for arm in arms)])
                        if call := self._call(bare):
                            return make("mul", term.kind, call, factor)
        return None

    def _call(self, term: Term) -> Term | None:
        for function, pattern in _patterns().get(term.op, ()):
            if bindings := _match(pattern, term, {}):
                self.found.add(function)
                argument = next(value for key, value in bindings.items() if key.op == "var")
                return make(function, term.kind, self.named(argument))
        return None


@remembered
def _patterns() -> dict[str, list[tuple[str, Term]]]:
    """By the operation at the root."""
    patterns: dict[str, list[tuple[str, Term]]] = {}
    with suppress(DeviceError):  # With no NVRTC, routines stay as they are. That costs proofs, not soundness.
        module = parse(ptx_of_routines(FUNCTIONS), "the math routines")
        for name, entry in module.entries.items():
            function, dtype = name.split("_")
            buffers = {"x": Buffer(dtype, 1, "input"), "y": Buffer(dtype, 1, "output")}
            call = Call(name, module, entry, Launch("", name, (1,), (1,), ("x", "y")))
            run = execute([call], buffers, name, Deadline(math.inf))
            if not run.stop:
                patterns.setdefault(run.result("y", 0).op, []).append((function, run.result("y", 0)))
    return patterns


def _match(pattern: Term, term: Term, bindings: Bindings) -> Bindings | None:
    if pattern in bindings:
        return bindings if bindings[pattern] is term else None
    if pattern.kind != term.kind:
        return None
    if pattern.op == "var":
        return bindings | {pattern: term}
    if (pattern.op, pattern.data, len(pattern.args)) != (term.op, term.data, len(term.args)):
        return None
    orders = [term.args]
    if term.op in ("lt", "le", "eq") and (pattern.args[0].kind, term.args[0].kind) == ("f64", "f32"):
        # The compiler compares a widened float before it is widened, which gives the same answer.
        orders = [tuple(as_kind(convert(arg, "f32", "f64"), "f64") for arg in term.args)]
    if term.op in COMMUTATIVE or term.op in ("fma", "both"):
        orders.append((term.args[1], term.args[0], *term.args[2:]))
    for args in orders:
        extended: Bindings | None = bindings
        for wanted, given in zip(pattern.args, args, strict=True):
            extended = None if extended is None else _match(wanted, given, extended)
        if extended is not None:
            return extended | {pattern: term}
    return None
