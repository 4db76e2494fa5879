"""Says what is wrong with two accesses to one cell: a race, a stale read, or a missing proxy fence."""

from collections.abc import Callable, Iterable, Iterator, Set
from enum import IntEnum
from typing import NamedTuple

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.ordering import WARP, Observer, ProxyFence
from basalt_cert.proofs.ptx.races import READS, WRITES, Access, History, Route, atomic_action
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.terms import ARBITRARY, Term, both, has_flag, remembered, variables


class Reach(IntEnum):
    """How far a kernel's fences and flags could order accesses."""

    NONE = 0
    BLOCK = 1
    DEVICE = 2


class Signals(NamedTuple):
    """What a kernel has, other than barriers, that could make a race harmless."""

    reach: Reach
    checks_swaps: bool  # it uses the result of an `atom.cas`, so it can tell that a value was stale
    loads_into: Callable[[int], Set[int]]  # the loads whose values go into an instruction, all by position


def _fault(
    kind: str, region: Region, offset: int, access: Access, other: Access, why: str, doubt: str
) -> Fault:
    message = (
        f"{access.moment} {access.action} {region.describe(offset)}, and {other.moment} {other.action} "
        f"it at {other.port.where}{why}"
    )
    details = {
        "thread": access.moment.position,
        "block": access.moment.block,
        "other_thread": other.moment.position,
        "other_block": other.moment.block,
        "buffer": region.name,
        "byte": offset,
    }
    is_between_stores = kind == "race" and access.action == other.action == WRITES
    harmless_if = (access.value, other.value, 8 * region.unit) if is_between_stores else None
    return Fault(
        kind, message, access.port.where, details, both(access.guard, other.guard), harmless_if, doubt
    )


def worth_reporting(rivals: list[Access]) -> list[Access]:
    """Equality is transitive, so among plain stores one rival speaks for all."""
    plain = [rival for rival in rivals if rival.guard == 1 and rival.action is WRITES]
    return plain[:1] + [rival for rival in rivals if rival.guard != 1 or rival.action is not WRITES]


def race(
    thread: Observer, region: Region, offset: int, access: Access, rival: Access, signals: Signals
) -> Fault:
    why, routes = ", with no barrier between them", (access.port.route, rival.port.route)
    if rival.moment.completion:
        why = ", with no wait for that operation between them"
    elif Route.ATOMIC_IN_BLOCK in routes and rival.moment.block is not access.moment.block:
        why = ", but the scope of an atomic is one block"
    return _fault("race", region, offset, access, rival, why, _doubt(thread, access, rival, signals))


def waits_for(thread: Observer, store: Access, read: Access, signals: Signals) -> bool:
    """Whether the store needs what another lane read, and got it by a shuffle. It cannot come first then."""
    if not _was_shuffled(thread, read, signals) or not isinstance(store.value, Term):
        return False
    return isinstance(read.value, Term) and _variables(read.value) <= _variables(store.value)


def _was_shuffled(thread: Observer, read: Access, signals: Signals) -> bool:
    """Whether the reader passed its value to a shuffle that this thread has behind it."""
    known = thread.shuffled_with.get(read.moment.rank, 0) if read.moment.block is thread.now.block else 0
    return read.moment.clock < known and any(
        read.moment.clock < clock <= known and read.port.position in signals.loads_into(shuffle)
        for clock, shuffle in reversed(thread.block.shuffles[read.moment.rank])
    )


@remembered
def _variables(term: Term) -> frozenset[Term]:
    return frozenset(variables(term))


def _doubt(thread: Observer, access: Access, rival: Access, signals: Signals) -> str:
    """Why this may be no race after all."""
    is_same_block = access.moment.block is rival.moment.block
    if access.is_atomic_with(rival):
        return "Both are atomic, so this is no race, but their order is not modelled."
    if signals.checks_swaps and {access.action, rival.action} == {READS, atomic_action("cas")}:
        return "The read may only give the swap a value to try, and a retry of this form is not modelled."
    if signals.reach >= (Reach.BLOCK if is_same_block else Reach.DEVICE):
        return "Memory fences and flags might order them, and those are not modelled."
    if is_same_block and thread.may_know_more:
        return "A barrier that only some data reach might order them, and that is not modelled."
    if is_same_block and rival.moment.rank in thread.block.departed:
        return "The other thread ends without the barrier, and PTX does not say that this orders them."
    # A constant, or a sum that was skipped, does not show what it was made of.
    is_opaque = not isinstance(rival.value, Term) or has_flag(access.value, ARBITRARY)
    if is_opaque and _was_shuffled(thread, rival, signals):
        return "The store may need the value that was read, through a shuffle, and that could not be seen."
    is_same_warp = is_same_block and access.moment.rank // WARP == rival.moment.rank // WARP
    if is_same_warp and Route.FRAGMENT in (access.port.route, rival.port.route):
        return "PTX does not say that wmma orders the accesses of a warp; __syncwarp() does."
    return ""


def stale_reads(region: Region, offset: int, access: Access, history: History) -> Iterator[Fault]:
    """The non-coherent cache is for memory that nothing writes during the launch."""
    why = " in the same launch, but the read goes through the non-coherent cache"
    if access.action is not READS:
        cached = [read for read in history.reads if read.port.route is Route.NON_COHERENT]
        # A store cannot overtake the load of a value that it needs, as in an update in place.
        needs = variables(access.value) if cached and isinstance(access.value, Term) else []
        for read in cached:
            if not isinstance(read.value, Term) or not set(variables(read.value)).issubset(needs):
                doubt = "The read comes first, but the compiler is free to delay it."
                yield _fault("stale_read", region, offset, access, read, why, doubt)
    elif access.port.route is Route.NON_COHERENT:
        for write in history.writes + [atomic for atomics in history.atomics.values() for atomic in atomics]:
            yield _fault("stale_read", region, offset, access, write, why, "")


def unfenced(
    thread: Observer, region: Region, offset: int, access: Access, history: History
) -> Iterator[Fault]:
    """Bulk copies and `wgmma` see an ordinary store only if a proxy fence stands between the two."""
    stores = history.writes[-1:] + [atomics[-1] for atomics in history.atomics.values()]
    for store in stores:
        if store.port.route is Route.ASYNC_PROXY or not thread.follows(store.moment):
            continue
        fences = (fence for fence in reversed(thread.block.proxy_fences) if fence.space in ("", region.space))
        if not is_fenced(thread, store, fences):
            why = ", with no fence.proxy.async between them"
            yield _fault("missing_fence", region, offset, access, store, why, "")


def is_fenced(thread: Observer, store: Access, fences: Iterable[ProxyFence]) -> bool:
    """Whether one of the fences comes after the store, and before the thread's present."""
    done = [store.moment]
    if completion := store.moment.completion:
        done = [wait for each in (completion, *completion.through) for wait in each.waits.values()]
    return any(
        moment.clock <= now.clock if moment.rank == now.rank else moment.clock < seen[moment.rank]
        for _, now, seen in fences
        if thread.follows(now)
        for moment in done
    )
