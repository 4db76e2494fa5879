"""The value of a term at one concrete point."""

from collections.abc import Callable, Mapping
from typing import Any

from basalt_cert.proofs.ptx.numbers import INTEGER, REAL, ROUNDINGS, Real, decode, encode, mp, signed
from basalt_cert.proofs.ptx.terms import APPROXIMATE, FLOATS, FREE, WIDTH, Term, Value, remembered

Point = Callable[[Term], int]  # the bits of each variable
_NEVER_MINUS_ZERO = ("abs", "from_int", "exp", "exp2", "exp10", "log", "log2", "log10", "cos", "erfc")


class Evaluator:
    """Over the reals, or with every float result `rounded` to its format as a GPU would."""

    def __init__(
        self,
        point: Point,
        rounded: bool = False,
        nudged: Mapping[Term, Real] | None = None,
        given: Mapping[Term, Real] | None = None,
    ) -> None:
        self.point = point
        self._rounded = rounded
        self._nudged = nudged or {}  # other values for some constants, where they enter arithmetic
        self._known: dict[Term, Any] = dict(given or {})
        self._zero_signs: dict[Term, bool] = {}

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
        if term.op == "float":
            return int(self.value(term.args[0]))
        if term.kind not in FLOATS:
            return int(self.value(term))
        return encode(self.value(term), term.kind) | self.is_negative(term) << WIDTH[term.kind] - 1

    def is_negative(self, term: Term) -> bool:
        """The sign bit of a float term. Our reals have one zero, so the sign of that is worked out here."""
        if (value := self.value(term)) != 0:
            return bool(value < 0)
        if term not in self._zero_signs:
            self._zero_signs[term] = self._sign_of_zero(term)
        return self._zero_signs[term]

    def _sign_of_zero(self, term: Term) -> bool:
        op = term.op
        if op in ("var", "const", "select", "float"):
            return bool(self.bits(term) >> WIDTH[term.kind] - 1)
        if op in _NEVER_MINUS_ZERO:
            return False
        signs = [self.is_negative(arg) for arg in term.args]
        if op in ("mul", "div", "fma", "rounded"):
            signs[:2] = [signs[0] != signs[1]]
        if op in ("add", "fma", "rounded", "min", "max"):
            return any(signs) if op == "min" or (term.data == "rm" and op != "max") else all(signs)
        return signs[0] != (op == "neg")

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
        if op == "copysign":
            args[0] = -1 if self.is_negative(term.args[0]) else 1
        elif op == "div" and args[1] == 0 and self.is_negative(term.args[1]):
            args[0] = -args[0]
        result = _apply(term, args)
        if not self._rounded or kind not in FLOATS:
            return result
        return decode(encode(result, kind, term.data if term.data in ROUNDINGS else "rn"), kind)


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
    evaluator = _without_variables(False)
    exact, bits = evaluator.value(term), evaluator.bits(term)
    if not mp.isfinite(exact):
        return bits
    if _without_variables(True).bits(term) != bits:  # It was rounded on the way, as a counter that stalls is.
        return term
    if (
        exact
        and term.flags & APPROXIMATE
        and any(abs(mp.frexp(evaluator.value(arg))[0]) > 0.5 for arg in term.args)
    ):
        return term  # Only on powers of two do we take an approximation to be exact.
    return bits if decode(bits, term.kind) == exact else term


def is_borderline(term: Term) -> bool:
    """Whether the error of an approximate instruction decides a test or a rounding that has no variable."""
    evaluator = _without_variables(True)
    a, *others = map(evaluator.value, term.args)
    if not all(map(mp.isfinite, (a, *others))):
        return False
    edge = others[0] if others else mp.floor(a) + 0.5 if term.op == "rint" else mp.nint(a)
    return bool(abs(a - edge) < mp.ldexp(abs(a), -20))
