"""The records in which a program is handed to the compiled loops."""

import numpy as np

# Registers of all four files are numbered together, 512 to a file, in the order of `tables.FILES`.
FILE_SHIFT = 9
GENERAL_FILE, PREDICATE_FILE = 0, 2

# Where an instruction sends its threads.
NEXT, BRANCH, INDIRECT, CALL, CALL_OUT, RETURN, STOP = range(7)

# Warpgroup products have a counter of their own, beside the six scoreboards.
GROUP_COUNTER = 6
NONE = 7

# An operand of a form: the register is `base` plus a field of the word. A field of all ones means none.
SLOT = np.dtype(
    [("base", "i2"), ("count", "i2"), ("shift", "u1"), ("mask", "u1"), ("pipe", "u1"), ("writes", "?")],
    align=True,
)

FORM = np.dtype(
    [
        ("unit", "i8"),  # One bit; every bit if the instruction is unknown.
        ("results_precede", "i8"),
        ("reads_precede", "i8"),
        ("first_slot", "i4"),
        ("end_slot", "i4"),
        ("guard_base", "i2"),
        ("flow", "u1"),
        ("known", "?"),
        ("conditional", "?"),  # It may do nothing, whatever its guard says.
        ("uniform_branch", "?"),  # Its threads are declared to go the same way.
        ("scoreboarded", "?"),
        ("chains", "?"),  # It may add to an accumulator that is still in flight.
        ("blocks", "?"),  # The warp goes on only when it is done, so it needs no scoreboard.
        ("early_predicate", "?"),  # The predicate that it sets is ready once it has read its sources.
        ("closes_group", "?"),
        ("waits", "u1"),  # Scoreboards that DEPBAR lists as operands.
        ("counter", "u1"),  # The one that DEPBAR lets fall to `allowed`.
        ("allowed", "u1"),
    ],
    align=True,
)

# Registers `low` up to, but not including, `high`, as one instruction reads or writes them.
# A scoreboarded instruction makes its `late` uses some time after it issues.
USE = np.dtype([("low", "i2"), ("high", "i2"), ("pipe", "u1"), ("writes", "?"), ("late", "?")], align=True)

ALWAYS, NEVER = -1, -2  # Any other guard is twice its register, plus one if negated.

STEP = np.dtype(
    [
        ("touched", "i8"),  # A bit for each register used, modulo 64: most steps are dismissed by it.
        ("form", "i4"),
        ("first_use", "i4"),
        ("end_use", "i4"),
        ("first_edge", "i4"),
        ("end_edge", "i4"),
        ("guard", "i2"),
        ("premise", "i2"),  # Another guard that is known to hold wherever this one does.
        ("stall", "u1"),
        ("waits", "u1"),
        ("write_scoreboard", "u1"),
        ("read_scoreboard", "u1"),
        ("flow", "u1"),
        ("falls_through", "?"),
        ("is_target", "?"),
    ],
    align=True,
)

# What a walk finds. The first three are `tables.RELATIONS` with too few cycles; the next three, with no wait.
UNAWAITED = 3

HIT = np.dtype(
    [
        ("earlier", "i4"),
        ("later", "i4"),
        ("register", "i2"),
        ("kind", "u1"),
        ("earlier_pipe", "u1"),
        ("later_pipe", "u1"),
        ("given", "u1"),
    ],
    align=True,
)
