"""Lays an input out in a flat buffer, between guard bands that read as NaN."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from basalt_cert.contract.model import Layout
from basalt_cert.kernels.tensor import GUARD, dense_strides
from basalt_cert.numerics.formats import Array, bits_of, name_of
from basalt_cert.numerics.probes.indices import FAR_ROWS
from basalt_cert.stacks.model import Window

HUGE_ELEMENTS = 2**31
_HUGE_COPIES = 5  # the tensor, its copy on the device, a result, and that result's poison and read-back


class NoRoom(Exception):
    """A huge tensor does not fit in this machine's memory."""


@dataclass(frozen=True)
class Arena:
    flat: Array
    window: Window

    def damage(self, after: Array) -> tuple[bool, bool]:
        """Whether the tensor was written to, and whether anything round it was."""
        if after.tobytes() == self.flat.tobytes():
            return False, False
        differs = bits_of(self.flat) != after.view(f"u{self.flat.itemsize}")
        inside = int(np.count_nonzero(self.window.of(after) != self.window.of(self.flat)))
        return inside > 0, int(np.count_nonzero(differs)) > inside


def _strides(shape: tuple[int, ...], layout: Layout) -> tuple[int, ...]:
    *outer, last = shape
    if layout == "transposed" and outer:
        *lead, a, b = dense_strides((*outer[:-1], last, outer[-1]))
        return (*lead, b, a)
    if layout == "strided":
        return tuple(2 * stride for stride in dense_strides(shape))
    if layout == "padded":
        return dense_strides((*outer, last + 3))
    return dense_strides(shape)


def lay_out(values: Array, layout: Layout, indexed: bool) -> Arena:
    """An `indexed` table gets bands wide enough for every bad index that is meant to stay inside."""
    strides = _strides(values.shape, layout)
    span = 1 + sum((size - 1) * stride for size, stride in zip(values.shape, strides, strict=True))
    reach = (len(values) + FAR_ROWS + 1) * strides[0] if indexed else 0
    guard = GUARD * (1 + reach // GUARD + bool(reach))
    offset = guard + (layout == "offset")
    # All ones is NaN in every float format. A stray index or mask entry should at least be a valid one.
    fill = {"int64": 0, "bool": 1}.get(name_of(values.dtype), 0xFF)
    flat = np.full((offset + span + guard) * values.itemsize, fill, np.uint8).view(values.dtype)
    arena = Arena(flat, Window(name_of(values.dtype), values.shape, strides, offset))
    arena.window.of(flat)[...] = bits_of(values)
    return arena


def huge_padding(shape: tuple[int, ...]) -> int:
    """How many rows of zeros put the real ones past 2^31 elements."""
    return HUGE_ELEMENTS // shape[1] + 1


def lay_out_huge(values: Array) -> Arena:
    shape = (huge_padding(values.shape) + len(values), values.shape[1])
    size = (shape[0] * shape[1] + 2 * GUARD) * values.itemsize
    if _HUGE_COPIES * size > memory_to_spare():
        raise NoRoom(f"{size >> 30} GiB a tensor is too much for this machine")
    arena = Arena(
        np.zeros(size, np.uint8).view(values.dtype),
        Window(name_of(values.dtype), shape, (shape[1], 1), GUARD),
    )
    arena.window.of(arena.flat)[-len(values) :] = bits_of(values)
    return arena


def memory_to_spare() -> int:
    """What Linux says is available, within this process's control group; elsewhere, nothing is risked."""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/meminfo").read_text().splitlines()
        available = int(next(line for line in lines if line.startswith("MemAvailable")).split()[1]) << 10
        with suppress(OSError, ValueError):
            return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return available
    return 0
