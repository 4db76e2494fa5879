"""What the imitations share. The ops work in float64 and leave the one rounding to their caller."""

import numpy as np
from numpy.lib.stride_tricks import as_strided


def wide(x):
    return np.asarray(x).astype(np.float64)


def as_if_dense(x):
    """What a kernel reads that ignores strides. It stays between the view's first and last element."""
    span = sum((n - 1) * stride for n, stride in zip(x.shape, x.strides, strict=True)) + x.itemsize
    if min(x.strides) < 0 or span < x.nbytes:
        return x
    bits = x.view(f"u{x.itemsize}")
    return as_strided(bits, (x.size,), (x.itemsize,)).reshape(x.shape).view(x.dtype)


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def log_softmax(x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normalise(x, eps):
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + eps)


def per_head(x, q):
    return np.repeat(wide(x), q.shape[1] // x.shape[1], 1)


def scores(q, k, causal, scale):
    s = wide(q) @ per_head(k, q).swapaxes(2, 3) * scale
    queries, keys = s.shape[2:]
    return np.where(np.tri(queries, keys, keys - queries, bool), s, -np.inf) if causal else s


def sdpa(q, k, v, causal, scale):
    return softmax(scores(q, k, causal, scale)) @ per_head(v, q)


def slots(cache, pages, count):
    """The first slots of a sequence, as [G, count, D]."""
    used = cache[pages[: -(-count // cache.shape[1])]]
    return wide(used.reshape(-1, *cache.shape[2:])[:count]).swapaxes(0, 1)


def paged_attention(q, k_cache, v_cache, table, lengths, scale):
    y = np.empty(q.shape)
    for b, length in enumerate(lengths.tolist()):
        k, v = slots(k_cache, table[b], length), slots(v_cache, table[b], length)
        grouped = wide(q[b]).reshape(len(k), -1, q.shape[2])
        y[b] = (softmax(grouped @ k.swapaxes(1, 2) * scale) @ v).reshape(q.shape[1:])
    return y


def taps(x, height, width, stride, padding, dilation=1):
    """For each place in a window, that place and the elements it meets."""
    padded = np.pad(wide(x), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    rows, columns = padded.shape[2] - dilation * (height - 1), padded.shape[3] - dilation * (width - 1)
    for i, j in np.ndindex(height, width):
        yield i, j, padded[:, :, i * dilation :, j * dilation :][:, :, :rows:stride, :columns:stride]


def conv(x, w, bias, stride, padding, dilation, groups):
    grouped, y = wide(w).reshape(groups, -1, *w.shape[1:]), 0
    for i, j, met in taps(x, *w.shape[2:], stride, padding, dilation):
        y = y + np.ascontiguousarray(grouped[..., i, j]) @ met.reshape(len(x), groups, w.shape[1], -1)
    y = y.reshape(len(x), len(w), *met.shape[2:])
    return y if bias is None else y + wide(bias)[:, None, None]


def dequantise(q, scales):
    return wide(q) * np.repeat(wide(scales), len(q) // len(scales), 0)


def matmul_fp8_scaled(a, b, a_scales, b_scales):
    return dequantise(a.T, a_scales.T).T @ dequantise(b, b_scales)
