"""OpenCL devices, through PyOpenCL."""

import os
import shutil
import uuid
import warnings
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyopencl as cl

from basalt_cert.devices.host import host_device
from basalt_cert.devices.model import Device, Extent
from basalt_cert.devices.pocl import name_unknown_cpu
from basalt_cert.errors import DeviceError, describe
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.numerics.formats import Array

_PLATFORM_NOT_FOUND = -1001
_DEVICE_NOT_FOUND = -1


@cache
def _handles() -> list[Any]:
    """Every device of every platform, GPUs and accelerators before processors."""

    def unless_absent(query: Any) -> list[Any]:
        try:
            return list(query())
        except cl.Error as error:
            if error.code in (_PLATFORM_NOT_FOUND, _DEVICE_NOT_FOUND):
                return []
            raise

    found = [d for platform in unless_absent(cl.get_platforms) for d in unless_absent(platform.get_devices)]
    return sorted(found, key=lambda handle: _kind(handle) == "cpu")


def _kind(handle: Any) -> str:
    if handle.type & cl.device_type.CPU:
        return "cpu"
    return "gpu" if handle.type & cl.device_type.GPU else "accelerator"


def discover() -> list[Device]:
    return [_describe(index, handle) for index, handle in enumerate(_handles())]


def _describe(index: int, handle: Any) -> Device:
    details = {
        "platform": " ".join(handle.platform.version.split()),
        "compute units": str(handle.max_compute_units),
        "memory": f"{handle.global_mem_size >> 20} MiB",
    }
    if target := name_unknown_cpu(handle):
        details["compiler target"] = f"{target}, chosen by kcert: this PoCL does not know the processor"
    declarations: tuple[Declaration, ...] = ()
    if not handle.single_fp_config & cl.device_fp_config.DENORM:
        source = "the device's CL_DEVICE_SINGLE_FP_CONFIG lacks CL_FP_DENORM"
        declarations = (Declaration("subnormals", "flush", source, dtypes=("float32", "bfloat16")),)
    return Device(
        id=f"opencl:{index}",
        name=handle.name.strip(),
        # On a processor, `vendor` may name whoever wrote the runtime.
        maker=host_device().maker if _kind(handle) == "cpu" else handle.vendor.strip(),
        kind=_kind(handle),
        driver=f"{handle.platform.name.strip()} {handle.driver_version.strip()}",
        uuid=_uuid(handle),
        details=details,
        declarations=declarations,
        problem=_missing_linker(handle),
    )


def _uuid(handle: Any) -> str:
    try:
        return str(uuid.UUID(bytes=bytes(handle.uuid_khr)))
    except (cl.Error, AttributeError, ValueError):  # An extension, which most drivers lack.
        return ""


def _is_embedded(handle: Any) -> bool:
    return bool(handle.driver_version.startswith("3.0") and "PoCL" in handle.platform.version)


def _missing_linker(handle: Any) -> str:
    # The embedded PoCL aborts the process when it finds no linker.
    if _is_embedded(handle) and not shutil.which("ld"):
        return "PoCL needs the linker `ld` on PATH; install binutils"
    return ""


class OpenCLRuntime:
    def __init__(self, index: int, fast_math: bool = False) -> None:
        self.handle = _handles()[index]
        name_unknown_cpu(self.handle)
        if _is_embedded(self.handle):  # It would compile each kernel anew for each size of work group.
            os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
        self.context = cl.Context([self.handle])
        self.queues: dict[int, Any] = defaultdict(lambda: cl.CommandQueue(self.context))
        self.max_group = int(self.handle.max_work_group_size)
        self._options = ["-cl-fast-relaxed-math"] if fast_math else []
        self._kernels: dict[tuple[Any, str], Any] = {}
        self._kinds: dict[tuple[Any, str], tuple[object, ...]] = {}  # of each kernel's arguments

    def build(self, source: str, options: Sequence[str] = ()) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                return cl.Program(self.context, source).build([*self._options, *options])
        except cl.Error as error:
            log = [line for line in str(error).splitlines() if "error" in line]
            reason = " ".join(log)[:600] or describe(error)
            extra = os.environ.get("PYOPENCL_BUILD_OPTIONS")
            hint = f" (PYOPENCL_BUILD_OPTIONS is {extra!r})" if extra else ""
            raise DeviceError(f"the OpenCL build failed: {reason}{hint}") from error

    def group_limit(self, program: Any, kernel: str) -> int:
        size = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(self._kernel(program, kernel).get_work_group_info(size, self.handle))

    def _kernel(self, program: Any, name: str) -> Any:
        if (program, name) not in self._kernels:
            self._kernels[program, name] = cl.Kernel(program, name)
        return self._kernels[program, name]

    def upload(self, host: Array) -> Any:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        return cl.Buffer(self.context, flags, hostbuf=host.view(np.uint8))

    def write(self, buffer: Any, host: Array) -> None:
        cl.enqueue_copy(self.queues[0], buffer, host.view(np.uint8))

    def pointer(self, buffer: Any, start: int) -> Any:
        return buffer.get_sub_region(start, buffer.size - start)

    def download(self, buffer: Any) -> Array:
        host = np.empty(buffer.size, np.uint8)
        cl.enqueue_copy(self.queues[0], host, buffer)
        return host

    def launch(
        self, program: Any, kernel: str, groups: Extent, group: Extent, args: Sequence[Any], queue: int = 0
    ) -> None:
        items = tuple(count * size for count, size in zip(groups, group, strict=True))
        # Unless it is told which arguments go by value, PyOpenCL finds out by a C++ exception for each.
        kinds = tuple(np.void if isinstance(arg, np.generic | np.ndarray) else None for arg in args)
        launcher = self._kernel(program, kernel)
        if self._kinds.get((program, kernel)) != kinds:
            launcher.set_arg_types(kinds)
            self._kinds[program, kernel] = kinds
        launcher(self.queues[queue], items, group, *args)

    def copy(self, target: Any, target_at: int, source: Any, source_at: int, size: int, queue: int) -> None:
        cl.enqueue_copy(
            self.queues[queue], target, source, byte_count=size, src_offset=source_at, dst_offset=target_at
        )

    def wait(self, queue: int, on: Sequence[int]) -> None:
        markers = [cl.enqueue_marker(self.queues[other]) for other in on]
        for other in on:
            self.queues[other].flush()
        cl.enqueue_barrier(self.queues[queue], wait_for=markers)

    def versions(self) -> dict[str, str]:
        return {"pyopencl": cl.VERSION_TEXT}
