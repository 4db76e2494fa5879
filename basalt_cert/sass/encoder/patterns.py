"""What was learned of each shape of instruction, and how a statement's bits follow from it.

A pattern is one known word, with the places of its values and the meaning of its other bits. Another
instruction of that shape is encoded as a change to that word, so bits that nvdisasm ignores stay as NVIDIA's
compiler sets them. `scripts/sass/learn_sass_encodings.py` writes the tables.
"""

import struct
from collections.abc import Callable
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Literal

import msgspec
import zstandard

from basalt_cert.sass.architectures import DATA
from basalt_cert.sass.encoder.syntax import ZERO, Statement, Value

# An `implied` value follows from another, as the second register does in `tmem[UR4], idesc[UR5]`.
Format = Literal["implied", "register", "unsigned", "signed", "f16", "f32", "f64"]

# The code for `struct`, and the bits of the fraction. A bfloat16 is the upper half of an f32.
FLOATS: dict[Format, tuple[str, int]] = {"f16": ("e", 10), "f32": ("f", 23), "f64": ("d", 52)}

_REMEMBERED = 1024


class Field(msgspec.Struct, frozen=True, array_like=True, dict=True):
    """Where a value is kept. With no runs, it can only be what it is in the known word."""

    format: Format
    known: int  # Its bits in the known word.
    runs: tuple[tuple[int, int, int], ...]  # First bit in the value, first bit in the word, and length.

    @cached_property
    def mask(self) -> int:
        return sum((1 << length) - 1 << first for first, _, length in self.runs)

    def spread(self, bits: int) -> int:
        """From their places in the value to those in the word."""
        word = 0
        for first, place, length in self.runs:
            word |= (bits >> first & (1 << length) - 1) << place
        return word

    @cached_property
    def change(self) -> Callable[[Value], int | None]:
        """For a value: the bits of the known word to flip, or None if it does not fit."""
        return lru_cache(_REMEMBERED)(self._change)

    def _change(self, value: Value) -> int | None:
        if self.format == "implied":
            return 0
        bits = value_bits(value, self.format, self.mask.bit_length())
        if bits is None or (bits ^ self.known) & ~self.mask:
            return None
        return self.spread(bits ^ self.known)

    def payload(self, value: Value) -> int:
        """The bits of the word that a NaN's text leaves open."""
        return self.spread((1 << FLOATS[self.format][1]) - 1) if is_nan(value) else 0

    def describe(self, file: str) -> str:
        width, step = self.mask.bit_length(), self.mask & -self.mask
        if not self.runs:
            return "this operand has one fixed value"
        if self.format in FLOATS:
            return f"it must be a float that fits {self.mask.bit_count()} bits exactly"
        if self.format == "register":
            return f"the last is {file}{self.mask - 1}"
        low = -(1 << width - 1) if self.format == "signed" else 0
        steps = f", in steps of {step}" if step > 1 else ""
        return f"it runs from {low:#x} to {low + self.mask:#x}{steps}"


class Choice(msgspec.Struct, frozen=True, array_like=True, dict=True):
    """Bits that together select some options, such as a rounding mode."""

    changes: dict[str, int]  # By the options, joined with spaces: the bits of the known word to flip.

    @cached_property
    def options(self) -> frozenset[str]:
        return frozenset(" ".join(self.changes).split())


class Pattern(msgspec.Struct, frozen=True, array_like=True, dict=True):
    word: int
    fields: tuple[Field, ...]
    choices: tuple[Choice, ...]
    fixed: tuple[str, ...]  # Options that it always has.
    variants: frozenset[str] = frozenset()  # Those for which it was seen to give the shipped bits.

    @cached_property
    def options(self) -> frozenset[str]:
        return frozenset(self.fixed).union(*(choice.options for choice in self.choices))

    @cached_property
    def with_options(self) -> Callable[[tuple[str, ...]], int | None]:
        """For some options: the known word with just those, or None if it cannot have them."""
        return lru_cache(_REMEMBERED)(self._choose)

    def _choose(self, options: tuple[str, ...]) -> int | None:
        word, left = self.word, options
        for choice in self.choices:
            change = choice.changes.get(" ".join(option for option in options if option in choice.options))
            if change is None:
                return None
            word ^= change
            left = tuple(option for option in left if option not in choice.options)
        return word if left == self.fixed else None

    def encode(self, statement: Statement) -> int | None:
        """With no guard and no control bits."""
        if (word := self.with_options(statement.encoded_options)) is None:
            return None
        for field, value in zip(self.fields, statement.values, strict=True):
            if (change := field.change(value)) is None:
                return None
            word ^= change
        return word


class Shape(msgspec.Struct, frozen=True, array_like=True):
    patterns: tuple[Pattern, ...]
    unprinted: int = 0  # Bits that differ between shipped instructions with the same text.


def is_nan(value: Value) -> bool:
    return isinstance(value, str) and value.endswith("NAN")


def value_bits(value: Value, format: Format, width: int) -> int | None:
    if isinstance(value, str):
        code = FLOATS[format][0]
        try:
            number = float(value.replace("QNAN", "inf").replace("SNAN", "inf"))
            return int.from_bytes(struct.pack(f"<{code}", number), "little")
        except OverflowError:
            return None
    if not width:
        return value
    if format == "register":
        return (1 << width) - 1 if value == ZERO else value
    if format == "signed":
        return value % (1 << width) if -(1 << width - 1) <= value < 1 << width - 1 else None
    return value


def table_path(arch: int) -> Path:
    return DATA / "encodings" / f"sm_{arch}.json.zst"


@cache
def load_shapes(arch: int) -> dict[str, Shape]:
    return msgspec.json.decode(zstandard.decompress(table_path(arch).read_bytes()), type=dict[str, Shape])
