"""CUDA and ROCm devices, through CuPy. Kept thin: it is the part that only a GPU can test."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from basalt_cert.devices import binaries, nvrtc
from basalt_cert.devices.model import Device, Extent
from basalt_cert.devices.nvidia_libraries import dotted, driver_release
from basalt_cert.errors import DeviceError
from basalt_cert.numerics.formats import Array

_runtime = cupy.cuda.runtime
_MAJOR = int(cupy.cuda.driver.get_build_version()) // 1000  # of the CUDA that this CuPy is for
_FIRST_IN_CUDA_13 = (7, 5)  # Turing
_EXCLUSIVE_MODES = (1, 3)  # of cudaComputeMode
_COMPUTE_MODE = 20  # of cudaDeviceAttr
_GET_CUDA_12 = "pip uninstall cupy-cuda13x, and install kcert's extra cuda12"

if not _runtime.is_hip:
    nvrtc.preload(_MAJOR)


def discover() -> list[Device]:
    if not _runtime.is_hip:
        _require_driver()
    try:
        return [_describe(index) for index in range(_runtime.getDeviceCount())]
    except _runtime.CUDARuntimeError as error:
        if "NoDevice" in str(error):
            return []
        raise


def _require_driver() -> None:
    """CUDA itself gives one error for both of these."""
    supported = _runtime.driverGetVersion()
    if not supported:
        raise DeviceError("no NVIDIA driver was found; install one, or in a container pass the GPU through")
    if supported // 1000 < _MAJOR:
        otherwise = f", or {_GET_CUDA_12}" if supported // 1000 == 12 else ""
        raise DeviceError(
            f"the driver supports CUDA {dotted(supported)}, but CuPy is built for CUDA {_MAJOR}; "
            f"update the driver{otherwise}"
        )


def _driver() -> str:
    if _runtime.is_hip:
        return f"ROCm {_runtime.driverGetVersion()}"
    return ", ".join(filter(None, [driver_release(), f"CUDA {dotted(_runtime.driverGetVersion())}"]))


def _arch(properties: dict[str, Any]) -> str:
    if _runtime.is_hip:
        return str(properties["gcnArchName"].decode())
    return f"sm_{properties['major']}{properties['minor']}"


def _describe(index: int) -> Device:
    properties = _runtime.getDeviceProperties(index)
    # CuPy reads the UUID as a C string: it stops at a zero byte, and may run on past the sixteenth.
    raw_uuid = bytes(properties.get("uuid", b""))[:16]
    name = properties["name"].decode(errors="replace")
    details = {
        "architecture": _arch(properties),
        "compute units": str(properties["multiProcessorCount"]),
        "memory": f"{properties['totalGlobalMem'] >> 20} MiB",
    }
    if "stand-in" in name:
        details["stand-in"] = "the driver launches nothing"
    if not _runtime.is_hip and _runtime.deviceGetAttribute(_COMPUTE_MODE, index) in _EXCLUSIVE_MODES:
        details["compute mode"] = "exclusive"
    capability = properties["major"], properties["minor"]
    is_dropped = not _runtime.is_hip and _MAJOR >= 13 and capability < _FIRST_IN_CUDA_13
    return Device(
        id=f"cuda:{index}",
        name=name,
        maker="AMD" if _runtime.is_hip else "NVIDIA",
        driver=_driver(),
        uuid=str(uuid.UUID(bytes=raw_uuid)) if len(raw_uuid) == 16 else "",
        details=details,
        problem=f"CUDA 13 has dropped {_arch(properties)}; {_GET_CUDA_12}" if is_dropped else "",
    )


def library_versions() -> dict[str, str]:
    """CuPy links the runtime into itself, so that one is what runs, whichever is installed."""
    linked = _runtime.runtimeGetVersion()
    return {"cupy": cupy.__version__, "runtime": str(linked) if _runtime.is_hip else dotted(linked)}


class CudaRuntime:
    def __init__(self, index: int, fast_math: bool = False) -> None:
        cupy.cuda.Device(index).use()
        properties = _runtime.getDeviceProperties(index)
        self.max_group = int(properties["maxThreadsPerBlock"])
        self._arch = _arch(properties)
        self._fast_math = fast_math
        self._streams: dict[int, Any] = defaultdict(lambda: cupy.cuda.Stream(non_blocking=True))
        self._streams[0] = cupy.cuda.Stream.null

    def build(self, source: str, options: Sequence[str] = ()) -> Any:
        if _runtime.is_hip:
            path = binaries.kept(
                nvrtc.compile_hip(source, self._arch, ["-ffast-math"] * self._fast_math + [*options])
            )
        else:
            # A caller's own options stand alone: NVRTC's defaults are IEEE, and it warns of a repeated flag.
            usual = nvrtc.FAST_MATH_OPTIONS if self._fast_math else nvrtc.IEEE_OPTIONS
            path = binaries.compiled(source, self._arch, options or usual, _MAJOR)
        module = cupy.RawModule(path=str(path))
        module.compile()
        return module

    def group_limit(self, program: Any, kernel: str) -> int:
        return int(program.get_function(kernel).max_threads_per_block)

    def upload(self, host: Array) -> Any:
        return cupy.asarray(host.view(np.uint8))

    def write(self, buffer: Any, host: Array) -> None:
        buffer.set(host.view(np.uint8))

    def pointer(self, buffer: Any, start: int) -> Any:
        return buffer[start:]

    def download(self, buffer: Any) -> Array:
        return np.asarray(buffer.get())

    def launch(
        self, program: Any, kernel: str, groups: Extent, group: Extent, args: Sequence[Any], queue: int = 0
    ) -> None:
        with self._streams[queue]:
            program.get_function(kernel)(groups, group, tuple(args))

    def copy(self, target: Any, target_at: int, source: Any, source_at: int, size: int, queue: int) -> None:
        (target.data + target_at).copy_from_device_async(source.data + source_at, size, self._streams[queue])

    def wait(self, queue: int, on: Sequence[int]) -> None:
        for other in on:
            self._streams[queue].wait_event(self._streams[other].record())

    def versions(self) -> dict[str, str]:
        return library_versions()
