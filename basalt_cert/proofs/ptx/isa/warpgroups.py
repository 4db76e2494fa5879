"""`wgmma`: four warps multiply tiles straight out of shared memory, each taking 16 of the 64 rows.

The layouts are those of the PTX ISA's section "Shared Memory Matrix Layout".
"""

import re

from basalt_cert.proofs.ptx.isa.collectives import offer_of, warp_step
from basalt_cert.proofs.ptx.isa.copies import group_step, start
from basalt_cert.proofs.ptx.isa.decoding import Op, instruction, known, unconditional
from basalt_cert.proofs.ptx.isa.matrices import (
    Matrix,
    gather,
    multiplier,
    per_register,
    place,
    whole_warp,
    widener,
)
from basalt_cert.proofs.ptx.isa.tensor_maps import swizzled
from basalt_cert.proofs.ptx.layout import SHARED_WINDOW
from basalt_cert.proofs.ptx.ordering import WARP
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.syntax import TYPE_BITS
from basalt_cert.proofs.ptx.terms import FLOATS
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread
from basalt_cert.proofs.ptx.values import pack, real, split

_ASSUMPTION = "ptxas keeps other instructions away from the registers of a wgmma until it is done"
_SHAPE = re.compile(r"m64n(\d+)k(\d+)")
_TOTALS = {"f16": ("f16", "f32"), "bf16": ("f32",), "tf32": ("f32",), "s8": ("s32",), "u8": ("s32",)}
_TOTALS |= dict.fromkeys(("e4m3", "e5m2"), ("f16", "f32"))
_SWIZZLE_BYTES = (16, 128, 64, 32)  # by the descriptor's top two bits; 16 is no swizzle
_CHUNK, _DEPTH_BYTES, _ROWS, _WARPS = 16, 32, 16, 4


@instruction("wgmma")
def _warpgroup(op: Op) -> Step:
    action = op.choice("mma_async fence commit_group wait_group")
    if action == "mma_async":
        return unconditional(_multiply(op))
    op.allow(f"{action} sync aligned")
    each_lane = None if action == "fence" else group_step(op, "wgmma")

    def act(threads: list[Thread]) -> None:
        for thread in threads if each_lane else ():
            assert each_lane
            each_lane(thread, thread.registers)

    return unconditional(warp_step(op, None, lambda *_: None, act))


def _window_start(thread: Thread, low_bits: int) -> int:
    """The whole address behind a descriptor's low bits, less those bits."""
    shared = [region for region in thread.memory.regions.values() if region.space == "shared"]
    owners = [region for region in shared if 0 <= low_bits - region.base % SHARED_WINDOW < region.size]
    if not owners:
        raise Refused("its descriptor points to no shared variable")
    owner = max(owners, key=lambda region: (region.base % SHARED_WINDOW, region.size))
    return owner.base - owner.base % SHARED_WINDOW


def _read(thread: Thread, op: Op, descriptor: int, type_: str, rows: range, is_transposed: bool) -> Matrix:
    first, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    span, size = _SWIZZLE_BYTES[descriptor >> 62], TYPE_BITS[type_] // 8
    if descriptor >> 49 & 7:
        raise Refused("a descriptor with a base offset is not modelled")
    first += _window_start(thread, first)
    port = Port("shared", 4, _CHUNK // 4, op.where, op.position, Route.ASYNC_PROXY)
    each, matrix = _CHUNK // size, Matrix()
    for row in rows[:: each if is_transposed else 1]:
        for k in range(0, _DEPTH_BYTES // size, 1 if is_transposed else each):
            if is_transposed:
                across, down = (stride, leading) if span == _CHUNK else (leading, stride)
                offset = row * size % span + row * size // span * across + k % 8 * span + k // 8 * down
            else:
                offset = (
                    row % 8 * span + row // 8 * stride + k // each * (leading if span == _CHUNK else _CHUNK)
                )
            words = thread.memory.load(thread, port, swizzled(first + offset, span))
            for index, value in enumerate(x for word in words for x in split(word, 4 // size, 8 * size)):
                matrix[(row - rows[0] + index, k) if is_transposed else (row - rows[0], k + index)] = value
    return matrix


def _multiply(op: Op) -> Step:
    shape = next(filter(None, map(_SHAPE.fullmatch, op.modifiers)), None)
    op.allow(f"mma_async sync aligned {shape[0] if shape else ''}")
    if not shape or len(op.types) != 3 or any(op.types[0] not in _TOTALS.get(t, ()) for t in op.types[1:]):
        raise Refused("this mix of types is not modelled")
    (total, a_type, b_type), (n, depth) = op.types, map(int, shape.groups())
    if depth * TYPE_BITS[a_type] != 8 * _DEPTH_BYTES or n % 8:
        raise op.malformed("there is no such shape")
    to, a, b, keeps, *rest = op.operands(4, optional=4)
    in_registers, each = isinstance(a, tuple), per_register(total)
    sums = [op.target(item, "b32") for item in op.vector(to, n // 2 // each)]
    op.reads.update(sums)
    a_slots = [
        op.source(item, "b32" if in_registers else "b64") for item in op.vector(a, 4 if in_registers else 1)
    ]
    b_slot, adds_to_sums = op.source(b, "b64"), op.predicate(keeps)
    options = [op.immediate(operand) for operand in rest]
    negates = sum(scale != 1 for scale in options[:2]) == 1
    transposes_a, transposes_b = map(bool, [0, 0, *options[2:]][-2:])

    def offer(_: Thread, registers: Registers) -> tuple[int, ...]:
        uniform = [adds_to_sums(registers), registers[b_slot], 0 if in_registers else registers[a_slots[0]]]
        return tuple(known(value, "descriptor or scale") for value in uniform)

    def factors(threads: list[Thread]) -> tuple[Matrix, Matrix]:
        first, (_, b_descriptor, a_descriptor) = threads[0], offer_of(threads[0])
        completion, top = start(first, "wgmma"), first.now.rank // WARP % _WARPS * _ROWS
        for thread in threads[1:]:
            thread.groups.setdefault("wgmma", [[]])[-1].append(completion)
        with first.starting(completion):
            right = _read(first, op, b_descriptor, b_type, range(n), transposes_b)
            if not in_registers:
                return _read(first, op, a_descriptor, a_type, range(top, top + _ROWS), transposes_a), right
        run, width = per_register(a_type), TYPE_BITS[a_type]
        held = [[x for slot in a_slots for x in split(t.registers[slot], run, width)] for t in threads]
        return gather(held, run, _ROWS), right

    def act(threads: list[Thread]) -> None:
        whole_warp(threads)
        if len({offer_of(thread) for thread in threads}) > 1 or len(threads[0].seen) % (_WARPS * WARP):
            raise Refused(
                "it needs whole warpgroups that agree on its operands, and PTX leaves the result open"
            )
        threads[0].memory.assumptions.add(_ASSUMPTION)
        left, right = (
            dict(zip(matrix, map(widener(type_, total), matrix.values()), strict=True))
            for matrix, type_ in zip(factors(threads), (a_type, b_type), strict=True)
        )
        if negates and total in FLOATS:
            left = {at: real("neg", total, value) for at, value in left.items()}
        add_product = multiplier(op, total, left, right, depth)
        for lane, thread in enumerate(threads):
            for number, slot in enumerate(sums):
                results = split(thread.registers[slot] if offer_of(thread)[0] else 0, each, TYPE_BITS[total])
                for index, so_far in enumerate(results):
                    i, j = place(lane, number * each + index, 2, _ROWS)
                    results[index] = add_product(i, j, so_far)
                thread.registers[slot] = pack(results, TYPE_BITS[total])

    return warp_step(op, None, offer, act)
