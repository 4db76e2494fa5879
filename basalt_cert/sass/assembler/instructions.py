"""Encodes the lines of a source, with its labels resolved."""

import re
from collections.abc import Hashable
from difflib import get_close_matches

from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.source import LABEL, KernelText, Line, Source
from basalt_cert.sass.cubin import WORD_BYTES
from basalt_cert.sass.encoder.encode import Refusal, Request, encode
from basalt_cert.sass.encoder.syntax import TextError, column_of_value, parse

_RAW = re.compile(r"\.word +(0x[0-9a-fA-F]{32})")
# These may end in a label. A MOV then holds its offset, as for a return address.
_WITH_LABEL = re.compile(
    rf"((?:@\S+\s+)?(?:BRA|BRXU?|BSSY|CALL|RET|U?LEPC|WARPSYNC|MOV)\b.*[\s,])({LABEL})", re.ASCII
)


def encode_kernels(source: Source, arch: int) -> list[list[int]]:
    """Each kernel's words, with the control fields that were given."""
    # Many lines are repeats. One with a label is the same as another only in the same place.
    requests: dict[Hashable, Request | int] = {}
    keys: dict[int, Hashable] = {}  # By the line's number.
    for kernel in source.kernels:
        for index, line in enumerate(kernel.lines):
            labelled = _WITH_LABEL.fullmatch(line.text)
            key = keys[line.number] = line.number if labelled else (line.text, line.fields.given)
            if key not in requests:
                try:
                    requests[key] = _request(line, labelled, index, kernel)
                except TextError as error:
                    raise source.error(line.number, line.column + error.column, error) from None
    asked = {key: request for key, request in requests.items() if isinstance(request, Request)}
    words: dict[Hashable, int | Refusal] = {key: raw for key, raw in requests.items() if isinstance(raw, int)}
    words |= zip(asked, encode(list(asked.values()), arch), strict=True)
    return [
        [_with_control(source, line, words[keys[line.number]]) for line in kernel.lines]
        for kernel in source.kernels
    ]


def _with_control(source: Source, line: Line, word: int | Refusal) -> int:
    if isinstance(word, Refusal):
        raise source.error(line.number, line.column + word.column(_without_label(line.text)), word.problem)
    if word & encoding.REUSE_BITS and not (
        line.fields.is_open or line.fields.control >> encoding.YIELD.shift & 1
    ):
        raise source.error(
            line.number, line.column + max(0, line.text.find(".reuse")), ".reuse needs `yield` too"
        )
    return word | line.fields.control << 64


def _without_label(text: str) -> str:
    return f"{labelled[1]}0x0" if (labelled := _WITH_LABEL.fullmatch(text)) else text


def _request(line: Line, labelled: re.Match[str] | None, index: int, kernel: KernelText) -> Request | int:
    if line.text.startswith(".word"):
        if not (raw := _RAW.fullmatch(line.text)):
            raise TextError("expected `.word`, and 32 hex digits after 0x")
        return line.fields.given.put(int(raw[1], 16)) & ~encoding.SCHEDULE_BITS
    statement = parse(_without_label(line.text) if labelled else line.text)
    is_relative = statement.has_target or statement.has_base
    if labelled:
        if not is_relative and statement.shape != "MOV R, int":
            raise TextError(f"this {statement.name} cannot take a label", labelled.start(2))
        place = _place(labelled[2], kernel, labelled.start(2))
        statement = statement.with_last((place - (index + 1) * is_relative) * WORD_BYTES)
    elif is_relative:
        problem = f"{statement.name} needs a label here, so that it stays right when instructions move"
        raise TextError(problem, column_of_value(line.text, -1))
    return Request(statement, line.fields.given)


def _place(label: str, kernel: KernelText, column: int) -> int:
    if label not in kernel.labels:
        hint = "".join(f"; did you mean {near}?" for near in get_close_matches(label, kernel.labels, 1))
        raise TextError(f"unknown label {label}{hint}", column)
    return kernel.labels[label]
