"""NumPy's own ops, on the host."""

from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from threadpoolctl import ThreadpoolController

from basalt_cert.devices.model import Device
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.stacks.model import Memory, Stack, StackSpec, Window, require_type

THREAD_COUNTS = (1, 2, 3, 4)


class NumpyMemory(Memory):
    on_host = True

    def upload(self, flat: Array) -> Array:
        return flat.copy()

    def overwrite(self, buffer: Array, flat: Array) -> bool:
        buffer[...] = flat
        return True

    def view(self, buffer: Array, window: Window) -> Array:
        size = buffer.itemsize
        raw: Array = np.ndarray(
            window.shape,
            f"u{size}",
            buffer.view(np.uint8),
            window.offset * size,
            [s * size for s in window.strides],
        )
        return raw.view(buffer.dtype)

    def download(self, buffer: Array) -> Array:
        return buffer

    def read(self, result: Any) -> tuple[Array, bool]:
        require_type(result, np.ndarray)
        return result.copy(), True


def array_ops(xp: Any) -> dict[str, Callable[..., Any]]:
    """The ops that NumPy ships. CuPy ships the same under the same names."""

    def scatter_add(values: Any, index: Any, rows: int) -> Any:
        sums = xp.zeros((rows, values.shape[1]), values.dtype)
        xp.add.at(sums, index, values)
        return sums

    return {
        "matmul": xp.matmul,
        "reduce_sum": lambda x: xp.sum(x, axis=-1),
        "reduce_max": lambda x: xp.max(x, axis=-1),
        "variance": lambda x: xp.var(x, axis=-1),
        "cumsum": lambda x: xp.cumsum(x, axis=-1),
        "relu": lambda x: xp.maximum(x, 0),
        "exp": xp.exp,
        "cast": lambda x, dtype: x.astype(storage(dtype)),
        "transpose": lambda x: xp.ascontiguousarray(x.T),
        "gather": lambda table, index: table[index],
        "scatter_add": scatter_add,
    }


def load(spec: StackSpec, device: Device) -> Stack:
    blas = ThreadpoolController().select(user_api="blas")

    def matmul(a: Array, b: Array, schedule: str | None = None) -> Array:
        with blas.limit(limits=int(schedule.removeprefix("threads")) if schedule else None):
            return np.asarray(np.matmul(a, b))

    versions = {"numpy": np.__version__, "ml_dtypes": ml_dtypes.__version__}
    for library in blas.info():
        versions[library["internal_api"]] = f"{library['version']} {library.get('architecture', '')}".strip()
    return Stack(
        NumpyMemory(),
        {**array_ops(np), "matmul": matmul},
        dtypes=("float32", "float16"),  # bfloat16 arithmetic would be ml_dtypes' code, not NumPy's
        versions=versions,
        schedules={"matmul": tuple(f"threads{count}" for count in THREAD_COUNTS)},
    )


def memory_on(device: Device) -> Memory:
    return NumpyMemory()
