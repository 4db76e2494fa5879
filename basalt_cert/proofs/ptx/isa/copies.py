"""Asynchronous copies: `cp.async`, and the bulk and tensor copies of sm_90.

A copy moves its values at once. Its accesses stay unordered with all others until a thread has waited for it,
so touching its source or its target too early shows as a race.
"""

from collections.abc import Callable, Iterator

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.decoding import CACHE_HINTS, Op, advance, instruction, known, unconditional
from basalt_cert.proofs.ptx.isa.mbarriers import mbarrier_at
from basalt_cert.proofs.ptx.isa.tensor_maps import Piece, read_map
from basalt_cert.proofs.ptx.numbers import signed
from basalt_cert.proofs.ptx.ordering import Completion
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused, Stuck
from basalt_cert.proofs.ptx.syntax import Address, Operand
from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import pack

_CHUNK = 16  # Bulk copies move multiples of this many bytes.
_TILE_ALIGNMENT = 128
_ON_MBARRIER = "mbarrier::complete_tx::bytes"
_SHARED = "shared shared::cta shared::cluster"


def start(thread: Thread, family: str) -> Completion:
    """A new operation in the thread's open group."""
    completion = Completion()
    thread.groups.setdefault(family, [[]])[-1].append(completion)
    return completion


def group_step(op: Op, family: str) -> Step:
    """`commit_group`, `wait_group` or `wait_all`."""
    action = op.choice("commit_group wait_group wait_all")
    pending = op.immediate(op.operands(1)[0]) if action == "wait_group" else 0

    def step(thread: Thread, _: Registers) -> None:
        groups = thread.groups.setdefault(family, [[]])
        if action != "wait_group":
            groups.append([])
        if action == "commit_group":
            return
        thread.tick()  # A proxy fence before the wait does not cover the copies.
        over = max(len(groups) - 1 - pending, 0)
        for operation in (operation for group in groups[:over] for operation in group):
            # With `.read` the sources are free again, but the targets may not be written yet.
            for done in operation.parts if "read" in op.modifiers else (operation,):
                done.waits.setdefault(thread.now.rank, thread.now)
        if "read" not in op.modifiers:
            del groups[:over]

    return step


@instruction("cp")
def _copy(op: Op) -> Step:
    op.choice("async")
    is_bulk = "bulk" in op.modifiers
    if op.choice("commit_group wait_group wait_all", ""):
        op.allow("async commit_group wait_group" + (" bulk read" if is_bulk else " wait_all"))
        return unconditional(group_step(op, "bulk" if is_bulk else "cp.async"))
    if "prefetch" in op.modifiers:
        op.allow("async bulk prefetch tensor 1d 2d 3d 4d 5d L2 global tile L2::cache_hint")
        return lambda thread, registers: None
    builder = _bulk_copy if is_bulk else _arrive_when_done if "mbarrier" in op.modifiers else _small_copy
    return unconditional(builder(op))


def _small_copy(op: Op) -> Step:
    op.allow(f"async ca cg shared shared::cta global {CACHE_HINTS}")
    to, of, amount, *rest = op.operands(3, optional=2)
    if (size := op.immediate(amount)) not in (4, 8, 16):
        raise op.malformed("the size must be 4, 8 or 16")
    rest = rest[:-1] if "L2::cache_hint" in op.modifiers else rest
    given = rest[0] if rest else amount
    is_literal = isinstance(given, str) and given[0].isdigit()
    limit = op.source(given, "u32" if is_literal else "pred", or_wider=True)
    target, source = op.address(to), op.address(of)
    whole, shared = (
        Port("global", 4, size // 4, op.where, op.position),
        Port("shared", 4, size // 4, op.where, op.position),
    )

    def fetch(thread: Thread, address: Value, length: int) -> list[Value]:
        if length == size:
            return thread.memory.load(thread, whole, address)
        unit = next(unit for unit in (4, 2, 1) if length % unit == 0)
        single = Port("global", unit, 1, op.where, op.position)
        pieces = [
            thread.memory.load(thread, single, advance(address, at))[0] for at in range(0, length, unit)
        ]
        pieces += [0] * ((size - length) // unit)
        return [pack(pieces[at : at + 4 // unit], 8 * unit) for at in range(0, len(pieces), 4 // unit)]

    def step(thread: Thread, registers: Registers) -> None:
        length = known(registers[limit], "size")
        if op.layout.widths[limit] == 1:  # A predicate that says to copy nothing.
            length = 0 if length else size
        if length > size:
            raise Refused("its source is longer than its target, and PTX leaves the result open")
        with thread.starting(start(thread, "cp.async")):
            thread.memory.store(thread, shared, target(registers), fetch(thread, source(registers), length))

    return step


def _arrive_when_done(op: Op) -> Step:
    op.allow("async mbarrier arrive noinc shared shared::cta")
    address = op.address(op.operands(1)[0])

    def step(thread: Thread, registers: Registers) -> None:
        barrier = mbarrier_at(thread, address(registers), op)
        phase = barrier.current(thread)
        for group in thread.groups.get("cp.async", ()):
            group[:] = [copy for copy in group if not copy.is_known(thread.now, thread.seen)]
            for copy in group:
                copy.through.append(phase.completion)
        phase.has_copies = True
        if "noinc" in op.modifiers:
            phase.pending -= 1
            phase.release.views.append([0] * len(thread.seen))  # It passes on the copies alone.
            barrier.advance()
        else:
            phase.extensions.append(thread.now)

    return step


def _bulk_copy(op: Op) -> Step:
    op.allow(
        f"async bulk tensor 1d 2d 3d 4d 5d tile global {_SHARED} {_ON_MBARRIER} bulk_group L2::cache_hint"
    )
    spaces = [word.partition("::")[0] for word in op.modifiers if word in ("global", *_SHARED.split())]
    is_load, is_tensor = spaces == ["shared", "global"], "tensor" in op.modifiers
    if sorted(spaces) != ["global", "shared"] or is_load != (_ON_MBARRIER in op.modifiers):
        raise Refused("only copies between global and shared memory are modelled")
    count = 2 + (not is_tensor) + is_load
    operands = op.operands(count, optional="L2::cache_hint" in op.modifiers)
    near, far = operands[:2] if is_load else operands[1::-1]
    pieces = _tile(op, near, far) if is_tensor else _stretch(op, near, far, operands[2])
    signal = op.address(operands[count - 1]) if is_load else None

    def move(thread: Thread, piece: Piece, reading: Completion, writing: Completion) -> None:
        shared, outer = (
            Port(s, piece.size, piece.count, op.where, op.position, Route.ASYNC_PROXY)
            for s in ("shared", "global")
        )
        (source, of), (target, to) = ((outer, piece.outer), (shared, piece.shared))[:: 1 if is_load else -1]
        with thread.starting(reading):
            values = [0] * piece.count if of is None else thread.memory.load(thread, source, of)
        if to is not None:
            with thread.starting(writing):
                thread.memory.store(thread, target, to, list(values))

    def step(thread: Thread, registers: Registers) -> None:
        barrier = mbarrier_at(thread, signal(registers), op) if signal else None
        if barrier:
            phase = barrier.current(thread)
            reading = writing = phase.completion
        else:
            writing = start(thread, "bulk")
            reading = Completion(through=[writing])
            writing.parts.append(reading)
        message = (
            f"{thread.now} starts a bulk copy {'into' if is_load else 'out of'} shared memory, "
            "and the block ends and gives up that memory with no wait for the copy"
        )
        thread.block.bulk_copies.append(
            (reading, Fault("unfinished_copy", message, op.where, thread.coordinates))
        )
        moved = 0
        for piece in pieces(thread, registers):
            move(thread, piece, reading, writing)
            moved += piece.size * piece.count
        if barrier:
            phase.bytes, phase.has_copies = phase.bytes - moved, True
            barrier.advance()

    return step


def _require_aligned(op: Op, thread: Thread, what: str, number: int, alignment: int) -> None:
    if number % alignment:
        message = f"{thread.now} starts a bulk copy whose {what} is no multiple of {alignment} bytes"
        thread.memory.faults.add(Fault("misaligned", message, op.where, thread.coordinates))
        raise Stuck


def _stretch(
    op: Op, near: Operand, far: Operand, amount: Operand
) -> Callable[[Thread, Registers], Iterator[Piece]]:
    shared, outer, size = op.address(near), op.address(far), op.source(amount, "u32")

    def pieces(thread: Thread, registers: Registers) -> Iterator[Piece]:
        first, length = known(shared(registers), "address"), known(registers[size], "size")
        _require_aligned(op, thread, "size", length, _CHUNK)
        for offset in range(0, length, _CHUNK):
            yield Piece(first + offset, advance(outer(registers), offset), 4, _CHUNK // 4)

    return pieces


def _tile(op: Op, near: Operand, far: Operand) -> Callable[[Thread, Registers], Iterator[Piece]]:
    rank, (pointer, corner) = int(op.choice("1d 2d 3d 4d 5d")[0]), op.vector(far, 2)
    shared, tensor = op.address(near), op.address(Address(pointer) if isinstance(pointer, str) else pointer)
    slots = [op.source(item, "s32") for item in op.vector(corner, rank)]

    def pieces(thread: Thread, registers: Registers) -> Iterator[Piece]:
        first = known(shared(registers), "address")
        _require_aligned(op, thread, "shared address", first, _TILE_ALIGNMENT)
        if (region := thread.memory.region(thread, first)) and region.alignment < _TILE_ALIGNMENT:
            thread.memory.doubt_alignment(thread, region, _TILE_ALIGNMENT, op.where)
        tensor_map = read_map(thread, known(tensor(registers), "tensor map"), op)
        start_at = [signed(known(registers[slot], "coordinate"), 32) for slot in slots]
        _require_aligned(op, thread, "first coordinate", start_at[0] * tensor_map.item, _CHUNK)
        return tensor_map.pieces(start_at, first)

    return pieces
