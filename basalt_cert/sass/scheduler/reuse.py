"""Reuse flags, which keep a source for the next instruction and so spare the register file a read."""

import numpy as np

from basalt_cert.sass import encoding, layout
from basalt_cert.sass.encoding import LONGEST_YIELDING_STALL, NO_REGISTER, Words
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.scheduler.draft import Draft

# Products of two registers, by opcode, with the most registers that an operand may have.
_WIDTHS = {0x220: 1, 0x223: 1, 0x231: 1, 0x235: 1, 0x22B: 2, 0x237: 4, 0x23C: 4}
_FACTOR_SLOTS = (24, 32)  # In the order of their flags.
_KEPT_FOR = 8  # Instructions for which a flagged source might stay.


def derived_flags(draft: Draft) -> encoding.Bits:
    """For a factor that the next instruction, of the same form, takes from the same register."""
    steps, words = draft.steps, draft.program.words
    widths = np.zeros(1 << 12, np.int64)
    widths[list(_WIDTHS)] = list(_WIDTHS.values())
    width, following = widths[words[:, 0] & 0xFFF], np.roll(steps, -1)
    is_followed = (width > 0) & (following["form"] == steps["form"]) & steps["falls_through"]
    is_followed &= (steps["guard"] == layout.ALWAYS) & (following["guard"] == layout.ALWAYS)
    is_followed &= ~following["is_target"] & (following["waits"] == 0)
    is_followed &= (steps["stall"] > 0) & (steps["stall"] <= LONGEST_YIELDING_STALL)
    is_followed &= ~draft.program.forms["scoreboarded"][steps["form"]] & ~draft.named(
        "HMMA.SP IMMA.SP HMMA.884"
    )
    result, flags = encoding.destination(words).astype(np.int64), np.zeros(len(steps), np.uint64)
    for flag, slot in enumerate(_FACTOR_SLOTS):
        source = (words[:, 0] >> slot & 0xFF).astype(np.int64)
        is_kept = is_followed & (source == np.roll(source, -1)) & (source != NO_REGISTER)
        flags[is_kept & (abs(source - result) >= width)] |= 1 << flag
    return _legal(draft, flags)


def _legal(draft: Draft, flags: encoding.Bits) -> encoding.Bits:
    """Without the flags that nvdisasm refuses, such as the first of a matrix product on sm_120."""
    sorts = draft.steps["form"].astype(np.int64) * 4 + flags.astype(np.int64)
    flagged = np.flatnonzero(flags)
    chosen = flagged[np.unique(sorts[flagged], return_index=True)[1]]
    probes = draft.program.words[chosen]
    encoding.REUSE.set_all(probes, flags[chosen])
    asked = list(map(encoding.with_printable_control, encoding.as_integers(probes)))
    printed = texts_of(asked, draft.arch)
    refused = [sort for sort, word in zip(sorts[chosen].tolist(), asked, strict=True) if word not in printed]
    return np.where(np.isin(sorts, refused), 0, flags)


def drop_stale_flags(draft: Draft, words: Words) -> None:
    """Where an open line overwrites a source that was to be kept, the old value might be read."""
    program = draft.program
    is_near = np.convolve(draft.is_open, np.ones(_KEPT_FOR + 1))[_KEPT_FOR:] > 0
    for index in np.flatnonzero((encoding.REUSE.of(words) != 0) & is_near).tolist():
        kept = [use for use in program.uses_of(index).tolist() if not use[3]]
        for later in range(index + 1, min(index + 1 + _KEPT_FOR, len(words))):
            written = (
                [use for use in program.uses_of(later).tolist() if use[3]] if draft.is_open[later] else []
            )
            if any(low < end and start < high for low, high, *_ in kept for start, end, *_ in written):
                encoding.REUSE.set(words, index, 0)
                break
