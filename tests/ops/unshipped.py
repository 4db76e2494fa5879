"""Ops that kcert does not ship, each given only as the reference that a kernel's author would write."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from basalt_cert import op

ROWS = "[R, N]"


def torch_op(sizes=None, **inputs):
    return op(inputs=inputs, arrays="torch", sizes=sizes)


def numpy_op(sizes=None, **inputs):
    return op(inputs=inputs, sizes=sizes)


# ---- Gated activations


@torch_op(x=ROWS, gate=ROWS, beta=[1.0, 1.702])
def swiglu(x, gate, beta):
    return x * gate * torch.sigmoid(beta * gate)


@torch_op(x="[R, 2*N]")
def geglu(x):
    value, gate = x.chunk(2, dim=-1)
    return value * F.gelu(gate, approximate="tanh")


@numpy_op(x=ROWS, gate=ROWS)
def squared_reglu(x, gate):
    return x * np.maximum(gate, 0) ** 2


@torch_op(x=ROWS, cap=[30.0, 50.0])
def softcap(x, cap):
    return cap * torch.tanh(x / cap)


@torch_op(x=ROWS)
def mish(x):
    return x * torch.tanh(F.softplus(x))


# ---- Fused add and norm


@torch_op(x=ROWS, residual=ROWS, weight="[N]", eps=[1e-6, 1e-5])
def add_rms_norm(x, residual, weight, eps):
    total = x + residual
    wide = total.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype) * weight, total


@torch_op(x=ROWS, residual=ROWS, weight="[N]", bias="[N]", eps=[1e-5, 1e-6])
def add_layer_norm(x, residual, weight, bias, eps):
    return F.layer_norm(x + residual, x.shape[-1:], weight, bias, eps)


@numpy_op(x=ROWS, weight="[N]", eps=[1e-6, 1e-5])
def gemma_norm(x, weight, eps):
    wide = x.astype(np.float32)
    return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + eps) * (1 + weight)).astype(x.dtype)


@torch_op(x=ROWS)
def l2_normalise(x):
    return F.normalize(x.float(), dim=-1).to(x.dtype)


# ---- Losses


@torch_op(logits=ROWS, target="int64[R] in 0..N-1", smoothing=[0.0, 0.1])
def smoothed_cross_entropy(logits, target, smoothing):
    return F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)


@torch_op(student=ROWS, teacher=ROWS, temperature=[1.0, 2.0])
def distillation(student, teacher, temperature):
    log_p, log_q = (F.log_softmax(each / temperature, -1) for each in (teacher, student))
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@numpy_op(x=ROWS, y=ROWS, delta=[1.0, 0.5])
def huber(x, y, delta):
    gap = np.abs(x - y)
    return np.where(gap < delta, 0.5 * gap * gap, delta * (gap - 0.5 * delta)).sum(-1)


@torch_op(logits=ROWS, target="[R, N] in 0..1")
def binary_cross_entropy(logits, target):
    return F.binary_cross_entropy_with_logits(logits, target, reduction="none").mean(-1)


@numpy_op(a=ROWS, b=ROWS)
def squared_distance(a, b):
    return ((a - b) ** 2).sum(axis=-1)


# ---- Routing


@torch_op(logits="[R, E]", k=[2, 4], sizes={"E": [8, 16, 64, 70]})
def route(logits, k):
    weights, experts = torch.softmax(logits.float(), -1).topk(k, -1)
    return weights / weights.sum(-1, keepdim=True), experts


@torch_op(outputs="[R, E, N]", weights="[R, E]")
def combine_experts(outputs, weights):
    return (outputs * weights[..., None]).sum(1)


@torch_op(table="[V, N]", index="int64[R, L] in 0..V-1")
def embedding_bag(table, index):
    return F.embedding(index, table).sum(1)


@numpy_op(x="[R, K]", experts="[E, K, N]", chosen="int64[R] in 0..E-1")
def grouped_product(x, experts, chosen):
    return (x[:, None] @ experts[chosen])[:, 0].astype(x.dtype)


# ---- Optimiser steps


@torch_op(p="[N]", g="[N]", m="[N]", lr=[0.1, 0.01], momentum=[0.9, 0.99])
def nesterov(p, g, m, lr, momentum):
    m = momentum * m + g
    return p - lr * (g + momentum * m), m


@numpy_op(p="[N]", g="[N]", m="[N]", lr=[0.1, 0.01])
def lion(p, g, m, lr):
    return p - lr * np.sign(0.9 * m + 0.1 * g), 0.99 * m + 0.01 * g


@numpy_op(p="[N]", g="[N]", v="[N] in 0..4", eps=[1e-3, 1e-8])
def rmsprop(p, g, v, eps):
    v = 0.9 * v + 0.1 * g * g
    return p - 0.01 * g / (np.sqrt(v) + eps), v


# ---- Quantisers


@torch_op(x=ROWS)
def quantize_int8(x):
    scale = x.float().abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (x.float() / scale).round().clamp(-127, 127).to(torch.int8), scale


@numpy_op(q="int8[R, N]", scale="[R]", zero="int8[R] in -8..7")
def dequantize(q, scale, zero):
    return (q.astype(scale.dtype) - zero[:, None].astype(scale.dtype)) * scale[:, None]


@torch_op(x=ROWS, step=[0.125, 0.1])
def fake_quantize(x, step):
    return torch.round(x / step).clamp(-128, 127) * step


# ---- Scans


@torch_op(x="[R, T]", decay="[R, T] in 0.5..1")
def linear_recurrence(x, decay):
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = decay[:, t] * state + x[:, t]
        states.append(state)
    return torch.stack(states, 1)


@numpy_op(x=ROWS, keep="bool[R, N]")
def masked_suffix_sum(x, keep):
    return np.where(keep, x, 0)[:, ::-1].cumsum(-1)[:, ::-1]


@torch_op(x="[B, C, T]", w="[C, 4]")
def causal_conv(x, w):
    return F.silu(F.conv1d(F.pad(x, (3, 0)), w[:, None], groups=len(w)))


# ---- Products


@torch_op(x="[M, K]", w="[N, K]", a="[4, K]", b="[N, 4]", alpha=[0.5, 2.0])
def lora(x, w, a, b, alpha):
    return x @ w.T + alpha * (x @ a.T) @ b.T


@torch_op(q="[S, D]", k="[T, D]", v="[T, D]", slope=[0.25, 0.0625])
def alibi_attention(q, k, v, slope):
    distance = (torch.arange(len(q))[:, None] - torch.arange(len(k))).abs()
    scores = (q @ k.T).float() / math.sqrt(q.shape[-1]) - slope * distance
    return torch.softmax(scores, -1).to(v.dtype) @ v
