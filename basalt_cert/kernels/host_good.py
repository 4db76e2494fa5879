"""Good on the host: NumPy in float32, rounded once."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from basalt_cert.numerics.formats import Array, storage
from basalt_cert.numerics.oracles.pointwise import erfc

Kernel = Callable[..., Any]

_TOO_LONG_FOR_A_LOOP = 1 << 30  # multiplications


def in_float32(kernel: Kernel) -> Kernel:
    """Widen the real arguments, and round the result back to their dtype."""

    @wraps(kernel)
    def widened(*args: Any, **options: Any) -> Any:
        dtype = args[0].dtype
        wider = [a.astype(np.float32) if getattr(a, "dtype", None) is dtype else a for a in args]
        result = kernel(*wider, **options)
        return (
            tuple(part.astype(dtype) for part in result)
            if isinstance(result, tuple)
            else result.astype(dtype)
        )

    return widened


def dot(a: Array, b: Array) -> Array:
    """NumPy's own loop, so that Good does not hang on the BLAS that the `numpy` stack certifies."""
    if a.size * b.shape[-1] > _TOO_LONG_FOR_A_LOOP and np.isfinite(a).all() and np.isfinite(b).all():
        return np.asarray(a @ b)
    return np.asarray(np.einsum("...ik,...kj->...ij", a, b))


def gelu(x: Array) -> Array:
    return np.asarray(x * erfc(x * np.float32(-(0.5**0.5))).astype(np.float32) / 2)


def softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def logsumexp(x: Array) -> Array:
    peak = x.max(axis=-1)
    return np.asarray(peak + np.log(np.exp(x - peak[:, None]).sum(axis=-1)))


def attention(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    scores = dot(q, k.swapaxes(1, 2)) * np.float32(q.shape[-1] ** -0.5)
    return dot(softmax(scores if mask is None else np.where(mask, scores, -np.inf)), v)


def conv2d(x: Array, w: Array) -> Array:
    return np.asarray(np.einsum("bcyxij,ocij->boyx", sliding_window_view(x, w.shape[2:], axis=(2, 3)), w))


def rmsnorm(x: Array, weight: Array, eps: float) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps) * weight)


def layernorm(x: Array, weight: Array, bias: Array, eps: float) -> Array:
    return np.asarray(rmsnorm(x - x.mean(axis=-1, keepdims=True), weight, eps) + bias)


def scatter_add(values: Array, index: Array, rows: int) -> Array:
    sums = np.zeros((rows, values.shape[1]), np.float32)
    np.add.at(sums, index, values)
    return sums


def all_reduce(shards: Array) -> Array:
    return np.tile(shards.sum(axis=0), (len(shards), 1))


_ARITHMETIC: dict[str, Kernel] = {
    "matmul": dot,
    "linear_gelu": lambda a, b, bias: gelu(dot(a, b) + bias),
    "reduce_sum": lambda x: x.sum(axis=-1),
    "reduce_max": lambda x: x.max(axis=-1),
    "variance": lambda x: x.var(axis=-1),
    "cumsum": lambda x: x.cumsum(axis=-1),
    "relu": lambda x: np.maximum(x, 0),
    "exp": np.exp,
    **{
        kernel.__name__: kernel
        for kernel in (
            conv2d,
            attention,
            logsumexp,
            softmax,
            gelu,
            layernorm,
            rmsnorm,
            scatter_add,
            all_reduce,
        )
    },
}

HOST_GOOD: dict[str, Kernel] = {
    **{name: in_float32(kernel) for name, kernel in _ARITHMETIC.items()},
    "cast": lambda x, dtype: x.astype(np.float32).astype(storage(dtype)),
    "matmul_fp8": lambda a, b: dot(a.astype(np.float32), b.astype(np.float32)),
    "transpose": lambda x: x.T.copy(),
    "gather": lambda table, index: table[index],
}
