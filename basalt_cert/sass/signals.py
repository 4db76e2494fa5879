"""Not every instruction can signal a scoreboard, and nvdisasm knows which."""

import numpy as np

from basalt_cert.sass import encoding
from basalt_cert.sass.encoding import READ_SCOREBOARD, SCOREBOARDS, WRITE_SCOREBOARD, Words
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
    asked = {}
    for index in sorted(doubtful[np.unique(sorts, return_index=True)[1]].tolist()):
        probe = encoding.as_words(
            encoding.as_code([encoding.with_plain_control(encoding.word_at(words, index))])
        ).copy()
        for field, signals in ((WRITE_SCOREBOARD, signals_write), (READ_SCOREBOARD, signals_read)):
            field.set(probe, 0, 0 if signals[index] else encoding.NO_SCOREBOARD)
        asked[index] = encoding.word_at(probe, 0)
    printed = texts_of(list(asked.values()), arch)
    return next((index for index, word in asked.items() if word not in printed), None)
