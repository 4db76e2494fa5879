"""Loads, stores, atomics and asynchronous copies."""

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, is_float, known
from basalt_cert.proofs.ptx.isa.floats import lanewise
from basalt_cert.proofs.ptx.isa.integers import arithmetic
from basalt_cert.proofs.ptx.memory import Port
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import ORDERED, Junk, Value, junk
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import pack, part, real, resize

_SPACES = "global shared shared::cta local const param param::entry param::func"
_HINTS = "v2 v4 v8 weak volatile nc ca cg cs lu cv wb wt"


def _port(op: Op) -> Port:
    if op.width < 8:
        raise op.malformed("predicates cannot be kept in memory")
    space = op.choice(_SPACES, "").partition("::")[0]
    return Port(space, op.width // 8, int(op.choice("v2 v4 v8", "v1")[1]), op.where)


@instruction("ld ldu")
def _load(op: Op) -> Step:
    op.allow(f"{_SPACES} {_HINTS}")
    port, (to, at, *_) = _port(op), op.operands(2, optional=1)
    targets = [op.target(item, op.type, or_wider=True) for item in op.vector(to, port.count)]
    address, widths, width, is_signed = op.address(at), op.layout.widths, op.width, op.type[0] == "s"

    def step(thread: Thread, registers: Registers) -> None:
        for slot, value in zip(targets, thread.memory.load(thread, port, address(registers)), strict=True):
            registers[slot] = (
                value if widths[slot] == width else resize(value, width, widths[slot], is_signed)
            )

    return step


@instruction("st")
def _store(op: Op) -> Step:
    op.allow(f"{_SPACES} {_HINTS}")
    port, (at, of, *_) = _port(op), op.operands(2, optional=1)
    sources = [op.source(item, op.type, or_wider=True) for item in op.vector(of, port.count)]
    address, width = op.address(at), op.width

    def step(thread: Thread, registers: Registers) -> None:
        values = [part(registers[slot], 0, width) for slot in sources]
        thread.memory.store(thread, port, address(registers), values)

    return step


@instruction("atom red")
def _atomic(op: Op) -> Step:
    if op.choice("cas exch inc dec", ""):
        raise Refused("its result depends on the order of the threads")
    op.allow(f"{_SPACES} v2 v4 v8 add min max and or xor noftz cta gpu sys relaxed acquire release acq_rel")
    name, vector, kind = op.choice("add min max and or xor"), _port(op), op.type.removesuffix("x2")
    *to, at, of = op.operands(2 + (op.name == "atom"), optional=1)[: 2 + (op.name == "atom")]
    if not is_float(op.type):
        combine = arithmetic(name, op.type, op.width)
    elif name in ("add", "min", "max"):
        combine = lanewise(op.type, lambda old, new: real(name, kind, old, new))
    else:
        raise op.malformed("floats have no such operation")
    port, address = Port(vector.space, vector.size, 1, op.where), op.address(at)
    sources = [op.source(item, op.type) for item in op.vector(of, vector.count)]
    targets = [op.target(item, op.type) for items in to for item in op.vector(items, vector.count)]
    returned = junk(
        Junk(f"the result of {op.written.opcode}", op.layout.owner, op.where), f"b{op.width}", ORDERED
    )
    # Sums commute whatever their sign, but a signed and an unsigned maximum do not.
    label = name if name == "add" and not is_float(kind) else f"{name}.{kind}"
    advance = arithmetic("add", "u64", 64)

    def step(thread: Thread, registers: Registers) -> None:
        for index, slot in enumerate(sources):
            here = advance(address(registers), index * port.size)
            thread.memory.update(thread, port, here, label, combine, registers[slot])
        for slot in targets:
            registers[slot] = returned

    return step


@instruction("cp")
def _copy(op: Op) -> Step:
    op.allow("async ca cg shared shared::cta global commit_group wait_group wait_all")
    op.choice("async")
    action = op.choice("commit_group wait_group wait_all", "")
    step = _settle_copies(op, action) if action else _start_copy(op)

    def unconditional(thread: Thread, registers: Registers) -> None:
        known(thread.guard, "being reached")
        step(thread, registers)

    return unconditional


def _start_copy(op: Op) -> Step:
    to, of, amount, *rest = op.operands(3, optional=2)
    size = known(op.layout.registers[op.source(amount, "u32")], "size")
    if size not in (4, 8, 16):
        raise op.malformed("the size must be 4, 8 or 16")
    rest = rest[:-1] if "L2::cache_hint" in op.modifiers else rest
    given = rest[0] if rest else amount
    is_literal = isinstance(given, str) and given[0].isdigit()
    limit = op.source(given, "u32" if is_literal else "pred", or_wider=True)
    target, source = op.address(to), op.address(of)
    shared = Port("shared", 4, size // 4, op.where)

    def fetch(thread: Thread, address: Value, length: int) -> list[Value]:
        unit = next(unit for unit in (4, 2, 1) if length % unit == 0)
        if length == size:
            return thread.memory.load(thread, Port("global", 4, size // 4, op.where), address)
        single, advance = Port("global", unit, 1, op.where), arithmetic("add", "u64", 64)
        pieces = [
            thread.memory.load(thread, single, advance(address, at))[0] for at in range(0, length, unit)
        ]
        pieces += [0] * ((size - length) // unit)
        return [pack(pieces[at : at + 4 // unit], 8 * unit) for at in range(0, len(pieces), 4 // unit)]

    def step(thread: Thread, registers: Registers) -> None:
        length = known(registers[limit], "size")
        if op.layout.widths[limit] == 1:  # A predicate that says to copy nothing.
            length = 0 if length else size
        address, words = target(registers), fetch(thread, source(registers), min(length, size))
        # Until the wait, the target may hold the old bytes or the new.
        what = "the target of a cp.async that was not yet waited for"
        owner = op.layout.owner, thread.now, address, thread.jumps
        in_flight: list[Value] = [junk(Junk(what, (owner, i), op.where), "b32") for i in range(size // 4)]
        thread.memory.store(thread, shared, address, in_flight)
        thread.copies[-1].append(lambda: thread.memory.store(thread, shared, address, words))

    return step


def _settle_copies(op: Op, action: str) -> Step:
    operands = op.operands(int(action == "wait_group"))
    pending = known(op.layout.registers[op.source(operands[0], "u32")], "count") if operands else 0

    def step(thread: Thread, _: Registers) -> None:
        if action != "wait_group":
            thread.copies.append([])
        while action != "commit_group" and len(thread.copies) > pending + 1:  # The last group is still open.
            for finish in thread.copies.pop(0):
                finish()

    return step


@instruction("membar fence")
def _fence(op: Op) -> Step:
    op.allow("cta gl gpu sys sc acq_rel")

    def step(thread: Thread, _: Registers) -> None:
        thread.memory.has_fence = True

    return step


@instruction("prefetch prefetchu nanosleep")
def _hint(_: Op) -> Step:
    return lambda thread, registers: None


@instruction("trap")
def _trap(op: Op) -> Step:
    def step(thread: Thread, _: Registers) -> None:
        details = {"thread": thread.now.position, "block": thread.now.block}
        thread.memory.faults.add(
            Fault("trap", f"{thread.now} aborts the kernel", op.where, details, thread.guard)
        )

    return step
