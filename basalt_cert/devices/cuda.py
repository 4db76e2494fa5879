"""CUDA and ROCm devices, through CuPy. Kept thin: it is the part that only a GPU can test."""

import hashlib
import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from basalt_cert.devices import nvrtc
from basalt_cert.devices.model import Device, Extent
from basalt_cert.files import write_over
from basalt_cert.home import cache_dir
from basalt_cert.numerics.formats import Array

_runtime = cupy.cuda.runtime


def discover() -> list[Device]:
    return [_describe(index) for index in range(_runtime.getDeviceCount())]


def _dotted(version: int) -> str:
    return str(version) if _runtime.is_hip else f"{version // 1000}.{version % 1000 // 10}"


def _arch(properties: dict[str, Any]) -> str:
    if _runtime.is_hip:
        return str(properties["gcnArchName"].decode())
    return f"sm_{properties['major']}{properties['minor']}"


def _describe(index: int) -> Device:
    properties = _runtime.getDeviceProperties(index)
    # CuPy reads the UUID as a C string: it stops at a zero byte, and may run on past the sixteenth.
    raw_uuid = bytes(properties.get("uuid", b""))[:16]
    return Device(
        id=f"cuda:{index}",
        name=properties["name"].decode(errors="replace"),
        maker="AMD" if _runtime.is_hip else "NVIDIA",
        driver=f"{'ROCm' if _runtime.is_hip else 'CUDA'} {_dotted(_runtime.driverGetVersion())}",
        uuid=str(uuid.UUID(bytes=raw_uuid)) if len(raw_uuid) == 16 else "",
        details={
            "architecture": _arch(properties),
            "compute units": str(properties["multiProcessorCount"]),
            "memory": f"{properties['totalGlobalMem'] >> 20} MiB",
        },
    )


def library_versions() -> dict[str, str]:
    return {"cupy": cupy.__version__, "runtime": _dotted(_runtime.runtimeGetVersion())}


class CudaRuntime:
    def __init__(self, index: int, fast_math: bool = False) -> None:
        cupy.cuda.Device(index).use()
        properties = _runtime.getDeviceProperties(index)
        self.max_group = int(properties["maxThreadsPerBlock"])
        self._arch = _arch(properties)
        self._fast_math = fast_math
        self._major = _runtime.runtimeGetVersion() // 1000
        self._streams: dict[int, Any] = defaultdict(lambda: cupy.cuda.Stream(non_blocking=True))
        self._streams[0] = cupy.cuda.Stream.null

    def build(self, source: str, options: Sequence[str] = ()) -> Any:
        if _runtime.is_hip:
            binary = nvrtc.compile_hip(source, self._arch, ["-ffast-math"] * self._fast_math + [*options])
        else:
            # A caller's own options stand alone: NVRTC's defaults are IEEE, and it warns of a repeated flag.
            usual = nvrtc.FAST_MATH_OPTIONS if self._fast_math else nvrtc.IEEE_OPTIONS
            binary = nvrtc.compile_cuda(source, self._arch, options or usual, self._major).binary
        path = cache_dir("cubins") / f"{hashlib.sha256(binary).hexdigest()}.cubin"
        write_over(path, binary)
        module = cupy.RawModule(path=str(path))
        module.compile()
        return module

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
        compiler = {} if _runtime.is_hip else {"nvrtc": nvrtc.nvrtc_version(self._major)}
        return {**library_versions(), **compiler}
