"""The `cuda` and `opencl` stacks: kcert's own kernels through the vendor's compiler and runtime."""

from collections.abc import Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from basalt_cert.contract.faults import FAULTS
from basalt_cert.devices.model import Device, Runtime
from basalt_cert.numerics.formats import DTYPES, Array
from basalt_cert.stacks.model import Forms, Memory, Stack, StackSpec, Window, require_type
from basalt_cert.stacks.portable import FAST_MATH, bad, wrapped
from basalt_cert.stacks.portable.launches import DeviceKernels
from basalt_cert.stacks.portable.results import PORTABLE_OPS
from basalt_cert.stacks.portable.tensor import Tensor, poisoned, read_result


class RuntimeMemory(Memory):
    holds_empty_tensors = False  # A launch of no threads is an error.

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

    def last(self, result: Any, axis: int, count: int) -> Any:
        return result

    def check_health(self) -> None:
        self.runtime.download(self.runtime.upload(np.zeros(1, np.uint8)))


class DenseMemory(RuntimeMemory):
    """For kernels that take plain pointers. A BLAS takes an offset too."""

    def __init__(self, runtime: Runtime, keeps_offset: bool = False) -> None:
        super().__init__(runtime)
        self.layouts = ("offset",) if keeps_offset else ()


def memory_on(device: Device) -> Memory:
    runtime = wrapped.current.runtime = runtime_of(device.backend, device.index, False)
    return DenseMemory(runtime)


@cache
def runtime_of(backend: str, index: int, fast_math: bool) -> Runtime:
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


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    """The stack itself, which is also Good; or Baseline, or a Bad kernel."""
    runtime = runtime_of(device.backend, device.index, spec.mode == FAST_MATH)
    if spec.kind == "bad":
        return stack_of(bad.bad_kernels(runtime, spec.mode), device, [FAULTS[spec.mode].op])
    return stack_of((bad.Baseline if spec.kind == "baseline" else DeviceKernels)(runtime), device)


def self_test(device: Device) -> None:
    """Raise unless the device can build and launch. What it computes is for the contracts to judge."""
    runtime = runtime_of(device.backend, device.index, False)
    y = poisoned(runtime, (1, 1), "float32")
    DeviceKernels(runtime).launch("relu", 1, 1, [y, y])
    runtime.download(y.buffer)
