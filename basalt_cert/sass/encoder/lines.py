"""Encodes lines copied from a listing by nvdisasm or cuobjdump, each by itself."""

import re
from collections.abc import Sequence

from basalt_cert.sass import encoding
from basalt_cert.sass.encoder.encode import Refusal, Request, encode
from basalt_cert.sass.encoder.syntax import MAX_CHARACTERS, TextError, column_of_value, parse

_ADDRESS = re.compile(r"\s*/\*([0-9a-f]{1,16})\*/")
_LABEL = re.compile(r"\s*([\w.$]+):\s*")
_REFERENCE = re.compile(r"`\(([\w.$]+)\)")
_REMARK = re.compile(r"/\*.*?\*/|\(\*.*?\*\)|//.*")
_MAX_LINE = 20 * MAX_CHARACTERS  # A remark may list the targets of a branch.


def encode_lines(lines: Sequence[str], arch: int) -> list[tuple[int, int | TextError]]:
    """For each line that holds an instruction: its number from 1, and its word or why there is none."""
    labels = _labels(lines)
    requests: dict[int, tuple[str, Request | TextError]] = {}
    for number, line in enumerate(lines, 1):
        text = line if len(line) > _MAX_LINE else _REMARK.sub(lambda remark: " " * len(remark[0]), line)
        if text.strip() and not _LABEL.fullmatch(text):
            text = _REFERENCE.sub(lambda name: labels.get(name[1], name[0]), text.rstrip().removesuffix(";"))
            try:
                requests[number] = text, _request(text, _ADDRESS.match(line))
            except TextError as error:
                requests[number] = text, error
    distinct = list({request for _, request in requests.values() if isinstance(request, Request)})
    words = dict(zip(distinct, encode(distinct, arch), strict=True))
    return [
        (number, _result(words[request], text.rstrip()) if isinstance(request, Request) else request)
        for number, (text, request) in requests.items()
    ]


def _labels(lines: Sequence[str]) -> dict[str, str]:
    """A label stands for the address printed on the next line that has one."""
    labels: dict[str, str] = {}
    pending = []
    for line in lines:
        if label := _LABEL.fullmatch(line):
            pending.append(label[1])
        elif pending and (address := _ADDRESS.match(line)):
            labels |= dict.fromkeys(pending, f"0x{address[1]}")
            pending = []
    return labels


def _request(text: str, address: re.Match[str] | None) -> Request:
    if symbol := re.search(r"`\(|\d+@", text):
        raise TextError("it names a label or symbol whose address is not given here", symbol.start())
    statement = parse(text)
    if statement.has_target and not address:
        problem = f"{statement.name} counts from its own address; put that first, as in /*0120*/"
        raise TextError(problem, column_of_value(text, -1))
    return Request(statement.seen_from(int(address[1], 16)) if address else statement)


def _result(word: int | Refusal, text: str) -> int | TextError:
    if isinstance(word, Refusal):
        return TextError(word.problem, word.column(text))
    return encoding.with_printable_control(word)
