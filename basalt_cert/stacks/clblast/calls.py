"""CLBlast's GEMM, through its C interface, on dense row-major PyOpenCL buffers."""

import ctypes
from functools import cache
from typing import Any

import numpy as np

ROW_MAJOR, NO_TRANSPOSE = 101, 111


@cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(name)


def gemm(name: str, queue: Any, dtype: str, m: int, k: int, n: int, a: Any, b: Any, c: Any) -> None:
    """c = a @ b, where each matrix is a pair of a buffer and an offset in elements."""
    size = ctypes.c_size_t

    def scalar(value: float) -> Any:
        return (
            ctypes.c_float(value)
            if dtype == "float32"
            else ctypes.c_ushort(np.float16(value).view("u2").item())
        )

    def matrix(place: Any, columns: int) -> Any:
        return ctypes.c_void_p(place[0].int_ptr), size(place[1]), size(columns)

    status = getattr(library(name), "CLBlastSgemm" if dtype == "float32" else "CLBlastHgemm")(
        *(ROW_MAJOR, NO_TRANSPOSE, NO_TRANSPOSE, size(m), size(n), size(k)),
        *(scalar(1), *matrix(a, k), *matrix(b, n), scalar(0), *matrix(c, n)),
        *(ctypes.byref(ctypes.c_void_p(queue.int_ptr)), None),
    )
    if status:
        raise RuntimeError(f"CLBlast returned status {status}")
