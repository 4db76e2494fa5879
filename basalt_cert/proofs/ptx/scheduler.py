"""Runs the threads of one block, each as far as it can go alone. Race detection covers the other orders."""

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.program import Program
from basalt_cert.proofs.ptx.stops import Deadline, LimitReached, Refused
from basalt_cert.proofs.ptx.terms import both, either, negate
from basalt_cert.proofs.ptx.thread import PAUSE, WARP, Meeting, Thread

MAX_JUMPS = 2_000_000


class Stuck(Exception):
    """The block cannot go on, and the fault that says why has been noted."""


def run_block(program: Program, threads: list[Thread], deadline: Deadline) -> None:
    ready, waiting = threads, dict[object, list[Thread]]()
    while ready:
        for thread in ready:
            deadline.check()
            _run(program, thread, deadline)
            if thread.meeting:
                waiting.setdefault(thread.meeting.key, []).append(thread)
        ready = []
        for key, group in list(waiting.items()):
            if _is_complete(group, threads):
                ready += sorted(waiting.pop(key), key=lambda thread: thread.now.rank)
                _meet(program, ready[-len(group) :])
    if waiting:
        group = min(waiting.values(), key=lambda group: len(_meeting(group[0]).members))
        absent = next((threads[i] for i in _meeting(group[0]).members if _is_missed(threads[i], group)), None)
        raise _divergence(group[0], absent)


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
    except Refused as refusal:
        raise _located(refusal, program, pc) from None
    except LimitReached as limit:
        limit.where = program.ops[min(pc, len(program.ops) - 1)].where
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


def _is_missed(thread: Thread, group: list[Thread]) -> bool:
    """Whether the group has to wait for this thread."""
    key = _meeting(group[0]).key
    if thread.meeting:
        return thread.meeting.key != key
    # A GPU does not wait for threads that have ended. But one that did some work and then missed
    # `__syncthreads` has gone round it, which CUDA forbids; one that left at once is only spare.
    return key[0] == "barrier" and thread.has_written


def _is_complete(group: list[Thread], threads: list[Thread]) -> bool:
    meeting = _meeting(group[0])
    if meeting.count and meeting.count < len(threads):
        if len(group) > meeting.count:
            raise Refused(
                "More threads come to a barrier than it counts, so their order matters", meeting.where
            )
        return len(group) == meeting.count
    return not any(_is_missed(threads[index], group) for index in meeting.members)


def _meet(program: Program, group: list[Thread]) -> None:
    first, leaders = group[0], dict[int, Thread]()
    for thread in group:
        leader = leaders.setdefault(thread.now.rank // WARP, thread)
        if _meeting(thread).aligned_at is not _meeting(leader).aligned_at:
            raise _divergence(leader, thread)
    try:
        if other := next((thread for thread in group if thread.guard != first.guard), None):
            if _meeting(first).key[0] == "barrier":
                _note_data_dependence(first, other)
            raise Refused("which threads get here depends on the data")
        _meeting(first).act(group)
    except Refused as refusal:
        raise _located(refusal, program, first.pc - 1) from None


def _note_data_dependence(first: Thread, other: Thread) -> None:
    differ = either(both(first.guard, negate(other.guard)), both(other.guard, negate(first.guard)))
    message = f"for some data only one of {first.now} and {other.now} comes to this barrier"
    details = {"thread": first.now.position, "other_thread": other.now.position, "block": first.now.block}
    first.memory.faults.add(Fault("divergent_barrier", message, _meeting(first).where, details, differ))


def _divergence(waiter: Thread, absent: Thread | None) -> Exception:
    where = _meeting(waiter).where
    details = {"thread": waiter.now.position, "block": waiter.now.block}
    guard, message = waiter.guard, f"{waiter.now} waits here for more threads than can come"
    if absent:
        instead = (
            f"waits at another, at {absent.meeting.where}" if absent.meeting else "has gone past it and ended"
        )
        guard, message = (
            both(guard, absent.guard),
            f"{waiter.now} waits at a barrier, but {absent.now} {instead}",
        )
        details["other_thread"] = absent.now.position
    waiter.memory.faults.add(Fault("divergent_barrier", message, where, details, guard))
    return Stuck() if guard == 1 else Refused("Which threads come to a barrier depends on the data", where)
