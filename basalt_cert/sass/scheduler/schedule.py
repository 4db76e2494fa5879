"""The steps of scheduling, in order."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from basalt_cert.errors import KcertError
from basalt_cert.sass import encoding
from basalt_cert.sass.cubin import Kernel
from basalt_cert.sass.encoding import NO_SCOREBOARD, Words
from basalt_cert.sass.forms import Decoder
from basalt_cert.sass.program import build_program
from basalt_cert.sass.scheduler import ordering, reuse, stalls
from basalt_cert.sass.scheduler.draft import Draft, Flags
from basalt_cert.sass.scheduler.habits import cautious_cycles, load_habits
from basalt_cert.sass.scheduler.waits import add_waits
from basalt_cert.sass.signals import first_illegal_signal
from basalt_cert.sass.tables import Table, unit_bits

_PADDING_OPCODES = (0x918, 0x947)  # NOP and BRA.
_LONGEST_BUSY_STALL = 2  # ptxas mostly sets the yield bit up to here, and clears it on longer stalls.


def reschedule(kernels: Sequence[Kernel], decoder: Decoder) -> tuple[Words, Words]:
    """The words of all the kernels, end to end: as they were, and with control fields worked out anew."""
    draft = _draft(kernels, None, decoder)
    steps, is_padding = draft.steps, ordering.is_padding(draft)
    kept = ordering.waits_for_copies(draft).astype(np.uint8) << ordering.COPY_SCOREBOARD
    steps["waits"] = kept | draft.program.forms["waits"][steps["form"]]
    steps["write_scoreboard"] = steps["read_scoreboard"] = NO_SCOREBOARD
    steps["stall"] = np.where(is_padding, stalls.DRAIN, 1)
    draft = replace(draft, is_open=~is_padding)
    _derive(draft, decoder.table)
    words = draft.program.words.copy()
    encoding.YIELD.set_all(words, 0)
    encoding.REUSE.set_all(words, reuse.derived_flags(draft))
    words = _written(draft, words)
    if (index := first_illegal_signal(draft.program, words, draft.arch)) is not None:
        name = draft.program.decoded[steps["form"][index]].name
        raise KcertError(
            f"{draft.names[draft.kernel_of[index]][:80]} cannot be scheduled: its {name} takes no scoreboard"
        )
    return draft.program.words, words


def fill_in(kernels: Sequence[Kernel], is_open: Flags, decoder: Decoder) -> Words:
    """Schedules the open instructions. The others keep their fields, and get more where they must."""
    draft = _draft(kernels, is_open, decoder)
    _derive(draft, decoder.table)
    words = draft.program.words.copy()
    reuse.drop_stale_flags(draft, words)
    return _written(draft, words)


def stall_cycles(words: Words) -> int:
    """With each instruction counted once. Padding, which never runs, has a stall of 0 and does not count."""
    cycles, opcodes = encoding.STALL.of(words), words[:, 0] & 0xFFF
    drains = (cycles == stalls.DRAIN) & ~np.isin(opcodes, _PADDING_OPCODES)
    return int(cycles.sum()) + encoding.DRAIN_CYCLES * int(drains.sum())


def _draft(kernels: Sequence[Kernel], is_open: Flags | None, decoder: Decoder) -> Draft:
    program, arch = build_program(kernels, decoder), decoder.table.arch
    for kernel, counts in program.unchecked.items():
        unknown = ", ".join(list(counts)[:5])
        raise KcertError(
            f"{kernels[kernel].name[:80]} cannot be scheduled: the model does not know {unknown}"
        )
    program.forms["scoreboarded"] |= program.forms["unit"] & unit_bits(load_habits(arch).scoreboarded) != 0
    is_open = np.ones(len(program.steps), bool) if is_open is None else is_open
    return Draft(program, [kernel.name for kernel in kernels], arch, is_open)


def _derive(draft: Draft, table: Table) -> None:
    stalls.keep_spacing(draft)
    add_waits(draft, table)
    stalls.let_scoreboards_rise(draft)
    cycles = cautious_cycles(table)
    stalls.keep_latencies(draft, cycles)
    stalls.finish_before_leaving(draft, cycles)


def _written(draft: Draft, words: Words) -> Words:
    steps = draft.steps
    # What a DEPBAR lists as operands need not be in its mask too.
    listed = draft.program.forms["waits"][steps["form"]] & ~(encoding.WAITS.of(words) * ~draft.is_open)
    encoding.WAITS.set_all(words, steps["waits"] & ~listed)
    encoding.WRITE_SCOREBOARD.set_all(words, steps["write_scoreboard"])
    encoding.READ_SCOREBOARD.set_all(words, steps["read_scoreboard"])
    is_changed = draft.is_open | (encoding.STALL.of(words) != steps["stall"])
    encoding.STALL.set_all(words, steps["stall"])
    is_too_long = is_changed & (
        (steps["stall"] == stalls.DRAIN) | (steps["stall"] > encoding.LONGEST_YIELDING_STALL)
    )
    flags = encoding.REUSE.of(words) * ~is_too_long
    wants_bit = draft.is_open & ((steps["stall"] <= _LONGEST_BUSY_STALL) | (flags != 0))
    encoding.YIELD.set_all(words, (encoding.YIELD.of(words) | wants_bit) * ~is_too_long)
    encoding.REUSE.set_all(words, flags)
    return words
