"""The ops that have a portable kernel, and the shapes and dtypes of their results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import E4M3

Shape = tuple[int, ...]


def _slid(
    x: Shape, channels: int, window: Sequence[int], stride: int, padding: int, dilation: int = 1
) -> Shape:
    spans = zip(x[2:], ((size - 1) * dilation + 1 for size in window), strict=True)
    return x[0], channels, *((side + 2 * padding - span) // stride + 1 for side, span in spans)


_LIKE_THE_FIRST = (
    *(
        "attention",
        "sdpa",
        "paged_attention",
        "rope",
        "softmax",
        "log_softmax",
        "cumsum",
        "cast",
        "all_reduce",
    ),
    *("layernorm", "rmsnorm", "groupnorm", "adamw", "quantize_fp8"),
    *("relu", "gelu", "gelu_tanh", "exp", "sigmoid", "silu", "tanh", "log", "rsqrt"),
)
_PRODUCTS = ("matmul", "linear_gelu", "matmul_int8", "matmul_int4", "matmul_fp8_scaled")
_FP4_PRODUCTS, _FP4_QUANTISERS = ("matmul_mxfp4", "matmul_nvfp4"), ("quantize_mxfp4", "quantize_nvfp4")
_ONE_A_ROW = ("reduce_sum", "reduce_max", "variance", "logsumexp", "cross_entropy", "argmax")
# The shape of each op's first result, from those of its arguments.
_SHAPES: dict[str, Callable[..., Shape]] = {
    **dict.fromkeys(_LIKE_THE_FIRST, lambda x, *_: x),
    **dict.fromkeys(_PRODUCTS, lambda a, b, *_: (a[0], b[1])),
    **dict.fromkeys(_FP4_PRODUCTS, lambda a, b, *_: (a[0], b[0])),
    **dict.fromkeys(_FP4_QUANTISERS, lambda x, *_: (x[0], x[1] // 2)),
    **dict.fromkeys(_ONE_A_ROW, lambda x, *_: x[:1]),
    **dict.fromkeys(("add", "mul"), np.broadcast_shapes),
    **dict.fromkeys(("max_pool", "avg_pool"), lambda x, size, *how: _slid(x, x[1], (size, size), *how)),
    "conv2d": lambda x, w: _slid(x, w[0], w[2:], 1, 0),
    "conv": lambda x, w, bias, *how: _slid(x, w[0], w[2:], *how[:3]),
    "linear": lambda x, w, bias: (x[0], w[0]),
    "bmm": lambda a, b: (*a[:2], b[2]),
    "silu_mul": lambda x: (x[0], x[1] // 2),
    "topk": lambda x, k: (x[0], k),
    "transpose": lambda x: x[::-1],
    "gather": lambda table, index: (index[0], table[1]),
    "scatter_add": lambda values, index, rows: (rows, values[1]),
}
_DTYPES = {
    "argmax": "int64",
    "matmul_int8": "int32",
    **dict.fromkeys(("matmul_fp8_scaled", *_FP4_PRODUCTS), "float32"),
    **dict.fromkeys(_FP4_QUANTISERS, "uint8"),
    "quantize_fp8": E4M3.name,
}
PORTABLE_OPS = tuple(_SHAPES)


def results_of(op: str, args: Sequence[Any]) -> list[tuple[Shape, str]]:
    shape = _SHAPES[op](*(getattr(arg, "shape", arg) for arg in args))
    first = shape, args[-1] if op == "cast" else _DTYPES.get(op, args[0].dtype)
    match op:
        case "topk":
            return [first, (shape, "int64")]
        case "quantize_fp8":
            return [first, ((shape[0], shape[1] // args[1]), "float32")]
        case "quantize_mxfp4":
            return [first, ((shape[0], shape[1] // 16), "float32")]
        case "quantize_nvfp4":
            return [first, ((shape[0], shape[1] // 8), E4M3.name)]
    return [first] * (3 if op == "adamw" else 1)
