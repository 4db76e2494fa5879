"""The stacks that kcert knows, where each runs, and how to get it."""

from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from basalt_cert.devices.model import HOST, Device
from basalt_cert.errors import InputError, unknown
from basalt_cert.stacks.model import Stack, StackSpec

FILE = "file"
CALIBRATION = ("baseline", "bad", "good")
ARRAY_KINDS = ("numpy", "cupy")  # what a stack file may ask for


@dataclass(frozen=True)
class Entry:
    module: str
    backends: tuple[str, ...]
    needs: str  # the Python package that it imports
    install: str
    modes: tuple[str, ...] = ()
    default: bool = False
    portable: bool = False  # kcert's own kernels, through the vendor's compiler

    def installed(self) -> bool:
        return find_spec(self.needs) is not None


_GET_CUPY = "pip install 'cupy-cuda13x[ctk]' (cupy-cuda12x for a CUDA 12 driver)"

STACKS = {
    "cuda": Entry("portable", ("cuda",), "cupy", _GET_CUPY, default=True, portable=True),
    "cupy": Entry("cupy", ("cuda",), "cupy", _GET_CUPY, default=True),
    "opencl": Entry("portable", ("opencl",), "pyopencl", "pip install pyopencl", default=True, portable=True),
    "numpy": Entry("numpy", (HOST,), "numpy", "pip install numpy", default=True),
}


def parse_stack(text: str) -> StackSpec:
    if text.lower().endswith(".py"):
        path = Path(text).expanduser()
        if not path.is_file():
            raise InputError(f"{path}: there is no such stack file")
        return StackSpec(FILE, path=str(path.absolute()))
    name, _, mode = text.lower().partition(":")
    if name not in STACKS:
        raise InputError(f"{unknown('stack', name, STACKS)} A stack file's name ends in .py.")
    entry = STACKS[name]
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


def usable_stacks(device: Device) -> list[str]:
    return [name for name, entry in STACKS.items() if device.backend in entry.backends and entry.installed()]


def default_stacks(device: Device) -> list[StackSpec]:
    return [StackSpec(name) for name in usable_stacks(device) if STACKS[name].default]


def load_stack(spec: StackSpec, device: Device) -> Stack:
    """Imports device code, so only the worker calls it."""
    module = (
        "calibration" if spec.kind in CALIBRATION else FILE if spec.kind == FILE else STACKS[spec.kind].module
    )
    stack: Stack = import_module(f"basalt_cert.stacks.{module}").load(spec, device)
    return stack
