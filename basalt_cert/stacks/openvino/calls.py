"""OpenVINO's ops, each one operation of its opset 15."""

from typing import Any

import numpy as np

from basalt_cert.stacks.openvino.models import TYPES, run


def matmul(a: Any, b: Any) -> Any:
    return run("matmul", a, b, transpose_a=False, transpose_b=False)


def bmm(a: Any, b: Any) -> Any:
    return matmul(a, b)


def sliding(stride: int, padding: int) -> Any:
    return {"strides": (stride,) * 2, "pads_begin": (padding,) * 2, "pads_end": (padding,) * 2}


def conv2d(x: Any, w: Any) -> Any:
    # The plug-ins need to know the channels and the filters' shape.
    return run("convolution", x, w, fixed=[(1,), range(4)], dilations=(1, 1), **sliding(1, 0))


def max_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return run("max_pool", x, kernel_shape=(size, size), dilations=(1, 1), **sliding(stride, padding))


def avg_pool(x: Any, size: int, stride: int, padding: int) -> Any:
    return run("avg_pool", x, kernel_shape=(size, size), exclude_pad=False, **sliding(stride, padding))


def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    masks = [] if mask is None else [mask]
    return run("scaled_dot_product_attention", q[None], k[None], v[None], *masks)[0]


def sdpa(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    # `causal` starts its mask at the first key, which is the same only for as many queries as keys.
    ahead = k.shape[2] - q.shape[2]
    mask = np.tri(q.shape[2], k.shape[2], ahead if causal else k.shape[2], bool)
    factor = np.array(scale, q.dtype)
    return run("scaled_dot_product_attention", q, k, v, mask, factor, causal=causal and not ahead)


def reduce_sum(x: Any) -> Any:
    return run("reduce_sum", x, reduction_axes=1)


def reduce_max(x: Any) -> Any:
    return run("reduce_max", x, reduction_axes=1)


def cumsum(x: Any) -> Any:
    return run("cum_sum", x, axis=1)


def softmax(x: Any) -> Any:
    return run("softmax", x, axis=1)


def log_softmax(x: Any) -> Any:
    return run("log_softmax", x, axis=1)


def groupnorm(x: Any, groups: int, weight: Any, bias: Any, eps: float) -> Any:
    return run("group_normalization", x, weight, bias, num_groups=groups, epsilon=eps)


def add(a: Any, b: Any) -> Any:
    return run("add", a, b)


def mul(a: Any, b: Any) -> Any:
    return run("multiply", a, b)


def relu(x: Any) -> Any:
    return run("relu", x)


def gelu(x: Any) -> Any:
    return run("gelu", x, approximation_mode="erf")


def gelu_tanh(x: Any) -> Any:
    return run("gelu", x, approximation_mode="tanh")


def silu(x: Any) -> Any:
    return run("swish", x)


def sigmoid(x: Any) -> Any:
    return run("sigmoid", x)


def tanh(x: Any) -> Any:
    return run("tanh", x)


def exp(x: Any) -> Any:
    return run("exp", x)


def log(x: Any) -> Any:
    return run("log", x)


def cast(x: Any, dtype: str) -> Any:
    return run("convert", x, destination_type=TYPES[dtype])


def transpose(x: Any) -> Any:
    return run("transpose", x, input_order=(1, 0))


def gather(table: Any, index: Any) -> Any:
    return run("gather", table, index, axis=0)


def scatter_add(values: Any, index: Any, rows: int) -> Any:
    zeros = np.zeros((rows, values.shape[1]), values.dtype)
    return run("scatter_nd_update", zeros, index[:, None], values, fixed=[(), (1,)], reduction="sum")


def topk(x: Any, k: int) -> Any:
    return run("topk", x, k=k, axis=1, mode="max", sort="value", index_element_type="i64")
