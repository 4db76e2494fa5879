"""What a cubin records of a kernel's needs, kept true to its code: registers, barriers and exits."""

import struct
from collections.abc import Iterator

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.attributes import Attribute, Kind, read_attributes, write_attributes
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.cubin import WORD_BYTES
from basalt_cert.sass.encoding import Words

_SPARE_REGISTERS = 2  # ptxas always counts two more than the code names.
_MOST_REGISTERS = 255
_IS_ENTRY = 0x10  # In a symbol's `other`.
_EXIT, _BAR_WITH_NUMBER, _SET_MAX_REGISTERS = 0x94D, 0xB1D, 0x9C8


class Resources:
    """Those of all the kernels of one image. Its instructions must be in their final places."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._counts = {  # By symbol: the bytes that hold its count of registers.
            attribute.words()[0]: attribute.payload[4:]
            for attribute in self._attributes(".nv.info")
            if attribute.kind == Kind.REGCOUNT and attribute.payload and len(attribute.payload) == 8
        }

    def update(self, code: int, words: Words, registers: int) -> None:
        """`registers` is one more than the highest that the words use. A count is raised, never lowered."""
        image = self._image
        name = image.names[code].replace(".text.", ".nv.info.", 1)
        own = list(self._attributes(name))
        values = {attribute.kind: attribute.value for attribute in own}
        # Before sm_90 the count is also kept in the section's header, above the symbol.
        in_header, symbol = divmod(int(image.headers["info"][code]), 1 << 24)
        count = max(in_header, int.from_bytes(self._counts.get(symbol, b""), "little"))
        is_entry = symbol < len(image.symbols) and bool(image.symbols["other"][symbol] & _IS_ENTRY)
        if Kind.REG_RECONFIG in values:
            most = max([count, *(_having(words, _SET_MAX_REGISTERS) >> 32 & 0x3FF).tolist()])
            if registers > most:
                raise InputError(f"it uses R{registers - 1}, but never has more than {most} registers")
        elif count and (needed := registers + _SPARE_REGISTERS) > count:
            most = min(_MOST_REGISTERS, values.get(Kind.MAXREG_COUNT, _MOST_REGISTERS)) if is_entry else count
            if needed > most:
                why = "its limit is" if is_entry else "its callers allow for"
                raise InputError(f"R{registers - 1} needs a count of {needed} registers, but {why} {most}")
            if symbol in self._counts:
                self._counts[symbol][:] = struct.pack("<I", needed)
            if in_header:
                image.headers["info"][code] = needed << 24 | symbol
        barriers = values.get(Kind.NUM_BARRIERS, int(image.headers["flags"][code]) >> 20 & 0x1F)
        used = _having(words, _BAR_WITH_NUMBER) >> 54 & 0xF
        if is_entry and len(used) and used.max() >= barriers:
            raise InputError(f"it uses barrier {used.max()}, but was compiled with {barriers} barriers")
        if Kind.EXIT_INSTR_OFFSETS in values:
            exits = (np.flatnonzero(words[:, 0] & 0xFFF == _EXIT) * WORD_BYTES).tolist()
            listed = [a.with_words(exits) if a.kind == Kind.EXIT_INSTR_OFFSETS else a for a in own]
            image.replace(image.index_of[name], write_attributes(listed))

    def _attributes(self, section: str) -> Iterator[Attribute]:
        index = self._image.index_of.get(section)
        return read_attributes(self._image.content(index) if index else memoryview(b""))


def _having(words: Words, opcode: int) -> encoding.Bits:
    """The lower halves of the words with this opcode."""
    return np.compress(words[:, 0] & 0xFFF == opcode, words[:, 0])
