"""Tensor maps: the 128 bytes that tell a tensor copy where its tiles are.

Their layout is opaque to kernels, so the one here is our own.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.hazards import is_fenced
from basalt_cert.proofs.ptx.isa.collectives import offer_of, warp_step
from basalt_cert.proofs.ptx.isa.decoding import Op, advance, instruction, known, unconditional
from basalt_cert.proofs.ptx.isa.transfers import SCOPES
from basalt_cert.proofs.ptx.races import Port, Route
from basalt_cert.proofs.ptx.stops import Refused
from basalt_cert.proofs.ptx.terms import Value
from basalt_cert.proofs.ptx.thread import Registers, Step, Thread, synchronise
from basalt_cert.proofs.ptx.values import split

MAP_BYTES = 128
_WORDS = MAP_BYTES // 4
# The first 32-bit word of each field, by PTX's name for it. Addresses and strides take two words each.
_FIELDS = {
    **{"global_address": 0, "global_stride": 2, "global_dim": 10, "box_dim": 15, "element_stride": 20},
    **{"rank": 25, "elemtype": 26, "interleave_layout": 27, "swizzle_mode": 28},
    **{"swizzle_atomicity": 29, "fill_mode": 30},
}
_ELEMENT_BYTES = (1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2, 4, 4)  # by `elemtype`
_SWIZZLE_BYTES = (0, 32, 64, 128)  # by `swizzle_mode`
_CHUNK, _MAX_BOX = 16, 256


@dataclass(frozen=True)
class Piece:
    """Part of a bulk copy: `count` values of `size` bytes."""

    shared: int
    outer: Value | None  # in global memory; None past the tensor's edge, where loads give zeros
    size: int
    count: int


def swizzled(address: int, span: int) -> int:
    """Within each `span` bytes, chunks of 16 trade places by the number of their 128-byte row."""
    return address ^ (address >> 7 & max(span // _CHUNK - 1, 0)) << 4


@dataclass(frozen=True)
class Tiling:
    """What a tensor map says. The contiguous axis comes first."""

    address: int
    item: int  # bytes in an element
    shape: Sequence[int]
    strides: Sequence[int]  # in bytes, of all axes but the first
    box: Sequence[int]
    swizzle: int

    @property
    def problem(self) -> str:
        """Why the driver would not make this map, or why we do not model it."""
        if not len(self.shape) == len(self.box) == len(self.strides) + 1:
            return "its shape, box and strides differ in length"
        if any(number % _CHUNK for number in (self.address, *self.strides, self.box[0] * self.item)):
            return f"its address, its strides and a row of its box must be multiples of {_CHUNK} bytes"
        if not all(1 <= size <= _MAX_BOX for size in self.box):
            return f"its box must have from 1 to {_MAX_BOX} elements along each axis"
        if self.swizzle not in (0, self.box[0] * self.item):
            return f"a swizzle of {self.swizzle} bytes is modelled only for a box whose rows are that long"
        return ""

    def bits(self) -> int:
        fields = {
            "global_address": [self.address],
            "global_stride": self.strides,
            "global_dim": self.shape,
            "box_dim": self.box,
            "element_stride": [1] * len(self.box),
            "rank": [len(self.box) - 1],
            "elemtype": [_ELEMENT_BYTES.index(self.item)],
            "swizzle_mode": [_SWIZZLE_BYTES.index(self.swizzle)],
        }
        return sum(
            value << 32 * _word(name, n) for name, values in fields.items() for n, value in enumerate(values)
        )

    def pieces(self, corner: Sequence[int], shared: int) -> Iterator[Piece]:
        if len(corner) != len(self.box):
            raise Refused(f"it has {len(corner)} coordinates, but its tensor map has {len(self.box)} axes")
        each = _CHUNK // self.item
        axes = [range(start, start + size) for start, size in zip(corner, self.box, strict=True)]
        for number, backwards in enumerate(product(*axes[:0:-1], axes[0][::each])):
            column, *rows = backwards[::-1]
            near = swizzled(shared + number * _CHUNK, self.swizzle)
            far = self.address + column * self.item + sum(map(int.__mul__, rows, self.strides))
            is_inside = column >= 0 and all(
                0 <= at < size for at, size in zip(rows, self.shape[1:], strict=True)
            )
            present = min(max(self.shape[0] - column, 0), each) * is_inside
            if present in (0, each):
                unit = max(self.item, 4)
                yield Piece(near, far if present else None, unit, _CHUNK // unit)
                continue
            for index in range(each):
                offset = index * self.item
                yield Piece(near + offset, far + offset if index < present else None, self.item, 1)


def _word(field: str, ordinal: int) -> int:
    return _FIELDS[field] + ordinal * (2 if field == "global_stride" else 1)


def read_map(thread: Thread, address: int, op: Op) -> Tiling:
    words = thread.memory.load(thread, Port("", 4, _WORDS, op.where, op.position, Route.CONTROL), address)
    _check_acquired(thread, address, op.where)

    def field(name: str, ordinal: int = 0, size: int = 1) -> int:
        own = words[_word(name, ordinal) :][:size]
        return sum(known(word, "tensor map") << 32 * index for index, word in enumerate(own))

    axes = range(min(field("rank"), 4) + 1)
    options = [field(name) for name in ("interleave_layout", "swizzle_atomicity", "fill_mode")]
    options += [field("element_stride", axis) - 1 for axis in axes]
    if (
        any(options)
        or field("elemtype") >= len(_ELEMENT_BYTES)
        or field("swizzle_mode") >= len(_SWIZZLE_BYTES)
    ):
        raise Refused("tensor maps that interleave, skip, pack or fill with NaN are not modelled")
    tiling = Tiling(
        field("global_address", size=2),
        _ELEMENT_BYTES[field("elemtype")],
        [field("global_dim", axis) for axis in axes],
        [field("global_stride", axis, size=2) for axis in axes[:-1]],
        [field("box_dim", axis) for axis in axes],
        _SWIZZLE_BYTES[field("swizzle_mode")],
    )
    if tiling.problem:
        raise Refused(f"in its tensor map, {tiling.problem}")
    return tiling


def _check_acquired(thread: Thread, address: int, where: str) -> None:
    """The hardware caches tensor maps, so one that this launch wrote has to be acquired by a fence."""
    region = thread.memory.region(thread, address)
    history = region.histories.get(address - region.base) if region else None
    if (
        history
        and history.writes
        and not is_fenced(thread, history.writes[-1], thread.block.acquired_maps[address])
    ):
        message = (
            f"{thread.now} uses a tensor map that this launch wrote, with no fence.proxy.tensormap after that"
        )
        doubt = "The fence may be another thread's, in an order that is not modelled." * bool(
            thread.block.acquired_maps[address]
        )
        thread.memory.faults.add(Fault("missing_fence", message, where, thread.coordinates, doubt=doubt))


@instruction("tensormap")
def _tensor_map(op: Op) -> Step:
    return unconditional(_replace(op) if op.choice("replace cp_fenceproxy") == "replace" else _publish(op))


def _replace(op: Op) -> Step:
    op.allow(f"replace tile global shared::cta b1024 {' '.join(_FIELDS)}")
    field, (at, *ordinal, given) = op.choice(" ".join(_FIELDS)), op.operands(2, optional=1)
    offset = 4 * _word(field, op.immediate(ordinal[0]) if ordinal else 0)
    if offset >= 4 * min(start for start in (*_FIELDS.values(), _WORDS - 1) if start > _FIELDS[field]):
        raise op.malformed("a tensor has at most five axes")
    address, source = op.address(at), op.source(given, op.type)
    port = Port(
        op.choice("global shared::cta", "").partition("::")[0], 4, op.width // 32, op.where, op.position
    )

    def step(thread: Thread, registers: Registers) -> None:
        words = split(registers[source], port.count, 32)
        thread.memory.store(thread, port, advance(address(registers), offset), words)

    return step


def _publish(op: Op) -> Step:
    op.allow(f"cp_fenceproxy global shared::cta tensormap::generic release sync aligned {SCOPES}")
    target, source = map(op.address, op.operands(3)[:2])

    def act(threads: list[Thread]) -> None:
        if len({offer_of(thread) for thread in threads}) > 1:
            raise Refused("the lanes give different addresses, and PTX leaves the result open")
        (to, of), first = offer_of(threads[0]), threads[0]
        synchronise(threads)  # The warp acts as one.
        words = first.memory.load(first, Port("shared", 4, _WORDS, op.where, op.position), of)
        first.memory.store(first, Port("global", 4, _WORDS, op.where, op.position), to, words)
        synchronise(threads)

    return warp_step(op, None, lambda _, registers: (target(registers), source(registers)), act)
