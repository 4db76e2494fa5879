"""Lays an input out in a flat buffer, between guard bands that read as NaN."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from basalt_cert.numerics.formats import FNUZ_DTYPES, FORMATS, Array, bits_of, name_of
from basalt_cert.ops.domain import Layout
from basalt_cert.ops.drafts import FAR_ROWS
from basalt_cert.processes import memory_to_spare
from basalt_cert.stacks.model import Window
from basalt_cert.stacks.portable.tensor import GUARD, dense_strides

HUGE_ELEMENTS = 2**31
_HUGE_COPIES = 3.5  # the tensor on the device, a result, and that result's poison or read-back


class NoRoom(Exception):
    """A huge tensor does not fit in this machine's memory."""


@dataclass(frozen=True)
class GuardedBuffer:
    flat: Array
    window: Window

    def damage(self, after: Array) -> tuple[bool, bool]:
        """Whether the tensor was written to, and whether anything round it was."""
        if after.tobytes() == self.flat.tobytes():
            return False, False
        differs = bits_of(self.flat) != after.view(f"u{self.flat.itemsize}")
        inside = int(np.count_nonzero(self.window.of(after) != self.window.of(self.flat)))
        return inside > 0, int(np.count_nonzero(differs)) > inside


def layout_of(layout: Layout, place: int) -> Layout:
    """That of one operand, since some layouts are of one alone."""
    match layout:
        case "first_transposed" | "second_transposed":
            return "transposed" if place == (layout == "second_transposed") else "dense"
        case "broadcast" if place:
            return "dense"
    return layout


def _strides(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    if not shape:
        return ()
    *outer, last = shape
    if layout == "transposed" and outer:
        *lead, a, b = dense_strides((*outer[:-1], last, outer[-1]))
        return (*lead, b, a)
    if layout == "strided":
        return tuple(2 * stride for stride in dense_strides(shape))
    if layout == "gapped":  # Slices along the first axis, each dense, with room between them.
        first, *others = dense_strides(shape)
        return (2 * first + 5, *others) if outer else (first,)
    if layout == "broadcast" and outer:
        return (0, *dense_strides(shape[1:]))
    if layout == "padded":
        return dense_strides((*outer, last + 3))
    return dense_strides(shape)


@lru_cache(1024)
def _window(dtype: str, shape: tuple[int, ...], layout: Layout, indexed: bool) -> tuple[Window, int]:
    """Where the tensor goes, and the length of the whole buffer."""
    strides = _strides(shape, layout)
    span = (
        1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    )
    reach = (shape[0] + FAR_ROWS + 1) * strides[0] if indexed and shape else 0
    guard = GUARD * (1 + reach // GUARD + bool(reach))
    offset = guard + (layout == "offset")
    return Window(dtype, shape, strides, offset), offset + span + guard


def _guard_byte(dtype: str) -> int:
    """It makes a NaN. A stray index or mask entry should at least be a valid one."""
    if dtype in FNUZ_DTYPES:
        return 0x80
    return 0xFF if dtype in FORMATS or dtype.endswith("int8") else dtype == "bool"


def lay_out(values: Array, layout: Layout, indexed: bool) -> GuardedBuffer:
    """An `indexed` table gets bands wide enough for every bad index that is meant to stay inside."""
    dtype = name_of(values.dtype)
    window, length = _window(dtype, values.shape, layout, indexed)
    raw = np.empty(length * values.itemsize, np.uint8)
    raw.fill(_guard_byte(dtype))
    window.of(raw)[...] = bits_of(values)
    return GuardedBuffer(raw.view(values.dtype), window)


def require_room(padded: list[tuple[Array, int]], count: int) -> None:
    size = sum(values.nbytes // values.shape[axis] * count for values, axis in padded)
    if _HUGE_COPIES * size > memory_to_spare():
        raise NoRoom(f"inputs of {size >> 30} GiB are too much for this machine")


def lay_out_huge(values: Array, axis: int, count: int) -> GuardedBuffer:
    """With `count` slices of zeros before the values, along that axis."""
    shape = tuple(size + count * (place == axis) for place, size in enumerate(values.shape))
    flat = np.zeros((math.prod(shape) + 2 * GUARD) * values.itemsize, np.uint8).view(values.dtype)
    window = Window(name_of(values.dtype), shape, dense_strides(shape), GUARD)
    window.of(flat)[(slice(None),) * axis + (slice(count, None),)] = bits_of(values)
    return GuardedBuffer(flat, window)
