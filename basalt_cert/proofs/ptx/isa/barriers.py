"""A block's sixteen named barriers, and `__syncwarp`."""

from basalt_cert.proofs.ptx.isa.collectives import deliver, offer_of, tally, warp_step
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, known, unconditional
from basalt_cert.proofs.ptx.ordering import WARP, Completion
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.thread import PAUSE, Meeting, NamedBarrier, Registers, Step, Thread, synchronise

_BARRIERS = 16
_AMBIGUOUS = "Which threads meet at this barrier depends on their order"


def _name_and_count(thread: Thread, slots: list[int]) -> tuple[int, int]:
    """The count is zero if the barrier is for the whole block."""
    name, count = (*(known(thread.registers[slot], "name or count") for slot in slots), 0)[:2]
    if name >= _BARRIERS or count % WARP:
        raise Refused(f"PTX has no barrier {name} with a count of {count}")
    return name, count


def _check_turn(barrier: NamedBarrier, threads: list[Thread], where: str) -> None:
    """A barrier that is not for everyone can be used again only by those who know its last use to be over."""
    if barrier.last_use and not all(barrier.last_use.is_known(thread.now, thread.seen) for thread in threads):
        raise Refused(_AMBIGUOUS, where)


def _whole_warps(group: list[Thread]) -> int:
    """A barrier counts a warp as 32 threads once all its lanes that have not ended are there."""
    threads, here = group[0].block.threads, set(group)
    warps = [threads[warp * WARP : (warp + 1) * WARP] for warp in {t.now.rank // WARP for t in group}]
    is_whole = all(lane in here or not lane.meeting for warp in warps for lane in warp)
    return WARP * len(warps) if is_whole else 0


@instruction("bar barrier")
def _barrier(op: Op) -> Step:
    op.allow("cta sync arrive aligned warp red popc and or")
    if "warp" in op.modifiers:
        return warp_step(op, op.source(op.operands(1)[0], "b32"), lambda *_: None, synchronise)
    if op.choice("sync red arrive") == "arrive":
        return _arrive(op)
    mode = op.choice("popc and or") if "red" in op.modifiers else ""
    operands = op.operands(3 if mode else 1, optional=1)
    slots = [op.source(operand, "u32") for operand in (operands[1:-1] if mode else operands)]
    target = op.target(operands[0], "u32" if mode == "popc" else "pred") if mode else None
    vote = op.predicate(operands[-1] if mode else "1")
    aligned_at = op if op.name == "bar" or "aligned" in op.modifiers else None

    def has_count(group: list[Thread]) -> bool:
        name, count = _name_and_count(group[0], slots)
        barrier, waiting = group[0].block.barriers[name], _whole_warps(group)
        if waiting + barrier.arrived > count or (barrier.arrived and barrier.count != count):
            raise Refused(_AMBIGUOUS, op.where)
        threads = group[0].block.threads
        if waiting + barrier.arrived < count and sum(bool(thread.meeting) for thread in threads) == len(
            group
        ):
            if count - len(threads) not in range(WARP):
                raise Refused("The threads that this barrier counts on have ended", op.where)
            return True
        return bool(waiting) and waiting + barrier.arrived == count

    def act(threads: list[Thread]) -> None:
        (name, count), block = _name_and_count(threads[0], slots), threads[0].block
        barrier = block.barriers.pop(name, NamedBarrier())
        if count or barrier.arrived:
            _check_turn(barrier, threads, op.where)
        synchronise(threads, barrier.release)
        if count and len(threads) < len(block.threads):
            block.barriers[name].last_use = Completion({thread.now.rank: thread.now for thread in threads})
        if mode:
            deliver(threads, tally(mode, [offer_of(thread)[1] for thread in threads]))

    def step(thread: Thread, registers: Registers) -> int:
        name, count = _name_and_count(thread, slots)
        everyone = range(len(thread.seen))
        key = "barrier", name, count or len(everyone) + -len(everyone) % WARP, mode
        offer, is_ready = (target, vote(registers)), has_count if count else None
        thread.meeting = Meeting(key, everyone, op.where, act, offer, aligned_at, is_ready)
        return PAUSE

    return step


def _arrive(op: Op) -> Step:
    slots = [op.source(operand, "u32") for operand in op.operands(2)]

    def act(threads: list[Thread]) -> None:
        name, count = _name_and_count(threads[0], slots)
        barrier = threads[0].block.barriers[name]
        _check_turn(barrier, threads, op.where)
        if barrier.arrived + WARP >= count or (barrier.arrived and barrier.count != count):
            raise Refused("a barrier that completes with nobody waiting is not modelled")
        barrier.arrived, barrier.count = barrier.arrived + WARP, count
        for thread in threads:
            thread.release(barrier.release)

    return unconditional(warp_step(op, None, lambda *_: None, act))
