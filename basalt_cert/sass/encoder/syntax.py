"""One instruction as nvdisasm prints it, taken apart into a shape, numbers and options.

    @!P0 FADD.FTZ R1, -R2, 0.5

has the shape `FADD R, R, float`, the values 1, 2 and 0.5, and the options `.FTZ` and `1:-`, where 1 is the
operand's index. Two texts mean the same instruction exactly if they give equal statements.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from basalt_cert.errors import InputError

MAX_CHARACTERS = 400  # The longest that nvdisasm prints has about 130.
ZERO = -1  # The number of RZ, URZ, PT and UPT, whose bits are all ones.

# A float is kept as text, so that -0.0 differs from 0.0, and a NaN equals itself.
Value = int | str

_HEAD = re.compile(r"\s*(?:@(!?U?P[0-6T])\s+)?([A-Z][A-Z0-9_]*)((?:\.\w+)*)(?:\s+|$)", re.ASCII)
# Commas part operands, and so does the space in `BRX R8 -0x70`. Braces hold one operand.
_OPERAND = re.compile(r"\{[^{}]*\}|U?R(?:\d+|Z)(?= +[-0])|[^,\s][^,]*")
_LONE_COMMA = re.compile(r",\s*(?=,|$)")
_INTEGER = re.compile(r"-?0x[0-9a-fA-F]+")
_FLOAT = re.compile(r"[-+]?\d+(?:\.\d*)?(?:e[-+]?\d+)?|[-+]INF", re.ASCII)
_NAN = re.compile(r"[-+][QS]NAN")
_REGISTER = re.compile(r"(U?R|U?P|S?B)(\d+|(?<=R)Z|(?<=P)T)((?:\.\w+)*)", re.ASCII)
_DECORATED = re.compile(r"([-~!]?)(\|?)([^|]+)\2((?:\.\w+)*)", re.ASCII)
_ADDRESS = re.compile(r"([a-z]*)((?:\[[^][]+\])+)((?:\.\w+)*)", re.ASCII)
_NAME = re.compile(r"[\w.]+", re.ASCII)
_SET = re.compile(r"\{\d(?:,\d)*\}", re.ASCII)
_LAST_NUMBERS = {"R": 254, "UR": 254, "P": 6, "UP": 6, "B": 15, "SB": 5}

# nvdisasm adds these to IMAD by the values of its operands. They have no bits of their own.
_ALIASES = {".MOV", ".SHL", ".IADD"}
_SIGNS = ("-", "|", "!", "~", ".reuse")
# Their last operand is kept as a distance from the next instruction, but printed as an address.
_PRINT_TARGETS = {"BRA", "BSSY", "CALL.REL", "RET.REL", "LEPC", "ULEPC", "WARPSYNC"}


class TextError(InputError):
    """What is wrong with a line, and at which column, counted from 0."""

    def __init__(self, problem: str, column: int = 0) -> None:
        super().__init__(problem)
        self.column = column


class Operand(NamedTuple):
    kind: str
    values: tuple[Value, ...] = ()
    options: tuple[str, ...] = ()


class Statement(NamedTuple):
    guard: str  # As in `!P0`; empty if it always runs.
    name: str
    shape: str
    values: tuple[Value, ...]
    options: tuple[str, ...]

    @property
    def encoded_options(self) -> tuple[str, ...]:
        if self.name in ("IMAD", "UIMAD"):
            return tuple(option for option in self.options if option not in _ALIASES)
        return self.options

    @property
    def variant(self) -> str:
        """Its options, less the signs and reuse flags of operands."""
        return " ".join(option for option in self.encoded_options if not option.endswith(_SIGNS))

    @property
    def has_target(self) -> bool:
        if not self.shape.endswith(" int") or (self.name == "WARPSYNC" and ".COLLECTIVE" not in self.options):
            return False
        return self.name in _PRINT_TARGETS or (
            ".REL" in self.options and f"{self.name}.REL" in _PRINT_TARGETS
        )

    @property
    def has_base(self) -> bool:
        """Whether it jumps to a register plus its last operand, a distance from the next instruction."""
        return self.shape.endswith("R, int") and (
            self.name in ("BRX", "BRXU") or (self.name in ("RET", "CALL") and self.has_target)
        )

    def with_last(self, value: int) -> "Statement":
        return self._replace(values=(*self.values[:-1], value))

    def seen_from(self, address: int) -> "Statement":
        """For an instruction at `address`: with its target, if it has one, as a distance."""
        return self.with_last(int(self.values[-1]) - address - 16) if self.has_target else self


@lru_cache(maxsize=1 << 17)  # nvdisasm mostly reads a word back in just the spelling that it was given.
def parse(text: str) -> Statement:
    head = _head(text)
    kinds: list[str] = []
    values: list[Value] = []
    options = _suffixes(head[3])
    for index, written in enumerate(_OPERAND.findall(text, head.end())):
        try:
            operand = _operand(written)
        except TextError as error:
            raise TextError(str(error), _operands(text)[index].start()) from None
        kinds.append(operand.kind)
        values += operand.values
        if operand.options:
            options += [f"{index}:{option}" for option in operand.options]
    guard = "" if head[1] in (None, "PT", "UPT") else head[1]
    return Statement(guard, head[2], f"{head[2]} {', '.join(kinds)}".rstrip(), tuple(values), tuple(options))


def value_kinds(shape: str) -> list[str]:
    """For each value of a statement of this shape: `int`, `float`, or its register file."""
    return re.findall(r"\b(?:int|float|U?R|U?P|S?B)\b", shape.partition(" ")[2])


def column_of_value(text: str, index: int) -> int:
    """Where the operand starts that holds the statement's value of this index."""
    return [found.start() for found in _operands(text) for _ in _operand(found[0]).values][index]


def column_of_option(text: str, option: str) -> int:
    index, is_of_operand, _ = option.partition(":")
    if is_of_operand:
        return _operands(text)[int(index)].start()
    found = re.search(rf"{re.escape(option)}\b", text)
    return found.start() if found else 0


def column_of_name(text: str) -> int:
    return _head(text).start(2)


def _head(text: str) -> re.Match[str]:
    """The guard, the name and its modifiers."""
    if len(text) > MAX_CHARACTERS:
        raise TextError(f"an instruction may have at most {MAX_CHARACTERS} characters", MAX_CHARACTERS)
    if not (head := _HEAD.match(text)):
        column = len(text) - len(text.lstrip())
        raise TextError("expected an instruction in capitals, as in `@!P0 FADD.FTZ R1, R2, R3`", column)
    if text.startswith(",", head.end()):
        raise TextError("an operand is missing", head.end())
    if comma := _LONE_COMMA.search(text):
        raise TextError("an operand is missing", comma.end())
    return head


def _operands(text: str) -> list[re.Match[str]]:
    return list(_OPERAND.finditer(text, _head(text).end()))


def _suffixes(text: str) -> list[str]:
    return [f".{suffix}" for suffix in text.split(".")[1:]]


@lru_cache(maxsize=1 << 16)
def _operand(written: str) -> Operand:
    text = re.sub(r"\s*([][+|,{}])\s*", r"\1", written.strip())
    if _INTEGER.fullmatch(text):
        return Operand("int", (int(text, 16),))
    if _FLOAT.fullmatch(text):
        return Operand("float", (repr(float(text)),))
    if _NAN.fullmatch(text):
        return Operand("float", (text,))
    if _SET.fullmatch(text):
        return Operand("{}", (), tuple(text[1:-1].split(",")))
    if decorated := _DECORATED.fullmatch(text):
        sign, bars, body, suffixes = decorated.groups()
        if inner := _register(body) or _address(body) or _name(body):
            return inner._replace(options=(*sign, *bars, *inner.options, *_suffixes(suffixes)))
    raise TextError(f"{written.strip()!r} is no register, number or address")


def _register(text: str) -> Operand | None:
    if not (match := _REGISTER.fullmatch(text)):
        return None
    file, number = match[1], ZERO if match[2] in "ZT" else int(match[2])
    if number > _LAST_NUMBERS[file]:
        raise TextError(f"{file}{number} is out of range: the last is {file}{_LAST_NUMBERS[file]}")
    return Operand(file, (number,), tuple(_suffixes(match[3])))


def _name(text: str) -> Operand | None:
    """Such as SR_TID.X, PR or gsb0."""
    return Operand("name", (), (text,)) if _NAME.fullmatch(text) else None


def _address(text: str) -> Operand | None:
    if not (match := _ADDRESS.fullmatch(text)):
        return None
    kind = match[1]
    values: list[Value] = []
    options: list[str] = []
    for bracket in match[2][1:-1].split("]["):
        terms = bracket.split("+")
        # nvdisasm leaves out an offset of zero, and RZ where something else is left.
        offset = int(terms.pop(), 16) if _INTEGER.fullmatch(terms[-1]) else 0
        kind += "["
        for term in terms:
            if not (register := _register(term)):
                return None
            options += register.options
            if register[:2] != ("R", (ZERO,)):
                kind += f"{register.kind}+"
                values += register.values
        kind += "int]"
        values.append(offset)
    return Operand(kind, tuple(values), (*options, *_suffixes(match[3])))
