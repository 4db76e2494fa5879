"""CLBlast, the OpenCL BLAS."""

import ctypes.util
import os
from functools import cache

from basalt_cert.stacks.plugin import Library


@cache
def clblast_library() -> str:
    return os.environ.get("KCERT_CLBLAST") or ctypes.util.find_library("clblast") or ""


LIBRARIES = (
    Library(
        "clblast",
        f"{__name__}.stack",
        maker="the CLBlast project",
        needs="pyopencl",
        install="apt install libclblast1, or set KCERT_CLBLAST to the library's path",
        backends=("opencl",),
        default_on=("opencl",),
        slow_modes=("",),
        is_complete=lambda: bool(clblast_library()),
    ),
)
