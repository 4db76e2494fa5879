"""Reads the text of a cubin into kernels, labels and lines. `docs/assembler.md` describes the format."""

import base64
import binascii
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from basalt_cert.errors import InputError, unknown
from basalt_cert.sass import containers
from basalt_cert.sass.assembler.fields import Fields, parse_fields
from basalt_cert.sass.elf import CorruptError
from basalt_cert.sass.encoder.syntax import MAX_CHARACTERS, TextError

MAX_TEXT_BYTES = 256 << 20
MAX_INSTRUCTIONS = 2_000_000
START = ".start"  # A label that every kernel has, before its first instruction.
LABEL = r"[.$a-z_][\w.$]*"

_DEFINITION = re.compile(rf"({LABEL}):", re.ASCII)
_DIRECTIVES = (".kernel", ".fixed", ".word", ".elf")
_INDENT = re.compile(r"\s*(?:/\*\w*\*/\s*)?")  # An address in a comment is only there to be read.


class Line(NamedTuple):
    number: int
    column: int  # Where `text` starts, from 0.
    text: str  # The instruction, up to its semicolon.
    fields: Fields


@dataclass
class KernelText:
    name: str
    number: int  # Of its first line.
    lines: list[Line] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=lambda: {START: 0})  # The index of the line after each.
    fixed: str = ""  # Why its instructions cannot move, if they cannot.


@dataclass(frozen=True)
class Source:
    name: str  # Of the file, for messages.
    kernels: list[KernelText]
    shell: memoryview  # The cubin that it came from, with zeros in place of all instructions.

    def error(self, number: int, column: int, problem: object) -> InputError:
        return located(self.name, number, column, problem)


def located(name: str, number: int, column: int, problem: object) -> InputError:
    return InputError(f"{name}:{number}:{column + 1}: {problem}")


def label_for(offset: int) -> str:
    """The cubin's own tables find a place again by this name."""
    return f".L_{offset:04x}"


def parse_source(text: str, name: str) -> Source:
    rows = text.split("\n")
    kernels: list[KernelText] = []
    instructions = 0
    for number, row in enumerate(rows, 1):
        column = indent.end() if (indent := _INDENT.match(row)) else 0
        if not (content := row[column:].partition("//")[0].rstrip()):
            continue
        try:
            if content.startswith(".elf"):
                return Source(name, kernels, _shell(content, rows[number:]))
            if content.startswith(".kernel "):
                kernels.append(KernelText(content.removeprefix(".kernel").strip(), number))
            elif not kernels:
                raise TextError("expected `.kernel NAME`; start from what `kcert sass disassemble` writes")
            elif content[0].isupper() or content.startswith(("@", ".word")):
                if (instructions := instructions + 1) > MAX_INSTRUCTIONS:
                    raise TextError(f"more than the limit of {MAX_INSTRUCTIONS:,} instructions")
                kernels[-1].lines.append(_line(content, number, column))
            else:
                _note(kernels[-1], content)
        except TextError as error:
            raise located(name, number, column + error.column, error) from None
    raise located(name, len(rows), 0, "the `.elf` block is missing; it holds the rest of the cubin")


def _line(content: str, number: int, column: int) -> Line:
    if len(content) > 2 * MAX_CHARACTERS:
        raise TextError(f"a line may have at most {2 * MAX_CHARACTERS} characters before its comment")
    text, _, rest = content.partition(";")
    if text.endswith(":"):
        raise TextError("a label starts with a dot or a small letter, as in `loop:`")
    fields = rest.lstrip()
    try:
        return Line(number, column, text.rstrip(), parse_fields(fields))
    except TextError as error:
        raise TextError(str(error), len(content) - len(fields) + error.column) from None


def _note(kernel: KernelText, content: str) -> None:
    if content.startswith(".fixed "):
        kernel.fixed = content.removeprefix(".fixed").strip()
    elif label := _DEFINITION.match(content):
        if label.end() < len(content):
            raise TextError("a label stands on a line of its own", label.end())
        if label[1] in kernel.labels:
            raise TextError(f"the label {label[1][:80]} is already defined in this kernel")
        kernel.labels[label[1]] = len(kernel.lines)
    elif content.startswith("."):
        raise TextError(unknown("directive", content.split()[0][:40], _DIRECTIVES))
    else:
        raise TextError("expected a label, or an instruction in capitals, as in `FADD R1, R2, R3 ;`")


def _shell(directive: str, rows: list[str]) -> memoryview:
    if not (size := re.fullmatch(r"\.elf +([0-9]{1,12})", directive)):
        raise TextError("expected `.elf SIZE`, as the disassembler wrote it")
    try:
        packed = base64.b64decode("".join(row.strip() for row in rows), validate=True)
        return containers.unpack(containers.Entry("", 0, memoryview(packed), "zstd", int(size[1])))
    except (binascii.Error, ValueError, CorruptError) as error:
        raise TextError(f"the `.elf` block, which must come last, is damaged: {error}") from None
