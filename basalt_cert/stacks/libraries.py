"""The libraries that kcert knows: the packages beside this file, and the plug-ins that are installed."""

import pkgutil
import re
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from basalt_cert.devices.model import Device
from basalt_cert.errors import InputError, describe, unknown
from basalt_cert.stacks.model import EVERY_STACK, FILE, StackSpec
from basalt_cert.stacks.plugin import ENTRY_POINTS, Library


@cache
def libraries() -> Mapping[str, Library]:
    packages = (each.name for each in pkgutil.iter_modules([str(Path(__file__).parent)]) if each.ispkg)
    found = [
        each for name in packages for each in getattr(import_module(f"{__package__}.{name}"), "LIBRARIES", ())
    ]
    for entry in entry_points(group=ENTRY_POINTS):
        try:
            found += entry.load()
        except Exception as error:
            raise InputError(f"the plug-in {entry.name} does not load: {describe(error)}") from error
    # kcert's own kernels come first, since they are what calibration ran.
    return {library.name: library for library in sorted(found, key=lambda library: not library.portable)}


def parse_stack(text: str) -> StackSpec:
    if text.lower().endswith(".py"):
        path = Path(text).expanduser()
        if not path.is_file():
            raise InputError(f"{path}: there is no such stack file")
        return StackSpec(FILE, path=str(path.resolve()))
    if text.lower() == EVERY_STACK:
        return StackSpec(EVERY_STACK)
    name, _, mode = text.lower().partition(":")
    if name not in libraries():
        raise InputError(unknown("stack", name, [*libraries(), EVERY_STACK, "FILE.py"]))
    library, mode = libraries()[name], re.sub(r"^fast.?math$", "fast-math", mode)
    if mode and mode not in library.modes:
        raise InputError(
            unknown(f"mode of {name}", mode, library.modes) if library.modes else f"{name} has no modes"
        )
    if not library.installed():
        raise InputError(f"the stack {name} is not installed: {library.install}")
    if problem := library.why_too_old():
        raise InputError(problem)
    return StackSpec(name, mode)


def usable_stacks(device: Device) -> list[str]:
    return [name for name, library in libraries().items() if library.reaches(device)]


def default_stacks(device: Device) -> list[StackSpec]:
    return [
        StackSpec(name) for name in usable_stacks(device) if device.backend in libraries()[name].default_on
    ]
