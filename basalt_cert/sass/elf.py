"""Just enough ELF64 to list sections, with every offset checked against the file."""

import struct
from dataclasses import dataclass

from basalt_cert.errors import InputError

MAGIC = b"\x7fELF"
CUDA_MACHINE = 190
PROGRAM_BITS = 1

_HEADER = struct.Struct("<4sBBBBB7xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_NO_BITS = 8
_STORED = (".text", ".nv.info", ".nv.constant", ".rel", ".shstrtab", ".strtab", ".symtab")
_EXTENDED_INDEX = 0xFFFF
_NAME_SHARING = 4  # One name may be the tail of a few others.


class CorruptError(InputError):
    """The bytes contradict their own headers."""


@dataclass(frozen=True, slots=True)
class Section:
    name: str
    kind: int
    offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Header:
    machine: int
    abi_version: int
    flags: int
    table: int
    count: int
    names: int
    end: int  # Of the later of its two tables.


def cut(data: memoryview, offset: int, size: int, what: str) -> memoryview:
    if offset + size > len(data):
        raise CorruptError(f"{what} needs {size:,} bytes at offset {offset:,}, but only {len(data):,} exist")
    return data[offset : offset + size]


def is_elf64(data: memoryview) -> bool:
    """Little-endian and 64-bit, as all CUDA code is."""
    return data[:6] == MAGIC + b"\x02\x01"


def read_header(data: memoryview) -> Header:
    fields = _HEADER.unpack(cut(data, 0, _HEADER.size, "the ELF header"))
    if not is_elf64(data):
        raise CorruptError("not a 64-bit little-endian ELF file")
    _, _, _, _, _, abi_version, _, machine, _, _, programs, table, flags, _, width, used, _, count, names = (
        fields
    )
    cut(data, programs, width * used, "the program header table")
    end = max(programs + width * used, table + count * _SECTION.size)
    return Header(machine, abi_version, flags, table, count, names, end)


def read_sections(data: memoryview, header: Header) -> list[Section]:
    if not header.table:
        return []
    # A file with very many sections keeps their count, and the index of their names, in section 0.
    first = _SECTION.unpack(cut(data, header.table, _SECTION.size, "the section table"))
    count = header.count or first[5]
    names_index = first[6] if header.names == _EXTENDED_INDEX else header.names
    rows = list(_SECTION.iter_unpack(cut(data, header.table, count * _SECTION.size, "the section table")))
    if not 0 < names_index < len(rows):
        raise CorruptError("the section names are missing")
    names = bytes(cut(data, rows[names_index][4], rows[names_index][5], "the table of section names"))
    sections, room = [], _NAME_SHARING * len(names)
    for name, kind, _, _, offset, size, *_ in rows:
        sections.append(Section(_name_at(names, name), kind, offset, size))
        if (room := room - len(sections[-1].name)) < -len(data):
            raise CorruptError("the section names overlap")
    return sections


def extent(data: memoryview, header: Header) -> int:
    """The length of an ELF file that other data follows."""
    sections = read_sections(data, header)
    return max([header.end, *(part.offset + part.size for part in sections if part.name.startswith(_STORED))])


def content(data: memoryview, section: Section) -> memoryview:
    if section.kind == _NO_BITS:
        return data[:0]
    return cut(data, section.offset, section.size, f"section {section.name[:80]}")


def _name_at(names: bytes, start: int) -> str:
    end = names.find(0, start)
    if end < 0:
        raise CorruptError("a section name lies outside the table of names")
    return names[start:end].decode(errors="backslashreplace")
