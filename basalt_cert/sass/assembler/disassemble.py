"""Writes a cubin as text, with a name for every offset that anything refers to."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import zstandard

from basalt_cert.errors import InputError
from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.fields import bits_text, control_text
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.assembler.offsets import UnmovableError, update_offsets
from basalt_cert.sass.assembler.source import MAX_INSTRUCTIONS, MAX_TEXT_BYTES, START, label_for
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, arch_name, with_code
from basalt_cert.sass.encoder.encode import guesses
from basalt_cert.sass.encoder.readings import Reading, read_words
from basalt_cert.sass.encoder.syntax import Statement
from basalt_cert.sass.opening import open_cubin

_FIELDS_COLUMN = 60
_RETURN_ADDRESS_REACH = 64  # In instructions before a call.
_HEADER = """\
// A cubin for {arch}. Edit it, and run `kcert sass assemble`.
// Leave out a line's control fields to have them worked out. Keep each `id=` on its instruction, and keep
// the labels: the cubin's tables refer to them.
"""


@dataclass(frozen=True, slots=True)
class _Spelling:
    """How to write a word so that it assembles to itself."""

    text: str
    statement: Statement | None = None  # Absent if the text is only `.word` and the bits.
    bits: str = ""
    remark: str = ""


@dataclass
class _Names:
    """What must be named in one kernel. As `offsets.Moves`, it moves nothing and notes what it is asked."""

    size: int
    places: set[int] = field(default_factory=set)
    instructions: set[int] = field(default_factory=set)
    operands: dict[int, str] = field(default_factory=dict)  # By index: the label for the last operand.
    fixed: str = ""

    def place(self, offset: int) -> int:
        if offset % WORD_BYTES or not 0 <= offset <= self.size:
            raise UnmovableError(f"the cubin refers to its offset {offset:#x}, where no instruction starts")
        self.places |= {offset} - {0, self.size}
        return offset

    def copies(self, offset: int) -> list[int]:
        if offset % WORD_BYTES or offset >= self.size:
            raise UnmovableError(f"the cubin refers to its offset {offset:#x}, where no instruction starts")
        self.instructions.add(offset)
        return [offset]

    def refer(self, index: int, offset: int) -> None:
        self.places.add(offset)
        self.operands[index] = label_for(offset)


def disassemble_file(path: Path) -> str:
    data, cubin = open_cubin(path)
    try:
        return disassemble(data, cubin)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def disassemble(data: memoryview, cubin: Cubin) -> str:
    if (count := sum(len(kernel.code) for kernel in cubin.kernels) // WORD_BYTES) > MAX_INSTRUCTIONS:
        raise InputError(f"it has {count:,} instructions, over the limit of {MAX_INSTRUCTIONS:,}")
    codes = [encoding.as_integers(encoding.as_words(kernel.code)) for kernel in cubin.kernels]
    distinct = {word ^ encoding.control_bits(word) for words in codes for word in words}
    readings = read_words(distinct, cubin.arch)
    spellings = {word: _spelling(word, readings.get(word), cubin.arch) for word in distinct}
    image, shell = Image(data), with_code(data, cubin.kernels, bytes(count * WORD_BYTES))
    rows = [_HEADER.format(arch=arch_name(cubin.arch))]
    for kernel, section, words in zip(cubin.kernels, image.code, codes, strict=True):
        rows += _kernel_rows(kernel, words, spellings, image, section)
    packed = zstandard.ZstdCompressor(write_checksum=True).compress(shell)
    rows += (
        "// The rest of the cubin. Leave it as it is.",
        f".elf {len(shell)}",
        base64.encodebytes(packed).decode(),
    )
    if len(text := "\n".join(rows)) > MAX_TEXT_BYTES:
        raise InputError(f"its text would be over the limit of {MAX_TEXT_BYTES >> 20} MiB")
    return text


def _spelling(word: int, reading: Reading | None, arch: int) -> _Spelling:
    found = guesses(reading.statement, arch) if reading else []
    # With several guesses, the assembler might find more than one of them right.
    if not reading or len(found) != 1:
        return _raw(word, reading.text if reading else "")
    return _Spelling(
        reading.text, reading.statement, bits_text(word, found[0].unprinted | found[0].word ^ word)
    )


def _raw(word: int, remark: str) -> _Spelling:
    return _Spelling(f".word {word:#034x}", remark=remark)


def _kernel_rows(
    kernel: Kernel, words: list[int], spellings: dict[int, _Spelling], image: Image, section: int
) -> Iterator[str]:
    if not kernel.name.isprintable() or kernel.name != kernel.name.strip() or "//" in kernel.name:
        raise InputError(f"the name {kernel.name[:80]!r} cannot be written on a line")
    spelt = [spellings[word ^ encoding.control_bits(word)] for word in words]
    names = _Names(len(kernel.code))
    try:
        update_offsets(image, section, names)
    except UnmovableError as error:
        names.fixed = str(error)
    for index, word in enumerate(words):
        statement = spelt[index].statement
        if statement and (statement.has_target or statement.has_base):
            if not _name_target(index, statement, kernel, names):
                spelt[index] = _raw(word ^ encoding.control_bits(word), spelt[index].text)
        elif statement and statement.name == "LEPC":
            names.fixed = f"it does arithmetic on its own address, from the LEPC at {index * WORD_BYTES:#x}"
        if spelt[index].statement is None and index * WORD_BYTES not in kernel.relocated:
            names.fixed = names.fixed or _fixed_by_raw(word, spelt[index].remark, index)
        elif statement and statement.name == "CALL" and ".REL" in statement.options:
            _name_return_address(index, spelt, names)
    symbols = _relocated_symbols(image, section)
    yield f".kernel {kernel.name}"
    yield from [f".fixed {names.fixed}"] if names.fixed else []
    for index, (word, spelling) in enumerate(zip(words, spelt, strict=True)):
        offset, text = index * WORD_BYTES, spelling.text
        if offset in names.places:
            yield f"{label_for(offset)}:"
        if index in names.operands:
            text = f"{text.rpartition(' ')[0]} {names.operands[index]}"
        row = f"    /*{offset:04x}*/  {text + ' ;':{_FIELDS_COLUMN}} "
        row += control_text(encoding.control_bits(word)) + spelling.bits
        if names.fixed or offset in names.instructions:
            row += f" id={offset:#x}"
        remark = spelling.remark or symbols.get(offset)
        yield f"{row}  // {remark}" if remark else row
    yield f"{label_for(names.size)}:\n" if names.size in names.places else ""


def _name_target(index: int, statement: Statement, kernel: Kernel, names: _Names) -> bool:
    """False if no label can stand for it."""
    target = (index + 1) * WORD_BYTES + int(statement.values[-1])
    if index * WORD_BYTES in kernel.relocated or target % WORD_BYTES or not 0 <= target <= names.size:
        return False
    if not statement.has_base:
        names.refer(index, target)
        return True
    names.operands |= {} if target else {index: START}
    if statement.name.startswith("BRX") and index * WORD_BYTES not in kernel.branch_targets:
        names.fixed = f"the targets of its {statement.name} at {index * WORD_BYTES:#x} are not recorded"
    return not target


def _fixed_by_raw(word: int, text: str, index: int) -> str:
    if text and not encoding.is_control_transfer(word) and "LEPC" not in text:
        return ""
    return f"the instruction at {index * WORD_BYTES:#x} cannot be encoded, and may depend on its address"


def _name_return_address(call: int, spelt: list[_Spelling], names: _Names) -> None:
    """A caller first moves the offset of the instruction after the call into a register."""
    after = (call + 1) * WORD_BYTES
    moves = [
        index
        for index in range(max(0, call - _RETURN_ADDRESS_REACH), call)
        if (found := spelt[index].statement) and found.shape == "MOV R, int" and found.values[-1] == after
    ]
    if len(moves) == 1:
        names.refer(moves[0], after)
    # ptxas also leaves a long loop by a call over its closing branch, which never returns.
    elif moves or names.operands.get(call) != label_for(after + WORD_BYTES):
        names.fixed = f"the return address of its call at {call * WORD_BYTES:#x} was not found"


def _relocated_symbols(image: Image, section: int) -> dict[int, str]:
    tables = (image.index_of.get(prefix + image.names[section]) for prefix in (".rel", ".rela"))
    return {
        offset - offset % WORD_BYTES: f"the loader fills in {image.symbol_name(symbol)!r}"
        for index in tables
        if index in image.relocations
        for offset, symbol in np.asarray(image.relocations[index][["offset", "symbol"]]).tolist()
    }
