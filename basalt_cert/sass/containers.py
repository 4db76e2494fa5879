"""Finds the cubins in a file: fatbins, shared and static libraries, objects and wheels."""

import hashlib
import mmap
import re
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from basalt_cert.errors import InputError, describe
from basalt_cert.sass import elf
from basalt_cert.sass.cubin import arch_of
from basalt_cert.sass.elf import CorruptError, cut

FATBIN_MAGIC = b"\x50\xed\x55\xba"
MAX_CUBIN_BYTES = 512 << 20
MAX_MEMBER_BYTES = 8 << 30

_ARCHIVE_MAGIC = b"!<arch>\n"
_ZIP_MAGIC = b"PK\x03\x04"
_MAGICS = (elf.MAGIC, FATBIN_MAGIC, _ARCHIVE_MAGIC, _ZIP_MAGIC)
_CODE_SUFFIXES = {".cubin", ".fatbin", ".whl"}
_FATBIN_SECTIONS = {".nv_fatbin", "__nv_relfatbin"}
_FATBIN_START = FATBIN_MAGIC + b"\x01\x00\x10\x00"
_ENTRY_VERSION = b"\x01\x01"
_CONTAINER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<HHIQIIHHIIIQQQ")
_CUBIN_KIND = 2
_LZ4, _ZSTD = 0x2000, 0x8000
_LZ4_BEST_RATIO = 255
_CUPY_DIGEST = re.compile(rb"[0-9a-f]{40}")
_CUPY_NAMES_MAGIC = b"\x93CUPYNE\x00"
_MAX_NESTING = 4
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Entry:
    """One cubin, still packed."""

    place: str
    arch: int
    payload: memoryview
    packing: Literal["raw", "lz4", "zstd"] = "raw"
    size: int = 0


@dataclass(frozen=True, slots=True)
class Damage:
    """A part that cannot be read. The parts around it may still be."""

    place: str
    problem: str


Found = Iterator[Entry | Damage]


def mapped(path: Path) -> memoryview:
    """The file's bytes, paged in as they are read."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path}: not a regular file")
        with path.open("rb") as file:
            return _map(file)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error


def _map(file: IO[bytes]) -> memoryview:
    if not file.seek(0, 2):
        return memoryview(b"")
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def release(data: memoryview) -> None:
    """Give back the pages read so far, so that a large library does not stay resident."""
    if isinstance(data.obj, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.obj.madvise(mmap.MADV_DONTNEED)


def may_hold_code(name: str, start: bytes) -> bool:
    return start.startswith(_MAGICS) or Path(name).suffix in _CODE_SUFFIXES or is_library_name(name)


def is_library_name(name: str) -> bool:
    return bool(re.search(r"\.so(\.\d+)*$", name))


def entries(path: Path, data: memoryview) -> Found:
    if data[:4] == _ZIP_MAGIC:
        yield from _in_zip(path)
    else:
        yield from _in_file(data, path.name, "")


def _in_file(data: memoryview, name: str, place: str, depth: int = 0) -> Found:
    try:
        if data[:4] == elf.MAGIC:
            yield from _in_elf(data, place)
        elif data[:4] == FATBIN_MAGIC:
            yield from _in_fatbins(data, place)
        elif data[:8] == _ARCHIVE_MAGIC and depth < _MAX_NESTING:
            yield from _in_archive(data, place, depth)
        elif name.endswith(".cubin") and (digest := _CUPY_DIGEST.match(data)):
            yield from _in_cupy_cache(digest[0].decode(), data[digest.end() :], place)
        elif not data and not depth:
            raise CorruptError("the file is empty")
        elif Path(name).suffix in _CODE_SUFFIXES or (data and _is_cut_magic(data)):
            raise CorruptError("it does not start as a cubin, a fatbin, a library or a wheel does")
    except CorruptError as error:
        yield Damage(place, str(error))


def _in_cupy_cache(digest: str, data: memoryview, place: str) -> Found:
    """CuPy stores a digest, perhaps a list of C++ names, and then a cubin or else PTX."""
    is_whole = hashlib.sha1(data, usedforsecurity=False).hexdigest() == digest
    if data[:8] == _CUPY_NAMES_MAGIC:
        count, data = _counted(data[8:])
        for _ in range(count):
            length, data = _counted(data)
            data = data[length:]
    if data[:4] == elf.MAGIC:
        # CuPy takes NVRTC's cubin for a C string, and drops its last byte as the closing zero.
        yield from _in_elf(memoryview(bytes(data) + b"\0") if is_whole else data, place)
    elif not is_whole:
        raise CorruptError("it does not match the digest that CuPy put in front of it")


def _counted(data: memoryview) -> tuple[int, memoryview]:
    return int.from_bytes(cut(data, 0, 4, "CuPy's list of names"), "little"), data[4:]


def _is_cut_magic(data: memoryview) -> bool:
    return any(magic.startswith(data[:8]) for magic in _MAGICS)


def _in_elf(data: memoryview, place: str) -> Found:
    if len(data) >= 64 and not elf.is_elf64(data) and data[18] != elf.CUDA_MACHINE:
        return
    header = elf.read_header(data)
    if header.machine == elf.CUDA_MACHINE:
        yield Entry(place, arch_of(header), data)
        return
    for section in elf.read_sections(data, header):
        if section.name in _FATBIN_SECTIONS:
            yield from _in_fatbins(elf.content(data, section), _inside(place, section.name))
        elif section.kind == elf.PROGRAM_BITS and not section.name.startswith((".text", ".debug")):
            yield from _among_data(elf.content(data, section), _inside(place, section.name))


def _among_data(data: memoryview, place: str) -> Found:
    """Code that a library loads by itself lies in plain arrays, in sections of any name.

    A magic number with no entry or section table behind it is just data.
    """
    at = 0
    while at + _CONTAINER.size + _ENTRY.size <= len(data):
        fatbin = _find(data, _FATBIN_START, at)
        yield from _bare_cubins(data[:fatbin], at, place)
        at = fatbin + _CONTAINER.size
        if at + _ENTRY.size <= len(data):
            end = at + _CONTAINER.unpack_from(data, fatbin)[3]
            if data[at + 2 : at + 4] == _ENTRY_VERSION and end <= len(data):
                yield from _in_container(data[:end], at, place)
                at = end


def _bare_cubins(data: memoryview, at: int, place: str) -> Found:
    while (at := _find(data, elf.MAGIC, at)) < len(data):
        size = len(elf.MAGIC)
        with suppress(CorruptError):
            header = elf.read_header(data[at:])
            if header.machine == elf.CUDA_MACHINE and header.count:
                cubin = cut(data, at, max(size, elf.extent(data[at:], header)), "the cubin")
                size = len(cubin)
                yield Entry(_inside(place, f"cubin at {at:#x}"), arch_of(header), cubin)
        at += size


def _in_fatbins(data: memoryview, place: str) -> Found:
    """Containers lie back to back. If one's header is damaged, its entries are searched for."""
    at = 0
    while at < len(data):
        try:
            magic, _, header_size, size = _CONTAINER.unpack(cut(data, at, _CONTAINER.size, "a fatbin header"))
            if magic != FATBIN_MAGIC or header_size < _CONTAINER.size:
                raise CorruptError("not a fatbin header")
            first = at + header_size
            end = first + len(cut(data, first, size, "the fatbin"))
        except CorruptError as error:
            yield Damage(_inside(place, f"offset {at:#x}"), str(error))
            end = _find(data, _FATBIN_START, at + 1)
            first = _next_cubin_entry(data[:end], at)
        yield from _in_container(data[:end], first, place)
        at = _past_padding(data, end)


def _in_container(data: memoryview, at: int, place: str) -> Found:
    while at < len(data):
        here = _inside(place, f"entry at {at:#x}")
        try:
            fields = _ENTRY.unpack(cut(data, at, _ENTRY.size, "its header"))
            kind, _, header_size, size, packed, _, _, _, arch, _, _, flags, _, inflated = fields
            if header_size < _ENTRY.size or not kind:
                raise CorruptError("not an entry header")
            payload = cut(data, at + header_size, size, "its payload")
            if kind == _CUBIN_KIND and flags & (_LZ4 | _ZSTD):
                if size - packed >= _ENTRY.size:
                    raise CorruptError(f"it claims {size:,} bytes for {packed:,} of compressed data")
                payload = cut(payload, 0, packed, "its compressed data")
                yield Entry(here, arch, payload, "lz4" if flags & _LZ4 else "zstd", inflated)
            elif kind == _CUBIN_KIND:
                yield Entry(here, arch, payload)
            at += header_size + size
        except CorruptError as error:
            yield Damage(here, str(error))
            at = _next_cubin_entry(data, at + 1)


def _next_cubin_entry(data: memoryview, start: int) -> int:
    while (at := _find(data, b"\x02\x00" + _ENTRY_VERSION, start)) + _ENTRY.size <= len(data):
        _, _, header_size, size, *_ = _ENTRY.unpack_from(data, at)
        if header_size >= _ENTRY.size and at + header_size + size <= len(data):
            return at
        start = at + 1
    return len(data)


def _find(data: memoryview, needle: bytes, start: int) -> int:
    """Where `needle` next occurs, or the end. A memoryview cannot search, so copy ever larger windows."""
    window = 256
    while start < len(data):
        if (found := bytes(data[start : start + window + len(needle)]).find(needle)) >= 0:
            return start + found
        start, window = start + window, min(window * 2, _CHUNK)
    return len(data)


def _past_padding(data: memoryview, at: int) -> int:
    while window := bytes(data[at : at + 4096]):
        rest = window.lstrip(b"\0")
        at += len(window) - len(rest)
        if rest:
            break
    return at


def _in_archive(data: memoryview, place: str, depth: int) -> Found:
    at = len(_ARCHIVE_MAGIC)
    while at < len(data):
        header = bytes(cut(data, at, 60, "an archive member's header"))
        if header[58:] != b"`\n" or not header[48:58].strip().isdigit():
            raise CorruptError(f"no archive member starts at offset {at:,}")
        size = int(header[48:58])
        member = cut(data, at + 60, size, "an archive member")
        if not header.startswith((b"/ ", b"//", b"/SYM64/")):  # The symbol index, and the long names.
            yield from _in_file(member, "", _inside(place, f"member at {at:#x}"), depth + 1)
        at += 60 + size + size % 2


_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, struct.error)


def _in_zip(path: Path) -> Found:
    try:
        archive = zipfile.ZipFile(path)
    except _ZIP_ERRORS as error:
        yield Damage("", f"not a readable zip file: {describe(error)}")
        return
    with archive:
        for member in archive.infolist():
            try:
                data = _extracted(archive, member)
            except (*_ZIP_ERRORS, CorruptError) as error:
                yield Damage(member.filename, describe(error))
                continue
            if data is not None:
                yield from _in_file(data, member.filename, member.filename)


def _extracted(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> memoryview | None:
    """A member that may hold code, by way of a nameless file: libraries are too large for memory."""
    with archive.open(member) as source:
        start = source.read(8)
        if not may_hold_code(member.filename, start) or start.startswith(_ZIP_MAGIC):
            return None
        if member.file_size > MAX_MEMBER_BYTES:
            raise CorruptError(f"it claims {member.file_size:,} bytes, over the limit")
        with tempfile.TemporaryFile() as copy:
            copy.write(start)
            while chunk := source.read(_CHUNK):
                copy.write(chunk)
            copy.flush()
            return _map(copy)


def _inside(place: str, part: str) -> str:
    return f"{place}, {part}" if place else part


def unpack(entry: Entry) -> memoryview:
    """The cubin. No more memory is taken than the payload could really fill."""
    if entry.packing == "raw":
        return entry.payload
    if entry.size > MAX_CUBIN_BYTES:
        raise CorruptError(f"it claims {entry.size:,} bytes, over the limit of {MAX_CUBIN_BYTES >> 20} MiB")
    data = _from_lz4(entry) if entry.packing == "lz4" else _from_zstd(entry)
    if len(data) != entry.size:
        raise CorruptError(f"it claims {entry.size:,} bytes, but holds another number")
    return memoryview(data)


def _from_lz4(entry: Entry) -> bytes:
    import lz4.block

    if entry.size > len(entry.payload) * _LZ4_BEST_RATIO:
        raise CorruptError(f"it claims {entry.size:,} bytes, more than its LZ4 data can hold")
    try:
        return bytes(lz4.block.decompress(entry.payload, uncompressed_size=entry.size))
    except (lz4.block.LZ4BlockError, ValueError) as error:
        raise CorruptError("its LZ4 data is damaged") from error


def _from_zstd(entry: Entry) -> bytearray:
    import zstandard

    data = bytearray()
    try:
        reader = zstandard.ZstdDecompressor().stream_reader(entry.payload)
        while len(data) <= entry.size and (chunk := reader.read(_CHUNK)):
            data += chunk
    except zstandard.ZstdError as error:
        raise CorruptError("its zstd data is damaged") from error
    return data
