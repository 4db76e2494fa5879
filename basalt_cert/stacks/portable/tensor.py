"""A strided tensor in a device buffer, as the kernels' `View` describes it."""

import math
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from basalt_cert.devices.model import Runtime
from basalt_cert.numerics.formats import DTYPES, OCP_FP8_DTYPES, Array, storage

# Elements on either side of a buffer: enough to keep a sub-buffer aligned, to 4,096 bytes on Apple's GPUs.
GUARD = 4096 if sys.platform == "darwin" else 512
_FORMAT_CODES = {name: code for code, name in enumerate((*DTYPES, *OCP_FP8_DTYPES, "uint8"))}
_VIEW = np.dtype([("words", np.int64, (10,))])


@dataclass(frozen=True)
class Tensor:
    buffer: Any
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return storage(self.dtype).itemsize

    def transposed(self) -> "Tensor":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    def broadcast_to(self, shape: tuple[int, ...]) -> "Tensor":
        strides = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=shape, strides=(*[0] * (len(shape) - len(strides)), *strides))

    def kernel_args(self) -> tuple[Any, Array]:
        unused = 4 - len(self.shape)
        head = (_FORMAT_CODES.get(self.dtype, -1), self.offset)
        words = (*head, *self.shape, *[1] * unused, *self.strides, *[0] * unused)
        # An array of one record, which both CuPy and PyOpenCL pass by value.
        return self.buffer, np.array(words, np.int64).view(_VIEW)


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _poison(itemsize: int) -> bytes:
    """A NaN that no arithmetic makes and no input guard holds, so that any stray store changes it."""
    return (-3).to_bytes(itemsize, "little", signed=True)


def poisoned(runtime: Runtime, shape: tuple[int, ...], dtype: str) -> Tensor:
    """A dense result between guard bands. A cell that is never written reads as NaN."""
    buffer = runtime.upload(
        np.frombuffer(_poison(storage(dtype).itemsize) * (math.prod(shape) + 2 * GUARD), np.uint8)
    )
    return Tensor(buffer, dtype, shape, dense_strides(shape), GUARD)


def read_result(runtime: Runtime, tensor: Tensor) -> tuple[Array, bool]:
    """The values of a `poisoned` tensor, and whether its guard bands are intact."""
    raw = runtime.download(tensor.buffer).view(f"u{tensor.itemsize}")
    intact = raw[:GUARD].tobytes() == _poison(tensor.itemsize) * GUARD == raw[-GUARD:].tobytes()
    return raw[GUARD:-GUARD].view(storage(tensor.dtype)).reshape(tensor.shape), intact
