"""Follows every register that an instruction uses along every path, until it is safe or misused.

A *timed* walk adds up stalls until the longest latency has passed. An *awaited* walk goes on until a wait
covers the instruction. Both carry a state of ten small numbers packed into one integer. In each of them
more is safer, so a path ends where it meets one that came by in a state no safer than its own:

- for each of the seven counters, how many of its signals cannot arrive before the instruction is done;
- the cycles since it issued;
- whether its guard, and the premise of that guard, still have the values that they had then.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from basalt_cert.sass import layout
from basalt_cert.sass.encoding import SCOREBOARDS
from basalt_cert.sass.jit import compiled, helper
from basalt_cert.sass.program import Indices, Program, Records, touched_bit
from basalt_cert.sass.tables import READ_AFTER_WRITE, WRITE_AFTER_READ, WRITE_AFTER_WRITE

_BITS, _FULL = 7, 63  # Each number has six bits, and a spare one that catches a borrow.
_CYCLES, _SAME_GUARD, _SAME_PREMISE = 7 * _BITS, 8 * _BITS, 8 * _BITS + 2
_SPARE = sum(64 << field * _BITS for field in range(8)) | 2 << _SAME_GUARD | 2 << _SAME_PREMISE
_CALL_BITS = 21  # The innermost three return addresses fit in an integer, as offsets in the kernel.
_CALL_MASK = (1 << _CALL_BITS) - 1
_ROOM = 1 << 17
_STEPS_PER_INSTRUCTION = 5_000  # Past this a kernel counts as unchecked.

_VISIT = np.dtype([("at", "i8"), ("state", "i8"), ("calls", "i8"), ("before", "i8")])
_TALLY = np.dtype([("hits", "i8"), ("visits", "i8"), ("fuel", "i8"), ("start", "i8"), ("limits", "i8")])


class _Walker(NamedTuple):
    steps: Records
    forms: Records
    uses: Records
    edges: Indices
    cycles: NDArray[np.uint8]
    horizons: NDArray[np.uint8]  # By writes or not, file and pipe: the longest that any later use must wait.
    latest: NDArray[np.int32]  # By step: its last visit, if that visit belongs to the present walk.
    visits: Records  # The paths of the present walk, done and to do.
    hits: Records
    tally: Records


def find_hits(program: Program, cycles: NDArray[np.uint8]) -> tuple[Records, NDArray[np.bool_]]:
    """Every misuse, once for each path that shows it, and the kernels with too many paths to follow."""
    longest = cycles.max(axis=3)
    horizons = np.stack([longest[WRITE_AFTER_READ], longest[:WRITE_AFTER_READ].max(axis=0)])
    gave_up, room = np.zeros(len(program.starts) - 1, bool), 1 << 12
    while True:
        walker = _Walker(
            program.steps,
            program.forms,
            program.uses,
            program.edges,
            cycles,
            horizons,
            latest=np.zeros(len(program.steps), np.int32),
            visits=np.empty(_ROOM, _VISIT),
            hits=np.zeros(room, layout.HIT),
            tally=np.zeros(1, _TALLY),
        )
        _walk_kernels(walker, program.starts, gave_up)
        if (count := int(walker.tally["hits"][0])) <= room:
            return walker.hits[:count], gave_up
        room = count


@compiled
def _walk_kernels(walker: _Walker, starts: Indices, gave_up: NDArray[np.bool_]) -> None:
    tally = walker.tally[0]
    for kernel in range(len(starts) - 1):
        start, end = starts[kernel], starts[kernel + 1]
        tally.start = start
        tally.fuel = _STEPS_PER_INSTRUCTION * (end - start + 64) if end - start < _CALL_MASK else -1
        tally.limits = _count_limits(walker, start, end)
        for origin in range(start, end):
            _walk_from(walker, origin)
        gave_up[kernel] = tally.fuel < 0


@helper
def _count_limits(walker: _Walker, start: int, end: int) -> int:
    """How far each counter is worth counting: one past the most that a DEPBAR of this kernel allows."""
    limits = 0
    for at in range(start, end):
        form = walker.forms[walker.steps[at].form]
        if form.counter != layout.NONE:
            shift = form.counter * _BITS
            limits += max(0, min(form.allowed, _FULL - 1) - (limits >> shift & _FULL)) << shift
    return limits


@helper
def _walk_from(walker: _Walker, origin: int) -> None:
    step = walker.steps[origin]
    if step.stall == 0:  # A drain: nothing issues until this instruction is done.
        return
    is_variable = walker.forms[step.form].scoreboarded or step.write_scoreboard < SCOREBOARDS
    for which in range(step.first_use, step.end_use):
        use = walker.uses[which]
        file = use.low >> layout.FILE_SHIFT
        is_timed = step.stall < walker.horizons[int(use.writes), file, use.pipe]
        is_awaited = is_variable and use.late
        for awaited in range(0 if is_timed else 1, 2 if is_awaited else 1):
            _walk(walker, origin, which, awaited == 1)


@helper
def _walk(walker: _Walker, origin: int, which: int, awaited: bool) -> None:
    tally, first, use = walker.tally[0], walker.steps[origin], walker.uses[which]
    horizon = walker.horizons[int(use.writes), use.low >> layout.FILE_SHIFT, use.pipe]
    is_predicate = use.low >> layout.FILE_SHIFT == layout.PREDICATE_FILE
    is_result = use.writes and not (is_predicate and walker.forms[first.form].early_predicate)
    watched = 0
    for register in range(use.low, use.high):
        watched |= touched_bit(register)
    at, calls = origin, 0
    state = int(first.guard >= 0) << _SAME_GUARD | int(first.premise >= 0) << _SAME_PREMISE
    tally.visits = taken = 0
    is_open = True
    while tally.fuel >= 0:
        # Leave the step `at`.
        tally.fuel -= 1
        step = walker.steps[at]
        if is_open and step.stall and not (awaited and _outlasts(walker, origin, at, is_result)):
            if state >> _SAME_GUARD & 1 and _rewrites(walker, at, first.guard >> 1):
                state -= 1 << _SAME_GUARD
            if state >> _SAME_PREMISE & 1 and _rewrites(walker, at, first.premise >> 1):
                state -= 1 << _SAME_PREMISE
            state = _signal(walker, origin, at, is_result, state)
            if not awaited:
                state += min(step.stall, _FULL - (state >> _CYCLES & _FULL)) << _CYCLES
            is_open = awaited or state >> _CYCLES & _FULL < horizon
            if is_open:
                is_open = _fan_out(walker, origin, at, state, calls)
        else:
            is_open = False
        # Arrive at the next one, or else take up a path that was put aside.
        if is_open:
            at += 1
        elif taken < tally.visits:
            visit = walker.visits[taken]
            at, state, calls = visit.at, visit.state, visit.calls
            taken += 1
        else:
            return
        is_open = not _is_covered(walker, at, state)
        if is_open and awaited and use.writes and _hands_over(walker, origin, at, state):
            _report(walker, origin, at, layout.UNAWAITED + READ_AFTER_WRITE, which, which, 0)
            is_open = False
        if is_open and walker.steps[at].touched & watched:
            is_open = _meet(walker, origin, which, at, state, awaited)


@helper
def _outlasts(walker: _Walker, origin: int, at: int, is_result: bool) -> bool:
    """Whether step `at` holds the warp until the origin is done with its register, as a barrier does."""
    step = walker.steps[at]
    form, first = walker.forms[step.form], walker.forms[walker.steps[origin].form]
    is_behind = form.unit & (first.results_precede if is_result else first.reads_precede)
    return bool(form.blocks and is_behind and step.guard == layout.ALWAYS)


@helper
def _hands_over(walker: _Walker, origin: int, at: int, state: int) -> bool:
    """Whether step `at` calls or returns to code that cannot be seen, which may read any register."""
    step = walker.steps[at]
    leaves = step.flow == layout.CALL_OUT or (step.flow == layout.RETURN and step.first_edge == step.end_edge)
    return bool(leaves and not _holds(walker, origin, step.guard ^ 1, state))


@helper
def _holds(walker: _Walker, origin: int, guard: int, state: int) -> bool:
    """Whether `guard` is sure to be true in the threads in which the origin ran."""
    first = walker.steps[origin]
    is_own = state >> _SAME_GUARD & 1 and guard == first.guard
    return bool(is_own or (state >> _SAME_PREMISE & 1 and guard == first.premise))


@helper
def _rewrites(walker: _Walker, at: int, register: int) -> bool:
    step = walker.steps[at]
    if not step.touched & touched_bit(register):
        return False
    for which in range(step.first_use, step.end_use):
        use = walker.uses[which]
        if use.writes and use.low <= register < use.high:
            return True
    return False


@helper
def _signal(walker: _Walker, origin: int, at: int, is_result: bool, state: int) -> int:
    """Count the signals of step `at` that can only come once the origin is done with its register."""
    step = walker.steps[at]
    form, first = walker.forms[step.form], walker.forms[walker.steps[origin].form]
    in_order = at == origin or form.unit & (first.results_precede if is_result else first.reads_precede)
    limits = walker.tally[0].limits
    if step.write_scoreboard < SCOREBOARDS:
        # DEPBAR counts on one unit's signals to one scoreboard arriving in order.
        is_same = form.unit & first.unit and step.write_scoreboard == walker.steps[origin].write_scoreboard
        if in_order or is_same:
            state = _counted(state, step.write_scoreboard, limits)
    if in_order and not is_result and step.read_scoreboard < SCOREBOARDS:
        state = _counted(state, step.read_scoreboard, limits)
    if in_order and form.closes_group:
        state = _counted(state, layout.GROUP_COUNTER, limits)
    return state


@helper
def _counted(state: int, counter: int, limits: int) -> int:
    shift = counter * _BITS
    return state + (1 << shift) if state >> shift & _FULL <= limits >> shift & _FULL else state


@helper
def _is_covered(walker: _Walker, at: int, state: int) -> bool:
    step = walker.steps[at]
    if step.waits:
        for counter in range(SCOREBOARDS):
            if step.waits >> counter & 1 and state >> counter * _BITS & _FULL:
                return True
    form = walker.forms[step.form]
    return bool(form.counter != layout.NONE and state >> form.counter * _BITS & _FULL > form.allowed)


@helper
def _fan_out(walker: _Walker, origin: int, at: int, state: int, calls: int) -> bool:
    """Put aside the paths that leave step `at`. True if the walk simply goes on to the next step."""
    step, start = walker.steps[at], walker.tally[0].start
    falls_through = step.falls_through
    if step.flow != layout.NEXT:
        # Only the threads in which the origin ran matter, and a branch on the same guard sorts them.
        if _holds(walker, origin, step.guard, state) and step.flow != layout.CALL_OUT:
            falls_through = falls_through and walker.forms[step.form].conditional
        if _holds(walker, origin, step.guard ^ 1, state):
            pass
        elif step.flow == layout.RETURN and calls:
            _put_aside(walker, start + (calls & _CALL_MASK), state, calls >> _CALL_BITS)
        else:
            inner = calls
            if step.flow == layout.CALL:
                inner = (calls & (1 << 2 * _CALL_BITS) - 1) << _CALL_BITS | at + 1 - start
            for edge in range(step.first_edge, step.end_edge):
                _put_aside(walker, walker.edges[edge], state, inner)
    if falls_through and walker.steps[at + 1].is_target:
        _put_aside(walker, at + 1, state, calls)
        return False
    return bool(falls_through)


@helper
def _put_aside(walker: _Walker, at: int, state: int, calls: int) -> None:
    tally = walker.tally[0]
    if at >= len(walker.steps):
        return
    latest = int(walker.latest[at])
    if latest >= tally.visits or walker.visits[latest].at != at:
        latest = -1
    before = latest
    while before >= 0:
        visit = walker.visits[before]
        if visit.calls == calls and ((state | _SPARE) - visit.state) & _SPARE == _SPARE:
            return
        before = visit.before
        tally.fuel -= 1
    if tally.visits == len(walker.visits):
        tally.fuel = -1
        return
    visit = walker.visits[tally.visits]
    visit.at, visit.state, visit.calls, visit.before = at, state, calls, latest
    walker.latest[at] = tally.visits
    tally.visits += 1


@helper
def _meet(walker: _Walker, origin: int, which: int, at: int, state: int, awaited: bool) -> bool:
    """Judge the uses of step `at` against the origin's. False if there is no more to learn on this path."""
    step, use = walker.steps[at], walker.uses[which]
    is_excluded = _holds(walker, origin, step.guard ^ 1, state)
    is_certain = step.guard == layout.ALWAYS or _holds(walker, origin, step.guard, state)
    given, is_open = state >> _CYCLES & _FULL, True
    for other in range(step.first_use, step.end_use):
        later = walker.uses[other]
        if later.high <= use.low or use.high <= later.low or not (use.writes or later.writes):
            continue
        if is_excluded and later.low != step.guard >> 1:
            continue
        relation = (
            (WRITE_AFTER_WRITE if later.writes else READ_AFTER_WRITE) if use.writes else WRITE_AFTER_READ
        )
        if not awaited:
            if given < walker.cycles[relation, use.low >> layout.FILE_SHIFT, use.pipe, later.pipe]:
                _report(walker, origin, at, relation, which, other, given)
        elif not _is_queued_behind(walker, origin, which, at, other):
            _report(walker, origin, at, layout.UNAWAITED + relation, which, other, given)
            is_open = False
        if later.writes and is_certain and later.low <= use.low and use.high <= later.high:
            is_open = False
    return is_open


@helper
def _is_queued_behind(walker: _Walker, origin: int, which: int, at: int, other: int) -> bool:
    """Whether the hardware itself keeps a later use behind the origin's."""
    first, step = walker.steps[origin], walker.steps[at]
    use, later = walker.uses[which], walker.uses[other]
    queue, form = walker.forms[first.form], walker.forms[step.form]
    if not use.writes:
        return bool(form.unit & queue.reads_precede)
    if not later.writes:
        return bool(form.chains and form.unit == queue.unit and later.low == use.low)
    return bool(form.unit & queue.unit & queue.results_precede)


@helper
def _report(
    walker: _Walker, earlier: int, later: int, kind: int, first: int, second: int, given: int
) -> None:
    tally = walker.tally[0]
    if tally.hits < len(walker.hits):
        hit = walker.hits[tally.hits]
        hit.earlier, hit.later, hit.kind, hit.given = earlier, later, kind, given
        hit.register = max(walker.uses[first].low, walker.uses[second].low)
        hit.earlier_pipe, hit.later_pipe = walker.uses[first].pipe, walker.uses[second].pipe
    tally.hits += 1
    tally.fuel -= 100
