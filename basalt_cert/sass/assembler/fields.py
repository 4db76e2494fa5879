"""What follows an instruction's semicolon: its control fields, its identity, and bits that its text lacks.

LDG.E R2, [R4.64] ;  stall=4 yield write=SB2 read=SB0 wait=SB1,SB3 bits[32:37]=0x4 id=0x120
"""

import re
from functools import lru_cache
from typing import NamedTuple

from basalt_cert.errors import unknown
from basalt_cert.sass import encoding
from basalt_cert.sass.encoder.encode import Bits, bit_ranges
from basalt_cert.sass.encoder.syntax import TextError
from basalt_cert.sass.encoding import (
    NO_SCOREBOARD,
    READ_SCOREBOARD,
    REUSE,
    STALL,
    WAITS,
    WRITE_SCOREBOARD,
    YIELD,
)

_SCOREBOARD = "SB[0-6]"  # There is no scoreboard 6, but a cubin that names it must still come back as it was.
_SYNTAX = {
    "stall": (r"stall=(1[0-5]|[0-9])", "stall=0 to stall=15"),
    "yield": (r"(yield)", "yield, with no value"),
    "write": (rf"write=({_SCOREBOARD})", "write=SB0 to write=SB5"),
    "read": (rf"read=({_SCOREBOARD})", "read=SB0 to read=SB5"),
    "wait": (r"wait=(SB[0-5](?:,SB[0-5])*)", "wait=SB0, or a list up to SB5, as in wait=SB0,SB3"),
    "flags": (r"flags=(0x[0-9a-f])", "flags=0x0 to flags=0xf"),
    "id": (r"id=(0x[0-9a-f]{1,8})", "id=0x120, as the disassembler gave it"),
    "bits": (r"bits\[([0-9]{1,3}:[0-9]{1,3}\]=0x[0-9a-fA-F]{1,32})", "bits[32:37]=0x4"),
}


class Fields(NamedTuple):
    control: int  # The control fields, in the upper half of a word.
    is_open: bool  # No stall was given, so the scheduler is to fill in the control fields.
    identity: int | None  # The offset by which the cubin's tables know the instruction.
    given: Bits


@lru_cache(maxsize=1 << 14)
def parse_fields(text: str) -> Fields:
    found: dict[str, str] = {}
    given = Bits()
    for token in re.finditer(r"\S+", text):
        name = re.split(r"[=[]", token[0], maxsplit=1)[0]
        if name not in _SYNTAX:
            raise TextError(unknown("field", name[:40], _SYNTAX), token.start())
        pattern, example = _SYNTAX[name]
        if not (match := re.fullmatch(pattern, token[0])):
            raise TextError(f"{token[0][:60]!r} is malformed or out of range; write {example}", token.start())
        if name == "bits":
            given = _with_bits(given, match[1], token.start())
        elif name in found:
            raise TextError(f"{name} is given twice", token.start())
        found[name] = match[1]
    if "flags" in found and ("yield" in found or "stall" not in found):
        raise TextError(
            "flags need a stall and no yield; with it, they are written as .reuse", text.index("flags")
        )
    values = {
        STALL: int(found.get("stall", 1)),
        YIELD: int("yield" in found),
        WRITE_SCOREBOARD: int(found["write"][-1]) if "write" in found else NO_SCOREBOARD,
        READ_SCOREBOARD: int(found["read"][-1]) if "read" in found else NO_SCOREBOARD,
        REUSE: int(found.get("flags", "0"), 16),
        WAITS: sum(1 << int(number) for number in set(re.findall(r"\d", found.get("wait", "")))),
    }
    control = sum(value << field.shift for field, value in values.items())
    return Fields(control, "stall" not in found, int(found["id"], 16) if "id" in found else None, given)


def _with_bits(given: Bits, text: str, column: int) -> Bits:
    span, value = text.split("]=")
    first, last = map(int, span.split(":"))
    mask = (2 << last) - (1 << first)
    if not first <= last < 128 or mask & (encoding.SCHEDULE_BITS | given.mask):
        problem = "bits run upwards from 0 to 127, each given once, and 105 to 121 have fields of their own"
        raise TextError(problem, column)
    if int(value, 16) << first & ~mask:
        raise TextError(f"{value} is out of range for {mask.bit_count()} bits", column)
    return Bits(given.mask | mask, given.values | int(value, 16) << first)


@lru_cache(maxsize=1 << 14)
def control_text(control: int) -> str:
    """`control` is a word with only its control bits."""

    def value(field: encoding.Field) -> int:
        return control >> 64 + field.shift & (1 << field.width) - 1

    parts = [f"stall={value(STALL)}", *["yield"] * value(YIELD)]
    for name, field in (("write", WRITE_SCOREBOARD), ("read", READ_SCOREBOARD)):
        parts += [f"{name}=SB{value(field)}"] * (value(field) != NO_SCOREBOARD)
    if waits := [f"SB{number}" for number in range(encoding.SCOREBOARDS) if value(WAITS) >> number & 1]:
        parts.append(f"wait={','.join(waits)}")
    if flags := value(REUSE):
        parts.append(f"flags={flags:#x}")
    return " ".join(parts)


def bits_text(word: int, mask: int) -> str:
    return "".join(
        f" bits[{span[0]}:{span[-1]}]={word >> span[0] & (1 << len(span)) - 1:#x}"
        for span in bit_ranges(mask)
    )
