"""A cubin opened for editing: its tables as arrays that can be written, and sections that can change size."""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass import elf
from basalt_cert.sass.elf import CorruptError

Table = NDArray[Any]


def _record(fields: str) -> np.dtype[Any]:
    return np.dtype([(name, f"<{kind}") for name, kind in (field.split(":") for field in fields.split())])


_HEADER = _record("ident:V32 segments:u8 sections:u8 flags:u4 size:u2 segment_size:u2 segment_count:u2")
_SECTION = _record("name:u4 kind:u4 flags:u8 address:u8 offset:u8 size:u8 link:u4 info:u4 align:u8 entry:u8")
_SEGMENT = _record("kind:u4 flags:u4 offset:u8 address:u8 physical:u8 size:u8 memory:u8 align:u8")
_SYMBOL = _record("name:u4 info:u1 other:u1 section:u2 value:u8 size:u8")
_RELOCATIONS = {
    4: _record("offset:u8 kind:u4 symbol:u4 addend:i8"),
    9: _record("offset:u8 kind:u4 symbol:u4"),
}
_SYMBOL_TABLE = 2
_MOST_SECTIONS = 0xFF00  # Beyond this a symbol's section is kept in yet another table.
_LARGEST_ALIGNMENT = 1 << 16


class Image:
    """Sections are known by their index."""

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = bytearray(data)
        view = memoryview(self._data)
        header = elf.read_header(view)
        self._sections = elf.read_sections(view, header)
        if len(self._sections) >= _MOST_SECTIONS:
            raise CorruptError(f"it has {len(self._sections):,} sections, too many to edit")
        self._replaced: dict[int, bytes] = {}
        self.names = [section.name for section in self._sections]
        self.index_of = {name: index for index, name in enumerate(self.names)}
        self.code = [index for index, name in enumerate(self.names) if name.startswith(".text.")]
        self.headers: Table = np.frombuffer(view, _SECTION, len(self._sections), header.table)
        self._symbol_table = next(iter(np.flatnonzero(self.headers["kind"] == _SYMBOL_TABLE).tolist()), 0)
        self.symbols = self._table(self._symbol_table, _SYMBOL)
        self.relocations = {
            index: self._table(index, _RELOCATIONS[section.kind])
            for index, section in enumerate(self._sections)
            if section.kind in _RELOCATIONS
        }
        # By section: the relocations that point into it, each as the index of its table and its row.
        self.references: dict[int, list[tuple[int, int]]] = defaultdict(list)
        for index, table in self.relocations.items():
            if (table["symbol"] >= len(self.symbols)).any():
                raise CorruptError(f"{self.names[index][:80]} names a symbol that does not exist")
            for row, section in enumerate(self.symbols["section"][table["symbol"]].tolist()):
                self.references[section].append((index, row))

    def content(self, index: int) -> memoryview:
        """Writing to it changes the image."""
        return elf.content(memoryview(self._data), self._sections[index])

    def replace(self, index: int, content: bytes) -> None:
        """It may be of any size. `content` and the tables go on showing the old bytes if the size differs."""
        if len(content) == len(self.content(index)):
            self.content(index)[:] = content
        else:
            self._replaced[index] = content

    def symbol_name(self, symbol: int) -> str:
        strings = int(self.headers["link"][self._symbol_table])
        rest = self.content(strings)[self.symbols["name"][symbol] :] if strings < len(self.names) else b""
        return bytes(rest[:200]).partition(b"\0")[0].decode(errors="replace")

    def to_bytes(self) -> bytes:
        """What follows a resized section moves by a multiple of the largest alignment."""
        step = min(_LARGEST_ALIGNMENT, max(8, int(self.headers["align"].max())))
        data, at, ends, shifts = bytearray(), 0, [], [0]
        for index in sorted(self._replaced, key=lambda index: self._sections[index].offset):
            section, content = self._sections[index], self._replaced[index]
            data += self._data[at : section.offset] + content + bytes((section.size - len(content)) % step)
            at = section.offset + section.size
            ends.append(at)
            shifts.append(len(data) - at)
        data += self._data[at:]
        if not self._replaced:
            return bytes(data)

        def moved(offsets: Table) -> Table:
            return np.asarray(
                offsets.astype(np.int64) + np.take(shifts, np.searchsorted(ends, offsets, "right"))
            )

        header = np.frombuffer(data, _HEADER, 1)
        header["segments"], header["sections"] = moved(header["segments"]), moved(header["sections"])
        sections = np.frombuffer(data, _SECTION, len(self.names), int(header["sections"][0]))
        sections["offset"] = moved(sections["offset"])
        for index, content in self._replaced.items():
            sections["size"][index] = len(content)
        segments = np.frombuffer(data, _SEGMENT, int(header["segment_count"][0]), int(header["segments"][0]))
        first, end = moved(segments["offset"]), moved(segments["offset"] + segments["size"])
        unstored = segments["memory"] - segments["size"]
        segments["offset"], segments["size"] = first, end - first
        segments["memory"] = segments["size"] + unstored
        return bytes(data)

    def _table(self, index: int, record: np.dtype[Any]) -> Table:
        content = self.content(index)
        return np.frombuffer(content, record, len(content) // record.itemsize)
