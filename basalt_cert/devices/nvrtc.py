"""NVRTC, called directly. CuPy would append -ftz=true to any options of ours (cupy#9576).

It needs no driver and no GPU. AMD's hiprtc has the same calls under another prefix.
"""

import ctypes
import os
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from basalt_cert.devices.nvidia_libraries import of_nvrtc
from basalt_cert.errors import DeviceError

# IEEE behaviour, spelled out so that no change of default can move it.
IEEE_OPTIONS = ("--ftz=false", "--prec-div=true", "--prec-sqrt=true")
FAST_MATH_OPTIONS = ("--use_fast_math",)


@dataclass(frozen=True)
class Compiled:
    binary: bytes
    ptx: str


def _candidates(major: int | None) -> list[str]:
    """Wheels first, then toolkits, then the loader's own search; the newest first unless one is asked for."""
    inside = ("bin", "bin/x64", "bin/x86_64") if os.name == "nt" else ("lib64", "lib")
    wheels = [folder for entry in sys.path for folder in Path(entry or ".").glob("nvidia/*")]
    roots = [os.environ.get("CUDA_PATH"), os.environ.get("CUDA_HOME"), sys.prefix, "/usr/local/cuda"]
    folders = [Path(root, name) for root in (*wheels, *roots) if root for name in inside]
    file = "nvrtc64_{}0_0.dll" if os.name == "nt" else "libnvrtc.so.{}"
    names = [file.format(number) for number in ([major] if major else (13, 12))]
    return [str(folder / name) for name in names for folder in folders if (folder / name).exists()] + names


@cache
def _nvrtc(major: int | None) -> ctypes.CDLL:
    for candidate in _candidates(major):
        try:
            library = ctypes.CDLL(candidate)
            # NVRTC opens its built-ins by bare name, which finds a wheel's copy only if already loaded.
            for builtins in Path(candidate).parent.glob("*nvrtc-builtins*[0-9]*"):
                ctypes.CDLL(str(builtins))
        except OSError:
            continue
        return library
    raise DeviceError("NVRTC was not found; install kcert's extra cuda13 or cuda12, or set CUDA_PATH")


def preload(major: int) -> None:
    """CuPy takes the NVRTC that is already loaded. Left to itself it takes the newest, even under CUDA 12."""
    with suppress(DeviceError):  # The first build says so.
        _nvrtc(major)


def nvrtc_version(major: int | None = None) -> str:
    return of_nvrtc(_nvrtc(major))


def nvrtc_identity(major: int | None = None) -> object:
    """It tells one build of NVRTC from another, as its version does not. None if its file is not known."""
    with suppress(OSError):
        file = Path(_nvrtc(major)._name).stat()
        return nvrtc_version(major), file.st_size, file.st_mtime_ns
    return None


def compile_cuda(
    source: str,
    arch: str,
    options: Sequence[str] = IEEE_OPTIONS,
    major: int | None = None,
    name: str = "kernels.cu",
) -> Compiled:
    """Compile for an architecture such as `sm_90`."""
    flags = [f"--gpu-architecture={arch}", *options]
    binary, ptx = _compile(_nvrtc(major), "nvrtc", source, name, flags, ("CUBIN", "PTX"))
    return Compiled(binary, ptx.rstrip(b"\0").decode())


def compile_hip(source: str, arch: str, options: Sequence[str] = ()) -> bytes:
    path = Path(os.environ.get("ROCM_HOME", "/opt/rocm"), "lib", "libhiprtc.so")
    try:
        library = ctypes.CDLL(str(path) if path.exists() else path.name)
    except OSError as error:
        raise DeviceError("hiprtc was not found; set ROCM_HOME") from error
    return _compile(
        library, "hiprtc", source, "kernels.hip", [f"--offload-arch={arch}", *options], ("Code",)
    )[0]


def _compile(
    library: ctypes.CDLL, prefix: str, source: str, name: str, options: list[str], outputs: Sequence[str]
) -> list[bytes]:
    def call(function: str, *args: object) -> int:
        return int(getattr(library, prefix + function)(*args))

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        call(f"Get{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        call(f"Get{what}", program, buffer)
        return buffer.raw

    program = ctypes.c_void_p()
    if status := call("CreateProgram", ctypes.byref(program), source.encode(), name.encode(), 0, None, None):
        raise DeviceError(f"{prefix} could not start: status {status}")
    try:
        flags = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        if status := call("CompileProgram", program, len(options), flags):
            log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
            errors = re.findall(r".*error.*", log)[:3]
            raise DeviceError(f"the {prefix} build failed: {' '.join(errors) or log or status}")
        return [fetch(what) for what in outputs]
    finally:
        call("DestroyProgram", ctypes.byref(program))
