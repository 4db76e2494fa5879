"""Encodes many instructions at once. A word is given out only if nvdisasm reads it back as it was written."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from basalt_cert.errors import unknown
from basalt_cert.sass import encoding
from basalt_cert.sass.cubin import arch_name
from basalt_cert.sass.encoder import syntax
from basalt_cert.sass.encoder.patterns import Pattern, Shape, load_shapes
from basalt_cert.sass.encoder.readings import Reading, read_words
from basalt_cert.sass.encoder.syntax import Statement

_BATCH, _LAUNCHES_AT_ONCE = 30_000, 2


class Bits(NamedTuple):
    """Some bits of a word, and their values."""

    mask: int = 0
    values: int = 0

    def put(self, word: int) -> int:
        return word & ~self.mask | self.values


class Request(NamedTuple):
    statement: Statement  # With a branch's target as a distance.
    given: Bits = Bits()  # Those that the text does not show.


class Guess(NamedTuple):
    word: int
    unprinted: int  # Bits that the text leaves open, and that matter.


@dataclass(frozen=True, slots=True)
class Refusal:
    """Why there is no encoding, and which part of the text is to blame, if one is."""

    problem: str
    option: str | None = None
    value: int | None = None

    def column(self, text: str) -> int:
        if self.value is not None:
            return syntax.column_of_value(text, self.value)
        return syntax.column_of_option(text, self.option) if self.option else syntax.column_of_name(text)


def encode(requests: Sequence[Request], arch: int) -> list[int | Refusal]:
    """The words have no stall, yield, scoreboard or wait bits."""
    batches = []
    with ThreadPoolExecutor(_LAUNCHES_AT_ONCE) as pool:  # nvdisasm reads one batch while we guess the next.
        for first in range(0, len(requests), _BATCH):
            guessed = [
                (request, guesses(request.statement, arch)) for request in requests[first : first + _BATCH]
            ]
            words = [request.given.put(guess.word) for request, found in guessed for guess in found]
            batches.append((guessed, pool.submit(read_words, words, arch)))
        return [
            _confirmed(request, found, readings, arch)
            for guessed, future in batches
            for readings in [future.result()]
            for request, found in guessed
        ]


def guesses(statement: Statement, arch: int) -> list[Guess]:
    """What the tables make of it, before nvdisasm has been asked."""
    if not (shape := load_shapes(arch).get(statement.shape)):
        return []
    found = {}
    for pattern in shape.patterns:
        if (word := pattern.encode(statement)) is not None:
            unprinted = shape.unprinted
            if "float" in statement.shape:
                unprinted |= sum(
                    map(lambda field, value: field.payload(value), pattern.fields, statement.values)
                )
            guess = Guess(word & ~encoding.GUARD_BITS | _guard(statement.guard), unprinted)
            if len(shape.patterns) == 1 or statement.variant in pattern.variants:
                return [guess]
            found[guess.word] = guess
    return list(found.values())


def bit_ranges(mask: int) -> list[range]:
    ranges = []
    while mask:
        first = (mask & -mask).bit_length() - 1
        rest = mask & mask + (1 << first)  # The addition carries through the lowest run of ones.
        ranges.append(range(first, (mask ^ rest).bit_length()))
        mask = rest
    return ranges


def _guard(guard: str) -> int:
    number = 7 if not guard or guard.endswith("T") else int(guard[-1])
    return (number | guard.startswith("!") << 3) << encoding.GUARD_SHIFT


def _confirmed(
    request: Request, found: list[Guess], readings: dict[int, Reading], arch: int
) -> int | Refusal:
    statement, given = request
    if not found:
        return _why_not(statement, arch)
    if missing := found[0].unprinted & ~given.mask:
        spans = " and ".join(f"bits[{span[0]}:{span[-1]}]" for span in bit_ranges(missing))
        return Refusal(f"this text does not fix {spans} of {statement.name}, so they must be given")
    words = [given.put(guess.word) for guess in found]
    right = {word for word in words if word in readings and readings[word].statement == statement}
    if len(right) == 1:
        return right.pop()
    if right:
        return Refusal(f"this {statement.name} has several encodings, and its text does not say which")
    if read := next((readings[word].text for word in words if word in readings), None):
        return Refusal(f"nvdisasm reads the nearest encoding of this {statement.name} as `{read}`")
    return Refusal(f"nvdisasm finds this {statement.name} illegal on {arch_name(arch)}")


def _why_not(statement: Statement, arch: int) -> Refusal:
    shapes = load_shapes(arch)
    if statement.shape in shapes:
        return _why_no_pattern(statement, shapes[statement.shape])
    names = {shape.partition(" ")[0] for shape in shapes}
    if statement.name not in names:
        hint = "".join(f"; did you mean {name}?" for name in get_close_matches(statement.name, names, 1))
        return Refusal(f"{statement.name} is no instruction that is known for {arch_name(arch)}{hint}")
    own = [shape for shape in shapes if shape.partition(" ")[0] == statement.name]
    nearest = "`, `".join(get_close_matches(statement.shape, own, 3, 0))
    hint = ". Integers are written in hex, as in 0x10" if "float" in statement.shape else ""
    return Refusal(f"no encoding is known for `{statement.shape}`; the nearest are `{nearest}`{hint}")


def _why_no_pattern(statement: Statement, shape: Shape) -> Refusal:
    options = statement.encoded_options
    if pattern := next((p for p in shape.patterns if p.with_options(options) is not None), None):
        return _out_of_range(statement, pattern)
    known = frozenset().union(*(pattern.options for pattern in shape.patterns))
    for option in options:
        if option not in known:
            place, _, written = option.rpartition(":")
            choices = sorted(other.rpartition(":")[2] for other in known if other.rpartition(":")[0] == place)
            problem = unknown("option", written, choices) if choices else f"{written!r} is not allowed here"
            return Refusal(f"{statement.name}: {problem}", option=option)
    return Refusal(f"no encoding of `{statement.shape}` has just these modifiers; one may be missing")


def _out_of_range(statement: Statement, pattern: Pattern) -> Refusal:
    index = next(at for at, value in enumerate(statement.values) if pattern.fields[at].change(value) is None)
    limits = pattern.fields[index].describe(syntax.value_kinds(statement.shape)[index])
    return Refusal(f"an operand of {statement.name} is out of range: {limits}", value=index)
