"""The shipped op that an ATen call amounts to, and its sizes. The shapes are those of the call's tensors."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from basalt_cert.ops.axes import Sizes

Shape = tuple[int, ...]
Reading: TypeAlias = Callable[..., dict[str, int]]


_PRODUCT = re.compile(
    r"mm(\b|_)|mv\b|matmul|linear(?!\dd)|cdist|euclidean|attention|encoder|rnn|lstm|gru|compiled|linalg|^onnx\."
)


def _rows(*shapes: Shape) -> dict[str, int]:
    x = shapes[0]
    return {"R": math.prod(x[:-1]), "N": x[-1]}


def _named(*axes: str) -> Reading:
    """A string for each of the first tensors, with a letter an axis. A dash passes one over."""

    def read(*shapes: Shape) -> dict[str, int]:
        pairs = (
            zip(letters, shape, strict=True) for letters, shape in zip(axes, shapes, strict=False) if letters
        )
        return {axis: size for each in pairs for axis, size in each if axis != "-"}

    return read


def _convolution(*shapes: Shape) -> dict[str, int]:
    x, w = shapes[:2]
    return _named("BCHW", "O-hw")(x, w) | {"groups": x[1] // w[1] or 1}


def _lookup(*shapes: Shape) -> dict[str, int]:
    table, index = shapes
    return {"R": table[0], "N": table[1], "I": math.prod(index)}


_SAME_NAME = (
    "relu",
    "gelu",
    "silu",
    "sigmoid",
    "tanh",
    "exp",
    "log",
    "rsqrt",
    "add",
    "mul",
    "cumsum",
    "argmax",
    "topk",
)
_SHIPPED: dict[str, tuple[str, Reading]] = {
    "_softmax": ("softmax", _rows),
    "_safe_softmax": ("softmax", _rows),
    "_log_softmax": ("log_softmax", _rows),
    "native_layer_norm": ("layernorm", _rows),
    "_fused_rms_norm": ("rmsnorm", _rows),
    "sum": ("reduce_sum", _rows),
    "amax": ("reduce_max", _rows),
    "attention": ("sdpa", _named("BHSD", "BGTD")),
    "mm": ("matmul", _named("MK", "KN")),
    "addmm": ("linear", _named("", "MK", "KN")),
    "bmm": ("bmm", _named("BMK", "BKN")),
    "baddbmm": ("bmm", _named("", "BMK", "BKN")),
    "convolution": ("conv", _convolution),
    "max_pool2d_with_indices": ("max_pool", _named("BCHW")),
    "avg_pool2d": ("avg_pool", _named("BCHW")),
    "native_group_norm": ("groupnorm", _named("BCHW")),
    "embedding": ("gather", _lookup),
    "index_put": ("scatter_add", _named()),
}
_SHIPPED.update({name: (name, _rows) for name in _SAME_NAME})


def as_shipped(name: str, shapes: Sequence[Shape]) -> tuple[str, Sizes]:
    """No name where no op fits, and no sizes where the call has another rank than the op."""
    is_attention = name.startswith("_scaled_dot_product")
    op, read = _SHIPPED.get("attention" if is_attention else name.rstrip("_"), ("", _named()))
    with suppress(ValueError, IndexError, TypeError, ZeroDivisionError):
        if all((sizes := read(*shapes)).values()):
            return op, sizes
    return op, {}


def multiplies_matrices(op: str) -> bool:
    """Whether a matrix product may stand inside it, so that what is declared of products applies."""
    return bool(_PRODUCT.search(op))


def declared_as(op: str, is_backward: bool) -> str:
    """The shipped op whose declarations apply to a call."""
    name = op.rpartition(".")[2]
    shipped = as_shipped(name.partition("_backward")[0], ())[0] or (
        "matmul" if multiplies_matrices(op) else ""
    )
    return f"{shipped}_backward" if is_backward else shipped
