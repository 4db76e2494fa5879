"""The `cuda` and `opencl` stacks: kcert's own kernels through the vendor's compiler and runtime."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from basalt_cert.devices.model import Device, Runtime
from basalt_cert.kernels.device_good import PORTABLE_OPS, DeviceKernels
from basalt_cert.kernels.tensor import Tensor, read_result
from basalt_cert.numerics.formats import DTYPES, Array
from basalt_cert.stacks import wrapped
from basalt_cert.stacks.catalogue import FAST_MATH
from basalt_cert.stacks.model import Memory, Stack, StackSpec, Window, require_type

BACKENDS = ("cuda", "opencl")


class RuntimeMemory(Memory):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def upload(self, flat: Array) -> Any:
        return self.runtime.upload(flat)

    def overwrite(self, buffer: Any, flat: Array) -> bool:
        self.runtime.write(buffer, flat)
        return True

    def view(self, buffer: Any, window: Window) -> Tensor:
        return Tensor(buffer, window.dtype, window.shape, window.strides, window.offset)

    def download(self, buffer: Any) -> Array:
        return self.runtime.download(buffer)

    def read(self, result: Any) -> tuple[Array, bool]:
        require_type(result, Tensor)
        return read_result(self.runtime, result)

    def check_health(self) -> None:
        self.runtime.download(self.runtime.upload(np.zeros(1, np.uint8)))


class DenseMemory(RuntimeMemory):
    """For kernels that take plain pointers. A BLAS takes an offset too."""

    def __init__(self, runtime: Runtime, keeps_offset: bool = False) -> None:
        super().__init__(runtime)
        self.layouts = ("offset",) if keeps_offset else ()


def memory_on(device: Device) -> Memory:
    runtime = wrapped.current.runtime = runtime_of(device.backend, device.index)
    return DenseMemory(runtime)


@cache
def runtime_of(backend: str, index: int, fast_math: bool = False) -> Runtime:
    if backend == "cuda":
        from basalt_cert.devices.cuda import CudaRuntime

        return CudaRuntime(index, fast_math)
    from basalt_cert.devices.opencl import OpenCLRuntime

    return OpenCLRuntime(index, fast_math)


def stack_of(kernels: DeviceKernels, device: Device, ops: Iterable[str] = PORTABLE_OPS) -> Stack:
    launchers = {op: partial(kernels.run, op) for op in ops}
    schedules = dict.fromkeys(launchers, tuple(kernels.schedules))
    runtime = kernels.runtime
    return Stack(
        RuntimeMemory(runtime), launchers, DTYPES, runtime.versions(), device.declarations, schedules
    )


def load(spec: StackSpec, device: Device) -> Stack:
    return stack_of(DeviceKernels(runtime_of(device.backend, device.index, spec.mode == FAST_MATH)), device)
