"""CLBlast, the OpenCL BLAS."""

from pathlib import Path
from typing import cast

from basalt_cert.devices.model import Device
from basalt_cert.devices.opencl import OpenCLRuntime
from basalt_cert.stacks.clblast import clblast_library
from basalt_cert.stacks.clblast.calls import gemm, library
from basalt_cert.stacks.model import Forms, Stack, StackSpec
from basalt_cert.stacks.portable.stack import DenseMemory, runtime_of
from basalt_cert.stacks.portable.tensor import Tensor, poisoned


def _version(name: str) -> str:
    """It has no call for that, but the name of the file that the loader chose has it."""
    library(name)
    maps = Path("/proc/self/maps")
    lines = maps.read_text(errors="replace").splitlines() if maps.exists() else []
    return next((line.rpartition(".so.")[2] for line in lines if "libclblast.so." in line), "unknown")


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    runtime, name = cast(OpenCLRuntime, runtime_of("opencl", device.index, False)), clblast_library()

    def matmul(a: Tensor, b: Tensor) -> Tensor:
        c = poisoned(runtime, (a.shape[0], b.shape[1]), a.dtype)
        m, k = a.shape
        gemm(name, runtime.queues[0], a.dtype, m, k, b.shape[1], *((t.buffer, t.offset) for t in (a, b, c)))
        return c

    dtypes = ("float32", "float16") if "cl_khr_fp16" in runtime.handle.extensions else ("float32",)
    versions = {**runtime.versions(), "clblast": _version(name)}
    return Stack(
        DenseMemory(runtime, keeps_offset=True), {"matmul": matmul}, dtypes, versions, device.declarations
    )
