"""For stack files whose kernels are written in OpenCL C or CUDA C."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from basalt_cert.devices.model import Runtime
from basalt_cert.errors import InputError
from basalt_cert.numerics.formats import format_name
from basalt_cert.stacks.portable.tensor import Tensor, poisoned

_DEFAULT_GROUP = 64


@dataclass
class _Current:
    runtime: Runtime | None = None


current = _Current()  # set as a stack file with ARRAYS = "opencl" or "cuda" is loaded


def _runtime() -> Runtime:
    if current.runtime is None:
        raise InputError(
            'Kernel and output work inside the ops of a stack file with ARRAYS = "opencl" or "cuda"'
        )
    return current.runtime


def output(shape: int | Sequence[int], dtype: str) -> Tensor:
    """A dense result on the device, filled with NaN and set between guard bands."""
    return poisoned(_runtime(), _axes(shape), format_name(dtype))


def _axes(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),)


class Kernel:
    """One kernel of an OpenCL C or CUDA C source. It is built at its first launch."""

    def __init__(self, source: str, name: str, options: Sequence[str] = ()) -> None:
        self._source, self._name, self._options = source, name, tuple(options)
        self._program: Any = None

    def __call__(
        self, *args: Any, threads: int | Sequence[int], group: int | Sequence[int] | None = None
    ) -> None:
        """Launch at least `threads` work items, rounded up to whole groups.

        A tensor arrives as a pointer to its dense data, an `int` as 32 bits and a `float` as float32.
        """
        runtime, extent = _runtime(), _axes(threads)
        if self._program is None:
            self._program = runtime.build(self._source, self._options)
        usual = min(_DEFAULT_GROUP, runtime.group_limit(self._program, self._name))
        shape = (usual, *[1] * (len(extent) - 1)) if group is None else _axes(group)
        groups = tuple(math.ceil(total / each) for total, each in zip(extent, shape, strict=True))
        runtime.launch(self._program, self._name, groups, shape, [_argument(runtime, arg) for arg in args])


def _argument(runtime: Runtime, arg: Any) -> Any:
    if isinstance(arg, Tensor):
        return runtime.pointer(arg.buffer, arg.offset * arg.itemsize)
    return {int: np.int32, bool: np.int32, float: np.float32}.get(type(arg), lambda same: same)(arg)
