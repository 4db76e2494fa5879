"""Tries the audit itself: a shipped kernel must be clean, and spoilt copies of it must be caught.

The edits are chosen from the raw words, by patterns that owe nothing to the model under test.
"""

from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from basalt_cert.errors import InputError
from basalt_cert.sass import containers, encoding
from basalt_cert.sass.architectures import known_architectures
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, arch_name, parse_arch, read_cubin
from basalt_cert.sass.discover import expand
from basalt_cert.sass.encoding import STALL, WAITS, WRITE_SCOREBOARD, Words
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.hazards import audit_cubins
from basalt_cert.sass.model import Calibration, Outcome
from basalt_cert.sass.tables import load_table

# Opcodes, less the bits that select the kinds of operand.
_ARITHMETIC = (0x00C, 0x010, 0x011, 0x012, 0x019, 0x020, 0x021, 0x023, 0x024, 0x025)  # ISETP to IMAD.WIDE.
_FOUR_CYCLES = (0x010, 0x011, 0x012, 0x019, 0x020, 0x021, 0x023, 0x024)  # Those that write one register.
_LOADS = (0x119, 0x181)  # S2R and LDG.
_TOO_SHORT = 3
_KERNELS_TRIED = 200


@dataclass(frozen=True)
class _Edit:
    description: str
    index: int  # Of the instruction that reads too soon.
    words: Words


def calibrate(paths: Iterable[Path | str], arch: str | None = None) -> Calibration | None:
    """On the first kernel that allows both edits, or else one. None if there is no such kernel."""
    chosen = None
    for path, number, kernel in islice(_kernels(paths, arch), _KERNELS_TRIED):
        words = encoding.as_words(kernel.code)
        edits = list(filter(None, (_cut_stall(words), _drop_wait(words))))
        if len(edits) > (len(chosen[3]) if chosen else 0):
            chosen = path, number, kernel, edits
        if len(edits) == 2:
            break
    return _try(*chosen) if chosen else None


def _kernels(paths: Iterable[Path | str], arch: str | None) -> Iterator[tuple[Path, int, Kernel]]:
    wanted = set(known_architectures())
    if arch:
        wanted &= {parse_arch(arch)}
    for path in expand(paths):
        with suppress(InputError):  # The audit proper reports what cannot be read.
            for entry in containers.entries(path, containers.mapped(path)):
                if isinstance(entry, containers.Entry) and entry.arch in wanted:
                    cubin = read_cubin(containers.unpack(entry))
                    yield from (
                        (path, cubin.arch, kernel) for kernel in cubin.kernels if cubin.arch in wanted
                    )


def _try(path: Path, arch: int, kernel: Kernel, edits: list[_Edit]) -> Calibration:
    shipped = encoding.as_words(kernel.code)
    stripped = shipped.copy()
    for index in range(len(stripped)):
        STALL.set(stripped, index, 1)
        WAITS.set(stripped, index, 0)
    copies = [shipped, stripped, *(edit.words for edit in edits)]
    with closing(Cache()) as cache:
        cubins = [Cubin(arch, [replace(kernel, code=memoryview(words.tobytes()))]) for words in copies]
        audits = audit_cubins(cubins, Decoder(load_table(arch), cache))
    good, baseline, *bad = (
        {finding.offset // WORD_BYTES for finding in audit.findings if finding.severity == "error"}
        for audit in audits
    )
    return Calibration(
        path=str(path),
        arch=arch_name(arch),
        kernel=kernel.name,
        baseline=_outcome(bool(baseline)),
        bad=_outcome(all(edit.index in errors for edit, errors in zip(edits, bad, strict=True))),
        good=_outcome(bool(good)),
        edits=tuple(edit.description for edit in edits),
    )


def _outcome(is_caught: bool) -> Outcome:
    return "fail" if is_caught else "pass"


def _among(words: Words, opcodes: tuple[int, ...]) -> list[int]:
    found = np.isin(encoding.base_opcodes(words), opcodes) & encoding.is_unguarded(words)
    return np.flatnonzero(found).tolist()


def _feeds(words: Words, writer: int, reader: int) -> bool:
    register = encoding.destination(words[[writer]])[0]
    is_read = register == encoding.first_source(words[[reader]])[0] != encoding.NO_REGISTER
    return bool(is_read and _among(words[[reader]], _ARITHMETIC))


def _cut_stall(words: Words) -> _Edit | None:
    for index in _among(words[:-1], _FOUR_CYCLES):
        if STALL.get(words, index) > _TOO_SHORT and _feeds(words, index, index + 1):
            copy = words.copy()
            STALL.set(copy, index, _TOO_SHORT)
            return _Edit(f"the stall at {index * WORD_BYTES:#x} cut to {_TOO_SHORT}", index + 1, copy)
    return None


def _drop_wait(words: Words) -> _Edit | None:
    for load in _among(words, _LOADS):
        bit = 1 << WRITE_SCOREBOARD.get(words, load)
        for index in range(load + 1, len(words)):
            if encoding.is_control_transfer(int(words[index, 0])) or not STALL.get(words, index - 1):
                break
            if WAITS.get(words, index) & bit:
                if not _feeds(words, load, index):
                    break
                copy = words.copy()
                WAITS.set(copy, index, WAITS.get(words, index) & ~bit)
                return _Edit(f"the wait at {index * WORD_BYTES:#x} removed", index, copy)
    return None
