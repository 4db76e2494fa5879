"""NumPy's own ops, on the host."""

from typing import Any

import ml_dtypes
import numpy as np
from threadpoolctl import ThreadpoolController

from basalt_cert.devices.model import HOST, Device
from basalt_cert.numerics.formats import Array
from basalt_cert.stacks.model import (
    THREAD_SCHEDULES,
    Forms,
    Memory,
    Stack,
    StackSpec,
    Window,
    ops_in,
    require_type,
)
from basalt_cert.stacks.numpy import calls


class NumpyMemory(Memory):
    on_host = True

    def upload(self, flat: Array) -> Array:
        return flat.copy()

    def overwrite(self, buffer: Array, flat: Array) -> bool:
        buffer[...] = flat
        return True

    def view(self, buffer: Array, window: Window) -> Array:
        return window.of(buffer).view(buffer.dtype)

    def download(self, buffer: Array) -> Array:
        return buffer

    def read(self, result: Any) -> tuple[Array, bool]:
        require_type(result, np.generic if isinstance(result, np.generic) else np.ndarray)
        # The memory itself, so that a subclass can neither put off its work nor answer for it.
        return np.array(result, subok=False), True


class FedMemory(NumpyMemory):
    """For an inference runtime, which is fed dense NumPy arrays and copies them to any other device."""

    layouts = ("offset",)

    def __init__(self, device: str) -> None:
        self.on_host = self.has_guards = device == HOST


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    blas = ThreadpoolController().select(user_api="blas")

    def matmul(a: Array, b: Array, schedule: str | None = None) -> Array:
        with blas.limit(limits=THREAD_SCHEDULES.get(schedule or "")):
            return np.asarray(calls.matmul(a, b))

    versions = {"numpy": np.__version__, "ml_dtypes": ml_dtypes.__version__}
    for library in blas.info():
        versions[library["internal_api"]] = f"{library['version']} {library.get('architecture', '')}".strip()
    return Stack(
        NumpyMemory(),
        {**ops_in(calls, forms), "matmul": matmul},
        dtypes=("float32", "float16"),  # bfloat16 arithmetic would be ml_dtypes' code, not NumPy's
        versions=versions,
        schedules={"matmul": tuple(THREAD_SCHEDULES)},
    )


def memory_on(device: Device) -> Memory:
    return NumpyMemory()
