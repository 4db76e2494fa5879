"""The value of a term at one concrete point."""

from collections.abc import Callable, Mapping
from typing import Any

from basalt_cert.proofs.ptx.numbers import INTEGER, REAL, Real, decode, encode, mp, signed
from basalt_cert.proofs.ptx.terms import FLOATS, FREE, WIDTH, Term, Value, remembered

Point = Callable[[Term], int]  # the bits of each variable


class Evaluator:
    """Over the reals, or with every float result `rounded` to its format as a GPU would."""

    def __init__(
        self, point: Point, rounded: bool = False, nudged: Mapping[Term, Real] | None = None
    ) -> None:
        self.point = point
        self._rounded = rounded
        self._nudged = nudged or {}  # other values for some constants, where they enter arithmetic
        self._known: dict[Term, Any] = {}

    def value(self, term: Term) -> Any:
        """A real for a float term, and an int for any other."""
        if term not in self._known:
            self._known[term] = self._compute(term)
        return self._known[term]

    def bits(self, term: Term) -> int:
        if term.op in ("var", "const"):  # Untouched, so the sign of zero and a NaN's payload survive.
            return self.point(term) if term.op == "var" else int(term.data)
        if term.op == "select":
            return self.bits(term.args[1 if self.value(term.args[0]) else 2])
        return encode(self.value(term), term.kind) if term.kind in FLOATS else int(self.value(term))

    def _compute(self, term: Term) -> Any:
        op, kind = term.op, term.kind
        if op in ("var", "const"):
            return decode(self.bits(term), kind) if kind in FLOATS else self.bits(term)
        if op == "select":
            return self.value(term.args[1 if self.value(term.args[0]) else 2])
        if op == "both":
            return self.value(term.args[0]) and self.value(term.args[1])
        if op == "bits":
            return self.bits(term.args[0])
        args = [self.value(arg) for arg in term.args]
        if self._nudged and op not in ("lt", "le", "eq"):
            args = [self._nudged.get(arg, value) for arg, value in zip(term.args, args, strict=True)]
        result = _apply(term, args)
        return decode(encode(result, kind), kind) if self._rounded and kind in FLOATS else result


def _apply(term: Term, args: list[Any]) -> Any:
    op, width, from_width = term.op, WIDTH[term.kind], WIDTH[term.args[0].kind]
    if op in REAL:
        return int(REAL[op](*args)) if term.kind == "pred" else REAL[op](*args)
    mask = (1 << width) - 1
    if op in INTEGER:
        return INTEGER[op](from_width, *args) & mask
    match op:
        case "not":
            return args[0] ^ 1
        case "slice":
            return args[0] >> term.data & mask
        case "concat":
            joined = 0
            for part, value in zip(term.args[::-1], args[::-1], strict=True):
                joined = joined << WIDTH[part.kind] | value
            return joined
        case "sext":
            return signed(args[0], from_width) & mask
        case "float":
            return decode(args[0], term.kind)
        case "rounded":
            return decode(encode(REAL["fma"](*args), term.kind, term.data), term.kind)
        case "from_int":
            return mp.mpf(signed(args[0], from_width) if term.data == "s" else args[0])
        case "to_int":
            low = -(1 << width - 1) if term.data == "s" else 0
            return 0 if mp.isnan(args[0]) else int(min(max(args[0], low), low + mask)) & mask
    raise AssertionError(op)


@remembered
def _without_variables(rounded: bool) -> Evaluator:
    return Evaluator(lambda _: 0, rounded)


def as_computed(term: Term) -> Value:
    """The bits that a GPU computes, if the term has no variable. Branches and addresses follow these."""
    return term if term.flags & FREE else _without_variables(True).bits(term)


@remembered
def folded(term: Term) -> Value:
    """The bits of a float term with no variable, unless rounding would change its value."""
    exact = _without_variables(False).value(term)
    bits = encode(exact, term.kind)
    return bits if not mp.isfinite(exact) or decode(bits, term.kind) == exact else term
