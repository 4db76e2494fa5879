"""The Bad kernels of the host: the faults of bad.c, in NumPy."""

from collections import Counter
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import as_strided

from basalt_cert.contract.faults import AWAITED_RANKS
from basalt_cert.numerics.formats import Array, storage
from basalt_cert.numerics.primitives import dot, gelu
from basalt_cert.stacks.calibration.derived import cut, flushed
from basalt_cert.stacks.model import Kernel
from basalt_cert.stacks.portable.tensor import dense_strides

SCHEDULES = {"one_group_size_drops_tail": ("group16", "group64")}


def in_float32(kernel: Kernel) -> Kernel:
    """Widen the arguments, and round the result back to their dtype."""
    return lambda *args, **options: kernel(*(a.astype(np.float32) for a in args), **options).astype(
        args[0].dtype
    )


def all_reduce(shards: Array) -> Array:
    return np.tile(shards.sum(axis=0), (len(shards), 1))


def _half(x: Array) -> Array:
    return x.astype(np.float16).astype(np.float32)


def _serial_sum(x: Array) -> Array:
    return x.cumsum(axis=-1)[:, -1]


def _blocks(x: Array, size: int) -> list[Array]:
    return np.hsplit(x, range(size, x.shape[1], size))


def _terms(a: Array, b: Array) -> Array:
    return np.asarray(a[:, :, None] * b)


def _narrow_partial_sums(x: Array) -> Array:
    total = np.zeros(len(x), np.float32)
    for block in _blocks(x, 256):
        total = _half(total) + block.sum(axis=-1)
    return total


def _tanh_gelu(x: Array) -> Array:
    return np.asarray(0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x**3))))


def _drops_tail(x: Array, schedule: str | None = None) -> Array:
    return np.asarray((x[:, : x.shape[1] // 16 * 16] if schedule == "group16" else x).sum(axis=-1))


def _unawaited_copy(shards: Array) -> Array:
    landed = np.arange(len(shards))[:, None] < AWAITED_RANKS
    return all_reduce(np.where(landed, shards, np.nan))


def _as_if_dense(x: Array, extra: int = 0) -> Array:
    """The memory from the start of `x` on. It stays inside the guard bands that kcert allocated."""
    return as_strided(x, (x.size + extra,), (x.itemsize,))


def _writes_past_end(x: Array) -> Array:
    # NumPy allocates the result, so here the stray store goes past the input.
    if x.strides == tuple(stride * x.itemsize for stride in dense_strides(x.shape)):
        _as_if_dense(x, -x.size % 4)[x.size :] = 0
    return np.asarray(np.maximum(x, x.dtype.type(0)))


_IN_FLOAT32: dict[str, Kernel] = {
    "narrow_accumulator": lambda x: _serial_sum(x.astype(np.float16)),
    "tf32_inputs": lambda a, b: dot(cut(a, 11), cut(b, 11)),
    "softmax_without_max": lambda x: np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True),
    "one_pass_variance": lambda x: (x * x).mean(axis=-1) - x.mean(axis=-1) ** 2,
    "flush_on_load": lambda a, b: dot(flushed(a), flushed(b)),
    "flush_results": lambda x: flushed(np.exp(x)),
    "hidden_half": lambda x: _half(x).sum(axis=-1),
    "absolute_cutoff": lambda a, b: np.where(np.abs(_terms(a, b)) < 1e-5, 0, _terms(a, b)).sum(axis=1),
    "lost_carry": lambda x: np.hstack([block.cumsum(axis=-1) for block in _blocks(x, 1024)]),
    "narrow_partial_sums": _narrow_partial_sums,
    "half_wire": lambda shards: all_reduce(_half(shards)),
    "unawaited_copy": _unawaited_copy,
    "narrow_epilogue": lambda a, b, bias: gelu(_half(dot(a, b)) + bias),
    "tanh_epilogue": lambda a, b, bias: _tanh_gelu(dot(a, b) + bias),
    "one_group_size_drops_tail": _drops_tail,
    "whole_tiles_only": lambda a, b: dot(a[:, : len(b) // 8 * 8], b[: len(b) // 8 * 8]),
    "max_drops_nan": lambda x: np.fmax.reduce(x, axis=-1),
    "skips_zero_terms": lambda a, b: np.where(a[:, :, None] == 0, 0, _terms(a, b)).sum(axis=1),
}

_AS_GIVEN: dict[str, Kernel] = {
    "truncating_cast": lambda x, dtype: cut(x, 8 if dtype == "bfloat16" else 11).astype(storage(dtype)),
    "assumes_contiguous": lambda x: np.maximum(_as_if_dense(x).reshape(x.shape), x.dtype.type(0)),
    "overwrites_input": lambda x: np.maximum(x, x.dtype.type(0), out=x).copy(),
    "writes_past_end": _writes_past_end,
    "silent_wrap": lambda table, index: table[index % len(table)],
}


def _rotating_order(calls: Counter[object], x: Array) -> Array:
    calls[x.shape] += 1
    return _serial_sum(np.roll(x, 1 - calls[x.shape], axis=-1))


def _tuning_trial_added(calls: Counter[object], a: Array, b: Array) -> Array:
    calls[a.shape, b.shape] += 1
    return np.asarray(dot(a, b) * (2 if calls[a.shape, b.shape] == 1 and len(b) > 64 else 1))


def _reused_output(kept: dict[object, Array], x: Array) -> Array:
    out = kept.setdefault((x.dtype, x.shape), np.empty(x.shape, x.dtype))
    return np.asarray(np.maximum(x, x.dtype.type(0), out=out))


def bad_kernel(fault: str) -> Kernel:
    """A new instance each time, since some of them remember their calls."""
    remembering: dict[str, Kernel] = {
        "rotating_order": in_float32(partial(_rotating_order, Counter())),
        "tuning_trial_added": in_float32(partial(_tuning_trial_added, Counter())),
        "reused_output": partial(_reused_output, {}),
    }
    return in_float32(_IN_FLOAT32[fault]) if fault in _IN_FLOAT32 else (_AS_GIVEN | remembering)[fault]
