"""The auditor held against nvdisasm's listing: its decoding, and its verdicts on unsafe edits."""

import random
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from basalt_cert.sass import layout
from basalt_cert.sass.cubin import Cubin, Kernel, read_cubin
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.hazards import find_hazards
from basalt_cert.sass.program import build_program
from basalt_cert.sass.tables import FILES
from basalt_cert.sass.textures import TEXTURES
from tests.sass.edits import Edit, unsafe_edits
from tests.sass.listing import Line, Listing, listings
from tests.sass.support import compiled, kernel_named, with_code

# nvdisasm marks the whole calling convention at CALL and RET, and no predicate where `PR` stands for some.
MISMARKED = {"CALL", "RET", "P2R", "R2P", "UP2UR", "UR2UP"}
UNMARKED = {f"UR{number}" for number in (*range(4), *range(63, 256))}  # It has no columns for these.

_CARRIED = 4000
_CARRIER = f"""extern "C" __global__ void carrier() {{ asm volatile("{"pmevent 1;" * _CARRIED}"); }}"""


def disagreements(cubin: Cubin, listed: dict[str, Listing], decoder: Decoder) -> Iterator[tuple[Line, str]]:
    program = build_program(cubin.kernels, decoder)
    for kernel, start in zip(cubin.kernels, program.starts.tolist(), strict=False):
        for line in listed[kernel.name].lines.values():
            if (
                not program.is_known(start + line.index)
                or line.name in MISMARKED
                or line.guard in ("!PT", "!UPT")
            ):
                continue
            reads, writes = set(), set()
            for low, high, _, is_write, _ in program.uses_of(start + line.index).tolist():
                file, first = divmod(low, 1 << layout.FILE_SHIFT)
                (writes if is_write else reads).update(f"{FILES[file]}{first + n}" for n in range(high - low))
            line, reads, writes = _corrected(line), reads - UNMARKED, writes - UNMARKED
            if line.name in TEXTURES and cubin.arch >= 100:  # There the fourth channel has no mark.
                continue
            unknowable = line.writes if line.guard else set()
            if writes != line.writes or reads - unknowable != line.reads:
                theirs = f"reads {sorted(line.reads - reads)}, writes {sorted(line.writes - writes)}"
                ours = (
                    f"reads {sorted(reads - unknowable - line.reads)}, writes {sorted(writes - line.writes)}"
                )
                yield line, f"only nvdisasm: {theirs}; only kcert: {ours}"


def _corrected(line: Line) -> Line:
    reads, writes = line.reads - UNMARKED, line.writes - UNMARKED
    # A load's last predicate can be negated, so it is a source. It is marked as written.
    if line.name in ("LDG", "LDGSTS") and (source := re.search(r", !?(P\d)$", line.text)):
        reads, writes = reads | {source[1]}, writes - {source[1]}
    # A shared address has 32 bits, but is marked as a pair where the copy has no descriptor.
    if line.name == "LDGSTS" and (offset := re.match(r"\S+ \[R\d+\+UR(\d+)", line.text)):
        reads -= {f"UR{int(offset[1]) + 1}"} - set(re.findall(r"UR\d+", line.text))
    return replace(line, reads=reads, writes=writes)


def loose_disagreements(words: list[int], decoder: Decoder) -> Iterator[tuple[Line, str]]:
    """For words that are no branches. They take the place of the instructions of a long, idle kernel."""
    arch = decoder.table.arch
    carrier = compiled(f"sm_{arch}{'a' * (arch >= 90)}", 3, _CARRIER)
    kernel = kernel_named(carrier, "carrier")
    for first in range(0, len(words), _CARRIED):
        code = b"".join(word.to_bytes(16, "little") for word in words[first : first + _CARRIED])
        cubin = with_code(carrier, kernel, code)
        yield from disagreements(read_cubin(memoryview(cubin)), listings(cubin), decoder)


def sample_edits(
    cubin: Cubin, listed: dict[str, Listing], per_kind: int, rng: random.Random
) -> list[tuple[Kernel, Edit]]:
    by_kind = defaultdict(list)
    for kernel in cubin.kernels:
        for edit in unsafe_edits(listed[kernel.name], kernel.code, cubin.arch, rng):
            by_kind[edit.kind].append((kernel, edit))
    return [pair for pairs in by_kind.values() for pair in rng.sample(pairs, min(per_kind, len(pairs)))]


def caught(edits: list[tuple[Kernel, Edit]], decoder: Decoder) -> list[bool]:
    """Whether each edit draws an error on the instruction that it endangers, or on one it changed."""
    copies = [replace(kernel, code=memoryview(edit.applied(kernel.code))) for kernel, edit in edits]
    program = build_program(copies, decoder)
    errors = {hazard.later for hazard in find_hazards(program, decoder.table)[0] if hazard.is_certain}
    return [
        any(start + index in errors for index in (edit.second.index, *edit.words))
        for start, (_, edit) in zip(program.starts.tolist(), edits, strict=False)
    ]
