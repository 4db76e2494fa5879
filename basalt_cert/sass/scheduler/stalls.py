"""Lengthens stalls until every gap is wide enough.

Cycles are added as late as they can be, where they also serve the gaps that start further on. Within a
straight run of code that gives the fewest cycles in all.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass import layout
from basalt_cert.sass.encoding import LONGEST_STALL, SCOREBOARDS
from basalt_cert.sass.hazards import ARMING_CYCLES
from basalt_cert.sass.program import Indices, Records
from basalt_cert.sass.scheduler.draft import Draft
from basalt_cert.sass.scheduler.habits import kinds_of, spacing_between
from basalt_cert.sass.tables import READ_AFTER_WRITE

DRAIN = 0


class Gaps(NamedTuple):
    """The stalls from `first` to `last`, both included, must grow by `missing` cycles."""

    first: Indices
    last: Indices
    missing: Indices
    later: Indices  # The step that comes too soon. Past a branch, it need not follow `last`.


def near_pairs(steps: Records, reach: int) -> Iterator[tuple[Indices, Indices, Indices]]:
    """Steps, later ones with no jump or drain between, and the cycles from the one to the other."""
    clock = _clock(steps)
    earlier = np.arange(len(steps))
    for distance in range(1, reach):
        last = earlier + distance - 1
        earlier = earlier[steps["falls_through"][last] & (steps["stall"][last] != DRAIN)]
        yield earlier, earlier + distance, clock[earlier + distance] - clock[earlier]


def keep_spacing(draft: Draft) -> None:
    """The gaps between kinds of instruction, whatever registers they use."""
    kinds, kind_of = kinds_of(draft.program)
    spacing = spacing_between(kinds, draft.arch)
    stalls = draft.steps["stall"]
    # Whatever a jump leads to, it is at least the least distance away.
    stalls[draft.is_open] = np.maximum(stalls, spacing.min(axis=1).clip(max=LONGEST_STALL)[kind_of])[
        draft.is_open
    ]
    found = []
    for earlier, later, given in near_pairs(draft.steps, int(spacing.max()) + 1):
        missing = spacing[kind_of[earlier], kind_of[later]] - given
        is_short = (missing > 0) & draft.concerns(earlier, later)
        found.append(np.stack([earlier, later - 1, missing, later])[:, is_short])
    if found:
        _widen(draft, Gaps(*np.concatenate(found, axis=1)))


def let_scoreboards_rise(draft: Draft) -> None:
    steps = draft.steps
    signals = (1 << steps["write_scoreboard"] | 1 << steps["read_scoreboard"]) & (1 << SCOREBOARDS) - 1
    awaited = steps["waits"] | 1 << draft.program.forms["counter"][steps["form"]]
    is_soon = signals & np.roll(awaited, -1) != 0
    # Loads that shared a read scoreboard have gone wrong on silicon when issued one cycle apart.
    is_memory = draft.of_units("load", "store")
    is_soon |= is_memory & np.roll(is_memory & (steps["read_scoreboard"] < SCOREBOARDS), -1)
    at = np.flatnonzero(is_soon & (steps["stall"] == 1) & steps["falls_through"])
    steps["stall"][at[draft.concerns(at, at + 1)]] = ARMING_CYCLES


def finish_before_leaving(draft: Draft, cycles: NDArray[np.uint8]) -> None:
    """Code that cannot be seen may read any result as soon as it is called or returned to."""
    steps, uses = draft.steps, draft.program.uses
    leaves = (steps["flow"] == layout.CALL_OUT) | (
        (steps["flow"] == layout.RETURN) & (steps["first_edge"] == steps["end_edge"])
    )
    if not leaves.any():
        return
    latencies = (
        cycles[READ_AFTER_WRITE].max(axis=2)[uses["low"] >> layout.FILE_SHIFT, uses["pipe"]] * uses["writes"]
    )
    longest = np.zeros(len(steps), np.int64)
    np.maximum.at(longest, draft.owners, latencies)
    found = []
    for earlier, later, given in near_pairs(steps, int(longest.max()) + 1):
        missing = longest[earlier] - given - steps["stall"][later]
        is_short = leaves[later] & (missing > 0) & draft.concerns(earlier, later)
        found.append(np.stack([earlier, later, missing, later + 1])[:, is_short])
    if found:
        _widen(draft, Gaps(*np.concatenate(found, axis=1)))


def keep_latencies(draft: Draft, cycles: NDArray[np.uint8]) -> None:
    """Gaps in straight code come first, since they often make those across a branch wide enough too."""
    steps, no_waits = draft.steps, np.zeros(len(draft.program.uses), bool)
    run_ends, jumps = np.flatnonzero(draft.ends_run), np.cumsum(~steps["falls_through"])
    while len(hits := draft.hits(cycles, no_waits)):
        earlier, later, clock = (
            hits["earlier"].astype(np.int64),
            hits["later"].astype(np.int64),
            _clock(steps),
        )
        cells = hits["kind"], hits["register"] >> layout.FILE_SHIFT, hits["earlier_pipe"], hits["later_pipe"]
        missing = cycles[cells].astype(np.int64) - hits["given"]
        is_straight = (clock[later] - clock[earlier] == hits["given"]) & steps["falls_through"][earlier]
        is_straight &= jumps[later - 1] == jumps[earlier]
        last = np.where(is_straight, later - 1, run_ends[run_ends.searchsorted(earlier)])
        chosen = is_straight if is_straight.any() else ~is_straight
        _widen(draft, Gaps(earlier[chosen], last[chosen], missing[chosen], later[chosen]))


def _clock(steps: Records) -> Indices:
    """The cycle at which each step issues, were the program one straight run."""
    return np.concatenate([[0], np.cumsum(steps["stall"], dtype=np.int64)])


def _widen(draft: Draft, gaps: Gaps) -> None:
    clock, stalls = _clock(draft.steps), draft.steps["stall"].tolist()
    needed = clock[gaps.last + 1] - clock[gaps.first] + gaps.missing
    order = np.lexsort((-gaps.first, gaps.last))
    for first, last, total, later in np.stack([gaps.first, gaps.last, needed, gaps.later])[
        :, order
    ].T.tolist():
        span = stalls[first : last + 1]
        if (missing := total - sum(span)) <= 0 or DRAIN in span:
            continue
        for index in (*range(last, first - 1, -1), *_leading_to(draft, later, last)):
            added = min(missing, LONGEST_STALL - stalls[index]) if stalls[index] != DRAIN else 0
            stalls[index] += added
            if not (missing := missing - added):
                break
        else:
            stalls[first] = DRAIN  # There is no room for the cycles.
    draft.steps["stall"] = stalls


def _leading_to(draft: Draft, later: int, last: int) -> Iterator[int]:
    """Past a branch, the steps that every path to `later` goes through just before it."""
    while (
        later != last + 1 and not draft.steps["is_target"][later] and draft.steps["falls_through"][later - 1]
    ):
        later -= 1
        yield later
