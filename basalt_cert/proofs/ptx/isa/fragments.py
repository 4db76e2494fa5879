"""`wmma`: matrices that a warp loads, multiplies and stores as a whole.

PTX does not say which lane holds which element. We lay them out as `mma` does, which for a 16x16 accumulator
is what sm_80 and later do. `Layout.scrambles_fragments` gives a second layout, to check accusations with.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.isa.collectives import offer_of, warp_step
from basalt_cert.proofs.ptx.isa.decoding import Op, advance, instruction, known
from basalt_cert.proofs.ptx.isa.matrices import (
    Matrix,
    multiplier,
    per_register,
    place,
    register_type,
    whole_warp,
    widener,
)
from basalt_cert.proofs.ptx.isa.transfers import SPACES
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Operand
from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import pack, split

ASSUMPTION = "nothing depends on the layout of wmma fragments, but for sm_80's of a 16x16 accumulator"
_SHAPES = "m16n16k16 m8n32k16 m32n8k16 m16n16k8 m8n8k4"
_TYPES = ("f16", "bf16", "tf32", "f32", "f64", "s8", "u8", "s32")
_POINTER_ALIGNMENT, _STRIDE_ALIGNMENT = 32, 16


@dataclass(frozen=True)
class Fragment:
    type: str
    slots: list[int]
    places: list[
        list[tuple[int, int]]
    ]  # by lane: the row and column of each element. Those of B are swapped.

    def values(self, registers: Registers) -> list[Value]:
        return [
            x
            for slot in self.slots
            for x in split(registers[slot], per_register(self.type), TYPE_BITS[self.type])
        ]

    def fill(self, registers: Registers, values: list[Value]) -> None:
        each = per_register(self.type)
        for index, slot in enumerate(self.slots):
            registers[slot] = pack(values[index * each : (index + 1) * each], TYPE_BITS[self.type])

    def gathered(self, threads: list[Thread], widen: Callable[[Value], Value]) -> Matrix:
        matrix = Matrix()
        for thread, places in zip(threads, self.places, strict=True):
            for where, value in zip(places, map(widen, self.values(thread.registers)), strict=True):
                if matrix.setdefault(where, value) != value:
                    raise Refused(
                        "two copies of an element of a fragment differ, and PTX leaves the result open"
                    )
        return matrix


def _extent(op: Op, matrix: str) -> tuple[int, int]:
    m, n, k = map(int, re.findall(r"\d+", op.choice(_SHAPES)))
    return {"a": (m, k), "b": (n, k)}.get(matrix, (m, n))


def _fragment(op: Op, matrix: str, type_: str, operand: Operand, is_target: bool) -> Fragment:
    if type_ not in _TYPES:
        raise Refused("this type is not modelled")
    (rows, columns), is_factor = _extent(op, matrix), matrix in "ab"
    distinct = rows * columns // WARP
    held = 16 if is_factor and type_ == "f16" else distinct  # Such a fragment repeats its elements.
    items = op.vector(operand, max(held // per_register(type_), 1))
    slots = [(op.target if is_target else op.source)(item, register_type(type_)) for item in items]
    run = per_register(type_) if is_factor else 2
    lanes = range(WARP)[:: -1 if op.layout.scrambles_fragments else 1]
    turn = distinct // 2 * op.layout.scrambles_fragments
    places = [[place(lane, (index + turn) % distinct, run, rows) for index in range(held)] for lane in lanes]
    return Fragment(type_, slots, places)


@instruction("wmma")
def _warp_matrix(op: Op) -> Step:
    return _multiply(op) if op.choice("load store mma") == "mma" else _transfer(op)


def _transfer(op: Op) -> Step:
    op.allow(f"load store a b c d sync aligned row col {_SHAPES} global shared shared::cta")
    is_load, matrix, operands = "load" in op.modifiers, op.choice("a b c d"), op.operands(2, optional=1)
    held, at = operands[:2] if is_load else operands[1::-1]
    fragment, size = _fragment(op, matrix, op.type, held, is_load), op.width // 8
    by_rows = (op.choice("row col") == "row") != (matrix == "b")
    least = _extent(op, matrix)[by_rows]
    address, stride = op.address(at), op.source((*operands, str(least))[2], "u32")
    port = Port(op.choice(SPACES, "").partition("::")[0], size, 1, op.where, op.position, Route.FRAGMENT)

    def act(threads: list[Thread]) -> None:
        whole_warp(threads)
        if len({offer_of(thread) for thread in threads}) > 1:
            raise Refused("the lanes give different addresses or strides, and PTX leaves the result open")
        (start, step), memory = offer_of(threads[0]), threads[0].memory
        if step < least:
            raise Refused(f"its stride of {step} is less than {least}, and PTX leaves the result open")
        memory.assumptions.add(ASSUMPTION)
        memory.check(threads[0], replace(port, count=_POINTER_ALIGNMENT // size), start)
        if step * size % _STRIDE_ALIGNMENT:
            message = f"{threads[0].now} gives wmma a stride that is no multiple of {_STRIDE_ALIGNMENT} bytes"
            memory.faults.add(
                Fault("misaligned", message, op.where, threads[0].coordinates, threads[0].guard)
            )
        for thread, places in zip(threads, fragment.places, strict=True):
            cells = [advance(start, size * (i * step + j if by_rows else j * step + i)) for i, j in places]
            if is_load:
                loaded = {cell: memory.load(thread, port, cell)[0] for cell in dict.fromkeys(cells)}
                fragment.fill(thread.registers, [loaded[cell] for cell in cells])
            else:
                for cell, value in zip(cells, fragment.values(thread.registers), strict=True):
                    memory.store(thread, port, cell, [value])

    return warp_step(
        op, None, lambda _, registers: (address(registers), known(registers[stride], "stride")), act
    )


def _multiply(op: Op) -> Step:
    op.allow(f"mma sync aligned row col rn {_SHAPES}")
    if len(op.types) not in (2, 4):
        raise Refused("this mix of types is not modelled")
    types = op.types if len(op.types) == 4 else [op.types[0], "f16", "f16", op.types[1]]
    d, a, b, c = (
        _fragment(op, matrix, type_, operand, matrix == "d")
        for matrix, type_, operand in zip("dabc", types, op.operands(4), strict=True)
    )
    depth = _extent(op, "a")[1]

    def act(threads: list[Thread]) -> None:
        whole_warp(threads)
        left, right, start = (each.gathered(threads, widener(each.type, d.type)) for each in (a, b, c))
        add_product = multiplier(op, d.type, left, right, depth)
        for thread, places in zip(threads, d.places, strict=True):
            d.fill(thread.registers, [add_product(i, j, start[i, j]) for i, j in places])

    return warp_step(op, None, lambda *_: None, act)
