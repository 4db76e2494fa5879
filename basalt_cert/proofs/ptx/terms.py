"""Symbolic values. Equal terms are one object, so `is` compares them and subterms are shared.

A term records what the kernel did and is not simplified: even `x * 1` stays, because it is no plain copy.
"""

import gc
import hashlib
import marshal
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import count
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

# A term's kind is "pred", a float format, or a string of bits such as "b32".
# Exponent and fraction bits. e4m3 has no infinity, and one NaN of each sign.
FLOATS = {"e4m3": (4, 3), "e5m2": (5, 2), "f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}
WIDTH = (
    {"pred": 1} | {kind: 1 + sum(bits) for kind, bits in FLOATS.items()} | {f"b{n}": n for n in range(1, 257)}
)

# Flags, which a term inherits from its arguments. It holds:
FREE = 1  # a variable
JUNK = 2  # memory or a register that nothing wrote
ARBITRARY = 4  # a value that is not modelled and so may be anything, such as what an atomic returned
NON_FINITE = 8  # an infinity or a NaN
PARTIAL = 16  # an operation that is not defined everywhere
BITWISE = 32  # a float's bits, or a rounding that is done on purpose
EXPONENTIAL = 64  # the hardware's exp2
PER_BLOCK = 128  # an integer that differs between the blocks that are being run as one
APPROXIMATE = 256  # an instruction whose last bits PTX leaves open
RACY = 512  # what a read that races gave. It is JUNK too.
TICKET = 1024  # what an atomic took from a counter whose takers have not been counted. It is ARBITRARY too.

_OWN_FLAGS = {
    **dict.fromkeys(("div", "sqrt", "log2", "log", "log10", "log1p", "pow"), PARTIAL),
    **dict.fromkeys(("bits", "float", "rounded"), BITWISE),
    "exp2": EXPONENTIAL,
}
COMMUTATIVE = {"add", "mul", "min", "max", "iadd", "imul", "and", "or", "xor", "smin", "smax", "umin", "umax"}


class Term:
    __slots__ = ("args", "data", "flags", "kind", "op")

    def __init__(self, op: str, kind: str, args: tuple["Term", ...], data: Any, flags: int) -> None:
        self.op = op
        self.kind = kind
        self.args = args
        self.data = data
        self.flags = flags


# What a register or a memory cell holds. An int is known bits, never negative.
Value: TypeAlias = int | Term


class Input(NamedTuple):
    """One cell of an input buffer. An integer's range is inclusive."""

    buffer: str
    cell: int
    low: int = 0
    high: int = 0
    is_distinct: bool = False  # from the buffer's other cells
    is_sorted: bool = False
    what: str = ""  # for what is no input, but has a range as one does
    where: str = ""


class Junk(NamedTuple):
    what: str
    owner: object  # keeps apart the junk of two kernels, blocks or threads
    where: str = ""


SKIPPED_SUM = Junk("a sum that was not worked out", None)
_TERMS: dict[tuple[Any, ...], Term] = {}
_CACHES: list[Any] = []
_SERIAL_NUMBERS = count()


def make(op: str, kind: str, *args: Term, data: Any = None, flags: int = 0) -> Term:
    key = (op, kind, args, data)
    term = _TERMS.get(key)
    if term is None:
        # Then the lanes of a butterfly reduction all end with one term.
        if op in COMMUTATIVE and (term := _TERMS.get((op, kind, args[::-1], data))):
            return term
        flags |= _OWN_FLAGS.get(op, 0)
        for arg in args:
            flags |= arg.flags
        term = _TERMS[key] = Term(op, kind, args, data, flags)
    return term


def remake(term: Term, args: Iterable[Term]) -> Term:
    return make(term.op, term.kind, *args, data=term.data, flags=APPROXIMATE * (term.data == "approx"))


def remembered(function: F) -> F:
    """Cache a function of terms for as long as the terms live."""
    _CACHES.append(cache(function))
    return cast(F, _CACHES[-1])


@contextmanager
def workspace() -> Iterator[None]:
    """Terms live inside this. They nest deeply and form no cycles, so the collector would only waste time."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    gc.disable()
    try:
        yield
    finally:
        forget_terms()
        gc.enable()
        sys.setrecursionlimit(limit)


def forget_terms() -> None:
    """No term from before may be used again."""
    _TERMS.clear()
    for cached in _CACHES:
        cached.cache_clear()


def largest(kind: str) -> int:
    """The bits of a format's largest finite number."""
    exponent, fraction = FLOATS[kind]
    return 0x7E if kind == "e4m3" else ((1 << exponent) - 1 << fraction) - 1


@remembered
def constant(bits: int, kind: str) -> Term:
    flags = NON_FINITE if kind in FLOATS and bits % (1 << WIDTH[kind] - 1) > largest(kind) else 0
    return make("const", kind, data=bits, flags=flags)


def variable(source: Input, kind: str) -> Term:
    return make("var", kind, data=source, flags=FREE)


def junk(source: Junk, kind: str) -> Term:
    return make("var", kind, data=source, flags=FREE | JUNK)


def arbitrary(what: str, where: str, width: int) -> Term:
    """A new variable each time. What holds for all its values is proved, but none of them is a witness."""
    kind = "pred" if width == 1 else f"b{width}"
    return make("var", kind, data=Junk(what, next(_SERIAL_NUMBERS), where), flags=FREE | ARBITRARY)


def arbitrary_within(low: int, high: int, what: str, kind: str) -> Term:
    source = Input("", next(_SERIAL_NUMBERS), low, high, what=what)
    return make("var", kind, data=source, flags=FREE | ARBITRARY)


def any_sum(kind: str) -> Term:
    """Arbitrary too, for a sum of products that is not worked out. It is freed once nothing holds it."""
    return Term("var", kind, (), SKIPPED_SUM, FREE | ARBITRARY)


@remembered
def renamed(term: Term, rename: Callable[[Term, Any], Term], how: Hashable) -> Term:
    """With `rename(variable, how)` for each variable."""
    if not term.flags & FREE:
        return term
    if term.op == "var":
        return rename(term, how)
    return remake(term, [renamed(arg, rename, how) for arg in term.args])


def subterms(*roots: Term) -> list[Term]:
    """Each term under the roots, once, in an order that depends only on their shape."""
    seen: dict[Term, None] = {}
    stack = list(roots)
    while stack:
        term = stack.pop()
        if term not in seen:
            seen[term] = None
            stack += term.args
    return list(seen)


def variables(*roots: Term) -> list[Term]:
    return [term for term in subterms(*roots) if term.op == "var"]


def has_flag(value: Value, flags: int) -> bool:
    return isinstance(value, Term) and bool(value.flags & flags)


def source_of(term: Term, flag: int) -> Junk:
    """Where a term that is flagged JUNK or ARBITRARY has that from."""
    while term.args:
        term = next(arg for arg in term.args if arg.flags & flag)
    return cast(Junk, term.data)


def negate(a: Value) -> Value:
    if isinstance(a, int):
        return a ^ 1
    return a.args[0] if a.op == "not" else make("not", "pred", a)


def both(a: Value, b: Value) -> Value:
    if isinstance(a, int):
        return b if a else 0
    if isinstance(b, int):
        return a if b else 0
    return a if a is b else make("both", "pred", a, b)


def either(a: Value, b: Value) -> Value:
    return negate(both(negate(a), negate(b)))


def shape_of(*roots: Term) -> tuple[bytes, int]:
    """A digest that terms share only with what a renaming turns them into; and their size."""
    terms = subterms(*roots)
    place = {term: index for index, term in enumerate(terms)}
    firsts = dict[str, int]()
    rows = [
        (term.op, term.kind, term.data, [place[arg] for arg in term.args])
        if term.op != "var"
        else (term.kind, _what_matters(term.data, firsts) if isinstance(term.data, Input) else None)
        for term in terms
    ]
    return hashlib.sha256(marshal.dumps(([place[root] for root in roots], rows), 2)).digest(), len(terms)


def _what_matters(source: Input, firsts: dict[str, int]) -> tuple[object, ...]:
    """Of a cell: its range, and how it stands to the others of its buffer if they constrain it."""
    if not source.is_distinct and not source.is_sorted:
        return source.low, source.high
    distance = source.cell - firsts.setdefault(source.buffer, source.cell)
    return source.low, source.high, source.buffer, distance if source.is_sorted else None
