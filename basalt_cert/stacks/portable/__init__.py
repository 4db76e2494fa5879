"""kcert's own kernels, Good and Bad: one C source, through the compiler and runtime of CUDA or OpenCL."""

from basalt_cert.stacks.cupy import GET_CUPY
from basalt_cert.stacks.plugin import Library

FAST_MATH = "fast-math"
BACKENDS = ("cuda", "opencl")

LIBRARIES = tuple(
    Library(
        backend,
        f"{__name__}.stack",
        maker="kcert",
        needs=needs,
        install=install,
        backends=(backend,),
        default_on=(backend,),
        modes=(FAST_MATH,),
        portable=True,
        has_arrays=True,
        finder=f"basalt_cert.devices.{backend}",
    )
    for backend, needs, install in (
        ("cuda", "cupy", GET_CUPY),
        ("opencl", "pyopencl", "pip install pyopencl"),
    )
)
