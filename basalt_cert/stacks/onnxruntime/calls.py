"""ONNX Runtime's ops, each one operator of the ONNX standard."""

from typing import Any

import ml_dtypes
import numpy as np

from basalt_cert.stacks.onnxruntime.sessions import run, type_code

LAST = np.array([-1], np.int64)


def matmul(a: Any, b: Any) -> Any:
    return run("MatMul", a, b)


def bmm(a: Any, b: Any) -> Any:
    return run("MatMul", a, b)


def linear(x: Any, w: Any, bias: Any) -> Any:
    return run("Gemm", x, w, bias, transB=1)


def matmul_int8(a: Any, b: Any) -> Any:
    return run("MatMulInteger", a, b)


def conv2d(x: Any, w: Any) -> Any:
    return run("Conv", x, w)


def conv(x: Any, w: Any, bias: Any, stride: int, padding: int, dilation: int, groups: int) -> Any:
    sliding = {"strides": (stride,) * 2, "pads": (padding,) * 4, "dilations": (dilation,) * 2}
    return run("Conv", x, w, bias, results=1, group=groups, **sliding)


def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return run("MaxPool", x, kernel_shape=(size,) * 2, strides=(stride,) * 2, pads=(padding,) * 4)


def avg_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    sliding = {"kernel_shape": (size,) * 2, "strides": (stride,) * 2, "pads": (padding,) * 4}
    return run("AveragePool", x, results=1, count_include_pad=1, **sliding)


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return run("Attention", q[None], k[None], v[None], *([] if mask is None else [mask]))[0]


def sdpa(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    # `is_causal` starts its mask at the first key, which is the same only for as many queries as keys.
    ahead = k.shape[2] - q.shape[2]
    mask = [np.tri(q.shape[2], k.shape[2], ahead, bool)] if causal and ahead else []
    return run("Attention", q, k, v, *mask, is_causal=int(causal and not ahead), scale=float(scale))


def rope(x: Any, cos: Any, sin: Any) -> Any:
    return run("RotaryEmbedding", x[None], cos[None], sin[None])[0]


def reduce_sum(x: Any) -> Any:
    return run("ReduceSum", x, LAST, keepdims=0)


def reduce_max(x: Any) -> Any:
    return run("ReduceMax", x, LAST, keepdims=0)


def logsumexp(x: Any) -> Any:
    return run("ReduceLogSumExp", x, LAST, keepdims=0)


def cumsum(x: Any) -> Any:
    return run("CumSum", x, np.int64(-1))


def softmax(x: Any) -> Any:
    return run("Softmax", x)


def log_softmax(x: Any) -> Any:
    return run("LogSoftmax", x)


def cross_entropy(logits: Any, target: Any, ignore_index: int) -> Any:
    return run("SoftmaxCrossEntropyLoss", logits, target, ignore_index=ignore_index, reduction="none")


def layernorm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return run("LayerNormalization", x, weight, bias, epsilon=float(eps))


def rmsnorm(x: Any, weight: Any, eps: float) -> Any:
    return run("RMSNormalization", x, weight, epsilon=float(eps))


def groupnorm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    return run("GroupNormalization", x, weight, bias, num_groups=groups, epsilon=float(eps))


def add(a: Any, b: Any) -> Any:
    return run("Add", a, b)


def mul(a: Any, b: Any) -> Any:
    return run("Mul", a, b)


def relu(x: Any) -> Any:
    return run("Relu", x)


def gelu(x: Any) -> Any:
    return run("Gelu", x)


def gelu_tanh(x: Any) -> Any:
    return run("Gelu", x, approximate="tanh")


def silu(x: Any) -> Any:
    return run("Swish", x)


def sigmoid(x: Any) -> Any:
    return run("Sigmoid", x)


def tanh(x: Any) -> Any:
    return run("Tanh", x)


def exp(x: Any) -> Any:
    return run("Exp", x)


def log(x: Any) -> Any:
    return run("Log", x)


def cast(x: Any, dtype: str) -> Any:
    return run("Cast", x, to=type_code(getattr(ml_dtypes, dtype, dtype)))


def transpose(x: Any) -> Any:
    return run("Transpose", x)


def gather(table: Any, index: Any) -> Any:
    return run("Gather", table, index)


def scatter_add(values: Any, index: Any, rows: int) -> Any:
    zeros = np.zeros((rows, values.shape[1]), values.dtype)
    return run("ScatterND", zeros, index[:, None], values, reduction="add")


def argmax(x: Any) -> Any:
    return run("ArgMax", x, axis=-1, keepdims=0)


def topk(x: Any, k: int) -> Any:
    return run("TopK", x, np.array([k], np.int64), results=2)
