# mypy: disable-error-code="import-untyped, import-not-found"
"""A driver for Triton that has no GPU behind it. It compiles as usual, and writes each launch down."""

import os
import re
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

from triton import testing
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import CompiledKernel
from triton.runtime.autotuner import Autotuner
from triton.runtime.driver import driver
from triton.runtime.errors import OutOfResources

_STORES_INTEGERS = re.compile(
    r"tt\.(store|atomic|descriptor_(store|reduce|scatter)).*(ptr<|x)[su]?i(8|16|32|64)>"
)


class _Driver:
    def __init__(self) -> None:
        self.is_tuning = False
        self.doubt = ""  # about integers, once a launch that writes some could not be run
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", int(os.environ["KCERT_ARCH"].removeprefix("sm_").rstrip("af")), 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def set_current_device(self, device: object) -> None:
        pass

    def get_active_torch_device(self) -> Any:
        import torch

        return torch.device("cuda", 0)

    def get_device_interface(self) -> Any:
        import torch

        return torch.cuda

    def get_benchmarker(self) -> Callable[..., object]:
        return self.try_once

    def try_once(
        self, launch: Callable[[], object], *_: object, quantiles: Sequence[float] | None = None, **__: object
    ) -> list[float] | float:
        """In place of a benchmark. An autotuner tries every configuration, and here the first wins."""
        self.is_tuning = True
        try:
            launch()
        finally:
            self.is_tuning = False
        return [1.0] * len(quantiles) if quantiles and len(quantiles) > 1 else 1.0

    def _properties(self, device: object) -> dict[str, int]:
        from kcert_torch import PROCESSORS, SHARED_BYTES

        return {
            "max_shared_mem": SHARED_BYTES,
            "multiprocessor_count": PROCESSORS,
            "max_num_regs": 1 << 16,
            "warpSize": 32,
        }

    def load(self, kernel: Any) -> None:
        needed, most = kernel.metadata.shared, self._properties(0)["max_shared_mem"]
        if needed > most:
            raise OutOfResources(needed, most, "shared memory")
        kernel._run, kernel.n_regs, kernel.n_spills = partial(self._launch, kernel), 64, 0

    def _launch(self, kernel: Any, x: int, y: int, z: int, *rest: Any) -> None:
        import torch
        from kcert_interpreter import interpret
        from kcert_launch import Launch

        grid, args = (
            (int(x), int(y), int(z)),
            rest[6:],
        )  # Before them come the stream, the function and hooks.
        if 0 in grid:
            return
        with torch._C.DisableTorchFunction():
            launch = Launch(kernel, grid, args)
            launch.write(self.doubt)
            if self.is_tuning or interpret(kernel.src.fn, grid, args, launch.storages):
                return
            launch.count_as_written()
        if _STORES_INTEGERS.search(kernel.asm.get("ttir") or kernel.asm["ttgir"]):
            self.doubt = f"its integers may come from {kernel.name}, which Triton's interpreter could not run"


def _tune_afresh(tuner: object, key: object, configs: object, try_each: Callable[[], None]) -> bool:
    """A stored choice would hide the other configurations, and ours must never be stored for a GPU to use."""
    try_each()
    return False


def install() -> None:
    stand_in = _Driver()
    driver.set_active(stand_in)
    Autotuner.check_disk_cache = _tune_afresh
    testing.do_bench = testing.do_bench_cudagraph = stand_in.try_once
    CompiledKernel._init_handles = lambda kernel: stand_in.load(kernel)
