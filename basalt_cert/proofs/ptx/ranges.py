"""The values that an integer term can take, given the ranges of the integer inputs."""

from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.regions import slot_of
from basalt_cert.proofs.ptx.terms import (
    FLOATS,
    FREE,
    WIDTH,
    Input,
    Term,
    Value,
    both,
    make,
    negate,
    remembered,
    renamed,
)
from basalt_cert.proofs.ptx.values import integer, plain

MAX_CASES = 4096
_LOWEST_ADDRESS = 1 << 24


def _lowest(variable: Term) -> int:
    """Bits that the variable can have: zero, or else the nearest to it."""
    source = variable.data
    return (
        min(max(0, source.low), source.high) % (1 << WIDTH[variable.kind]) if isinstance(source, Input) else 0
    )


@remembered
def _at_the_lowest() -> Evaluator:
    return Evaluator(_lowest)


def one_of(address: Term) -> int:
    """An address in the slot that it points into, if the data are small."""
    low, high = bounds(address)
    return low if slot_of(low) == slot_of(high) else int(_at_the_lowest().value(address))


@remembered
def sole_index(term: Term) -> Term | None:
    """The integer input that the term depends on, if there is just one and its range is small."""
    if term.op == "var":
        source = term.data
        is_small = (
            term.kind not in FLOATS and isinstance(source, Input) and source.high - source.low < MAX_CASES
        )
        return term if is_small else None
    indices = {sole_index(arg) for arg in term.args if arg.flags & FREE}
    return indices.pop() if len(indices) == 1 else None


@remembered
def _at(bits: int) -> Evaluator:
    return Evaluator(lambda _: bits, rounded=True)


@remembered
def _allowed(index: Term, guard: Value) -> tuple[int, ...]:
    """The bits of the index that those parts of the guard allow which depend on nothing else."""
    if isinstance(guard, Term) and guard.op == "both":
        outer, inner = guard.args
        values = _allowed(index, outer)
        return (
            tuple(bits for bits in values if _at(bits).value(inner)) if sole_index(inner) is index else values
        )
    values = tuple(value % (1 << WIDTH[index.kind]) for value in range(index.data.low, index.data.high + 1))
    if isinstance(guard, Term) and sole_index(guard) is index:
        return tuple(bits for bits in values if _at(bits).value(guard))
    return values


def decided(condition: Term, guard: Value) -> Value:
    """The condition; or 0 or 1 if the range of its one input leaves no choice, as at the end of a loop."""
    if not (index := sole_index(condition)):
        return condition
    outcomes = {int(_at(bits).value(condition)) for bits in _allowed(index, guard)}
    return outcomes.pop() if len(outcomes) == 1 else condition


@remembered
def cases(address: Term, guard: Value) -> list[tuple[Value, int]]:
    """The address for each value of the one small integer that it depends on, if that is so."""
    if not (index := sole_index(address)):
        return []
    equals = integer("ieq", WIDTH[index.kind])
    return [(equals(index, bits), _at(bits).value(address)) for bits in _allowed(index, guard)]


def addresses_by_value(address: Term, guard: Value) -> dict[int, int]:
    """Like `cases`. It is worked out once for all indices of one range, and is then one and the same dict."""
    index = sole_index(address)
    assert index
    anyone = make("var", index.kind, data=index.data._replace(cell=-1), flags=index.flags)
    tests = _tests_of(index, guard)
    return _addresses(anyone, *(renamed(term, _in_its_place, anyone) for term in (address, *tests)))


def _in_its_place(_: Term, anyone: Term) -> Term:
    return anyone


def _tests_of(index: Term, guard: Value) -> list[Term]:
    """The parts of a guard that depend on the index alone."""
    if isinstance(guard, int):
        return []
    if guard.op == "both":
        return [test for part in guard.args for test in _tests_of(index, part)]
    return [guard] if sole_index(guard) is index else []


@remembered
def _addresses(index: Term, address: Term, *tests: Term) -> dict[int, int]:
    values = (bits for bits in _allowed(index, 1) if all(_at(bits).value(test) for test in tests))
    return {bits: _at(bits).value(address) for bits in values}


@remembered
def pointers(address: Term) -> list[tuple[Value, Value]]:
    """The address for each pointer that the data may choose, with the condition for that choice."""
    if address.op == "select":
        condition, *arms = address.args
        return [
            (both(side, chosen), option)
            for side, arm in zip((condition, negate(condition)), arms, strict=True)
            for chosen, option in pointers(arm)
        ]
    for pointer, offset in (address.args, address.args[::-1]) if address.op == "iadd" else ():
        if _is_pointer(pointer) and len(options := pointers(pointer)) > 1:
            add = integer("iadd", WIDTH[address.kind])
            return [(chosen, add(option, plain(offset))) for chosen, option in options]
    return [(1, plain(address))]


@remembered
def _is_pointer(term: Term) -> bool:
    if term.op == "const":
        return bool(_LOWEST_ADDRESS <= term.data < 1 << WIDTH[term.kind] - 1)
    return term.op in ("select", "iadd") and any(map(_is_pointer, term.args[-2:]))


@remembered
def bounds(term: Term) -> tuple[int, int]:
    """Of the term's bits as an unsigned number, inclusive."""
    everything = 0, (1 << WIDTH[term.kind]) - 1
    low, high = _unwrapped(term) or everything
    if low >> WIDTH[term.kind] != high >> WIDTH[term.kind]:
        return everything
    return low & everything[1], high & everything[1]


@remembered
def low_zeros(term: Term) -> int:
    """How many of the term's lowest bits are sure to be zero."""
    match term.op:
        case "const":
            zeros = (term.data & -term.data).bit_length() - 1 if term.data else WIDTH[term.kind]
        case "iadd" | "select":
            zeros = min(map(low_zeros, term.args[-2:]))
        case "imul":
            zeros = sum(map(low_zeros, term.args))
        case "and":
            zeros = max(map(low_zeros, term.args))
        case "shl":
            zeros = low_zeros(term.args[0]) + bounds(term.args[1])[0]
        case "sext" | "concat":
            zeros = low_zeros(term.args[0])
        case _:
            zeros = 0
    return int(min(zeros, WIDTH[term.kind]))


def _unwrapped(term: Term) -> tuple[int, int] | None:
    if term.kind in FLOATS or term.op == "var":
        return (
            (term.data.low, term.data.high)
            if term.kind not in FLOATS and isinstance(term.data, Input)
            else None
        )
    if term.op == "const":
        return term.data, term.data
    if term.op == "concat":
        low = high = 0
        for piece in reversed(term.args):
            low, high = (
                old << WIDTH[piece.kind] | new for old, new in zip((low, high), bounds(piece), strict=True)
            )
        return low, high
    if term.op == "sext":
        low, high = bounds(term.args[0])
        return (low, high) if high >> WIDTH[term.args[0].kind] - 1 == 0 else None
    if term.op == "slice":
        low, high = bounds(term.args[0])
        return low >> term.data, high >> term.data
    if term.op not in ("iadd", "imul", "and", "umin", "urem", "select", "shl", "ushr"):
        return None
    (a_low, a_high), (b_low, b_high) = map(bounds, term.args[-2:])
    match term.op:
        case "iadd":
            return a_low + b_low, a_high + b_high
        case "imul":
            return a_low * b_low, a_high * b_high
        case "and" | "umin":
            return 0, min(a_high, b_high)
        case "urem":
            return (0, b_high - 1) if b_low else None
        case "select":
            return min(a_low, b_low), max(a_high, b_high)
        case "shl":
            return (a_low << b_low, a_high << b_high) if b_high < WIDTH[term.kind] else None
    return a_low >> b_high, a_high >> b_low


@remembered
def _fixed_by(guard: Value) -> dict[Term, int]:
    """The inputs that have to be one number if the guard is to hold."""
    if isinstance(guard, Term) and guard.op == "both":
        return _fixed_by(guard.args[0]) | _fixed_by(guard.args[1])
    if isinstance(guard, Term) and guard.op == "ieq" and [arg.op for arg in guard.args] == ["var", "const"]:
        return {guard.args[0]: guard.args[1].data} if isinstance(guard.args[0].data, Input) else {}
    return {}


def exclude_each_other(a: Value, b: Value) -> bool:
    """Whether it is plain that no data satisfy both guards. That saves the solver a scatter's every pair."""
    for x, x_bits in _fixed_by(a).items():
        for y, y_bits in _fixed_by(b).items():
            if x is y and x_bits != y_bits:
                return True
            if x is not y and x_bits == y_bits and x.data.is_distinct and x.data.buffer == y.data.buffer:
                return True
    return False
