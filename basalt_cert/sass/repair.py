"""Mends a cubin by changing control bits only: no instruction is added or moved."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np

from basalt_cert.errors import KcertError
from basalt_cert.files import write_over
from basalt_cert.sass import encoding, layout
from basalt_cert.sass.cache import Cache
from basalt_cert.sass.cubin import WORD_BYTES, Kernel
from basalt_cert.sass.encoding import READ_SCOREBOARD, SCOREBOARDS, STALL, WAITS, WRITE_SCOREBOARD, Words
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.hazards import Hazard, find_hazards, shortfall
from basalt_cert.sass.model import Change, Repair
from basalt_cert.sass.opening import open_cubin, require_other_file
from basalt_cert.sass.program import Program, build_program
from basalt_cert.sass.tables import load_table

_MAX_ROUNDS = 200


def repair_file(source: Path, target: Path) -> Repair:
    require_other_file(source, target)
    data, cubin = open_cubin(source)
    copy, changes, cycles, waits = bytearray(data), [], 0, 0
    with closing(Cache()) as cache:
        decoder = Decoder(load_table(cubin.arch), cache)
        build_program(cubin.kernels, decoder)  # Decodes the forms of all kernels in one go.
        for kernel in cubin.kernels:
            before, after = encoding.as_words(kernel.code), _mended(kernel, decoder)
            copy[kernel.file_offset : kernel.file_offset + len(kernel.code)] = after.tobytes()
            for index in _differences(before, after):
                cycles += _cost(after, index) - _cost(before, index)
                waits += (WAITS.get(after, index) & ~WAITS.get(before, index)).bit_count()
                description = ", ".join(_describe(before, after, index))
                changes.append(Change(kernel=kernel.name, offset=index * WORD_BYTES, description=description))
    write_over(target, bytes(copy))
    return Repair(added_cycles=cycles, added_waits=waits, changes=tuple(changes))


def _errors(kernel: Kernel, words: Words, decoder: Decoder) -> tuple[Program, list[Hazard]]:
    program = build_program([replace(kernel, code=memoryview(words.tobytes()))], decoder)
    return program, [hazard for hazard in find_hazards(program, decoder.table)[0] if hazard.is_certain]


def _mended(kernel: Kernel, decoder: Decoder) -> Words:
    original = encoding.as_words(kernel.code)
    words = original.copy()
    for _ in range(_MAX_ROUNDS):
        program, hazards = _errors(kernel, words, decoder)
        if not hazards:
            _trim(kernel, original, words, decoder)
            break
        # One mend often cures the next hazard too, so overlapping ones wait for the next round.
        mended_to = -1
        for hazard in hazards:
            if hazard.earlier is None or hazard.earlier >= mended_to or _is_wait(hazard):
                _mend(hazard, program, words)
                mended_to = hazard.later
    return words


def _is_wait(hazard: Hazard) -> bool:
    return hazard.needed is None


def _mend(hazard: Hazard, program: Program, words: Words) -> None:
    if hazard.earlier is None:
        _make_legal(words, hazard.later)
    elif _is_wait(hazard):
        _add_wait(program, words, hazard.earlier, hazard.later, hazard.kind == "write_after_read")
    else:
        _add_cycles(program, words, hazard.earlier, hazard.later, shortfall(hazard))


def _make_legal(words: Words, index: int) -> None:
    encoding.set_stall(words, index, STALL.get(words, index))
    for field in (WRITE_SCOREBOARD, READ_SCOREBOARD):
        if field.get(words, index) == SCOREBOARDS:
            field.set(words, index, encoding.NO_SCOREBOARD)


def _add_cycles(program: Program, words: Words, earlier: int, later: int, missing: int) -> None:
    """As late as the block allows, where the same cycles also serve the results issued in between."""
    steps, last = program.steps, earlier
    while last + 1 != later and steps["flow"][last] == layout.NEXT and steps["falls_through"][last]:
        last += 1
    for index in range(last, earlier - 1, -1):
        if not (stall := STALL.get(words, index)):
            return
        added = min(missing, encoding.LONGEST_STALL - stall)
        encoding.set_stall(words, index, stall + added)
        if not (missing := missing - added):
            return
    encoding.set_stall(words, earlier, 0)  # No room for the cycles: drain.


def _add_wait(program: Program, words: Words, earlier: int, later: int, is_read: bool) -> None:
    form = program.forms[program.steps["form"][earlier]]
    if form["chains"]:
        offset = later * WORD_BYTES
        raise KcertError(f"the hazard at {offset:#x} needs a WARPGROUP.DEPBAR, which control bits cannot add")
    fields = (READ_SCOREBOARD, WRITE_SCOREBOARD) if is_read else (WRITE_SCOREBOARD,)
    scoreboard = next(
        (field.get(words, earlier) for field in fields if field.get(words, earlier) < SCOREBOARDS), None
    )
    if scoreboard is None:
        scoreboard = _quietest_scoreboard(program, words, later)
        fields[0].set(words, earlier, scoreboard)
    WAITS.set(words, later, WAITS.get(words, later) | 1 << scoreboard)


def _quietest_scoreboard(program: Program, words: Words, later: int) -> int:
    """One that is awaited there anyway, or else the least used. A stray signal would upset DEPBAR's count."""
    counted = program.forms["counter"][program.steps["form"]]
    signals = np.concatenate([WRITE_SCOREBOARD.of(words), READ_SCOREBOARD.of(words)])
    waits = WAITS.get(words, later)
    return min(range(SCOREBOARDS), key=lambda n: (n in counted, not waits >> n & 1, (signals == n).sum()))


def _trim(kernel: Kernel, original: Words, words: Words, decoder: Decoder) -> None:
    """Take back each added wait and cycle that the other mends have made needless."""
    for index in _differences(original, words):
        for bit in range(SCOREBOARDS):
            if (WAITS.get(words, index) & ~WAITS.get(original, index)) >> bit & 1:
                WAITS.set(words, index, WAITS.get(words, index) ^ 1 << bit)
                if _errors(kernel, words, decoder)[1]:
                    WAITS.set(words, index, WAITS.get(words, index) ^ 1 << bit)
    for index in _differences(original, words):
        while (stall := STALL.get(words, index)) > STALL.get(original, index) > 0:
            STALL.set(words, index, stall - 1)
            if _errors(kernel, words, decoder)[1]:
                STALL.set(words, index, stall)
                break


def _differences(before: Words, after: Words) -> list[int]:
    return np.flatnonzero(before[:, 1] != after[:, 1]).tolist()


def _cost(words: Words, index: int) -> int:
    return STALL.get(words, index) or encoding.DRAIN_CYCLES


def _describe(before: Words, after: Words, index: int) -> Iterator[str]:
    if (stall := STALL.get(after, index)) != STALL.get(before, index):
        yield f"stall {STALL.get(before, index)} to {stall or '0, a drain'}"
    elif encoding.YIELD.get(after, index) != encoding.YIELD.get(before, index):
        yield "yield bit cleared"
    for name, field in (("write", WRITE_SCOREBOARD), ("read", READ_SCOREBOARD)):
        if (number := field.get(after, index)) != field.get(before, index):
            yield f"{name} scoreboard {number if number < SCOREBOARDS else 'cleared'}"
    added = WAITS.get(after, index) & ~WAITS.get(before, index)
    yield from (f"wait for scoreboard {number}" for number in range(SCOREBOARDS) if added >> number & 1)
