"""Atomics. What one returns depends on the order of the threads, so we take it to be anything."""

from dataclasses import replace

from basalt_cert.proofs.ptx.isa.decoding import CACHE_HINTS, Op, advance, instruction, is_float
from basalt_cert.proofs.ptx.isa.floats import lanewise
from basalt_cert.proofs.ptx.isa.integers import operation
from basalt_cert.proofs.ptx.isa.transfers import SCOPES, SPACES, port_of
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import FLOATS
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import Binary, integer, real, scrambled

_COMMUTING, _ORDER_DEPENDENT = "add min max and or xor", "cas exch inc dec"


def commuting(name: str, kind: str) -> tuple[str, Binary]:
    """A label, which only operations that commute share, and the operation. `name` is as terms have it."""
    if kind in FLOATS:
        mode = None if name in ("min", "max") else "approx"  # The order decides how a sum is rounded.
        return f"{name}.{kind}", lambda old, new: real(name, kind, old, new, mode=mode)
    return f"{name.removeprefix('i')}.{kind}", integer(name, int(kind[1:]))


@instruction("atom red")
def _atomic(op: Op) -> Step:
    kinds = f"{_COMMUTING} {_ORDER_DEPENDENT}"
    op.allow(f"{SPACES} {SCOPES} {CACHE_HINTS} {kinds} v2 v4 v8 noftz relaxed acquire release acq_rel")
    name, vector, returns = op.choice(kinds), port_of(op), op.name == "atom"
    if op.width > 64:
        raise Refused("this type is not modelled")
    operands = op.operands(2 + returns + (name == "cas"), optional="L2::cache_hint" in op.modifiers)
    port, address = replace(vector, count=1), op.address(operands[returns])
    sources = [
        op.source(item, op.type) for item in op.vector(operands[returns + 1 + (name == "cas")], vector.count)
    ]
    targets = [op.target(item, op.type) for item in op.vector(operands[0], vector.count)] if returns else []
    if name == "cas":
        op.source(operands[2], op.type)
    label, combine = _combination(op, name)

    def step(thread: Thread, registers: Registers) -> None:
        start, before = address(registers), []
        for index, operand in enumerate([registers[slot] for slot in sources]):
            here = advance(start, index * port.size)
            before.append(thread.memory.update(thread, port, here, label, combine, operand))
        for slot, old in zip(targets, before, strict=False):
            registers[slot] = old

    return step


def _combination(op: Op, name: str) -> tuple[str, Binary]:
    if name in _ORDER_DEPENDENT.split():
        what = f"the result of {op.written.opcode}, and so on timing"
        return name, lambda old, new: scrambled(new if name == "exch" else old, what, op.where, op.width)
    if not is_float(op.type):
        return commuting(operation(name, op.type), f"b{op.width}")
    if name not in ("add", "min", "max"):
        raise op.malformed("floats have no such operation")
    label, combine = commuting(name, op.type.removesuffix("x2"))
    return label, lanewise(op.type, combine)
