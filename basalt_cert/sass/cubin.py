"""A cubin's architecture and the machine code of each of its kernels."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from basalt_cert.errors import InputError
from basalt_cert.sass import elf
from basalt_cert.sass.elf import CorruptError

WORD_BYTES = 16
FIRST_WIDE_ARCH = 70  # Older architectures have 8-byte instructions.

_SECTIONS_READ = (".text.", ".nv.info.", ".rel.text.", ".rela.text.")
_SIZED_ATTRIBUTE = 4
_INDIRECT_BRANCH_TARGETS = 0x34
_RELOCATION_BYTES = {4: 24, 9: 16}  # By section type: with an addend, and without.


@dataclass(frozen=True, slots=True)
class Kernel:
    """One code section: a kernel or device function, with the helpers that only it calls."""

    name: str
    file_offset: int
    code: memoryview
    branch_targets: dict[int, tuple[int, ...]]  # Of each indirect branch, as offsets.
    relocated: frozenset[int]  # Offsets of the instructions that the linker has yet to fill in.


@dataclass(frozen=True, slots=True)
class Cubin:
    arch: int
    kernels: list[Kernel]


def arch_of(header: elf.Header) -> int:
    return (header.flags >> 8 if header.abi_version >= 8 else header.flags) & 0xFF


def arch_name(arch: int) -> str:
    return f"sm_{arch}"


def parse_arch(name: str) -> int:
    """`sm_90a` is scheduled as `sm_90` is, so the letter is dropped."""
    if not (match := re.fullmatch(r"(?:sm_?)?([1-9][0-9]{1,2})[af]?", name.lower())):
        raise InputError(f"{name!r} is not an architecture; write it as in sm_90")
    return int(match[1])


def read_cubin(data: memoryview) -> Cubin:
    header = elf.read_header(data)
    if header.machine != elf.CUDA_MACHINE:
        raise CorruptError("not a cubin")
    sections = elf.read_sections(data, header)
    if not sections:
        raise CorruptError("the cubin has no sections")
    arch = arch_of(header)
    by_name = {section.name: section for section in sections}
    code = [section for section in sections if section.name.startswith(".text.")]
    if sum(section.size for section in sections if section.name.startswith(_SECTIONS_READ)) > len(data):
        raise CorruptError("its sections claim more bytes than it has")
    return Cubin(arch, [_kernel(data, section, by_name, arch) for section in code])


def with_code(data: bytes | memoryview, kernels: Iterable[Kernel], code: bytes) -> bytes:
    """A copy of a cubin with other instructions in these kernels: as many as before, given end to end."""
    copy, source = bytearray(data), io.BytesIO(code)
    for kernel in kernels:
        copy[kernel.file_offset : kernel.file_offset + len(kernel.code)] = source.read(len(kernel.code))
    return bytes(copy)


def _kernel(data: memoryview, section: elf.Section, by_name: dict[str, elf.Section], arch: int) -> Kernel:
    name = section.name.removeprefix(".text.")
    code = elf.content(data, section)
    if len(code) != section.size or (arch >= FIRST_WIDE_ARCH and len(code) % WORD_BYTES):
        raise CorruptError(f"{name[:80]} does not hold whole instructions")
    info = by_name.pop(f".nv.info.{name}", None)
    targets = dict(_branch_targets(elf.content(data, info))) if info else {}
    if any(0 in listed for listed in targets.values()):  # CUDA 11.8 lists only zeros for sm_90.
        tables = by_name.pop(f".nv.constant2.{name}", None)
        targets = _from_jump_tables(targets, elf.content(data, tables) if tables else data[:0])
    relocated = frozenset(
        offset
        for prefix in (".rel", ".rela")
        if (table := by_name.pop(prefix + section.name, None))
        for offset in _relocated(elf.content(data, table), table.kind)
    )
    return Kernel(name, section.offset, code, targets, relocated)


def _from_jump_tables(listed: dict[int, tuple[int, ...]], tables: memoryview) -> dict[int, tuple[int, ...]]:
    """If a kernel's constants are its jump tables and nothing else, each branch leads somewhere in them."""
    if 4 * sum(map(len, listed.values())) != len(tables):
        return {}
    return dict.fromkeys(listed, struct.unpack(f"<{len(tables) // 4}I", tables))


def _relocated(table: memoryview, kind: int) -> Iterator[int]:
    if width := _RELOCATION_BYTES.get(kind):
        for at in range(0, len(table) - width + 1, width):
            yield struct.unpack_from("<Q", table, at)[0] // WORD_BYTES * WORD_BYTES


def _branch_targets(info: memoryview) -> Iterator[tuple[int, tuple[int, ...]]]:
    at = 0
    while at + 4 <= len(info):
        layout, attribute, size = struct.unpack_from("<BBH", info, at)
        at += 4
        if layout == _SIZED_ATTRIBUTE:
            if attribute == _INDIRECT_BRANCH_TARGETS:
                yield from _target_lists(elf.cut(info, at, size, "a list of branch targets"))
            at += size


def _target_lists(records: memoryview) -> Iterator[tuple[int, tuple[int, ...]]]:
    while records:
        branch, _, count = struct.unpack("<III", elf.cut(records, 0, 12, "a list of branch targets"))
        yield branch, struct.unpack(f"<{count}I", elf.cut(records, 12, 4 * count, "a list of branch targets"))
        records = records[12 + 4 * count :]
