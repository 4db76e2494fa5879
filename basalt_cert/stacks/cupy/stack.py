"""CuPy's own ops, and so cuBLAS and CUB."""

from typing import Any

import cupy
import numpy as np

from basalt_cert.devices.cuda import library_versions
from basalt_cert.devices.model import Device
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, Array, storage
from basalt_cert.stacks.cupy import calls as cupy_calls
from basalt_cert.stacks.model import (
    Forms,
    MalformedResult,
    Memory,
    Stack,
    StackSpec,
    Window,
    ops_in,
    require_type,
)
from basalt_cert.stacks.numpy import calls as numpy_calls


class CupyMemory(Memory):
    def __init__(self, device: Device) -> None:
        self._index = device.index
        cupy.cuda.Device(device.index).use()

    def upload(self, flat: Array) -> Any:
        return cupy.asarray(flat.view(np.uint8))

    def overwrite(self, buffer: Any, flat: Array) -> bool:
        buffer.set(flat.view(np.uint8))
        return True

    def view(self, buffer: Any, window: Window) -> Any:
        dtype = storage(window.dtype)
        strides = tuple(stride * dtype.itemsize for stride in window.strides)
        return cupy.ndarray(window.shape, dtype, buffer.data + window.offset * dtype.itemsize, strides)

    def download(self, buffer: Any) -> Array:
        return np.asarray(buffer.get())

    def read(self, result: Any) -> tuple[Array, bool]:
        require_type(result, cupy.ndarray)
        if result.device.id != self._index:
            raise MalformedResult(f"returned an array on cuda:{result.device.id}, not on cuda:{self._index}")
        # This waits for the current stream alone, as the caller's next kernel would.
        return cupy.ndarray.get(result), True

    def snapshot(self, result: Any) -> Any:
        return cupy.ascontiguousarray(result).view(np.uint8).copy()

    def matches(self, snapshot: Any, result: Any) -> bool:
        return bool(cupy.array_equal(cupy.ascontiguousarray(result).view(np.uint8), snapshot))

    def check_health(self) -> None:
        cupy.cuda.runtime.deviceSynchronize()


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    ops = ops_in(numpy_calls, forms) | ops_in(cupy_calls, forms)
    # CuPy has no fp8, and its guide warns of gaps for bfloat16: `add.at` refuses it, `cumsum` does not
    # compile for it, `var` takes it for an integer type, and cupyx does not know it.
    lacks = {("cast", dtype) for dtype in FP8_DTYPES}
    lacks |= {(op, "bfloat16") for op in ("scatter_add", "cumsum", "variance", *vars(cupy_calls))}
    lacks.add(("bmm", "bfloat16"))  # Its batched product does not know that dtype.
    lacks.add(("sigmoid", "float16"))  # Like SciPy's, it has no loop for that, and gives float64.
    return Stack(CupyMemory(device), ops, DTYPES, library_versions(), lacks=frozenset(lacks))


def memory_on(device: Device) -> Memory:
    return CupyMemory(device)
