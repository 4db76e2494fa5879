"""Moves, conversions, comparisons and selections."""

import re
from collections.abc import Callable

from basalt_cert.proofs.ptx.evaluate import as_computed
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, is_float, known
from basalt_cert.proofs.ptx.isa.floats import (
    ORDERINGS,
    PRECISION,
    clamped,
    compare,
    lanewise,
    rounding_of,
    settled,
)
from basalt_cert.proofs.ptx.isa.integers import LOGIC, sign_of
from basalt_cert.proofs.ptx.numbers import ROUNDINGS, decode, encode
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS
from basalt_cert.proofs.ptx.terms import FLOATS, Value, arbitrary, largest, make, negate
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import (
    Binary,
    as_bits,
    as_float,
    convert,
    integer,
    pack,
    part,
    real,
    resize,
    select,
    split,
)

_UNSIGNED_ORDERINGS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_UNPREDICTABLE = re.compile(r"%(clock(64|_hi)?|globaltimer(_lo|_hi)?|n?smid|n?warpid|gridid)")
_TO_WHOLE = "rni rzi rmi rpi"


@instruction("mov")
def _move(op: Op) -> Step:
    op.allow()
    to, of = map(op.vector, op.operands(2))
    if _UNPREDICTABLE.fullmatch(str(of[0])):
        return _unpredictable(op, f"the register {of[0]}")
    width = op.width // max(len(to), len(of))
    piece = op.type if len(to) == len(of) == 1 else f"b{width}"
    if piece not in TYPE_BITS or min(len(to), len(of)) > 1 or op.width % max(len(to), len(of)):
        raise op.malformed("cannot be packed or unpacked so")
    targets = [op.target(item, piece if to[1:] else op.type) for item in to]
    sources = [op.source(item, piece if of[1:] else op.type) for item in of]

    def copy(_: Thread, registers: Registers) -> None:
        registers[targets[0]] = registers[sources[0]]

    def repack(_: Thread, registers: Registers) -> None:
        whole = pack([registers[slot] for slot in sources], width)
        for slot, value in zip(targets, split(whole, len(to), op.width // len(to)), strict=True):
            registers[slot] = value

    return copy if len(to) == len(of) else repack


def _unpredictable(op: Op, what: str) -> Step:
    target = op.target(op.written.operands[0], op.type)

    def step(_: Thread, registers: Registers) -> None:
        registers[target] = arbitrary(what, op.where, op.width)

    return step


@instruction("cvta")
def _convert_address(op: Op) -> Step:
    op.allow("to global shared shared::cta shared::cluster local const param param::entry")
    return op.compute(lambda address: address, op.type, op.type)  # All spaces share one map of addresses.


@instruction("isspacep")
def _test_space(op: Op) -> Step:
    op.allow("global shared shared::cta shared::cluster local const")
    space, (to, given) = op.choice(" ".join(op.modifiers)).partition("::")[0], op.operands(2)
    target, source = op.target(to, "pred"), op.source(given, "u64")

    def step(thread: Thread, registers: Registers) -> None:
        region = thread.memory.region(thread, known(registers[source], "address"))
        registers[target] = int(region is not None and region.space == space)

    return step


@instruction("cvt")
def _convert(op: Op) -> Step:
    op.allow(f"{PRECISION} {_TO_WHOLE} rna sat satfinite relu")
    if (
        len(op.types) != 2
        or op.types[1].endswith("x2") > op.types[0].endswith("x2")
        or "tf32" in op.types[1:]
    ):
        raise Refused("this mix of types is not modelled")
    result, given = op.types
    if given.endswith("x2"):
        half, widths = _conversion(op, result[:-2], given[:-2]), [TYPE_BITS[type_] // 2 for type_ in op.types]
        return op.compute(
            lambda pair: pack(list(map(half, split(pair, 2, widths[1]))), widths[0]), result, given
        )
    if result.endswith("x2"):
        half = _conversion(op, result[:-2], given)
        width = TYPE_BITS[result] // 2
        return op.compute(lambda high, low: pack([half(low), half(high)], width), result, given, given)
    function = _conversion(op, "f32" if result == "tf32" else result, given)
    first, second = op.operands(2)
    target, source = op.target(first, result, or_wider=True), op.source(second, given, or_wider=True)
    held, used, made = op.layout.widths[target], TYPE_BITS[given], TYPE_BITS[result]

    def step(_: Thread, registers: Registers) -> None:
        registers[target] = resize(function(part(registers[source], 0, used)), made, held, result[0] == "s")

    return step


def _conversion(op: Op, result: str, given: str) -> Callable[[Value], Value]:
    width, given_width, mode = TYPE_BITS[result], TYPE_BITS[given], op.choice(_TO_WHOLE, "")

    def whole(a: Value) -> Value:
        return settled(make(ROUNDINGS[mode[:2]], given, as_float(a, given))) if mode else a

    def from_integer(a: Value) -> Value:
        if not (directed := rounding_of(op)):
            return as_computed(make("from_int", result, as_bits(a, given_width), data=sign_of(given)))
        wide = as_computed(make("from_int", "f64", as_bits(a, given_width), data=sign_of(given)))
        return as_computed(make("cvt", result, as_float(wide, "f64"), data=directed))

    def to_integer(a: Value) -> Value:
        return as_computed(make("to_int", f"b{width}", as_float(whole(a), given), data=sign_of(result)))

    if result in FLOATS and given not in FLOATS:
        if rounding_of(op) and given_width == 64:
            raise Refused("this rounding of a 64-bit integer is not modelled")
        return clamped(op, result, from_integer)
    if result in FLOATS and "satfinite" in op.modifiers:
        top = decode(largest(result), result)
        low, high = encode(-top, given), encode(top, given)
        return clamped(
            op,
            result,
            lambda a: convert(
                real("min", given, real("max", given, a, low), high), given, result, rounding_of(op)
            ),
        )
    if result in FLOATS:
        if result == given and (mode or "sat" in op.modifiers):
            return clamped(op, result, whole)
        return clamped(op, result, lambda a: convert(whole(a), given, result, rounding_of(op)))
    if given in FLOATS:
        if not mode:
            raise op.malformed("a conversion to an integer needs a rounding mode")
        return to_integer
    if "sat" not in op.modifiers:
        return lambda a: resize(a, given_width, width, given[0] == "s")
    low = -(1 << width - 1) if result[0] == "s" else 0

    def saturated(a: Value) -> Value:
        at_least = integer("smax", 128)(resize(a, given_width, 128, given[0] == "s"), low % (1 << 128))
        return part(integer("smin", 128)(at_least, low + (1 << width) - 1), 0, width)

    return saturated


def _comparison(op: Op, type_: str) -> Binary:
    if is_float(type_):
        op.allow(f"{ORDERINGS} and or xor ftz")
        ordering, kind = op.choice(ORDERINGS), type_.removesuffix("x2")
        return lambda a, b: compare(ordering, kind, a, b)
    op.allow("eq ne lt le gt ge lo ls hi hs and or xor")
    written, width = op.choice("eq ne lt le gt ge lo ls hi hs"), TYPE_BITS[type_]
    equal = integer("ieq", width)
    less = integer("ult" if written in _UNSIGNED_ORDERINGS else f"{sign_of(type_)}lt", width)
    comparisons: dict[str, Binary] = {
        "eq": equal,
        "ne": lambda a, b: negate(equal(a, b)),
        "lt": less,
        "le": lambda a, b: negate(less(b, a)),
        "gt": lambda a, b: less(b, a),
        "ge": lambda a, b: negate(less(a, b)),
    }
    return comparisons[_UNSIGNED_ORDERINGS.get(written, written)]


@instruction("setp")
def _set_predicate(op: Op) -> Step:
    test, logic, is_pair = _comparison(op, op.type), op.choice("and or xor", ""), op.type.endswith("x2")
    operands = op.operands(4 if logic else 3)
    if not logic and not is_pair and isinstance(operands[0], str):
        return op.compute(test, "pred", op.type, op.type)
    targets = [op.target(item, "pred") for item in op.vector(operands[0])]
    left, right = (op.source(operand, op.type) for operand in operands[1:3])
    other, half = op.predicate(operands[3] if logic else "1"), op.width // 2

    def step(_: Thread, registers: Registers) -> None:
        a, b, c = registers[left], registers[right], other(registers)
        results = (
            map(test, split(a, 2, half), split(b, 2, half)) if is_pair else [test(a, b), negate(test(a, b))]
        )
        for slot, result in zip(targets, results, strict=False):
            registers[slot] = LOGIC[logic or "and"](result, c)

    return step


@instruction("set")
def _set(op: Op) -> Step:
    if (
        len(op.types) != 2
        or op.choice("and or xor", "")
        or (op.types[0].endswith("x2") > op.types[1].endswith("x2"))
    ):
        raise Refused("this form is not modelled")
    result, given = op.types
    test, kind = _comparison(op, given), result.removesuffix("x2")
    width = TYPE_BITS[result] // (2 if given.endswith("x2") else 1)
    if given.endswith("x2") and TYPE_BITS[given] != TYPE_BITS[result]:
        raise op.malformed("the types differ in width")
    true = encode(1, kind) if kind in FLOATS else (1 << width) - 1
    return op.compute(lanewise(given, lambda a, b: select(test(a, b), true, 0, width)), result, given, given)


@instruction("selp")
def _select(op: Op) -> Step:
    op.allow()
    width = op.width
    return op.compute(
        lambda a, b, condition: select(condition, a, b, width), op.type, op.type, op.type, "pred"
    )
