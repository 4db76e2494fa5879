"""Judges cubins of one architecture, and puts what is found into words."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.cubin import WORD_BYTES, Cubin, Kernel, arch_name
from basalt_cert.sass.doubts import awaits_constant_between, doubt_about_wait
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.model import CubinAudit, Finding, Kind
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.program import Program, build_program
from basalt_cert.sass.tables import FILES, Table
from basalt_cert.sass.walk import find_hits

ARMING_CYCLES = 2

# By `layout.HIT`'s kind.
_HIT_KINDS: tuple[tuple[Kind, str], ...] = (
    ("short_stall", "{register} is read {given} after its write; it needs {needed}"),
    ("early_overwrite", "{register} is overwritten {given} after its write; it needs {needed}"),
    ("early_overwrite", "{register} is overwritten {given} after its read; it needs {needed}"),
    ("missing_wait", "{register} is read with no wait for its result"),
    ("write_after_write", "{register} is overwritten with no wait for its earlier result"),
    ("write_after_read", "{register} is overwritten with no wait for its earlier reader"),
)


@dataclass(frozen=True, slots=True)
class Hazard:
    """A finding, by indices into a program."""

    kind: Kind
    later: int
    earlier: int | None
    message: str
    register: str | None = None
    needed: int | None = None
    given: int | None = None
    source: str | None = None
    is_certain: bool = True


def audit_cubins(cubins: Sequence[Cubin], decoder: Decoder) -> list[CubinAudit]:
    kernels = [kernel for cubin in cubins for kernel in cubin.kernels]
    program = build_program(kernels, decoder)
    hazards, gave_up = find_hazards(program, decoder.table)
    findings = _findings(hazards, program, kernels, decoder.table.arch)
    audits, first = [], 0
    for cubin in cubins:
        own = range(first, first := first + len(cubin.kernels))
        unchecked: Counter[str] = Counter()
        for index in own:
            if index in gave_up:
                unchecked["kernels with too many paths"] += len(kernels[index].code) // WORD_BYTES
            else:
                unchecked.update(program.unchecked.get(index, {}))
        audits.append(
            CubinAudit(
                arch=cubin.arch,
                kernels=len(own),
                instructions=int(program.starts[own.stop] - program.starts[own.start]),
                unchecked=dict(unchecked),
                findings=tuple(finding for index in own for finding in findings.get(index, ())),
            )
        )
    return audits


def find_hazards(program: Program, table: Table) -> tuple[list[Hazard], set[int]]:
    """In program order; and the kernels that had too many paths to follow to the end."""
    hits, gave_up = find_hits(program, table.cycles)
    worst: dict[tuple[int, int, Kind | None], Hazard] = {}
    for hit in sorted(np.unique(hits).tolist(), key=lambda hit: hit[3]):
        hazard = _from_hit(table, *hit)
        # One missing wait may endanger a read and a write of the same pair. The read says it all.
        key = hit[0], hit[1], hazard.kind if hazard.needed else None
        worst[key] = max(worst.get(key, hazard), hazard, key=shortfall)
    hazards = [_weighed(hazard, program, table) for hazard in worst.values()]
    hazards += [*_unarmed(program), *_illegal(program), *_stale_reuse(program)]
    hazards = [
        hazard
        for hazard in hazards
        if program.is_known(hazard.later) and (hazard.earlier is None or program.is_known(hazard.earlier))
    ]
    return sorted(hazards, key=lambda hazard: hazard.later), set(np.flatnonzero(gave_up).tolist())


def shortfall(hazard: Hazard) -> int:
    return (hazard.needed or 0) - (hazard.given or 0)


def _from_hit(
    table: Table, earlier: int, later: int, number: int, kind: int, first: int, second: int, given: int
) -> Hazard:
    name, wording = _HIT_KINDS[kind]
    file, index = divmod(number, 1 << layout.FILE_SHIFT)
    register = f"{FILES[file]}{index}"
    if kind >= layout.UNAWAITED:
        return Hazard(name, later, earlier, wording.format(register=register), register)
    cell = kind, file, first, second
    needed = int(table.cycles[cell])
    message = wording.format(register=register, needed=needed, given=f"{given} cycle{'s' * (given != 1)}")
    return Hazard(name, later, earlier, message, register, needed, given, table.sources[cell])


def _weighed(hazard: Hazard, program: Program, table: Table) -> Hazard:
    if hazard.earlier is None:
        return hazard
    doubt = None
    if hazard.needed is None:
        doubt = doubt_about_wait(program, hazard.earlier, hazard.later)
    elif table.constants_pad and awaits_constant_between(program, hazard.earlier, hazard.later):
        doubt = "unless the wait for the constant loaded between them makes up the rest, as it should"
    return replace(hazard, message=f"{hazard.message}, {doubt}", is_certain=False) if doubt else hazard


def _stale_reuse(program: Program) -> Iterator[Hazard]:
    """A source is kept in the operand cache, overwritten at once, and read again from the same slot."""
    steps, words = program.steps, program.words
    at = np.flatnonzero((encoding.REUSE.of(words) & 1 == 1) & steps["falls_through"])
    kept = encoding.first_source(words[at])
    at = at[(kept == encoding.destination(words[at])) & (kept == encoding.first_source(words[at + 1]))]
    for index, number in zip(at.tolist(), encoding.destination(words[at]).tolist(), strict=True):
        first, second = program.uses_of(index), program.uses_of(index + 1)
        if (
            not program.forms["scoreboarded"][steps["form"][index]]
            and steps["guard"][index] != steps["guard"][index + 1] ^ 1
            and (first["writes"] & (first["low"] == number)).any()
            and (~second["writes"] & (second["low"] == number)).any()
        ):
            message = f"R{number} is marked for reuse and then overwritten, so its old value may be read"
            yield Hazard("stale_reuse", index + 1, index, message, f"R{number}", is_certain=False)


def _unarmed(program: Program) -> Iterator[Hazard]:
    """A scoreboard is raised a cycle after its instruction issues, so an immediate wait would miss it."""
    steps = program.steps
    at = np.flatnonzero((steps["stall"] == ARMING_CYCLES - 1) & steps["falls_through"])
    signals = 1 << steps["write_scoreboard"][at] | 1 << steps["read_scoreboard"][at]
    missed = signals & encoding.WAITS.of(program.words[at + 1])
    for index, mask in zip(at[missed != 0].tolist(), missed[missed != 0].tolist(), strict=True):
        scoreboard = f"SB{mask.bit_length() - 1}"
        message = f"{scoreboard} is awaited 1 cycle after it is set; it needs {ARMING_CYCLES}"
        yield Hazard("arming_delay", index + 1, index, message, scoreboard, ARMING_CYCLES, 1, "measured")


def _illegal(program: Program) -> Iterator[Hazard]:
    for index in np.flatnonzero(encoding.illegal_stalls(program.words)).tolist():
        stall = encoding.STALL.get(program.words, index)
        yield Hazard("illegal_control", index, None, f"a stall of {stall} is illegal with the yield bit set")
    for index in np.flatnonzero(encoding.illegal_scoreboards(program.words)).tolist():
        yield Hazard("illegal_control", index, None, "it signals scoreboard 6, but they run from 0 to 5")


def _findings(
    hazards: list[Hazard], program: Program, kernels: Sequence[Kernel], arch: int
) -> dict[int, list[Finding]]:
    shown = {index for hazard in hazards for index in (hazard.earlier, hazard.later) if index is not None}
    texts = _texts(program, shown, arch)
    findings = defaultdict(list)
    for hazard in hazards:
        kernel = program.kernel_of(hazard.later)
        start, earlier = int(program.starts[kernel]), hazard.earlier
        findings[kernel].append(
            Finding(
                severity="error" if hazard.is_certain else "warning",
                kind=hazard.kind,
                arch=arch_name(arch),
                kernel=kernels[kernel].name,
                offset=(hazard.later - start) * WORD_BYTES,
                instruction=texts[hazard.later],
                message=hazard.message,
                earlier_offset=None if earlier is None else (earlier - start) * WORD_BYTES,
                earlier_instruction=None if earlier is None else texts[earlier],
                register=hazard.register,
                cycles_needed=hazard.needed,
                cycles_given=hazard.given,
                source=hazard.source,
            )
        )
    return findings


def _texts(program: Program, indices: set[int], arch: int) -> dict[int, str]:
    words = {index: encoding.word_at(program.words, index) for index in indices}
    plain = {index: encoding.with_plain_control(word) for index, word in words.items()}
    listing = texts_of(list(set(plain.values())), arch)
    texts = {index: listing.get(plain[index], f"{words[index]:#034x}") for index in indices}
    # A loose word has no address, so the target printed for it would mislead.
    for index in indices:
        step = program.steps[index]
        if step["flow"] in (layout.BRANCH, layout.CALL) and step["first_edge"] < step["end_edge"]:
            target = program.edges[step["first_edge"]] - program.starts[program.kernel_of(index)]
            texts[index] = f"{texts[index].rpartition(' ')[0]} {target * WORD_BYTES:#x}"
    return texts
