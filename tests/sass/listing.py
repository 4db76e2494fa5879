"""nvdisasm's own listing of a cubin, with its def/use marks: the oracle that owes nothing to the auditor."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.sass.nvdisasm import executable

FILES = {"GPR": "R", "PRED": "P", "UGPR": "UR", "UPRED": "UP"}
LABEL = re.compile(r"(\S+):")
INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(?:@(\S+) +)?(([\w.]+).*?)\s*;")


@dataclass(frozen=True)
class Line:
    index: int
    guard: str | None
    text: str
    mnemonic: str
    reads: frozenset[str]
    writes: frozenset[str]
    label: str | None  # That it branches to.

    @property
    def name(self) -> str:
        return self.mnemonic.partition(".")[0]


@dataclass(frozen=True)
class Listing:
    lines: dict[int, Line]
    labels: dict[str, int]


def listings(cubin: bytes) -> dict[str, Listing]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "listed.cubin")
        path.write_bytes(cubin)
        command = [executable(), "--print-code", "--life-range-mode", "narrow", path]
        text = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    parts = re.split(r"^\s*\.section\s+\.text\.([^,]+),.*$", text, flags=re.MULTILINE)
    return {name: _kernel(body) for name, body in zip(parts[1::2], parts[2::2], strict=True)}


def _kernel(body: str) -> Listing:
    rows = [row.partition("// |")[::2] for row in body.splitlines()]
    columns = _columns([marks for code, marks in rows if marks and not code.strip()])
    lines, labels, pending = {}, {}, []
    for code, marks in rows:
        if label := LABEL.match(code):
            pending.append(label[1])
        elif match := INSTRUCTION.match(code):
            index, guard = int(match[1], 16) // 16, match[2]
            marked = [(columns[at], mark) for at, mark in enumerate(marks) if mark in "^vx" and at in columns]
            # A guarded write is marked as a read too, since the old value may live on.
            reads = {register for register, mark in marked if mark == "v" or (mark == "x" and not guard)}
            writes = {register for register, mark in marked if mark != "v"}
            target = re.search(r"`\((.*)\)", match[3])
            label = target[1] if target else None
            lines[index] = Line(index, guard, match[3], match[4], frozenset(reads), frozenset(writes), label)
            labels |= dict.fromkeys(pending, index)
            pending = []
    return Listing(lines, labels)


def _columns(header: list[str]) -> dict[int, str]:
    """The register of each column, whose number is written downwards."""
    last = next((index for index, row in enumerate(header) if "#" in row), 0)
    columns = {}
    for title in re.finditer(r"[^|]+", header[0] if header else ""):
        for at in range(*title.span()):
            if title[0].strip() in FILES and header[last][at].isdigit():
                number = int("".join(row[at] for row in header[1 : last + 1]).replace(" ", ""))
                columns[at] = f"{FILES[title[0].strip()]}{number}"
    return columns
