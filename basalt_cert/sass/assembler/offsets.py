"""Updates the offsets into a kernel that its cubin records: symbols, relocations, attributes, jump tables.

The disassembler runs the same update with a map that moves nothing, to learn which offsets need a name.
"""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.sass import elf
from basalt_cert.sass.assembler import attributes
from basalt_cert.sass.assembler.attributes import Attribute, Kind, as_payload
from basalt_cert.sass.assembler.image import Image

_ADDRESS_64 = 2  # R_CUDA_64, a kind of relocation.


class UnmovableError(InputError):
    """Something refers to a kernel's instructions in a way that cannot be updated."""


class Moves(Protocol):
    def place(self, offset: int) -> int:
        """Where the point before the instruction at `offset` now is."""

    def copies(self, offset: int) -> list[int]:
        """Where that instruction itself now is: nowhere if it was removed, or in several places."""


def update_offsets(image: Image, code: int, moves: Moves) -> None:
    """`code` is the index of the kernel's section."""
    name = image.names[code].removeprefix(".text.")
    if info := image.index_of.get(f".nv.info.{name}"):
        before = list(attributes.read_attributes(image.content(info)))
        _update_jump_tables(image, code, before, moves)
        image.replace(info, attributes.write_attributes(_moved_attributes(before, moves)))
    _update_references(image, code, moves)
    for prefix in (".rel", ".rela"):
        if (table := image.index_of.get(prefix + image.names[code])) in image.relocations:
            _update_relocated(image, table, moves)
    for row in np.flatnonzero(image.symbols["section"] == code).tolist():
        symbol = image.symbols[row]
        first, size = int(symbol["value"]), int(symbol["size"])
        symbol["value"] = moves.place(first)
        if size and (size := moves.place(first + size) - moves.place(first)) <= 0:
            raise InputError(f"the function {image.symbol_name(row)} ends before it starts")
        symbol["size"] = size


def _update_references(image: Image, code: int, moves: Moves) -> None:
    """Addresses in the kernel that the loader fills in, such as the return address of an outside call."""
    for index, row in image.references.get(code, ()):
        entry = image.relocations[index][row]
        base = int(image.symbols["value"][entry["symbol"]])
        if "addend" in entry.dtype.names:
            entry["addend"] = moves.place(base + int(entry["addend"])) - moves.place(base)
        elif entry["kind"] == _ADDRESS_64 and image.headers["info"][index] < len(image.names):
            # With no addend in the table, it is kept in the place that the loader fills in.
            stored = elf.cut(
                image.content(image.headers["info"][index]), int(entry["offset"]), 8, "an address"
            )
            addend = moves.place(base + int.from_bytes(stored, "little")) - moves.place(base)
            stored[:] = addend.to_bytes(8, "little", signed=True)
        elif image.names[index] == f".rel{image.names[code]}":
            raise UnmovableError("it keeps an offset from its own symbol inside a relocated instruction")


def _update_relocated(image: Image, index: int, moves: Moves) -> None:
    table = image.relocations[index]
    rows, offsets = [], []
    for row, offset in enumerate(table["offset"].tolist()):
        for copy in moves.copies(offset - offset % 16):
            rows.append(row)
            offsets.append(copy + offset % 16)
    moved = table[rows]
    moved["offset"] = offsets
    image.replace(index, moved.tobytes())


def _moved_attributes(before: list[Attribute], moves: Moves) -> Iterator[Attribute]:
    groups = [word for each in before if each.kind == Kind.COOP_GROUP_INSTR_OFFSETS for word in each.words()]
    for attribute in before:
        kind, words = attribute.kind, attribute.words()
        if attribute.payload is None or kind in attributes.WITHOUT_OFFSETS or kind == Kind.EXIT_INSTR_OFFSETS:
            yield attribute
            continue
        if kind == Kind.COOP_GROUP_MASK_REGIDS and len(words) == len(groups):
            moved = [mask for mask, offset in zip(words, groups, strict=True) for _ in moves.copies(offset)]
        elif kind == Kind.INDIRECT_BRANCH_TARGETS:
            moved = [
                word
                for branch, flags, targets in _branches(words)
                for copy in moves.copies(branch)
                for word in (copy, flags, len(targets), *map(moves.place, targets))
            ]
        else:
            moved = _moved_records(kind, words, moves)
        if 4 * len(moved) > attributes.MAX_PAYLOAD:
            raise InputError(f"its attribute {kind:#04x} would list too many instructions")
        if moved or not words:
            yield attribute.with_words(moved)


def _moved_records(kind: int, words: list[int], moves: Moves) -> list[int]:
    length, at = attributes.RECORDS.get(kind, (0, 0))
    # Only the first sort of annotation, which marks a spill, is known.
    if not length or len(words) % length or (kind == Kind.ANNOTATIONS and set(words[::2]) - {1}):
        raise UnmovableError(f"its attribute {kind:#04x} is not understood, and may hold offsets")
    records = (words[first : first + length] for first in range(0, len(words), length))
    return [
        word
        for record in records
        for copy in moves.copies(record[at])
        for word in (*record[:at], copy, *record[at + 1 :])
    ]


def _branches(words: list[int]) -> Iterator[tuple[int, int, list[int]]]:
    while words:
        if len(words) < 3 or len(words) < 3 + words[2]:
            raise UnmovableError("its list of branch targets is cut short")
        yield words[0], words[1], words[3 : 3 + words[2]]
        words = words[3 + words[2] :]


def _update_jump_tables(image: Image, code: int, before: list[Attribute], moves: Moves) -> None:
    """A table among the kernel's constants repeats its branch's targets, unless the loader fills it in."""
    lists = [each.words() for each in before if each.kind == Kind.INDIRECT_BRANCH_TARGETS]
    tables = {tuple(targets) for words in lists for _, _, targets in _branches(words)}
    if not tables:
        return
    filled = {
        int(image.symbols["value"][entry["symbol"]] + entry["addend"])
        for index, row in image.references.get(code, ())
        if image.names[index].startswith(".rela.nv.constant")
        for entry in [image.relocations[index][row]]
    }
    section = image.index_of.get(image.names[code].replace(".text.", ".nv.constant2.", 1))
    constants = image.content(section) if section else memoryview(b"")
    original = bytes(constants)
    for targets in tables:
        old, new = as_payload(targets), as_payload(map(moves.place, targets))
        found = [at for at in range(0, len(original), 4) if original.startswith(old, at)]
        if 0 in targets or not (found or filled.issuperset(targets)):
            raise UnmovableError("the table of one of its indirect branches was not found")
        for at in found:
            constants[at : at + len(new)] = new
