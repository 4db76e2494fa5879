"""The instructions on barriers in shared memory, whose state `phases.py` keeps."""

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, known, unconditional
from basalt_cert.proofs.ptx.ordering import joined
from basalt_cert.proofs.ptx.phases import AMBIGUOUS, MBarrier, Phase
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused, Stuck
from basalt_cert.proofs.ptx.terms import Value, arbitrary
from basalt_cert.proofs.ptx.thread import PAUSE, Meeting, Registers, Step, Thread

_SHARED = "shared shared::cta shared::cluster"
_MAX_COUNT = (1 << 20) - 1


def mbarrier_at(thread: Thread, address: Value, op: Op) -> MBarrier:
    """A use counts as a read, so that it races with `mbarrier.init` unless the two are ordered."""
    port = Port("shared", 8, 1, op.where, op.position, Route.CONTROL)
    (bits,) = thread.memory.load(thread, port, known(address, "address"))
    barrier = thread.block.mbarriers.get(known(address, "address"))
    if barrier is None or barrier.bits is not bits:
        message = f"{thread.now} uses an mbarrier that is not yet initialised, or no longer"
        thread.memory.faults.add(Fault("uninitialized_read", message, op.where, thread.coordinates))
        raise Stuck
    return barrier


@instruction("mbarrier")
def _mbarrier(op: Op) -> Step:
    builders = {"init": _set_up, "inval": _set_up, "test_wait": _wait, "try_wait": _wait}
    builders |= dict.fromkeys(("arrive", "arrive_drop", "expect_tx"), _arrive)
    return unconditional(builders[op.choice(" ".join(builders))](op))


def _set_up(op: Op) -> Step:
    op.allow(f"init inval {_SHARED}")
    at, *given = op.operands(1 + ("init" in op.modifiers))
    address, counts = op.address(at), [op.source(operand, "u32") for operand in given]

    def step(thread: Thread, registers: Registers) -> None:
        place, bits = known(address(registers), "address"), arbitrary("the bits of an mbarrier", op.where, 64)
        thread.memory.store(thread, Port("shared", 8, 1, op.where, op.position), place, [bits])
        thread.block.mbarriers.pop(place, None)
        for count in (known(registers[slot], "count") for slot in counts):
            if not 1 <= count <= _MAX_COUNT:
                raise Refused(f"an mbarrier cannot count to {count}")
            thread.block.mbarriers[place] = MBarrier(count, [Phase(count)], bits)

    return step


def _arrive(op: Op) -> Step:
    action, expects = op.choice("arrive arrive_drop expect_tx"), "expect_tx" in op.modifiers
    ordering = "relaxed" if action == "expect_tx" else "release"
    op.allow(f"{action} expect_tx noComplete {ordering} cta cluster {_SHARED}")
    operands = op.operands(2, optional=1)
    target = None if action == "expect_tx" else op.target(operands[0], "b64")
    at, given, *_ = (*operands[target is not None :], "1")
    address, amount = op.address(at), op.source(given, "u32")

    def step(thread: Thread, registers: Registers) -> None:
        barrier, number = mbarrier_at(thread, address(registers), op), known(registers[amount], "count")
        phase, arrivals = barrier.current(thread), 1 if expects else number
        phase.bytes += number * expects
        if target is None:
            phase.extensions.append(thread.now)
        else:
            registers[target] = len(barrier.phases) - 1  # Opaque to the kernel.
            phase.pending -= arrivals
            barrier.expected -= arrivals * (action == "arrive_drop")
            thread.release(phase.release)
        barrier.advance()
        if "noComplete" in op.modifiers and phase.view:
            raise Refused("it completes the phase, and PTX leaves the result open")

    return step


def _wait(op: Op) -> Step:
    """It blocks until the phase is complete. `retries.py` checks that the kernel does no more than retry."""
    op.allow(f"test_wait try_wait parity acquire cta cluster {_SHARED}")
    to, at, given, *_ = op.operands(3, optional=1)
    target, address = op.target(to, "pred"), op.address(at)
    token = op.source(given, "u32" if "parity" in op.modifiers else "b64")

    def step(thread: Thread, registers: Registers) -> int:
        barrier, parity = (
            mbarrier_at(thread, address(registers), op),
            known(registers[token], "phase") & 1,
        )
        current = len(barrier.phases) - 1
        number = current if current % 2 == parity else current - 1
        if not barrier.is_known_complete(number - 1, thread):  # It might pass on the phase two before.
            raise Refused(AMBIGUOUS)

        def act(threads: list[Thread]) -> None:
            if len(barrier.phases) > number + 2:
                raise Refused(AMBIGUOUS)
            taught = barrier.phases[number].view if number >= 0 else None
            before = {id(each.seen): each.seen for each in threads}  # Most of them share one view.
            after = {key: joined((seen, taught or seen)) for key, seen in before.items()}
            for each in threads:
                each.seen = after[id(each.seen)]
                each.tick()
                barrier.completion(number).waits.setdefault(each.now.rank, each.now)

        registers[target] = 1
        key = "mbarrier", id(barrier), number
        thread.meeting = Meeting(key, (), op.where, act, is_ready=lambda _: len(barrier.phases) > number + 1)
        return PAUSE

    return step
