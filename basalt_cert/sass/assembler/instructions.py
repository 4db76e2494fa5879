"""Encodes the lines of a source, with its labels resolved."""

import re
from difflib import get_close_matches

from basalt_cert.sass import encoding
from basalt_cert.sass.assembler.source import LABEL, KernelText, Line, Source
from basalt_cert.sass.cubin import WORD_BYTES
from basalt_cert.sass.encoder.encode import Bits, Refusal, Request, encode
from basalt_cert.sass.encoder.syntax import TextError, column_of_value, parse

_RAW = re.compile(r"\.word +(0x[0-9a-fA-F]{32})")
# These may end in a label. A MOV then holds its offset, as for a return address.
_WITH_LABEL = re.compile(
    rf"((?:@\S+\s+)?(?:BRA|BRXU?|BSSY|CALL|RET|U?LEPC|WARPSYNC|MOV)\b.*[\s,])({LABEL})", re.ASCII
)


def encode_kernels(source: Source, arch: int) -> list[list[int]]:
    """Each kernel's words, with the control fields that were given."""
    known: dict[tuple[str, Bits], Request | int] = {}  # Most lines are repeats.
    requests = []
    for kernel in source.kernels:
        for index, line in enumerate(kernel.lines):
            if (request := known.get(key := (line.text, line.fields.given))) is None:
                try:
                    request = _request(line, index, kernel)
                except TextError as error:
                    raise source.error(line.number, line.column + error.column, error) from None
                if not _WITH_LABEL.fullmatch(line.text):
                    known[key] = request
            requests.append(request)
    # Asking by identity spares hashing each statement once more for every line that repeats it.
    distinct = {id(request): request for request in requests if isinstance(request, Request)}
    encoded = encode(distinct.values(), arch)
    words = {key: encoded[request] for key, request in distinct.items()}
    results = (request if isinstance(request, int) else words[id(request)] for request in requests)
    return [
        [_with_control(source, line, next(results)) for line in kernel.lines] for kernel in source.kernels
    ]


def _with_control(source: Source, line: Line, word: int | Refusal) -> int:
    if isinstance(word, Refusal):
        raise source.error(line.number, line.column + word.column(_without_label(line.text)), word.problem)
    return word | line.fields.control << 64


def _without_label(text: str) -> str:
    return f"{labelled[1]}0x0" if (labelled := _WITH_LABEL.fullmatch(text)) else text


def _request(line: Line, index: int, kernel: KernelText) -> Request | int:
    if line.text.startswith(".word"):
        if not (raw := _RAW.fullmatch(line.text)):
            raise TextError("expected `.word`, and 32 hex digits after 0x")
        return line.fields.given.put(int(raw[1], 16)) & ~encoding.SCHEDULE_BITS
    statement = parse(_without_label(line.text))
    is_relative = statement.has_target or statement.has_base
    if labelled := _WITH_LABEL.fullmatch(line.text):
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
