"""The attributes in a cubin's `.nv.info` sections, and which of them hold offsets into code.

The names are those that nvdisasm prints, less `EIATTR_`, and the layouts are as it shows them.
"""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from basalt_cert.sass import elf

_HEAD = struct.Struct("<BBH")
_SIZED = 4  # The layout of an attribute that has a payload. Any other has a value of 16 bits.
MAX_PAYLOAD = 0xFFFF


class Kind(IntEnum):
    MAXREG_COUNT = 0x1B
    EXIT_INSTR_OFFSETS = 0x1C
    COOP_GROUP_INSTR_OFFSETS = 0x28
    COOP_GROUP_MASK_REGIDS = 0x29  # One for each of the offsets above.
    REGCOUNT = 0x2F
    INDIRECT_BRANCH_TARGETS = 0x34
    NUM_BARRIERS = 0x4C
    REG_RECONFIG = 0x54
    ANNOTATIONS = 0x55


# Lists of records about single instructions: the words in a record, and which of them is the offset.
RECORDS = {
    **dict.fromkeys((0x1D, 0x25, 0x27, 0x2D, 0x31, 0x46, Kind.COOP_GROUP_INSTR_OFFSETS), (1, 0)),  # *_OFFSETS
    0x2E: (2, 0),  # ATOM16_EMUL_INSTR_REG_MAP
    0x39: (4, 0),  # MBARRIER_INSTR_OFFSETS
    0x40: (3, 0),  # INSTR_REG_MAP
    0x44: (2, 0),  # UNUSED_LOAD_BYTE_OFFSET
    Kind.ANNOTATIONS: (2, 1),
}

# Those with a payload but no offset into code: launch bounds, parameters, stack sizes, versions and so on.
WITHOUT_OFFSETS = {
    0x05,
    0x0A,
    0x0F,
    0x10,
    0x11,
    0x12,
    0x17,
    0x1E,
    0x23,
    0x36,
    0x37,
    0x3D,
    0x3F,
    0x45,
    0x4F,
    0x66,
}


class Attribute(NamedTuple):
    layout: int
    kind: int
    value: int
    payload: memoryview | None  # A view of the section that it was read from.

    def words(self) -> list[int]:
        payload = self.payload or memoryview(b"")
        return list(struct.unpack_from(f"<{len(payload) // 4}I", payload))

    def with_words(self, words: list[int]) -> "Attribute":
        return self._replace(value=4 * len(words), payload=memoryview(as_payload(words)))


def as_payload(words: Iterable[int]) -> bytes:
    return b"".join(word.to_bytes(4, "little") for word in words)


def read_attributes(section: memoryview) -> Iterator[Attribute]:
    at = 0
    while at < len(section):
        layout, kind, value = _HEAD.unpack(elf.cut(section, at, _HEAD.size, "an attribute"))
        payload = elf.cut(section, at + _HEAD.size, value, "an attribute") if layout == _SIZED else None
        yield Attribute(layout, kind, value, payload)
        at += _HEAD.size + len(payload or b"")


def write_attributes(attributes: Iterable[Attribute]) -> bytes:
    return b"".join(_HEAD.pack(*attribute[:3]) + bytes(attribute.payload or b"") for attribute in attributes)
