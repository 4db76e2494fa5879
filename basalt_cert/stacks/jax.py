"""JAX's own ops, on the host or on any accelerator that it reaches."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jaxlib
import numpy as np

from basalt_cert.devices.model import Device
from basalt_cert.home import cache_dir
from basalt_cert.numerics.formats import DTYPES, FP8_DTYPES, Array, storage
from basalt_cert.numerics.ops import MAX_RANKS, OPS
from basalt_cert.stacks.calls import jax as calls
from basalt_cert.stacks.model import MalformedResult, Memory, Stack, StackSpec, Window, ops_in

_SHAPES_IN_MEMORY = 400  # JAX keeps every executable, at megabytes each.


class JaxMemory(Memory):
    """JAX has no views and nothing to write through, so its arrays are dense copies."""

    compiles_each_shape = True

    def __init__(self, device: Device) -> None:
        platform, _, index = device.framework_name("jax").partition(":")
        self.on_host = platform == "cpu"
        self.device = jax.local_devices(backend=platform)[int(index or 0)]
        self.index_bits = 64 if jax.config.jax_enable_x64 else 32
        self._windows: set[Window] = set()
        jax.config.update("jax_default_device", self.device)

    def upload(self, flat: Array) -> Array:
        return flat

    def overwrite(self, buffer: Array, flat: Array) -> bool:
        return False

    def view(self, buffer: Array, window: Window) -> Any:
        self._windows.add(window)
        if len(self._windows) > _SHAPES_IN_MEMORY:
            self._windows.clear()
            jax.clear_caches()
        return jax.device_put(window.of(buffer).view(buffer.dtype).copy(), self.device)

    def download(self, buffer: Array) -> Array:
        return buffer

    def read(self, result: Any) -> tuple[Array, bool]:
        if not type(result).__module__.startswith("jax") or not isinstance(result, jax.Array):
            raise MalformedResult(
                f"returned a {type(result).__module__}.{type(result).__name__}, not a jax.Array"
            )
        if {device.platform for device in result.devices()} != {self.device.platform}:
            raise MalformedResult(f"returned an array that is not on {self.device}")
        return np.array(result), True

    def backward(self, op: Callable[..., Any]) -> Callable[..., Any]:
        return partial(calls.backward, op)


def memory_on(device: Device) -> JaxMemory:
    return JaxMemory(device)


def load(spec: StackSpec, device: Device) -> Stack:
    with suppress(RuntimeError):  # Too late if this process has used JAX; there are then fewer ranks.
        jax.config.update("jax_num_cpu_devices", MAX_RANKS)
    # Every shape is a compilation. XLA keys this cache by program, flags, version and device.
    jax.config.update("jax_compilation_cache_dir", str(cache_dir("jax")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    memory, plain = JaxMemory(device), ops_in(calls)
    plain |= {
        op.name: memory.backward(plain[op.backward_of]) for op in OPS.values() if op.backward_of in plain
    }
    ops = {name: op if name == "all_reduce" else calls.in_mode(op, spec.mode) for name, op in plain.items()}
    if spec.mode == "eager":  # Only jit fuses.
        del ops["linear_gelu"]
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
            if "not supported" in str(error):
                lacks |= {("attention", dtype), ("attention_backward", dtype)}
    return frozenset(lacks)
