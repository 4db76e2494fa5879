"""Runs the threads of one block, each as far as it can go alone. Race detection covers the other orders."""

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.program import Program
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused, Stuck
from basalt_cert.proofs.ptx.terms import RACY, both, either, negate
from basalt_cert.proofs.ptx.thread import PAUSE, Meeting, Thread

MAX_JUMPS = 2_000_000


def run_block(program: Program, threads: list[Thread], deadline: Deadline) -> None:
    ready, waiting = threads, dict[object, list[Thread]]()
    while ready:
        for thread in ready:
            deadline.check()
            _run(program, thread, deadline)
            if thread.meeting:
                waiting.setdefault(thread.meeting.key, []).append(thread)
        ready = []
        for key in [key for key, group in waiting.items() if _is_complete(group)] or _last_resort(waiting):
            group = sorted(waiting.pop(key), key=lambda thread: thread.now.rank)
            _meet(program, group)
            ready += group
    if waiting:
        raise _deadlock(list(waiting.values()))
    for copy, fault in threads[0].block.bulk_copies:
        if not copy.was_awaited:
            threads[0].memory.faults.add(fault)


def _run(program: Program, thread: Thread, deadline: Deadline) -> None:
    """Until the thread ends or waits."""
    steps, registers, pc = program.steps, thread.registers, thread.pc
    thread.meeting = None
    try:
        while (target := steps[pc](thread, registers)) != PAUSE:
            if target is None:
                pc += 1
                continue
            thread.jumps += 1
            if thread.jumps % 4096 == 0:
                deadline.check()
                if thread.jumps > MAX_JUMPS:
                    message = (
                        f"After {MAX_JUMPS:,} jumps {thread.now} was still in a loop that may never end."
                    )
                    raise LimitReached("loop_limit", message)
            pc = target
    except (Refused, LimitReached) as stop:
        op = program.ops[min(pc, len(program.ops) - 1)]
        if deadline.left > 0:  # So it is the values here that stopped it.
            thread.memory.faults.note_use(thread.guard, *(registers[slot] for slot in op.reads))
            # No witness would go round a loop for that long, so ask for one that enters it.
            if fork := next((fork for fork in thread.forks if fork.condition.flags & RACY), None):
                thread.memory.faults.note_use(fork.outer_guard, fork.condition)
        if isinstance(stop, Refused):
            raise _located(stop, program, pc) from None
        stop.where = op.where
        raise
    thread.pc = pc + 1
    if not thread.meeting:
        registers.clear()


def _located(refusal: Refused, program: Program, pc: int) -> Refused:
    op = program.ops[pc]
    return Refused(f"{op.written.opcode} in the {program.layout.owner}: {refusal}", op.where)


def _meeting(thread: Thread) -> Meeting:
    assert thread.meeting
    return thread.meeting


def _absent(group: list[Thread]) -> Thread | None:
    """A thread that the group has to wait for."""
    key, threads = _meeting(group[0]).key, group[0].block.threads
    for thread in (threads[index] for index in _meeting(group[0]).members):
        if thread.meeting and thread.meeting.key != key:  # A GPU does not wait for threads that have ended.
            return thread
    return None


def _is_complete(group: list[Thread]) -> bool:
    meeting = _meeting(group[0])
    return meeting.is_ready(group) if meeting.is_ready else not _absent(group)


def _last_resort(waiting: dict[object, list[Thread]]) -> list[object]:
    priorities = {
        key: p for key, group in waiting.items() if (p := _meeting(group[0]).last_resort) is not None
    }
    return [key for key, priority in priorities.items() if priority == min(priorities.values())]


def _deadlock(groups: list[list[Thread]]) -> Exception:
    group = min(groups, key=lambda group: len(_meeting(group[0]).members))
    return _divergence(group[0], _absent(group))


def _meet(program: Program, group: list[Thread]) -> None:
    first, leaders = group[0], dict[int, Thread]()
    for thread in group:
        leader = leaders.setdefault(thread.now.rank // WARP, thread)
        if _meeting(thread).aligned_at is not _meeting(leader).aligned_at:
            raise _divergence(leader, thread)
    is_barrier = _meeting(first).key[0] == "barrier"
    if is_barrier and len(group) < len(first.block.threads):
        _note_departures(program, leaders)
    for thread in group if is_barrier else ():
        thread.choices.clear()
    try:
        if any(thread.guard != first.guard for thread in group):
            if is_barrier:
                _note_data_dependence(program, group, leaders)
            raise Refused("which threads get here depends on the data")
        _meeting(first).act(group)
    except Refused as refusal:
        raise _located(refusal, program, first.pc - 1) from None


def _note_departures(program: Program, leaders: dict[int, Thread]) -> None:
    """Threads may end ahead of a barrier. But lanes may not go round it, to the work that follows it."""
    first = next(iter(leaders.values()))
    block, (_, name, count, _) = first.block, _meeting(first).key
    if count < len(block.threads) or block.barriers[name].arrived:
        return
    for thread in block.threads:
        if thread.meeting or thread.now.rank in block.departed:
            continue
        block.departed.add(thread.now.rank)
        if not thread.has_written:
            continue
        first.memory.assumptions.add("a barrier does not wait for threads that have ended")
        if (leader := leaders.get(thread.now.rank // WARP)) and any(
            program.goes_round(choice, leader.pc - 1) for choice in thread.choices - leader.choices
        ):
            raise _divergence(leader, thread)


def _note_data_dependence(program: Program, group: list[Thread], leaders: dict[int, Thread]) -> None:
    """Likewise where the data choose: only lanes that would go round the barrier are a bug."""
    pairs = ((leaders[thread.now.rank // WARP], thread) for thread in group)
    for first, other in pairs:
        joins = {fork.join for fork in (*first.forks, *other.forks)}
        if first.guard != other.guard and not all(map(program.is_the_end, joins)):
            break
    else:
        return
    differ = either(both(first.guard, negate(other.guard)), both(other.guard, negate(first.guard)))
    message = f"for some data only one of {first.now} and {other.now} comes to this barrier"
    details = first.coordinates | {"other_thread": other.now.position}
    first.memory.faults.add(Fault("divergent_barrier", message, _meeting(first).where, details, differ))


def _divergence(waiter: Thread, absent: Thread | None) -> Exception:
    where = _meeting(waiter).where
    details, kind = waiter.coordinates, "divergent_barrier"
    guard, message = waiter.guard, f"{waiter.now} waits here for more threads than can come"
    if _meeting(waiter).key[0] == "mbarrier":
        kind, message = "deadlock", f"{waiter.now} waits here for arrivals or bytes that never come"
    if absent:
        instead = (
            f"waits at another, at {absent.meeting.where}" if absent.meeting else "has gone past it and ended"
        )
        guard, message = (
            both(guard, absent.guard),
            f"{waiter.now} waits at a barrier, but {absent.now} {instead}",
        )
        details["other_thread"] = absent.now.position
    waiter.memory.faults.add(Fault(kind, message, where, details, guard))
    return Stuck() if guard == 1 else Refused("Which threads come to a barrier depends on the data", where)
