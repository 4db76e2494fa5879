"""Lays an input out in a flat buffer, between guard bands that read as NaN."""

from dataclasses import dataclass

import numpy as np

from basalt_cert.contract.model import Layout
from basalt_cert.kernels.tensor import GUARD, dense_strides
from basalt_cert.numerics.formats import Array, bits_of, name_of
from basalt_cert.numerics.probes.indices import FAR_ROWS
from basalt_cert.stacks.model import Window


@dataclass(frozen=True)
class Arena:
    flat: Array
    window: Window

    def cells(self, flat: Array) -> Array:
        """The tensor's own cells within `flat`, as unsigned integers."""
        window, size = self.window, self.flat.itemsize
        strides = [stride * size for stride in window.strides]
        return np.ndarray(window.shape, f"u{size}", flat.view(np.uint8), window.offset * size, strides)

    def damage(self, after: Array) -> tuple[bool, bool]:
        """Whether the tensor was written to, and whether anything round it was."""
        if after.tobytes() == self.flat.tobytes():
            return False, False
        differs = bits_of(self.flat) != after.view(f"u{self.flat.itemsize}")
        inside = int(np.count_nonzero(self.cells(after) != self.cells(self.flat)))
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
    arena.cells(flat)[...] = bits_of(values)
    return arena
