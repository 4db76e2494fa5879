"""Waits that no register explains. They keep memory in order, and the audit cannot see that they are missing.

In compiled code a fence or an acquiring load often lives in the control fields alone: `ld.acquire` is a load,
and then a NOP that waits for it. Each rule here was seen in NVIDIA's code, and errs towards waiting.
"""

from typing import NamedTuple

import numpy as np

from basalt_cert.sass import layout
from basalt_cert.sass.encoding import NO_SCOREBOARD
from basalt_cert.sass.scheduler.draft import Draft, Flags

COPY_SCOREBOARD = 0  # ptxas counts groups of asynchronous copies on it, and DEPBAR names it.

_CLOSE_GROUPS = {"LDGDEPBAR": "write_scoreboard", "UTMACMDFLUSH": "read_scoreboard"}

# These must have taken effect before the next instruction. They say so by one scoreboard or the other.
_EFFECT_WRITTEN = "FENCE SYNCS.CCTL SYNCS.EXCH USYNCS.EXCH USETMAXREG CCTL.LDCU QSPC"
_EFFECT_READ = "UTMACCTL.IV BMOV"
_SIGNALS_BLOCK_FENCE = (90, 100, 103, 110)  # Elsewhere MEMBAR holds the warp by itself.

_ACQUIRING = "ATOM ATOMG ATOMS LD.STRONG LD.MMIO LDG.STRONG LDG.MMIO LDGMC LDS LDTM SYNCS"
_AWAIT_RESULTS = "CCTL.IVALL MEMBAR FENCE"
_AWAIT_EVERYTHING = "WARPSYNC.COLLECTIVE ENDCOLLECTIVE USETMAXREG"
_MEET_OTHER_WARPS = "BAR NOP SYNCS.ARRIVE UCGABAR_ARV UTCBAR"


class Rule(NamedTuple):
    """Each waiter waits until any of the signallers that came before it is done."""

    signallers: Flags
    waiters: Flags


def result_rules(draft: Draft) -> list[Rule]:
    """Those for write scoreboards."""
    writers = draft.has_use(draft.program.uses["writes"])
    # An atomic whose result is dropped still signals, and an acquiring one is awaited.
    results = _is_queued(draft) & (writers | draft.named("ATOM ATOMG"))
    effects = draft.named(_EFFECT_WRITTEN) | (draft.named("BMOV") & writers)
    effects |= draft.named("USETSHMSZ") & ~draft.named("USETSHMSZ.FLUSH")
    return [
        Rule(effects & _runs(draft), _after(draft, effects)),
        Rule(results, draft.named(_AWAIT_RESULTS) | _awaits_everything(draft)),
        Rule(results & draft.named(_ACQUIRING), draft.named("NOP") & ~is_padding(draft)),
        Rule(results & draft.named("LDTM"), draft.named(_MEET_OTHER_WARPS) & ~is_padding(draft)),
        Rule(results & draft.of_units("ldcu", "s2ur"), draft.named("EXIT")),
    ]


def read_rules(draft: Draft, late_readers: Flags) -> list[Rule]:
    """Those for read scoreboards, once the write scoreboards are given out."""
    has_no_result = draft.steps["write_scoreboard"] == NO_SCOREBOARD
    effects = draft.named(_EFFECT_READ) & late_readers & has_no_result
    if draft.arch in _SIGNALS_BLOCK_FENCE:
        effects |= draft.named("MEMBAR.CTA")
    # A flush that a NOP follows belongs to a fence, not to a group that DEPBAR counts.
    effects |= draft.named("UTMACMDFLUSH") & np.roll(draft.named("NOP"), -1)
    readers = (late_readers & _is_queued(draft) & has_no_result) | draft.named("UTMACMDFLUSH")
    return [
        Rule(effects & _runs(draft), _after(draft, effects)),
        Rule(readers, _awaits_everything(draft) | draft.named("CCTL.IVALL")),
    ]


def close_groups(draft: Draft) -> Flags:
    """Give each instruction that closes a group of copies its scoreboard. Returns where that one is taken."""
    for name, field in _CLOSE_GROUPS.items():
        scoreboards = draft.steps[field]
        scoreboards[draft.named(name) & draft.is_open & (scoreboards == NO_SCOREBOARD)] = COPY_SCOREBOARD
    return _has_groups(draft)


def waits_for_copies(draft: Draft) -> Flags:
    """Hand-written kernels may await their copies by a wait mask, where ptxas uses DEPBAR.

    Nothing else says that such a wait is needed, so it is part of the program and is kept.
    """
    is_kept = _has_groups(draft) & (draft.steps["waits"] >> COPY_SCOREBOARD & 1 == 1)
    for (
        name,
        field,
    ) in _CLOSE_GROUPS.items():  # If these signal another scoreboard, the fields are mere noise.
        is_kept &= ~draft.in_kernels_with(draft.named(name) & (draft.steps[field] != COPY_SCOREBOARD))
    return np.asarray(is_kept)


def is_padding(draft: Draft) -> Flags:
    """The NOPs that end a kernel, and the branch to itself before them. None of them ever runs."""
    steps, is_nop = draft.steps, draft.named("NOP")
    padding = np.zeros(len(steps), bool)
    for start, end in zip(draft.program.starts[:-1].tolist(), draft.program.starts[1:].tolist(), strict=True):
        last = start + int(np.flatnonzero(~is_nop[start:end]).max(initial=0))
        edges = draft.program.edges[steps["first_edge"][last] : steps["end_edge"][last]]
        if edges.tolist() == [last] and not steps["falls_through"][last]:
            padding[last:end] = True
    return padding


def _has_groups(draft: Draft) -> Flags:
    return draft.in_kernels_with(draft.named(" ".join(_CLOSE_GROUPS)))


def _runs(draft: Draft) -> Flags:
    return np.asarray(draft.steps["guard"] != layout.NEVER)


def _is_queued(draft: Draft) -> Flags:
    """Warpgroup products have a counter of their own, which only an instruction can await."""
    forms = draft.program.forms[draft.steps["form"]]
    return np.asarray(forms["scoreboarded"] & ~forms["chains"] & _runs(draft))


def _after(draft: Draft, flags: Flags) -> Flags:
    """The next step. Where given fields put the wait further on, it may be on any open line."""
    return np.asarray(np.roll(flags, 1) | (draft.is_open & draft.in_kernels_with(flags & ~draft.is_open)))


def _awaits_everything(draft: Draft) -> Flags:
    is_call = np.isin(draft.steps["flow"], (layout.CALL, layout.CALL_OUT, layout.RETURN))
    return np.asarray(is_call | draft.named(_AWAIT_EVERYTHING))
