"""Certify ML kernels on any silicon. The names in `__all__` are public; all else is private."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from basalt_cert.version import __version__

if TYPE_CHECKING:
    from basalt_cert.conformance import assert_conforms
    from basalt_cert.stacks.wrapped import Kernel, output

__all__ = ["Kernel", "__version__", "assert_conforms", "output"]

# Imported on first use, so that `kcert --help` does not wait for NumPy.
_HOMES = {"assert_conforms": "conformance", "Kernel": "stacks.wrapped", "output": "stacks.wrapped"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
