"""The few things that NumPy, CuPy and PyTorch spell differently."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import Array


class Library:
    """NumPy's way, and the base of the others."""

    name = "numpy"
    xp: Any = np

    def plain(self, x: Any) -> Any:
        return np.asarray(x)

    def dtype(self, x: Any) -> str:
        return str(x.dtype.name)

    def device(self, x: Any) -> str:
        return "cpu"

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype, copy=False)

    def sum_of_squares(self, x: Any, axis: int) -> Any:
        x = self.cast(x, "float32")
        return self.xp.einsum("...ij,...ij->...i" if axis == -1 else "...ij,...ij->...j", x, x)

    def beside(self, other: Any, values: Array) -> Any:
        return self.xp.asarray(values)

    def host(self, x: Any) -> Array:
        return np.asarray(x)

    @contextmanager
    def working_on(self, x: Any) -> Iterator[None]:
        with np.errstate(all="ignore"):
            yield


class _CuPy(Library):
    name = "cupy"

    def __init__(self) -> None:
        self.xp = sys.modules["cupy"]

    def plain(self, x: Any) -> Any:
        return x

    def sum_of_squares(self, x: Any, axis: int) -> Any:
        """In one pass: CuPy's einsum makes a copy of the matrix first."""
        kernel = self.xp.ReductionKernel(
            "T x", "float32 y", "float(x) * float(x)", "a + b", "y = a", "0", "squares"
        )
        return kernel(x, axis=axis)

    def device(self, x: Any) -> str:
        return f"cuda:{x.device.id}"

    def host(self, x: Any) -> Array:
        return np.asarray(x.get())

    @contextmanager
    def working_on(self, x: Any) -> Iterator[None]:
        with np.errstate(all="ignore"), x.device:
            yield


class _Torch(Library):
    name = "torch"

    def __init__(self) -> None:
        self.xp = sys.modules["torch"]

    def plain(self, x: Any) -> Any:
        if x.layout != self.xp.strided or x.is_meta:
            raise ValueError("check_matmul needs dense tensors that hold values")
        return x.detach()

    def dtype(self, x: Any) -> str:
        return str(x.dtype).removeprefix("torch.")

    def device(self, x: Any) -> str:
        return str(x.device)

    def cast(self, x: Any, dtype: str) -> Any:
        lacks_float64 = dtype == "float64" and x.device.type == "mps"
        return (x.cpu() if lacks_float64 else x).to(getattr(self.xp, dtype))

    def sum_of_squares(self, x: Any, axis: int) -> Any:
        return self.xp.linalg.vector_norm(x, dim=axis, dtype=self.xp.float32) ** 2

    def beside(self, other: Any, values: Array) -> Any:
        return self.xp.from_numpy(values).to(other.device)

    def host(self, x: Any) -> Array:
        return np.asarray(x.cpu().numpy())

    @contextmanager
    def working_on(self, x: Any) -> Iterator[None]:
        kind = x.device.type
        casts = self.xp.amp.is_autocast_available(kind)
        with np.errstate(all="ignore"), self.xp.autocast(kind, enabled=False) if casts else nullcontext():
            yield


def library_of(x: object, name: str) -> Library:
    """An array of a library can exist only if the library has been imported, so none is imported here."""
    if isinstance(x, np.ndarray):
        return Library()
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _Torch()
    if (cupy := sys.modules.get("cupy")) and isinstance(x, cupy.ndarray):
        return _CuPy()
    raise TypeError(f"{name} is a {type(x).__name__}, not a NumPy, CuPy or PyTorch array")
