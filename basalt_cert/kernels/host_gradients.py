"""Good's backward passes on the host, in closed form."""

import numpy as np

from basalt_cert.kernels.host_good import Kernel, dot, in_float32, scatter_add, softmax
from basalt_cert.numerics.formats import Array

Gradients = tuple[Array, ...]


def _through_softmax(p: Array, dy: Array) -> Array:
    return np.asarray(p * (dy - (p * dy).sum(axis=-1, keepdims=True)))


def _attention(q: Array, k: Array, v: Array, mask: Array | None, dy: Array) -> Gradients:
    scale = np.float32(q.shape[-1] ** -0.5)
    scores = dot(q, k.swapaxes(1, 2)) * scale
    p = softmax(scores if mask is None else np.where(mask, scores, -np.inf))
    ds = _through_softmax(p, dot(dy, v.swapaxes(1, 2))) * scale
    return dot(ds, k), dot(ds.swapaxes(1, 2), q), dot(p.swapaxes(1, 2), dy)


def _rmsnorm(x: Array, weight: Array, eps: float, dy: Array) -> Gradients:
    scale = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    unit, g = x * scale, dy * weight
    return scale * (g - unit * (g * unit).mean(axis=-1, keepdims=True)), (dy * unit).sum(axis=0)


def _layernorm(x: Array, weight: Array, bias: Array, eps: float, dy: Array) -> Gradients:
    dx, dweight = _rmsnorm(x - x.mean(axis=-1, keepdims=True), weight, eps, dy)
    return dx - dx.mean(axis=-1, keepdims=True), dweight, dy.sum(axis=0)


HOST_GRADIENTS: dict[str, Kernel] = {
    "matmul_backward": in_float32(lambda a, b, dy: (dot(dy, b.T), dot(a.T, dy))),
    "attention_backward": in_float32(_attention),
    "softmax_backward": in_float32(lambda x, dy: (_through_softmax(softmax(x), dy),)),
    "layernorm_backward": in_float32(_layernorm),
    "rmsnorm_backward": in_float32(_rmsnorm),
    "gather_backward": in_float32(lambda table, index, dy: (scatter_add(dy, index, len(table)),)),
}
