"""Not every instruction can signal a scoreboard, and nvdisasm knows which."""

import numpy as np

from basalt_cert.sass import encoding
from basalt_cert.sass.encoding import (
    NO_SCOREBOARD,
    READ_SCOREBOARD,
    REUSE,
    SCOREBOARDS,
    STALL,
    WRITE_SCOREBOARD,
    YIELD,
    Words,
)
from basalt_cert.sass.nvdisasm import texts_of
from basalt_cert.sass.program import Program


def first_illegal_signal(program: Program, words: Words, arch: int) -> int | None:
    """`words` are the program's, perhaps with other control fields. One of each sort is asked about."""
    forms, steps = program.forms[program.steps["form"]], program.steps
    results = np.concatenate([[0], np.cumsum(program.uses["writes"])])
    writes = results[steps["end_use"]] - results[steps["first_use"]]
    reads = steps["end_use"] - steps["first_use"] - writes - (steps["guard"] >= 0)
    signals_write, signals_read = (
        field.of(words) < SCOREBOARDS for field in (WRITE_SCOREBOARD, READ_SCOREBOARD)
    )
    # A queued instruction can always signal for the registers that it has, so mostly nothing need be asked.
    is_doubtful = signals_write & ~(forms["scoreboarded"] & (writes > 0))
    is_doubtful |= signals_read & ~(forms["scoreboarded"] & (reads > 0))
    doubtful = np.flatnonzero(is_doubtful & forms["known"])
    sorts = (steps["form"] * 4 + signals_write * 2 + signals_read)[doubtful]
    chosen = np.sort(doubtful[np.unique(sorts, return_index=True)[1]])
    # Any other illegal control field is the audit's to report.
    probes = words[chosen]
    for field, value in ((STALL, 2), (YIELD, 0), (REUSE, 0)):
        field.set_all(probes, value)
    for field in (WRITE_SCOREBOARD, READ_SCOREBOARD):
        field.set_all(probes, np.where(field.of(probes) < SCOREBOARDS, 0, NO_SCOREBOARD).astype(np.uint8))
    asked = encoding.as_integers(probes)
    printed = texts_of(asked, arch)
    return next(
        (index for index, word in zip(chosen.tolist(), asked, strict=True) if word not in printed), None
    )
