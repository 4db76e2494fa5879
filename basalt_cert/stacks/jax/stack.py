"""JAX's own ops, on the host or on any accelerator that it reaches."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import jax
import jaxlib
import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.errors import describe
from basalt_cert.home import cache_dir
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, Array, bits_of, storage
from basalt_cert.ops.model import MAX_RANKS
from basalt_cert.stacks.jax import calls
from basalt_cert.stacks.model import (
    Forms,
    Kernel,
    MalformedResult,
    Memory,
    NotDifferentiable,
    Stack,
    StackSpec,
    Window,
    gradients,
    ops_in,
)

_SHAPES_IN_MEMORY = 400  # JAX keeps every executable, at megabytes each.


@dataclass
class _Copied:
    flat: Array
    window: Window | None = None
    array: Any = None


class JaxMemory(Memory):
    """JAX has no views and nothing to write through, so its arrays are dense copies."""

    has_guards, layouts = False, ()
    compiles_each_shape = True

    def __init__(self, device: Device) -> None:
        platform, _, index = device.framework_name("jax").partition(":")
        self.on_host = platform == "cpu"
        self.device = jax.local_devices(backend=platform)[int(index or 0)]
        self.index_bits = 64 if jax.config.jax_enable_x64 else 32
        self._windows: set[Window] = set()
        jax.config.update("jax_default_device", self.device)

    def upload(self, flat: Array) -> _Copied:
        return _Copied(flat)

    def overwrite(self, buffer: _Copied, flat: Array) -> bool:
        return False

    def view(self, buffer: _Copied, window: Window) -> Any:
        self._windows.add(window)
        if len(self._windows) > _SHAPES_IN_MEMORY:
            self._windows.clear()
            jax.clear_caches()
        buffer.window = window
        buffer.array = jax.device_put(window.of(buffer.flat).view(buffer.flat.dtype).copy(), self.device)
        return buffer.array

    def download(self, buffer: _Copied) -> Array:
        """What the device holds now. An input that was donated is gone, which counts as overwritten."""
        assert buffer.window
        flat = buffer.flat.copy()
        cells = buffer.window.of(flat)
        cells[...] = ~cells if buffer.array.is_deleted() else bits_of(np.asarray(buffer.array))
        return flat

    def read(self, result: Any) -> tuple[Array, bool]:
        if not type(result).__module__.startswith("jax") or not isinstance(result, jax.Array):
            raise MalformedResult(
                f"returned a {type(result).__module__}.{type(result).__name__}, not a jax.Array"
            )
        if {device.platform for device in result.devices()} != {self.device.platform}:
            raise MalformedResult(f"returned an array that is not on {self.device}")
        return np.array(result), True

    def backward(self, op: Kernel, places: tuple[int, ...], count: int, *args: Any) -> Any:
        """Only the backward pass itself can fail. A forward pass that JAX cannot trace offers none."""
        try:
            pull_back = calls.recorded(op, places, args[:count])
        except Exception as error:
            raise NotDifferentiable(describe(error)) from error
        return pull_back(args[count:])


def memory_on(device: Device) -> JaxMemory:
    return JaxMemory(device)


def load(spec: StackSpec, device: Device, forms: Forms) -> Stack:
    with suppress(RuntimeError):  # Too late if this process has used JAX; there are then fewer ranks.
        jax.config.update("jax_num_cpu_devices", MAX_RANKS)
    # Every shape is a compilation. XLA keys this cache by program, flags, version and device.
    jax.config.update("jax_compilation_cache_dir", str(cache_dir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    memory, plain = JaxMemory(device), ops_in(calls, forms)
    plain |= gradients(plain, calls.backward, forms)
    ops = {name: op if name == "all_reduce" else calls.in_mode(op, spec.mode) for name, op in plain.items()}
    if spec.mode == "eager":  # Only jit fuses.
        del ops["linear_gelu"]
    if not hasattr(jax.lax, "scaled_dot"):  # Older releases lack it.
        del ops["matmul_mxfp4"], ops["matmul_nvfp4"]
    if (ranks := jax.local_device_count(memory.device.platform)) == 1:
        del ops["all_reduce"]
    versions = {"jax": jax.__version__, "jaxlib": jaxlib.__version__}
    return Stack(memory, ops, DTYPES + FP8_DTYPES, versions, lacks=_lacks(ops["attention"]), ranks=ranks)


def _lacks(attention: Callable[..., Any]) -> frozenset[tuple[str, str]]:
    """Attention asks for a dot algorithm by dtype, which a back end may openly refuse to compile."""
    lacks = set()
    for dtype in DTYPES[1:]:
        x = jax.device_put(np.ones((2, 8, 8), storage(dtype)))
        try:
            attention(x, x, x, None)
        except (ValueError, RuntimeError) as error:
            if re.search("not supported|unsupported", str(error), re.IGNORECASE):
                lacks |= {(op + end, dtype) for op in ("attention", "sdpa") for end in ("", "_backward")}
    return frozenset(lacks)
