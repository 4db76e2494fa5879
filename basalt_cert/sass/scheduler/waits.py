"""Gives a scoreboard to each instruction that something must wait for, and places the waits.

Results come first. Most sources are then known to have been read once the result has come, and only the rest
need a scoreboard of their own.
"""

import heapq
from collections import defaultdict
from itertools import pairwise

import numpy as np

from basalt_cert.sass import layout
from basalt_cert.sass.encoding import SCOREBOARDS
from basalt_cert.sass.scheduler import ordering
from basalt_cert.sass.scheduler.draft import Draft, Flags
from basalt_cert.sass.scheduler.ordering import Rule
from basalt_cert.sass.scheduler.scoreboards import FIELDS, Allocator
from basalt_cert.sass.tables import FILES, Table

Pairs = list[tuple[int, int]]  # A step that signals, and one that must wait for it.

_READ_UNIFORM_LATE = ("async", "texture")  # Other units take uniform registers as they issue.


def add_waits(draft: Draft, table: Table) -> None:
    uses, owners = draft.program.uses, draft.owners
    files = uses["low"] >> layout.FILE_SHIFT
    # Only a WARPGROUP.DEPBAR can wait for a warpgroup product, and control fields cannot add one.
    is_awaitable = ~draft.of_units("warpgroup")[owners]
    results = uses["writes"] & is_awaitable
    is_late = files == layout.GENERAL_FILE
    is_late |= (files == FILES.index("UR")) & draft.of_units(*_READ_UNIFORM_LATE)[owners]
    sources = ~uses["writes"] & is_late & is_awaitable
    readers = draft.has_use(sources)

    allocator = Allocator(draft, ordering.close_groups(draft))
    no_latencies = np.zeros_like(table.cycles)
    for is_read, late in ((False, results), (True, sources)):
        hits = draft.hits(no_latencies, late)
        pairs: Pairs = sorted(set(zip(hits["earlier"].tolist(), hits["later"].tolist(), strict=True)))
        pairs += _before_warpgroups(draft, pairs)
        rules = ordering.read_rules(draft, readers) if is_read else ordering.result_rules(draft)
        _assign(draft, allocator, is_read, pairs, rules)
        _place_waits(draft, is_read, pairs, rules)


def _before_warpgroups(draft: Draft, pairs: Pairs) -> Pairs:
    """A product reads the registers of four warps, so each warp waits before it says that it has arrived."""
    is_product, arrivals = draft.of_units("warpgroup"), np.flatnonzero(draft.named("WARPGROUP.ARRIVE"))
    return [
        (earlier, arrival)
        for earlier, later in pairs
        if is_product[later]
        for arrival in arrivals[: arrivals.searchsorted(later)][-1:].tolist()
        if draft.kernel_of[arrival] == draft.kernel_of[later]
    ]


def _assign(draft: Draft, allocator: Allocator, is_read: bool, pairs: Pairs, rules: list[Rule]) -> None:
    waiters = defaultdict(list)
    for earlier, later in pairs:
        waiters[earlier].append(later)
    for rule in rules:
        candidates = np.flatnonzero(rule.waiters)
        signallers = np.flatnonzero(rule.signallers & draft.is_open & draft.in_kernels_with(rule.waiters))
        following = np.append(candidates, -1)[candidates.searchsorted(signallers, "right")]
        for earlier, later in zip(signallers.tolist(), following.tolist(), strict=True):
            # With none further on, a loop may still lead back to one.
            waiters[earlier] += (
                [later] if later > 0 and draft.kernel_of[later] == draft.kernel_of[earlier] else []
            )
    for earlier in sorted(waiters):
        if draft.steps[FIELDS[is_read]][earlier] >= SCOREBOARDS:
            nearest = min(waiters[earlier], key=lambda later: (later <= earlier, later), default=None)
            allocator.assign(earlier, is_read, nearest)


def _place_waits(draft: Draft, is_read: bool, pairs: Pairs, rules: list[Rule]) -> None:
    """Only where a signal that is needed may still be pending: a needless wait would catch newer signals."""
    bounds = draft.program.starts.tolist()
    by_kernel = defaultdict(list)
    for pair in pairs:
        by_kernel[draft.kernel_of[pair[0]]].append(pair)
    for kernel, (start, end) in enumerate(pairwise(bounds)):
        scoreboards = draft.steps[FIELDS[is_read]][start:end]
        signals = np.flatnonzero(scoreboards < SCOREBOARDS)
        # Sets of signals are integers, with one bit for each.
        bits = {start + index: 1 << bit for bit, index in enumerate(signals.tolist())}
        needs: dict[int, int] = defaultdict(int)
        for earlier, later in by_kernel[kernel]:
            needs[later] |= bits[earlier]
        for rule in rules:
            members = rule.signallers[start + signals]
            any_member, open_member = _as_set(members), _as_set(members & draft.is_open[start + signals])
            for later in (start + np.flatnonzero(rule.waiters[start:end])).tolist():
                needs[later] |= any_member if draft.is_open[later] else open_member
        sharers = [_as_set(scoreboards[signals] == number) for number in range(SCOREBOARDS)]
        if any(needs.values()):
            _follow_pending(draft, range(start, end), bits, needs, sharers)


def _as_set(flags: Flags) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")


def _follow_pending(
    draft: Draft, kernel: range, bits: dict[int, int], needs: dict[int, int], sharers: list[int]
) -> None:
    """Carry the pending signals along every path, block by block, until no block's set grows."""
    steps, start = draft.steps[kernel.start : kernel.stop], kernel.start
    waits = steps["waits"].tolist()
    is_first = steps["is_target"] | np.roll(draft.ends_run[kernel.start : kernel.stop], 1)
    firsts = (start + np.flatnonzero(is_first)).tolist()
    ends = dict(zip(firsts, [*firsts[1:], kernel.stop], strict=True))
    entering, queue, queued = dict.fromkeys(firsts, 0), list(firsts), set(firsts)
    while queue:
        queued.remove(first := heapq.heappop(queue))
        pending = entering[first]
        for index in range(first, ends[first]):
            if missing := needs.get(index, 0) & pending:
                waits[index - start] |= sum(1 << n for n, shared in enumerate(sharers) if missing & shared)
            if mask := waits[index - start]:
                pending &= ~sum(shared for n, shared in enumerate(sharers) if mask >> n & 1)
            if index in bits:
                pending |= bits[index]
        last = steps[ends[first] - 1 - start]
        successors = draft.program.edges[last["first_edge"] : last["end_edge"]].tolist()
        for successor in successors + [ends[first]] * int(last["falls_through"]):
            if successor in entering and pending & ~entering[successor]:
                entering[successor] |= pending
                if successor not in queued:
                    queued.add(successor)
                    heapq.heappush(queue, successor)
    steps["waits"] = waits
