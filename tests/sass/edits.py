"""Single unsafe edits of control bits, chosen from nvdisasm's listing and the published rules alone.

Each starts at one instruction and follows one path, through branches and around loops, to the first
instruction that touches the same register.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from tests.sass.listing import Line, Listing

ALU = {
    "IADD3",
    "LOP3",
    "SHF",
    "LEA",
    "PRMT",
    "SEL",
    "MOV",
    "ISETP",
    "FSETP",
    "IMNMX",
    "FMNMX",
    "IABS",
    "FSEL",
}
FMA = {"IMAD", "FFMA", "FADD", "FMUL", "IDP"}
UNIFORM = {"UIADD3", "ULOP3", "USHF", "ULEA", "UIMAD", "USEL"}
SHARED = {"LDS", "STS", "LDSM", "STSM", "SHFL", "ATOMS", "MOVM"}
GLOBAL = {
    "LDG",
    "STG",
    "LD",
    "ST",
    "LDL",
    "STL",
    "ATOM",
    "ATOMG",
    "RED",
    "REDG",
    "LDGSTS",
    "LDGDEPBAR",
    "CCTL",
}
XU = {"MUFU", "I2F", "F2I", "F2F", "FRND", "POPC", "FLO", "BREV", "FCHK"}
FP64 = {"DADD", "DMUL", "DFMA", "DSETP"}
MMA = {"HMMA", "IMMA", "QMMA", "DMMA"}
WARPGROUP = {"HGMMA", "IGMMA", "QGMMA"}
QUEUES = {"shared": SHARED, "xu": XU, "fp64": FP64, "mma": MMA, "s2ur": {"S2UR"}, "r2ur": {"R2UR"}}
ENDS_PATH = {"EXIT", "RET", "CALL", "BRX", "BRXU", "BPT"}
LONGEST_PATH = 400

STALL, YIELD, WRITE, READ, WAITS = (105, 4), (109, 1), (110, 3), (113, 3), (116, 6)
DEPBAR_COUNT, WARPGROUP_COUNT = (38, 6), (72, 3)


@dataclass(frozen=True)
class Edit:
    kind: str
    first: Line
    second: Line
    words: dict[int, int]  # The changed ones, by index.

    def applied(self, code: bytes | memoryview) -> bytes:
        copy = bytearray(code)
        for index, word in self.words.items():
            copy[16 * index : 16 * index + 16] = word.to_bytes(16, "little")
        return bytes(copy)


def get(word: int, field: tuple[int, int]) -> int:
    return word >> field[0] & (1 << field[1]) - 1


def put(word: int, field: tuple[int, int], value: int) -> int:
    return word ^ (get(word, field) ^ value) << field[0]


def unsafe_edits(listing: Listing, code: bytes | memoryview, arch: int, rng: random.Random) -> Iterator[Edit]:
    words = [int.from_bytes(code[at : at + 16], "little") for at in range(0, len(code), 16)]
    for line in listing.lines.values():
        word = words[line.index]
        if line.guard in ("!PT", "!UPT") or not get(word, STALL):
            continue
        if rng.random() < 0.02:
            illegal = put(put(word, YIELD, 1), STALL, rng.choice([0, 12, 13, 14, 15]))
            yield Edit("illegal code", line, line, {line.index: illegal})
        if line.name in ENDS_PATH | {"BRA"}:
            continue
        after = listing.lines.get(line.index + 1)
        if after and _signals(word) & get(words[after.index], WAITS):
            yield Edit("arming delay", line, after, {line.index: put(word, STALL, 1)})
        if line.writes and (path := _path(listing, words, line, line.writes, True, rng)):
            yield from _short_gap(path, words, arch)
            yield from _result_unawaited(path, words)
        sources = frozenset(register for register in line.reads - line.writes if register[0] == "R")
        if get(word, READ) < 6 and (path := _path(listing, words, line, sources, False, rng)):
            yield from _source_unawaited(path, words)


def _signals(word: int) -> int:
    return (1 << get(word, WRITE) | 1 << get(word, READ)) & 63


def _path(
    listing: Listing, words: list[int], first: Line, watched: frozenset[str], reads: bool, rng: random.Random
) -> list[Line] | None:
    path = [first]
    while len(path) < LONGEST_PATH:
        last = path[-1]
        if not get(words[last.index], STALL) or (
            last.name in ENDS_PATH and not (last.guard and last.name == "EXIT")
        ):
            return None
        index = last.index + 1
        if last.name == "BRA" and ((not last.guard and "," not in last.text) or rng.random() < 0.5):
            index = listing.labels.get(last.label or "", -1)
        line = listing.lines.get(index)
        if not line or (first.guard and line.guard and _may_exclude(first, line)):
            return None
        if line in path[1:]:
            return None
        path.append(line)
        if line.name not in ENDS_PATH and watched & (line.writes | line.reads if reads else line.writes):
            return path
    return None


def _may_exclude(first: Line, line: Line) -> bool:
    """Whether `line` may run in, or divert, other threads than those in which `first` ran."""
    is_same_predicate = str(first.guard).lstrip("!") == str(line.guard).lstrip("!")
    return is_same_predicate and (line.guard != first.guard or line.name in ENDS_PATH | {"BRA"})


def _needed(first: Line, last: Line, register: str, arch: int) -> tuple[str, int] | None:
    pipes = ["alu" if line.name in ALU else "fma" if line.name in FMA else "" for line in (first, last)]
    is_narrow = not any(part in line.mnemonic for line in (first, last) for part in (".WIDE", "IMAD.HI"))
    if register[0] == "P" and pipes[0]:
        if register == (last.guard or "").lstrip("!"):
            return "guard gap", 12 if arch == 75 else 13
        return ("predicate gap", 4) if pipes[1] else None
    if register.startswith("UR") and first.name in UNIFORM:
        return ("uniform gap", 4) if last.name in UNIFORM else ("uniform gap", 6) if pipes[1] else None
    if register[0] != "R":
        return None
    if first.name == "HMMA":
        return "mma gap", 14
    if first.name in FP64 and arch == 90 and (pipes[1] or last.name in FP64):
        return "fp64 gap", 10 if pipes[1] and is_narrow else 8
    if pipes[0] and last.name in SHARED | GLOBAL:
        return "gap to memory", 8 if arch == 75 else 5
    if pipes[0] and last.name in XU:
        return "gap to xu", 6 if arch == 75 else 4
    if all(pipes) and is_narrow:
        return ("same-pipe gap", 4) if pipes[0] == pipes[1] else ("cross-pipe gap", 5)
    return None


def _short_gap(path: list[Line], words: list[int], arch: int) -> Iterator[Edit]:
    """Leave one cycle fewer than is needed."""
    first, last = path[0], path[-1]
    shared = sorted(first.writes & last.reads)
    if (
        not shared
        or get(words[first.index], WRITE) < 6
        or not (rule := _needed(first, last, shared[0], arch))
    ):
        return
    stalls = {line.index: get(words[line.index], STALL) for line in path[:-1]}
    excess = sum(stalls.values()) - (rule[1] - 1)
    changed = {}
    for index in sorted(stalls, key=lambda index: -stalls[index]):
        # Keep 2 after a signal, or the edit might be caught as an arming delay instead.
        cut = min(excess, stalls[index] - (2 if _signals(words[index]) else 1))
        if cut > 0:
            changed[index], excess = put(words[index], STALL, stalls[index] - cut), excess - cut
    if changed and not excess:
        yield Edit(rule[0], first, last, changed)


def _without_waits(path: list[Line], words: list[int], scoreboard: int, peers: set[str]) -> dict[int, int]:
    """Remove the path's one wait for `scoreboard`. Nothing, if something else might cover the first line."""
    others, changed = 0, {}
    for before, line in pairwise(path):
        if before is path[0] or before.name in peers:
            others |= _signals(words[before.index]) & ~(1 << scoreboard)
        word = words[line.index]
        if get(word, WAITS) & others or (line.name == "BAR" and peers & SHARED):
            return {}
        if line.name == "DEPBAR":
            if "{" in line.text or (f"SB{scoreboard}" not in line.text and others):
                return {}
            if f"SB{scoreboard}" in line.text:
                changed[line.index] = word = put(word, DEPBAR_COUNT, 62)
        if get(word, WAITS) >> scoreboard & 1:
            changed[line.index] = put(word, WAITS, get(word, WAITS) ^ 1 << scoreboard)
    return changed if len(changed) == 1 else {}


def _result_unawaited(path: list[Line], words: list[int]) -> Iterator[Edit]:
    first, last = path[0], path[-1]
    if first.name in WARPGROUP:
        waits = [line for line in path if line.mnemonic.startswith("WARPGROUP.DEPBAR")]
        groups = sum("gsb0" in line.text for line in path[:-1] if line.name in WARPGROUP)
        if len(waits) == 1 and groups < 7 and last.name not in WARPGROUP:
            yield Edit(
                "wgmma wait", first, last, {waits[0].index: put(words[waits[0].index], WARPGROUP_COUNT, 7)}
            )
    scoreboard = get(words[first.index], WRITE)
    queue = next((name for name, members in QUEUES.items() if first.name in members), "load")
    peers = QUEUES.get(queue, set()) | (GLOBAL if first.name == "DMMA" else set())
    is_read = bool(first.writes & last.reads)
    if scoreboard > 5 or (not is_read and (last.name in peers or last.name == first.name)):
        return
    if changed := _without_waits(path, words, scoreboard, peers):
        is_depbar = any(line.name == "DEPBAR" and line.index in changed for line in path)
        yield Edit(
            "DEPBAR count" if is_depbar else f"{queue} wait" if is_read else "rewrite wait",
            first,
            last,
            changed,
        )


def _source_unawaited(path: list[Line], words: list[int]) -> Iterator[Edit]:
    first, last = path[0], path[-1]
    peers = next((group for group in (SHARED | GLOBAL, XU, FP64, MMA) if first.name in group), {first.name})
    if last.name not in peers and (
        changed := _without_waits(path, words, get(words[first.index], READ), peers)
    ):
        yield Edit("read-barrier wait", first, last, changed)
