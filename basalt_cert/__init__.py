"""Certify ML kernels on any silicon. The names in `__all__` are public, and a plug-in's in the manual."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from basalt_cert.version import __version__

if TYPE_CHECKING:
    from basalt_cert.api.conformance import assert_conforms
    from basalt_cert.api.guarding import guard
    from basalt_cert.numerics.freivalds.check import MatmulCheck, check_matmul
    from basalt_cert.ops.users import op
    from basalt_cert.stacks.portable.wrapped import Kernel, output

__all__ = ["Kernel", "MatmulCheck", "__version__", "assert_conforms", "check_matmul", "guard", "op", "output"]

# Imported on first use, so that `kcert --help` does not wait for NumPy.
_HOMES = {
    "assert_conforms": "api.conformance",
    "guard": "api.guarding",
    "op": "ops.users",
    **dict.fromkeys(("check_matmul", "MatmulCheck"), "numerics.freivalds.check"),
    **dict.fromkeys(("Kernel", "output"), "stacks.portable.wrapped"),
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
