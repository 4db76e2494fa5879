"""Operations on what registers hold. Known bits are computed at once; anything else becomes a term.

Registers have no types, and compilers move floats about with integer instructions. So packing, masking
and shifting are undone here, and a float comes out of them as the term that went in.
"""

from collections.abc import Callable, Sequence
from functools import cache, reduce

from basalt_cert.proofs.ptx import spreads
from basalt_cert.proofs.ptx.evaluate import as_computed, folded
from basalt_cert.proofs.ptx.numbers import INTEGER, signed
from basalt_cert.proofs.ptx.terms import (
    APPROXIMATE,
    COMMUTATIVE,
    FLOATS,
    FREE,
    JUNK,
    WIDTH,
    Term,
    Value,
    arbitrary,
    both,
    constant,
    either,
    has_flag,
    make,
    negate,
    remembered,
)

Binary = Callable[[Value, Value], Value]


def plain(term: Term) -> Value:
    """A term as a register would hold it."""
    if term.op == "const":
        return int(term.data)
    return term.args[0] if term.op == "bits" else term


def as_bits(value: Value, width: int) -> Term:
    if isinstance(value, Term):
        value = as_computed(value)
    if isinstance(value, int):
        return constant(value, f"b{width}")
    if value.kind not in FLOATS:
        return value
    return value.args[0] if value.op == "float" else make("bits", f"b{width}", value)


def as_float(value: Value, kind: str) -> Term:
    if isinstance(value, int):
        return constant(value, kind)
    return value if value.kind == kind else _reinterpret(value, kind)


def as_kind(value: Value, kind: str) -> Term:
    if kind == "pred":
        return constant(value, kind) if isinstance(value, int) else value
    return as_float(value, kind) if kind in FLOATS else as_bits(value, WIDTH[kind])


@remembered
def _reinterpret(term: Term, kind: str) -> Term:
    if term.op == "select":
        condition, yes, no = term.args
        return make("select", kind, condition, as_float(plain(yes), kind), as_float(plain(no), kind))
    if kind == "f32" and term.op == "concat" and part(term, 0, 16) == 0:  # How bf16 is widened.
        return make("cvt", kind, as_float(part(term, 16, 16), "bf16"))
    return make("float", kind, as_bits(term, WIDTH[kind]))


def real(op: str, kind: str, *args: Value, mode: str | None = None) -> Value:
    """A float operation, all in one format. `mode` says how it rounds, unless that is to the nearest."""
    floats = [arg if type(arg) is Term and arg.kind == kind else as_float(arg, kind) for arg in args]
    term = make(op, kind, *floats, data=mode, flags=APPROXIMATE if mode == "approx" else 0)
    return term if term.flags & FREE else folded(term)


def convert(value: Value, source: str, target: str, mode: str | None = None) -> Value:
    term = make("cvt", target, as_float(value, source), data=mode)
    return term if term.flags & FREE else folded(term)


def select(condition: Value, yes: Value, no: Value, width: int) -> Value:
    if isinstance(condition, int):
        return yes if condition else no
    if yes == no:
        return yes
    if condition.op == "not":
        return select(condition.args[0], no, yes, width)
    if width == 1:
        return either(both(condition, yes), both(negate(condition), no))
    kinds = {arm.kind for arm in (yes, no) if isinstance(arm, Term)}
    kind = kinds.pop() if len(kinds) == 1 else f"b{width}"
    return make("select", kind, condition, as_kind(yes, kind), as_kind(no, kind))


def part(value: Value, offset: int, width: int) -> Value:
    """`width` bits of a value, from bit `offset` up."""
    if isinstance(value, int):
        return value >> offset & (1 << width) - 1
    return value if width == WIDTH[value.kind] else _part(value, offset, width)


@remembered
def _part(term: Term, offset: int, width: int) -> Value:
    if term.op == "spread":
        return spreads.sliced(term, offset, width)
    if term.op == "slice":
        return part(plain(term.args[0]), term.data + offset, width)
    if term.op == "select" and term.kind not in FLOATS:
        yes, no = (part(plain(arm), offset, width) for arm in term.args[1:])
        return select(term.args[0], yes, no, width) if width > 1 else make("slice", "b1", term, data=offset)
    if term.op == "sext" and offset + width <= WIDTH[term.args[0].kind]:
        return part(plain(term.args[0]), offset, width)
    if term.op == "concat":
        pieces, start = [], 0
        for piece in term.args:
            low, high = max(offset, start), min(offset + width, start + WIDTH[piece.kind])
            if low < high:
                pieces.append((part(plain(piece), low - start, high - low), high - low))
            start += WIDTH[piece.kind]
        return join(pieces)
    return as_computed(make("slice", f"b{width}", as_bits(term, WIDTH[term.kind]), data=offset))


def split(value: Value, count: int, width: int) -> list[Value]:
    return [part(value, index * width, width) for index in range(count)]


def pack(values: Sequence[Value], width: int) -> Value:
    return values[0] if len(values) == 1 else join([(value, width) for value in values])


def join(pieces: Sequence[tuple[Value, int]]) -> Value:
    """Values with their widths, side by side, the lowest first."""
    merged: list[tuple[Value, int]] = []
    for value, width in pieces:
        last, last_width = merged[-1] if merged else (None, 0)
        if isinstance(last, int) and isinstance(value, int):
            merged[-1] = last | value << last_width, last_width + width
        elif isinstance(last, Term) and isinstance(value, Term) and _adjacent(last, value):
            merged[-1] = part(plain(last.args[0]), last.data, last_width + width), last_width + width
        elif width:
            merged.append((value, width))
    if len(merged) == 1:
        return merged[0][0]
    args = [_piece(value, width) for value, width in merged]
    return make("concat", f"b{sum(width for _, width in merged)}", *args)


def _piece(value: Value, width: int) -> Term:
    # Unlike `as_bits`, this does not round a constant that is only being carried.
    is_float = isinstance(value, Term) and value.kind in FLOATS
    return make("bits", f"b{width}", value) if isinstance(value, Term) and is_float else as_bits(value, width)


def _adjacent(low: Term, high: Term) -> bool:
    return low.op == high.op == "slice" and low.args == high.args and low.data + WIDTH[low.kind] == high.data


def resize(value: Value, width: int, target: int, is_signed: bool = False) -> Value:
    if target <= width:
        return part(value, 0, target)
    if isinstance(value, int):
        return signed(value, width) & (1 << target) - 1 if is_signed else value
    if value.op == "spread":
        return spreads.widened(value, target, is_signed)
    if is_signed:
        return as_computed(make("sext", f"b{target}", as_bits(value, width)))
    return join([(value, width), (0, target - width)])


def count_bits(op: str, value: Value, width: int) -> Value:
    """`popc`, `clz` or `brev`."""
    if isinstance(value, int):
        return INTEGER[op](width, value)
    return as_computed(make(op, f"b{width}", as_bits(value, width)))


@cache
def integer(op: str, width: int) -> Binary:
    """One of the binary operations of `numbers.INTEGER`, at one width."""
    compute, mask, is_sum = INTEGER[op], (1 << width) - 1, op == "iadd"

    def apply(a: Value, b: Value) -> Value:
        if type(a) is int and type(b) is int:
            return (a + b if is_sum else compute(width, a, b)) & mask
        if isinstance(a, int) and (op in COMMUTATIVE or op == "ieq"):
            a, b = b, a
        if spreads.is_known(a) and spreads.is_known(b):
            return spreads.combined(op, width, a, b)
        if op in spreads.COMPARISONS:
            return _compare(op, width, a, b)
        moved = _as_movement(op, width, a, b) if isinstance(a, Term) else None
        if moved is not None:
            return moved
        return as_computed(make(op, f"b{width}", as_bits(a, width), as_bits(b, width)))

    return apply


def _compare(op: str, width: int, a: Value, b: Value) -> Value:
    if a is b:
        return int(op == "ieq")
    if op != "ieq" and isinstance(a, int):  # Compilers write both `c < x` and `x >= c + 1`.
        largest = (1 << width - (op == "slt")) - 1
        return 0 if a == largest else negate(_compare(op, width, b, a + 1 & (1 << width) - 1))
    if isinstance(a, Term) and a.op == "select" and isinstance(b, int):  # A predicate kept as a number.
        yes, no = map(plain, a.args[1:])
        if isinstance(yes, int) and isinstance(no, int):
            return select(a.args[0], integer(op, width)(yes, b), integer(op, width)(no, b), 1)
    return as_computed(make(op, "pred", as_bits(a, width), as_bits(b, width)))


def _as_movement(op: str, width: int, a: Term, b: Value) -> Value | None:
    """The result, if the operation only moves bytes or changes a float's sign."""
    ones, sign = (1 << width) - 1, 1 << width - 1
    is_packed = a.kind in FLOATS or a.op in ("concat", "slice")
    if isinstance(b, Term):
        if op in ("or", "xor", "iadd") and a.op == b.op == "concat" and width % 8 == 0:
            pairs = list(zip(split(a, width // 8, 8), split(b, width // 8, 8), strict=True))
            if all(0 in pair for pair in pairs):
                return pack([x or y for x, y in pairs], 8)
        return None
    if b == {"and": ones, "imul": 1}.get(op, 0) and op in ("and", "or", "xor", "iadd", "isub", "imul", "shl"):
        return a
    if b == 0 and op in ("and", "imul"):
        return 0
    if a.kind in FLOATS and (op, b) in (("and", sign - 1), ("xor", sign)):
        return real("abs" if op == "and" else "neg", a.kind, a)
    if op in ("and", "or", "xor") and a.op == "concat":
        pieces, start = [], 0
        for piece in a.args:
            size = WIDTH[piece.kind]
            pieces.append((integer(op, size)(plain(piece), part(b, start, size)), size))
            start += size
        return join(pieces)
    if op in ("shl", "ushr") and is_packed and b % 8 == 0 and 0 < b < width:
        kept = part(a, 0 if op == "shl" else b, width - b), width - b
        return join([(0, b), kept] if op == "shl" else [kept, (0, b)])
    return None


@remembered
def reaches(value: Value, flag: int) -> Value:
    """The condition under which a variable with this flag flows into the value."""
    if isinstance(value, int) or not value.flags & flag:
        return 0
    flows = [reaches(arg, flag) for arg in value.args]
    if value.op == "select":
        return either(flows[0], select(value.args[0], flows[1], flows[2], 1))
    if value.op == "both":  # A side that is surely false settles it.
        flows = [both(flows[0], either(flows[1], value.args[1])), both(flows[1], value.args[0])]
    return reduce(either, flows) if flows else 1


def scrambled(old: Value, what: str, where: str, width: int) -> Value:
    """Makes any value at all of a value. If that was never written, it still shows."""
    anything = arbitrary(what, where, width)
    return integer("xor", width)(old, anything) if has_flag(old, JUNK) else anything
