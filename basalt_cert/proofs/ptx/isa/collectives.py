"""Shuffles and votes: instructions at which the lanes of a warp wait for each other."""

from collections.abc import Callable, Sequence
from functools import cache, reduce
from typing import Any

from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, known
from basalt_cert.proofs.ptx.isa.integers import arithmetic
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import Junk, Value, both, either, junk, negate
from basalt_cert.proofs.ptx.thread import PAUSE, Meeting, Registers, Step, Thread
from basalt_cert.proofs.ptx.values import integer, select

Act = Callable[[list[Thread]], None]


def offer_of(thread: Thread) -> Any:
    assert thread.meeting
    return thread.meeting.offer


@cache
def _members(warp: int, mask: int, threads: int) -> list[int]:
    return [index for index in range(warp * WARP, threads)[:WARP] if mask >> index % WARP & 1]


def warp_step(op: Op, mask: int | None, offer: Callable[[Thread, Registers], Any], act: Act) -> Step:
    """Wait for the lanes named in the slot `mask`; or, with no mask, for all lanes at this instruction."""

    def step(thread: Thread, registers: Registers) -> int:
        lanes = 0xFFFFFFFF if mask is None else known(registers[mask], "mask of lanes")
        warp, lane = divmod(thread.now.rank, WARP)
        if not lanes >> lane & 1:
            raise Refused(f"{thread.now} is not in its own mask of lanes, and PTX leaves the result open")
        key = (op.written.opcode, warp, lanes, op if mask is None else None)
        members = _members(warp, lanes, len(thread.seen))
        thread.meeting = Meeting(key, members, op.where, act, offer=offer(thread, registers))
        return PAUSE

    return step


def _trading(op: Op, act: Act) -> Act:
    """A shuffle orders no access by itself, but see `hazards.waits_for`."""

    def trade(threads: list[Thread]) -> None:
        clocks = dict[int, int]()
        for earlier in {id(thread.shuffled_with): thread.shuffled_with for thread in threads}.values():
            clocks |= {rank: max(clock, clocks.get(rank, 0)) for rank, clock in earlier.items()}
        for thread in threads:
            thread.tick()
            clocks[thread.now.rank], thread.shuffled_with = thread.now.clock, clocks
            thread.block.shuffles[thread.now.rank].append((thread.now.clock, op.position))
        act(threads)

    return trade


def tally(mode: str, votes: Sequence[Value]) -> Value:
    if mode == "popc":
        return reduce(integer("iadd", 32), [select(vote, 1, 0, 32) for vote in votes])
    if mode == "uni":
        return either(tally("all", votes), negate(tally("any", votes)))
    return reduce(both if mode in ("all", "and") else either, votes)


def _ballot(votes: dict[int, Value]) -> Value:
    return reduce(integer("or", 32), [select(vote, 1 << lane, 0, 32) for lane, vote in votes.items()])


def deliver(threads: list[Thread], result: Value) -> None:
    """For offers that start with the slot of the result."""
    for thread in threads:
        thread.registers[offer_of(thread)[0]] = result


@instruction("shfl")
def _shuffle(op: Op) -> Step:
    op.allow("sync up down bfly idx")
    op.choice("sync")
    mode, (to, *operands) = op.choice("up down bfly idx"), op.operands(5)
    value, choice, clamp, mask = (op.source(operand, "b32") for operand in operands)
    result, *in_range = (
        op.target(item, type_) for item, type_ in zip(op.vector(to), ("b32", "pred"), strict=False)
    )

    def source_of(lane: int, b: int, c: int) -> int | None:
        segment = c >> 8 & 31
        bound = lane & segment | c & 31 & ~segment
        source = {"up": lane - b, "down": lane + b, "bfly": lane ^ b}.get(mode, lane & segment | b & ~segment)
        return source if (source >= bound if mode == "up" else source <= bound) else None

    def offer(thread: Thread, registers: Registers) -> tuple[Value, Value, int, list[int]]:
        b, c = integer("and", 32)(registers[choice], 31), known(registers[clamp], "width")
        return registers[value], b, c, [result, *in_range]

    def act(threads: list[Thread]) -> None:
        given = {thread.now.rank % WARP: offer_of(thread)[0] for thread in threads}
        for thread in threads:
            own, b, c, slots = offer_of(thread)
            got: Value = 0
            is_valid: Value = 0
            for option in [b] if isinstance(b, int) else range(WARP):
                source = source_of(thread.now.rank % WARP, option, c)
                there = own if source is None else given.get(source)
                if there is None:
                    what, owner = f"a shuffle from the absent lane {source}", (op, thread.now, thread.jumps)
                    there = junk(Junk(what, owner, op.where), "b32")
                chosen = integer("ieq", 32)(b, option) if option else 1
                got = select(chosen, there, got, 32)
                is_valid = select(chosen, int(source is not None), is_valid, 1)
            for slot, outcome in zip(slots, (got, is_valid), strict=False):
                thread.registers[slot] = outcome

    return warp_step(op, mask, offer, _trading(op, act))


@instruction("vote")
def _vote_in_warp(op: Op) -> Step:
    op.allow("sync all any uni ballot")
    op.choice("sync")
    mode, (to, given, mask) = op.choice("all any uni ballot"), op.operands(3)
    target, vote = op.target(to, "b32" if mode == "ballot" else "pred"), op.predicate(given)

    def act(threads: list[Thread]) -> None:
        votes = {thread.now.rank % WARP: offer_of(thread)[1] for thread in threads}
        deliver(threads, _ballot(votes) if mode == "ballot" else tally(mode, list(votes.values())))

    return warp_step(
        op, op.source(mask, "b32"), lambda _, registers: (target, vote(registers)), _trading(op, act)
    )


@instruction("redux", on_floats=False)
def _reduce_in_warp(op: Op) -> Step:
    op.allow("sync add min max and or xor")
    combine, (to, given, mask) = arithmetic(op.choice("add min max and or xor"), op.type, 32), op.operands(3)
    target, source = op.target(to, "b32"), op.source(given, "b32")

    def act(threads: list[Thread]) -> None:
        deliver(threads, reduce(combine, [offer_of(thread)[1] for thread in threads]))

    return warp_step(
        op, op.source(mask, "b32"), lambda _, registers: (target, registers[source]), _trading(op, act)
    )


@instruction("match")
def _match(op: Op) -> Step:
    op.allow("sync any all")
    needs_all, (to, given, mask) = op.choice("any all") == "all", op.operands(3)
    targets = [op.target(item, type_) for item, type_ in zip(op.vector(to), ("b32", "pred"), strict=False)]
    source, equals = op.source(given, op.type), integer("ieq", op.width)

    def act(threads: list[Thread]) -> None:
        for thread in threads:
            same = {other.now.rank % WARP: equals(offer_of(thread), offer_of(other)) for other in threads}
            everyone = tally("all", list(same.values()))
            lanes = _ballot(dict.fromkeys(same, everyone) if needs_all else same)
            for slot, result in zip(targets, (lanes, everyone), strict=False):
                thread.registers[slot] = result

    return warp_step(op, op.source(mask, "b32"), lambda _, registers: registers[source], act)


@instruction("elect")
def _elect(op: Op) -> Step:
    op.allow("sync")
    to, mask = op.operands(2)
    lane, is_leader = (
        op.target(item, type_) for item, type_ in zip(op.vector(to, 2), ("b32", "pred"), strict=True)
    )

    def act(threads: list[Thread]) -> None:
        threads[0].memory.assumptions.add("elect.sync picks the lowest lane")
        for thread in threads:
            thread.registers[lane] = threads[0].now.rank % WARP
            thread.registers[is_leader] = int(thread is threads[0])

    return warp_step(op, op.source(mask, "b32"), lambda *_: None, act)


@instruction("activemask")
def _active_lanes(op: Op) -> Step:
    """Lanes gather here for as long as any can come, and the earliest such instruction goes ahead first."""
    op.allow()
    target = op.target(op.operands(1)[0], "b32")

    def act(threads: list[Thread]) -> None:
        threads[0].memory.assumptions.add(
            "lanes that can come to an activemask together do so; PTX does not promise it"
        )
        deliver(threads, _ballot({thread.now.rank % WARP: 1 for thread in threads}))

    def step(thread: Thread, _: Registers) -> int:
        warp = thread.now.rank // WARP
        members = _members(warp, 0xFFFFFFFF, len(thread.seen))
        thread.meeting = Meeting((op, warp), members, op.where, act, (target,), last_resort=op.position)
        return PAUSE

    return step
