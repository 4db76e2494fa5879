"""Float instructions. A term keeps its rounding mode, for the places where rounding decides a result."""

from collections.abc import Callable

from basalt_cert.proofs.ptx.evaluate import as_computed, is_borderline
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction
from basalt_cert.proofs.ptx.numbers import encode
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import (
    APPROXIMATE,
    FLOATS,
    FREE,
    JUNK,
    NON_FINITE,
    SKIPPED_SUM,
    WIDTH,
    Term,
    Value,
    any_sum,
    both,
    make,
    negate,
)
from basalt_cert.proofs.ptx.thread import Step
from basalt_cert.proofs.ptx.values import as_float, pack, real, select, split

PRECISION = "rn rz rm rp approx full ftz"
ORDERINGS = "eq ne lt le gt ge equ neu ltu leu gtu geu num nan"

_ARITY = {"fma": 3, "mad": 3} | dict.fromkeys(("add", "sub", "mul", "div", "min", "max", "copysign"), 2)
_RENAMED = {"mad": "fma", "ex2": "exp2", "lg2": "log2"}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}


def lanewise(type_: str, function: Callable[..., Value]) -> Callable[..., Value]:
    """For a type such as `f16x2`, apply `function` to each half."""
    if not type_.endswith("x2"):
        return function
    width = WIDTH[type_[:-2]]
    return lambda *args: pack(list(map(function, *(split(arg, 2, width) for arg in args))), width)


def clamped(op: Op, kind: str, function: Callable[..., Value]) -> Callable[..., Value]:
    """`function`, followed by the instruction's `.sat` or `.relu`."""
    if "relu" in op.modifiers:
        return lambda *args: real("max", kind, function(*args), 0)
    if "sat" in op.modifiers:
        one = encode(1, kind)
        return lambda *args: real("min", kind, real("max", kind, function(*args), 0), one)
    return function


@instruction("add sub mul div fma mad min max copysign", on_floats=True)
@instruction("neg abs rcp sqrt rsqrt ex2 lg2 sin cos tanh", on_floats=True)
def _arithmetic(op: Op) -> Step:
    kind, arity = op.type.removesuffix("x2"), _ARITY.get(op.name, 1)
    op.allow("ftz NaN" if op.name in ("min", "max") else f"{PRECISION} sat relu")
    function = _function(_RENAMED.get(op.name, op.name), kind, rounding_of(op), op.layout.skips_values)
    if op.name in ("min", "max"):
        pair, arity = (
            _passing_nan(function, kind) if "NaN" in op.modifiers else function,
            len(op.operands(3, 1)) - 1,
        )
        function = pair if arity == 2 else lambda a, b, c: pair(pair(a, b), c)
    return op.compute(lanewise(op.type, clamped(op, kind, function)), op.type, *[op.type] * arity)


def rounding_of(op: Op) -> str | None:
    """None for the nearest."""
    mode = op.choice("rz rm rp approx full", "")
    return "approx" if mode == "full" else mode or None


def _passing_nan(function: Callable[..., Value], kind: str) -> Callable[..., Value]:
    def apply(a: Value, b: Value) -> Value:
        if not (as_float(a, kind).flags | as_float(b, kind).flags) & (NON_FINITE | JUNK):
            return function(a, b)
        return select(compare("num", kind, a, b), function(a, b), encode(float("nan"), kind), WIDTH[kind])

    return apply


def _function(name: str, kind: str, mode: str | None, skips_values: bool) -> Callable[..., Value]:
    one, sign = encode(1, kind), 1 << WIDTH[kind] - 1
    # Adding a constant in this range pushes the fraction out. It is how code rounds on purpose.
    fraction = FLOATS[kind][1]
    rounders = range(encode(2**fraction, kind), encode(2 ** (fraction + 1), kind)) if fraction > 10 else ()

    def rounded(*args: Value) -> Value:
        return as_computed(make("rounded", kind, *[as_float(arg, kind) for arg in args], data=mode or "rn"))

    def fma(a: Value, b: Value, c: Value) -> Value:
        if type(a) is Term and type(b) is Term and type(c) is Term and a.kind == b.kind == c.kind == kind:
            if a.flags & FREE and mode is None:  # The commonest case, by a short cut.
                is_long = skips_values and (c.op == "fma" or c.data is SKIPPED_SUM)
                if is_long and not (a.flags | b.flags | c.flags) & JUNK:
                    return any_sum(kind)
                return make("fma", kind, a, b, c)
        elif type(c) is int and c & ~sign in rounders:
            return rounded(a, b, c)
        return real("fma", kind, a, b, c, mode=mode)

    def add(a: Value, b: Value) -> Value:
        if isinstance(a, int):
            a, b = b, a
        if type(b) is int and b & ~sign in rounders:
            return rounded(a, one, b)
        return real("add", kind, a, b, mode=mode)

    def copysign(a: Value, b: Value) -> Value:
        if not isinstance(a, int):
            return real("copysign", kind, a, b)
        return real("neg", kind, real("abs", kind, b)) if a & sign else real("abs", kind, b)

    special: dict[str, Callable[..., Value]] = {
        "fma": fma,
        "add": add,
        "copysign": copysign,
        "sub": lambda a, b: add(a, real("neg", kind, b)),
        "rcp": lambda a: real("div", kind, one, a, mode=mode),
        "rsqrt": lambda a: real("div", kind, one, real("sqrt", kind, a, mode=mode), mode=mode),
    }
    return special.get(name, lambda *args: real(name, kind, *args, mode=mode))


def settled(term: Term) -> Value:
    """A comparison or a rounding to a whole number, as a GPU computes it if it has no variable."""
    if (
        term.flags & (APPROXIMATE | FREE) == APPROXIMATE
        and term.args[:1] != term.args[1:]
        and is_borderline(term)
    ):
        raise Refused("the error of an approximate instruction decides its result")
    return as_computed(term)


def compare(ordering: str, kind: str, a: Value, b: Value) -> Value:
    if ordering in _OPPOSITES:
        return negate(compare(_OPPOSITES[ordering], kind, a, b))
    if ordering == "num":
        return both(compare("eq", kind, a, a), compare("eq", kind, b, b))
    if ordering == "ne":
        return both(negate(compare("eq", kind, a, b)), compare("num", kind, a, b))
    if ordering in ("gt", "ge"):
        return compare("l" + ordering[1], kind, b, a)
    return settled(make(ordering, "pred", as_float(a, kind), as_float(b, kind)))


@instruction("testp", on_floats=True)
def _classify(op: Op) -> Step:
    op.allow("finite infinite number notanumber")
    kind = op.type
    if kind not in FLOATS:
        raise Refused("this type is not modelled")
    orderings = {"finite": "lt", "infinite": "eq", "number": "le", "notanumber": "gtu"}
    ordering, infinity = orderings[op.choice(" ".join(orderings))], encode(float("inf"), kind)
    return op.compute(lambda a: compare(ordering, kind, real("abs", kind, a), infinity), "pred", kind)
