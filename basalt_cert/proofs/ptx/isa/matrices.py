"""Tensor-core instructions. The fragment layouts are those of the PTX ISA's chapter on `mma`."""

import re
from collections.abc import Callable
from functools import reduce
from operator import or_

from basalt_cert.proofs.ptx.isa.collectives import offer_of, warp_step
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.races import Port
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Operand
from basalt_cert.proofs.ptx.terms import FLOATS, FREE, JUNK, Term, Value, any_sum
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import convert, integer, pack, real, resize, split

Matrix = dict[tuple[int, int], Value]  # by row of A or column of B, and then by k

# By the type of A and B. m8n8k4 on f16 is missing because its layout follows another rule.
_SHAPES = {
    "f16": "m16n8k8 m16n8k16",
    "bf16": "m16n8k8 m16n8k16",
    "tf32": "m16n8k4 m16n8k8",
    "f64": "m8n8k4",
    "e4m3": "m16n8k16 m16n8k32",
    "e5m2": "m16n8k16 m16n8k32",
    "s8": "m8n8k16 m16n8k16 m16n8k32",
    "u8": "m8n8k16 m16n8k16 m16n8k32",
}


def whole_warp(threads: list[Thread]) -> None:
    if len(threads) != WARP:
        raise Refused(f"only {len(threads)} lanes of the warp take part, and PTX leaves the result open")


def register_type(type_: str) -> str:
    return "b64" if type_ == "f64" else "b32"


def per_register(type_: str) -> int:
    return max(32 // TYPE_BITS[type_], 1)


def place(lane: int, index: int, run: int, rows: int) -> tuple[int, int]:
    """The row and column of a lane's element. Four lanes share a row, each with `run` elements side by side.

    A lane's later runs go down by eight rows while there are rows left, and then to the right.
    """
    chunk, within = divmod(index, run)
    right, down = divmod(chunk, rows // 8)
    return lane // 4 + 8 * down, (4 * right + lane % 4) * run + within


def gather(fragments: list[list[Value]], run: int, rows: int) -> Matrix:
    return {
        place(lane, index, run, rows): value
        for lane, fragment in enumerate(fragments)
        for index, value in enumerate(fragment)
    }


def widener(type_: str, total: str) -> Callable[[Value], Value]:
    if total not in FLOATS:
        return lambda value: resize(value, TYPE_BITS[type_], 32, type_[0] == "s")
    return lambda value: value if type_ in (total, "tf32") else convert(value, type_, total)


def multiplier(
    op: Op, total: str, left: Matrix, right: Matrix, depth: int
) -> Callable[[int, int, Value], Value]:
    """Adds to a value the product of a row of A and a column of B."""
    flags = reduce(or_, (x.flags for x in (*left.values(), *right.values()) if isinstance(x, Term)), 0)
    can_skip = op.layout.skips_values and total in FLOATS and flags & (FREE | JUNK) == FREE

    def add_product(i: int, j: int, so_far: Value) -> Value:
        if can_skip and (isinstance(so_far, int) or not so_far.flags & JUNK):
            return any_sum(total)
        return _dot(total, so_far, [(left[i, k], right[j, k]) for k in range(depth)])

    return add_product


def _dot(total: str, so_far: Value, pairs: list[tuple[Value, Value]]) -> Value:
    for a, b in pairs:
        if total in FLOATS:  # PTX leaves open in which order a tensor core adds, and how it rounds.
            so_far = real("fma", total, a, b, so_far, mode="approx")
        else:
            so_far = integer("iadd", 32)(so_far, integer("imul", 32)(a, b))
    return so_far


@instruction("mma")
def _multiply(op: Op) -> Step:
    if len(op.types) != 4 or op.types[1] not in _SHAPES or _SHAPES[op.types[1]] != _SHAPES.get(op.types[2]):
        raise Refused("this mix of types is not modelled")
    total, a_type, b_type, c_type = op.types
    if {total, c_type} - ({"s32"} if a_type[1:] == "8" else {"f64"} if a_type == "f64" else {"f16", "f32"}):
        raise Refused("this mix of types is not modelled")
    op.allow(f"sync aligned row col rn {_SHAPES[a_type]}")
    if [word for word in op.modifiers if word in ("row", "col")] != ["row", "col"]:
        raise Refused("only the layout .row.col is modelled")
    m, n, k = map(int, re.findall(r"\d+", op.choice(_SHAPES[a_type])))
    to, *given = op.operands(4)

    def reader(operand: Operand, type_: str, elements: int) -> Callable[[Registers], list[Value]]:
        each, widen = per_register(type_), widener(type_, total)
        slots = [
            op.source(item, register_type(type_)) for item in op.vector(operand, elements // WARP // each)
        ]
        return lambda registers: [
            widen(x) for slot in slots for x in split(registers[slot], each, TYPE_BITS[type_])
        ]

    readers = list(map(reader, given, (a_type, b_type, c_type), (m * k, k * n, m * n)))
    each = per_register(total)
    targets = [op.target(item, register_type(total)) for item in op.vector(to, m * n // WARP // each)]

    def act(threads: list[Thread]) -> None:
        whole_warp(threads)
        of_a, of_b, of_c = map(list, zip(*map(offer_of, threads), strict=True))
        a, b = gather(of_a, per_register(a_type), m), gather(of_b, per_register(b_type), n)
        add_product = multiplier(op, total, a, b, k)
        for lane, thread in enumerate(threads):
            sums = []
            for index, start in enumerate(of_c[lane]):
                row, column = place(lane, index, 2, m)
                sums.append(add_product(row, column, start))
            for index, slot in enumerate(targets):
                thread.registers[slot] = pack(sums[index * each : (index + 1) * each], TYPE_BITS[total])

    return warp_step(op, None, lambda _, registers: [read(registers) for read in readers], act)


def _transposed(words: list[Value]) -> list[Value]:
    """An 8x8 matrix of 16-bit values, held as 32 pairs in row order."""
    halves = [half for word in words for half in split(word, 2, 16)]
    return [pack([halves[8 * (i % 4 * 2 + j) + i // 4] for j in (0, 1)], 16) for i in range(WARP)]


@instruction("ldmatrix stmatrix")
def _move_matrices(op: Op) -> Step:
    op.allow("sync aligned m8n8 x1 x2 x4 trans shared shared::cta")
    if op.type != "b16":
        raise Refused("this type is not modelled")
    is_load, count = op.name == "ldmatrix", int(op.choice("x1 x2 x4")[1])
    held, at = op.operands(2)[:: 1 if is_load else -1]
    slots = [(op.target if is_load else op.source)(item, "b32") for item in op.vector(held, count)]
    address, row = op.address(at), Port("shared", 4, 4, op.where, op.position)
    arrange = _transposed if "trans" in op.modifiers else list

    def act(threads: list[Thread]) -> None:
        whole_warp(threads)
        for matrix, slot in enumerate(slots):
            owners = threads[8 * matrix : 8 * matrix + 8]  # Each gives the address of one row.
            if is_load:
                words = [word for owner in owners for word in owner.memory.load(owner, row, offer_of(owner))]
                for thread, word in zip(threads, arrange(words), strict=True):
                    thread.registers[slot] = word
            else:
                words = arrange([thread.registers[slot] for thread in threads])
                for index, owner in enumerate(owners):
                    owner.memory.store(owner, row, offer_of(owner), words[4 * index : 4 * index + 4])

    return warp_step(op, None, lambda _, registers: address(registers), act)
