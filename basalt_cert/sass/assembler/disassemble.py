"""Writes a cubin as text."""

import base64
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import zstandard

from basalt_cert.errors import InputError
from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.fields import control_text
from basalt_cert.sass.assembler.image import Image
from basalt_cert.sass.assembler.names import find_names
from basalt_cert.sass.assembler.source import MAX_INSTRUCTIONS, MAX_TEXT_BYTES, label_for
from basalt_cert.sass.assembler.spelling import Spelling, spell
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, arch_name, with_code
from basalt_cert.sass.encoder.readings import read_words
from basalt_cert.sass.opening import open_cubin

_FIELDS_COLUMN = 60
_HEADER = """\
// A cubin for {arch}. Edit it, and run `kcert sass assemble`.
// Leave out a line's control fields to have them worked out. Keep each `id=` on its instruction, and keep
// the labels: the cubin's tables refer to them.
"""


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
    spellings = {word: spell(word, readings.get(word), cubin.arch) for word in distinct}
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


def _kernel_rows(
    kernel: Kernel, words: list[int], spellings: dict[int, Spelling], image: Image, section: int
) -> Iterator[str]:
    if not kernel.name.isprintable() or kernel.name != kernel.name.strip() or "//" in kernel.name:
        raise InputError(f"the name {kernel.name[:80]!r} cannot be written on a line")
    spelt = [spellings[word ^ encoding.control_bits(word)] for word in words]
    names = find_names(kernel, spelt, image, section)
    symbols = _relocated_symbols(image, section)
    yield f".kernel {kernel.name}"
    yield from [f".fixed {names.fixed}"] if names.fixed else []
    for index, word in enumerate(words):
        spelling = spelt[index].as_raw() if index in names.unnamed else spelt[index]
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


def _relocated_symbols(image: Image, section: int) -> dict[int, str]:
    tables = (image.index_of.get(prefix + image.names[section]) for prefix in (".rel", ".rela"))
    return {
        offset - offset % WORD_BYTES: f"the loader fills in {image.symbol_name(symbol)!r}"
        for index in tables
        if index in image.relocations
        for offset, symbol in np.asarray(image.relocations[index][["offset", "symbol"]]).tolist()
    }
