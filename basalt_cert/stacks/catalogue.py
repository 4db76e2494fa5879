"""The stacks that kcert knows, where each runs, and how to get it."""

import ctypes.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from basalt_cert.devices.model import HOST, Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.stacks.model import Stack, StackSpec

FILE = "file"
EVERY_STACK = "all"
CALIBRATION = ("baseline", "bad", "good")
ARRAY_KINDS = ("numpy", "torch", "jax", "cupy", "opencl", "cuda")  # what a stack file may ask for
FAST_MATH = "fast-math"


@cache
def clblast_library() -> str:
    return os.environ.get("KCERT_CLBLAST") or ctypes.util.find_library("clblast") or ""


@dataclass(frozen=True)
class Entry:
    module: str
    backends: tuple[str, ...]
    needs: str  # the Python package that it imports
    install: str
    modes: tuple[str, ...] = ()
    default_on: tuple[str, ...] = ()
    compiles: bool = False  # any call may start a compiler that takes minutes

    @property
    def portable(self) -> bool:
        """kcert's own kernels, through the vendor's compiler."""
        return self.module == "portable"

    @property
    def runs_on_host(self) -> bool:
        return HOST in self.backends

    def installed(self) -> bool:
        return find_spec(self.needs) is not None and (self.module != "clblast" or bool(clblast_library()))


_GET_CUPY = "pip install 'cupy-cuda13x[ctk]' (cupy-cuda12x for a CUDA 12 driver)"
_GET_CLBLAST = "apt install libclblast1, or set KCERT_CLBLAST to the library's path"
_TORCH_MODES = ("compile", "high", "medium", "deterministic")

STACKS = {
    "cuda": Entry("portable", ("cuda",), "cupy", _GET_CUPY, (FAST_MATH,), default_on=("cuda",)),
    "cupy": Entry("cupy", ("cuda",), "cupy", _GET_CUPY, default_on=("cuda",)),
    "opencl": Entry("portable", ("opencl",), "pyopencl", "pip install pyopencl", (FAST_MATH,), ("opencl",)),
    "clblast": Entry("clblast", ("opencl",), "pyopencl", _GET_CLBLAST, default_on=("opencl",), compiles=True),
    "numpy": Entry("numpy", (HOST,), "numpy", "pip install numpy", default_on=(HOST,)),
    "torch": Entry("torch", (HOST, "cuda", "torch"), "torch", "pip install torch", _TORCH_MODES, ("torch",)),
    "jax": Entry("jax", (HOST, "cuda", "jax"), "jax", "pip install jax", ("eager",), default_on=("jax",)),
}


def parse_stack(text: str) -> StackSpec:
    if text.lower().endswith(".py"):
        path = Path(text).expanduser()
        if not path.is_file():
            raise InputError(f"{path}: there is no such stack file")
        return StackSpec(FILE, path=str(path.resolve()))
    name, _, mode = text.lower().partition(":")
    if text.lower() == EVERY_STACK:
        return StackSpec(EVERY_STACK)
    if name not in STACKS:
        raise InputError(unknown("stack", name, [*STACKS, EVERY_STACK, "FILE.py"]))
    entry, mode = STACKS[name], re.sub(r"^fast.?math$", FAST_MATH, mode)
    if mode and mode not in entry.modes:
        raise InputError(
            unknown(f"mode of {name}", mode, entry.modes) if entry.modes else f"{name} has no modes"
        )
    if not entry.installed():
        raise InputError(f"the stack {name} is not installed: {entry.install}")
    return StackSpec(name, mode)


def stack_name(spec: StackSpec) -> str:
    if spec.kind == FILE:
        return Path(spec.path).name
    return f"{spec.kind}:{spec.mode}" if spec.mode else spec.kind


def compiles_slowly(spec: StackSpec) -> bool:
    return spec.mode == "compile" or (spec.kind in STACKS and STACKS[spec.kind].compiles)


def usable_stacks(device: Device) -> list[str]:
    return [
        name
        for name, entry in STACKS.items()
        if device.backend in entry.backends and entry.installed() and reaches(name, device)
    ]


def reaches(stack: str, device: Device) -> bool:
    """A framework reaches a CUDA card only if it was built for one."""
    return device.backend != "cuda" or stack not in ("torch", "jax") or may_have_accelerators(stack)


@cache
def may_have_accelerators(framework: str) -> bool:
    """Told from package metadata, since importing a framework costs seconds."""
    from importlib.metadata import PackageNotFoundError, entry_points, version

    if not find_spec(framework):
        return False
    if framework == "jax":
        return bool(find_spec("jax_plugins") or find_spec("libtpu") or entry_points(group="jax_plugins"))
    try:
        return not version("torch").endswith("+cpu") or bool(entry_points(group="torch.backends"))
    except PackageNotFoundError:
        return True


def default_stacks(device: Device) -> Sequence[StackSpec]:
    return [StackSpec(name) for name in usable_stacks(device) if device.backend in STACKS[name].default_on]


def load_stack(spec: StackSpec, device: Device) -> Stack:
    """Imports device code, so only the worker calls it."""
    module = (
        "calibration" if spec.kind in CALIBRATION else FILE if spec.kind == FILE else STACKS[spec.kind].module
    )
    stack: Stack = import_module(f"basalt_cert.stacks.{module}").load(spec, device)
    return stack
