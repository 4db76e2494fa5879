"""The bits of an instruction word, sm_75 to sm_121.

A word's *form* is what is left without its registers, immediates, guard and control bits. Millions of
words share a few thousand forms, so only the forms are disassembled: each as a probe word whose register
slots hold markers, which shows in the text where each operand is kept.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint64]  # Two columns: bits 0-63 and 64-127.
Bits = NDArray[np.integer[Any]]  # Unsigned in fact, but NumPy's stubs make a shift by an int signed.

SCOREBOARDS = 6
NO_SCOREBOARD = 7
NO_REGISTER = 255
GUARD_SHIFT = 12
LONGEST_STALL = 15
DRAIN_CYCLES = 37  # What a stall of 0 costs, as measured on sm_120.
LONGEST_YIELDING_STALL = 11

_MARKERS = {16: 8, 24: 16, 32: 24, 40: 32, 48: 40, 64: 48}  # By the first bit of the slot.
_SCALED_PRODUCTS = (0x47A, 0x47F)
_SCALED_MARKERS = {16: 8, 24: 16, 32: 24, 40: 32, 52: 40, 64: 48}
_MODIFIER_BITS = 33  # Bits 72-104.
_KEPT_SHIFT = 12 + _MODIFIER_BITS
_BASE_OPCODE = 0x1FF  # The three bits above select the kinds of operand.
_ISETP_WITH_CONSTANT, _R2P_WITH_MASK, _MOV_WITH_IMMEDIATE = 0xA0C, 0x804, 0x802
_SHOW_DESCRIPTOR = 1 << 101

# Fields outside bits 72-104 that belong to the form, as (first bit, width), by base opcode.
_KEPT = {
    (64, 8): (0x00C, 0x08C, 0x01C, 0x09C, 0x01D, 0x01E, 0x033, 0x034, 0x180, 0x181),  # A further predicate.
    (32, 8): (0x003, 0x004, 0x083, 0x084),  # The predicates that P2R and R2P move.
    (24, 8): (0x155, 0x156),  # The convergence barrier that BMOV moves.
    (60, 4): (0x07A, 0x07F),  # The uniform operand of a block-scaled product.
    (56, 8): (*range(0x160, 0x168), 0x16C, 0x16D, *range(0x197, 0x19F)),  # A texture's dimensions.
    (57, 7): (0x17E, 0x17F),  # Most of the word mask of a 256-bit load or store.
    (62, 2): (0x1EA,),  # Whether a tensor-memory product is scaled.
    (53, 11): (0x1F0, 0x1F1, 0x1F2, 0x1F3),  # The shape of a warpgroup product.
}
_ATOMICS = (0x18A, 0x18E, 0x1A2, 0x1A3, 0x1A6, 0x1A8)
# Until sm_100 a uniform register takes six bits, and memory instructions use the other two.
_KEPT_BEFORE_SM_100 = {(70, 2): (*_ATOMICS, 0x1A4, 0x1A5, 0x1A7, 0x1AE, 0x1B0)}
_KEPT_FROM_SM_100 = {(63, 1): _ATOMICS}
# These are decoded with no markers: CCTL, BRA, DEPBAR and WARPGROUP.
_LITERAL = {(24, 16): (0x18F,), (24, 10): (0x147,), (32, 16): (0x11A,), (40, 16): (0x1C5,)}
_WITH_DESCRIPTOR = (0x980, 0x981, 0x985, 0x986, 0x98A, 0x98E, 0x9A8, 0xFAE)


@dataclass(frozen=True, slots=True)
class Field:
    """Bits of the upper half of a word."""

    shift: int
    width: int

    def of(self, words: Words) -> Bits:
        return (words[:, 1] >> self.shift).astype(np.uint8) & ((1 << self.width) - 1)

    def get(self, words: Words, index: int) -> int:
        return int(words[index, 1]) >> self.shift & ((1 << self.width) - 1)

    def set(self, words: Words, index: int, value: int) -> None:
        words[index, 1] ^= np.uint64((self.get(words, index) ^ value) << self.shift)

    def set_all(self, words: Words, values: Bits | int) -> None:
        words[:, 1] ^= (self.of(words) ^ values).astype(np.uint64) << self.shift


STALL = Field(41, 4)
YIELD = Field(45, 1)
WRITE_SCOREBOARD = Field(46, 3)
READ_SCOREBOARD = Field(49, 3)
WAITS = Field(52, 6)
REUSE = Field(58, 4)
_PLAIN_CONTROL = (2 << STALL.shift | 7 << WRITE_SCOREBOARD.shift | 7 << READ_SCOREBOARD.shift) << 64
SCHEDULE_BITS = (1 << REUSE.shift) - (1 << STALL.shift) << 64  # All control bits but the reuse flags.
REUSE_BITS = 0xF << 64 + REUSE.shift
GUARD_BITS = 0xF << GUARD_SHIFT


def as_words(code: bytes | bytearray | memoryview) -> Words:
    return np.frombuffer(code, "<u8").reshape(-1, 2)


def word_at(words: Words, index: int) -> int:
    return int(words[index, 0]) | int(words[index, 1]) << 64


def as_integers(words: Words) -> list[int]:
    return [low | high << 64 for low, high in words.tolist()]


def as_code(words: Iterable[int]) -> bytes:
    return b"".join(word.to_bytes(16, "little") for word in words)


def base_opcodes(words: Words) -> Bits:
    return words[:, 0] & _BASE_OPCODE


def destination(words: Words) -> Bits:
    return words[:, 0] >> 16 & 0xFF


def first_source(words: Words) -> Bits:
    return words[:, 0] >> 24 & 0xFF


def is_unguarded(words: Words) -> NDArray[np.bool_]:
    return np.asarray(np.equal(words[:, 0] >> GUARD_SHIFT & 0xF, 7))


def clears_predicates(words: Words) -> NDArray[np.bool_]:
    """`R2P PR, RZ, mask`."""
    return np.asarray(np.equal(words[:, 0] & 0xFF000FFF, NO_REGISTER << 24 | _R2P_WITH_MASK))


def moves_immediate(words: Words, value: int) -> NDArray[np.bool_]:
    return np.asarray(np.equal(words[:, 0] & 0xFFFFFFFF_00000FFF, value << 32 | _MOV_WITH_IMMEDIATE))


def compares_constant(words: Words, index: int) -> bool:
    return int(words[index, 0]) & 0xFFF == _ISETP_WITH_CONSTANT


def with_plain_control(word: int) -> int:
    """nvdisasm refuses a word whose control bits are illegal."""
    return word & (1 << 64 + STALL.shift) - 1 | _PLAIN_CONTROL


def control_bits(word: int) -> int:
    """Those that no text shows. Without the yield bit, that goes for the reuse flags too."""
    return word & (SCHEDULE_BITS if word >> 64 + YIELD.shift & 1 else SCHEDULE_BITS | REUSE_BITS)


def with_printable_control(word: int) -> int:
    """It keeps its reuse flags, which nvdisasm prints only beside the yield bit."""
    return word & ~SCHEDULE_BITS | _PLAIN_CONTROL | bool(word & REUSE_BITS) << 64 + YIELD.shift


def set_stall(words: Words, index: int, cycles: int) -> None:
    """The yield bit, and the reuse flags that need it, are illegal beside a long stall or a drain."""
    STALL.set(words, index, cycles)
    if not 0 < cycles <= LONGEST_YIELDING_STALL:
        YIELD.set(words, index, 0)
        REUSE.set(words, index, 0)


def illegal_stalls(words: Words) -> NDArray[np.bool_]:
    stalls = STALL.of(words)
    return np.asarray((YIELD.of(words) == 1) & ((stalls == 0) | (stalls > LONGEST_YIELDING_STALL)))


def illegal_scoreboards(words: Words) -> NDArray[np.bool_]:
    return np.asarray(
        np.logical_or(WRITE_SCOREBOARD.of(words) == SCOREBOARDS, READ_SCOREBOARD.of(words) == SCOREBOARDS)
    )


def zero_register(file: str, arch: int) -> int:
    """The number that means no register. It is also the mask of the field."""
    return 7 if file.endswith("P") else 63 if file == "UR" and arch < 100 else 255


def branch_distances(words: Words, arch: int) -> NDArray[np.int64]:
    """In bytes, from the end of each instruction."""
    upper = (words[:, 1] << 46).view(np.int64) >> 16 | (words[:, 0] >> 34).view(np.int64)
    return np.asarray(4 * (upper << 8 | (words[:, 0] >> 16 & 0xFF).view(np.int64) if arch >= 90 else upper))


@cache
def _kept_fields(arch: int) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    shifts, masks = np.zeros((2, _BASE_OPCODE + 1), np.uint64)
    for (shift, width), opcodes in (
        _KEPT | _LITERAL | (_KEPT_BEFORE_SM_100 if arch < 100 else _KEPT_FROM_SM_100)
    ).items():
        shifts[list(opcodes)], masks[list(opcodes)] = shift, (1 << width) - 1
    return shifts, masks


def form_keys(words: Words, arch: int) -> Bits:
    low, high = words[:, 0], words[:, 1]
    keys: NDArray[Any] = low & 0xFFF | (high >> 8 & (1 << _MODIFIER_BITS) - 1) << 12
    shifts, masks = _kept_fields(arch)
    bases = base_opcodes(words).view(np.int64)
    rows = np.flatnonzero((masks != 0)[bases])
    shift, mask = shifts[bases[rows]], masks[bases[rows]]
    keys[rows] |= (words[rows, shift >> 6] >> (shift & 63) & mask) << _KEPT_SHIFT
    return keys


def _markers(key: int) -> dict[int, int]:
    if any(key & _BASE_OPCODE in opcodes for opcodes in _LITERAL.values()):
        return {}
    return _SCALED_MARKERS if key & 0xFFF in _SCALED_PRODUCTS else _MARKERS


def probe_word(key: int, arch: int) -> int:
    shift, mask = (int(column[key & _BASE_OPCODE]) for column in _kept_fields(arch))
    markers = sum(marker << slot for slot, marker in _markers(key).items())
    word = key & 0xFFF | (key >> 12 & (1 << _MODIFIER_BITS) - 1) << 72 | 1 << GUARD_SHIFT | _PLAIN_CONTROL
    if 80 <= arch < 90 and key & 0xFFF in _WITH_DESCRIPTOR:
        word |= _SHOW_DESCRIPTOR  # The descriptor is read in any case, but printed only with this bit.
    return word | markers & ~(mask << shift) | key >> _KEPT_SHIFT << shift


def slot_of(key: int, file: str, printed: int) -> tuple[int, int] | None:
    """For a register printed for a probe: the first bit of its slot, and how far past the slot's it is."""
    if file.endswith("P") or (file == "UR" and key & 0xFFF in _SCALED_PRODUCTS):
        return None
    return next(
        ((slot, printed & 7) for slot, marker in _markers(key).items() if marker == printed & ~7), None
    )


def is_control_transfer(key: int) -> bool:
    return 0x141 <= key & _BASE_OPCODE <= 0x15C


def moved_predicates(key: int) -> list[int]:
    """Of P2R or R2P: those in its mask, or all seven where the mask is not an immediate."""
    mask = key >> _KEPT_SHIFT if key & 0xE00 == 0x800 else 0x7F
    return [bit for bit in range(7) if mask >> bit & 1]
