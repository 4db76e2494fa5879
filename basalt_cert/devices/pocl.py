"""Makes the embedded PoCL work on processors that are newer than it is.

Its LLVM 14 calls a processor that it does not know "generic", and its compiler then refuses that
name (pocl#1049). Later releases of PoCL read the name from the environment. This one, the newest on
PyPI, does not, so we set the field of its device record that holds it. The layout is that of one exact
binary, and nothing is touched unless that binary is the one that answers.
"""

import ctypes
from pathlib import Path
from typing import Any

from basalt_cert.devices.host import cpu_facts

_BINARY = "libpocl-21062cec.so"  # pocl-binary-distribution 3.0, which pyproject.toml pins
_DRIVER = "3.0-rc2"
_CPU_NAME_OFFSET = 640  # of llvm_cpu in struct _cl_device_id


def name_unknown_cpu(device: Any) -> str:
    """Give the compiler a target if it lacks one. Returns the target, or "" if nothing was needed."""
    if device.driver_version != _DRIVER or not device.version.endswith("x86_64-unknown-linux-gnu-generic"):
        return ""
    maps = Path("/proc/self/maps").read_text(errors="replace").splitlines()
    if {line.rpartition("/")[2] for line in maps if "libpocl" in line} != {_BINARY}:
        return ""
    target = "haswell" if {"avx2", "fma", "f16c"} <= set(cpu_facts().get("flags", "").split()) else "x86-64"
    field = ctypes.c_char_p.from_address(device.int_ptr + _CPU_NAME_OFFSET)
    if field.value == b"generic":
        # Neither name is longer than "generic", so it fits in the string that PoCL allocated.
        ctypes.memmove(field, target.encode() + b"\0", len(target) + 1)
    return target
