"""What a library tells kcert about itself. docs/architecture.md shows a whole plug-in."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from packaging.version import InvalidVersion, Version

from basalt_cert.devices.model import HOST, Device

ENTRY_POINTS = "basalt_cert.stacks"  # each names a tuple of `Library`


@dataclass(frozen=True)
class Script:
    """The pieces of a reproducer that are the library's own, as Python source."""

    imports: str
    upload: str  # the NumPy array `flat` as `dtype` on the device
    view: str  # of `buffer`, with `strides` and `offset` in elements
    download: str  # `y` as a NumPy array of doubles
    calls: tuple[str, ...]  # the modules that hold its ops as plain functions
    set_threads: str = ""


@dataclass(frozen=True)
class Library:
    name: str
    module: str  # has load(spec, device, forms), and memory_on(device) if stack files may use its arrays
    maker: str  # whose code its score is about
    needs: str  # the Python package that it imports
    install: str  # how to get that
    backends: tuple[str, ...] = (HOST,)  # the kinds of device that it runs on
    default_on: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    slow_modes: tuple[str, ...] = ()  # in which any call may start a compiler that takes minutes; "" for none
    portable: bool = False  # kcert's own kernels, through the vendor's compiler
    has_arrays: bool = False
    finder: str = ""  # a module whose discover() lists the devices of the back end that has its name
    has_providers: bool = False  # its finder lists the host too, and gives each device the detail "provider"
    has_accelerators: Callable[[], bool] = lambda: True  # this build of it; told without importing it
    is_complete: Callable[[], bool] = lambda: True  # what it needs besides a Python package is there
    script: Script | None = None
    op_set: str = ""  # the start of its own ops' names: aten or onnx
    oldest: str = ""  # the first version of that package that kcert works with

    @property
    def runs_on_host(self) -> bool:
        return HOST in self.backends

    def installed(self) -> bool:
        return find_spec(self.needs) is not None and self.is_complete()

    def reaches(self, device: Device) -> bool:
        fits = (device.backend in self.backends or device.is_found_by(self.name)) and self.installed()
        return fits and (device.backend == HOST or self.has_accelerators())

    def why_too_old(self) -> str:
        with suppress(PackageNotFoundError, InvalidVersion):
            if self.oldest and Version(Version(found := version(self.needs)).base_version) < Version(
                self.oldest
            ):
                return f"{self.needs} {found} is too old: kcert needs {self.oldest} or later"
        return ""
