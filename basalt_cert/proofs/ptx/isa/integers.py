"""Integer, bit and predicate instructions."""

from collections.abc import Callable
from functools import reduce

from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, known
from basalt_cert.proofs.ptx.terms import Value, arbitrary, both, either, negate
from basalt_cert.proofs.ptx.thread import Step
from basalt_cert.proofs.ptx.values import Binary, count_bits, integer, join, pack, part, resize, select, split

LOGIC: dict[str, Binary] = {"and": both, "or": either, "xor": lambda a, b: select(a, negate(b), b, 1)}


def sign_of(type_: str) -> str:
    return "s" if type_[0] == "s" else "u"


def operation(name: str, type_: str) -> str:
    """What terms call the operation that PTX calls `name`, such as `add` or `max`."""
    return name if name in LOGIC else ("i" if name in ("add", "sub") else sign_of(type_)) + name


def arithmetic(name: str, type_: str, width: int) -> Binary:
    return LOGIC[name] if type_ == "pred" and name in LOGIC else integer(operation(name, type_), width)


@instruction("add sub min max and or xor", on_floats=False)
def _binary(op: Op) -> Step:
    op.allow()
    return op.compute(arithmetic(op.name, op.type, op.width), op.type, op.type, op.type)


@instruction("div rem", on_floats=False)
def _divide(op: Op) -> Step:
    op.allow()
    divide = arithmetic(op.name, op.type, op.width)

    def checked(a: Value, b: Value) -> Value:
        # It does not trap, and compilers do divide ahead of the test that would have ruled this out.
        return arbitrary("a division by zero", op.where, op.width) if b == 0 else divide(a, b)

    return op.compute(checked, op.type, op.type, op.type)


@instruction("mul mad mul24 mad24", on_floats=False)
def _multiply(op: Op) -> Step:
    op.allow("lo" if op.name.endswith("24") else "lo hi wide")
    half, width, is_signed = op.choice("lo hi wide"), op.width, sign_of(op.type) == "s"
    used = 24 if op.name.endswith("24") else width
    full = width if half == "lo" else 2 * width
    times = integer("imul", full)

    def extended(a: Value, b: Value) -> Value:
        if half == "wide" and type(a) is int and type(b) is int and (a | b) >> width - 1 == 0:
            return a * b
        a, b = (resize(part(x, 0, used) if used < width else x, used, full, is_signed) for x in (a, b))
        return part(times(a, b), width, width) if half == "hi" else times(a, b)

    product = times if used == full else extended
    result_width = 2 * width if half == "wide" else width
    if result_width > 64:
        raise op.malformed("there is no such width")
    result, add = f"b{result_width}", integer("iadd", result_width)
    if op.name.startswith("mul"):
        return op.compute(product, result, op.type, op.type)
    return op.compute(lambda a, b, c: add(product(a, b), c), result, op.type, op.type, result)


@instruction("shl shr", on_floats=False)
def _shift(op: Op) -> Step:
    op.allow()
    width = op.width
    shift, least = (
        integer("shl" if op.name == "shl" else f"{sign_of(op.type)}shr", width),
        integer("umin", 32),
    )

    def resized(a: Value, by: Value) -> Value:
        return shift(a, resize(least(by, width), 32, width))

    return op.compute(shift if width == 32 else resized, op.type, op.type, "u32")


@instruction("not cnot neg abs brev", on_floats=False)
def _unary(op: Op) -> Step:
    op.allow()
    width = op.width
    functions: dict[str, Callable[[Value], Value]] = {
        "not": negate if width == 1 else lambda a: integer("xor", width)(a, (1 << width) - 1),
        "cnot": lambda a: select(integer("ieq", width)(a, 0), 1, 0, width),
        "neg": lambda a: integer("isub", width)(0, a),
        "abs": lambda a: integer("smax", width)(a, integer("isub", width)(0, a)),
        "brev": lambda a: count_bits("brev", a, width),
    }
    return op.compute(functions[op.name], op.type, op.type)


@instruction("popc clz", on_floats=False)
def _count(op: Op) -> Step:
    op.allow()
    return op.compute(lambda a: resize(count_bits(op.name, a, op.width), op.width, 32), "u32", op.type)


@instruction("bfind", on_floats=False)
def _highest_bit(op: Op) -> Step:
    op.allow("shiftamt")
    width = op.width

    def find(a: Value) -> Value:
        if sign_of(op.type) == "s":
            a = integer("xor", width)(a, integer("sshr", width)(a, width - 1))
        zeros = resize(count_bits("clz", a, width), width, 32)
        found = zeros if op.modifiers else integer("isub", 32)(width - 1, zeros)
        return select(integer("ieq", width)(a, 0), 0xFFFFFFFF, found, 32)

    return op.compute(find, "u32", op.type)


def _field(start: Value, length: Value, width: int) -> tuple[int, int]:
    first = min(known(start, "bit position") & 0xFF, width)
    return first, min(known(length, "bit count") & 0xFF, width - first)


@instruction("bfe", on_floats=False)
def _extract_field(op: Op) -> Step:
    op.allow()
    width, sign = op.width, sign_of(op.type)

    def extract(a: Value, start: Value, length: Value) -> Value:
        first, size = _field(start, length, width)
        if size == 0:
            is_past_the_top = sign == "s" and known(length, "bit count") & 0xFF
            return integer("sshr", width)(a, width - 1) if is_past_the_top else 0
        return resize(part(a, first, size), size, width, sign == "s")

    return op.compute(extract, op.type, op.type, "u32", "u32")


@instruction("bfi", on_floats=False)
def _insert_field(op: Op) -> Step:
    op.allow()

    def insert(field: Value, into: Value, start: Value, length: Value) -> Value:
        first, size = _field(start, length, op.width)
        spans = [(into, 0, first), (field, 0, size), (into, first + size, op.width - first - size)]
        return join([(part(value, offset, width), width) for value, offset, width in spans if width])

    return op.compute(insert, op.type, op.type, op.type, "u32", "u32")


@instruction("prmt", on_floats=False)
def _permute(op: Op) -> Step:
    op.allow()

    def permute(a: Value, b: Value, selectors: Value) -> Value:
        offered = split(a, 4, 8) + split(b, 4, 8)
        picks = [known(selectors, "selector") >> shift for shift in (0, 4, 8, 12)]
        return pack([integer("sshr", 8)(offered[p & 7], 7) if p & 8 else offered[p & 7] for p in picks], 8)

    return op.compute(permute, "b32", "b32", "b32", "b32")


@instruction("shf", on_floats=False)
def _funnel_shift(op: Op) -> Step:
    op.allow("l r wrap clamp")
    is_left, wraps = op.choice("l r") == "l", op.choice("wrap clamp") == "wrap"

    def shift(low: Value, high: Value, by: Value) -> Value:
        by = resize(integer("and", 32)(by, 31) if wraps else integer("umin", 32)(by, 32), 32, 64)
        return part(integer("shl" if is_left else "ushr", 64)(pack([low, high], 32), by), 32 * is_left, 32)

    return op.compute(shift, "b32", "b32", "b32", "u32")


@instruction("lop3", on_floats=False)
def _truth_table(op: Op) -> Step:
    op.allow()

    def combine(a: Value, b: Value, c: Value, table: Value) -> Value:
        def row(number: int) -> Value:
            inputs = zip((a, b, c), (4, 2, 1), strict=True)
            literals = [x if number & bit else integer("xor", 32)(x, 0xFFFFFFFF) for x, bit in inputs]
            return reduce(integer("and", 32), literals)

        rows = [row(number) for number in range(8) if known(table, "table") >> number & 1]
        return reduce(integer("or", 32), rows) if rows else 0

    return op.compute(combine, "b32", "b32", "b32", "b32", "b32")


@instruction("dp4a", on_floats=False)
def _dot_of_bytes(op: Op) -> Step:
    op.allow()
    if len(op.types) != 2:
        raise op.malformed("expected two types")

    def dot(a: Value, b: Value, total: Value) -> Value:
        left, right = (
            [resize(byte, 8, 32, type_ == "s32") for byte in split(word, 4, 8)]
            for word, type_ in zip((a, b), op.types, strict=True)
        )
        return reduce(integer("iadd", 32), map(integer("imul", 32), left, right), total)

    return op.compute(dot, "b32", "b32", "b32", "b32")
