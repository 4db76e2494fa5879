"""Products of matrices, and convolution."""

from collections.abc import Callable
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.windows import Sliding
from basalt_cert.numerics.formats import FLOAT16, FLOAT32, FP8_DTYPES, wide
from basalt_cert.numerics.primitives import convolve, dot, gelu, gelu_tanh
from basalt_cert.ops.axes import Allowed
from basalt_cert.ops.drafts import Draft, Probe, Probes, Values, probe
from basalt_cert.ops.model import Steps
from basalt_cert.ops.shipped import real_sizes
from basalt_cert.ops.shipped.define import Define, gradient_of, shipped
from basalt_cert.ops.shipped.elementwise import TANH_FORM
from basalt_cert.ops.shipped.sum_probes import FP8_PRODUCTS, PRODUCTS, cover_with_signs

_MATMUL: Probes = {}
_LINEAR_GELU: Probes = {}
_PRODUCT = "reduces sums accumulates multiplies"


@probe("exact.odd", _MATMUL)
def odd_sums(draft: Draft) -> Values:
    """Signs whose sums are odd, and so never zero: every bit of a result counts, its sign too."""
    values = draft.fill(draft.draws.signs)
    values["a"][:, 0] *= 2 - draft.sizes["K"] % 2
    return values


@probe("normal", _LINEAR_GELU, ordinary=True)
def normal_near_the_bend(draft: Draft) -> Values:
    """Scaled so that the sums fall where GELU curves."""
    return {"b": draft.draws.normal(draft.shape("b")) * 2.0 ** -(draft.sizes["K"].bit_length() // 2)}


@probe("whole_range", _LINEAR_GELU)
def large_activations(draft: Draft) -> Values:
    scales = np.resize([1.0, 2.0**7 if draft.format == FLOAT16 else 2.0**45, 2.0**-6], (draft.sizes["M"], 1))
    return {"a": scales * draft.draws.normal(draft.shape("a"))}


@probe("cancelling_bias", _LINEAR_GELU)
def cancelling_bias(draft: Draft) -> Values:
    """A large product that the bias takes off again, leaving what a narrow intermediate loses."""
    a, b = (draft.draws.signs(draft.shape(name)) / 4 for name in "ab")
    height = 2.0 ** (12 if draft.format == FLOAT32 else draft.format.bits - 6)
    a[:, 0], b[0] = 1, height
    return {"a": a, "b": b, "bias": np.full(draft.shape("bias"), -height)}


def _product(traits: str, inputs: dict[str, str] | None = None, size: int = 8, **more: Any) -> Define:
    operands = {"a": "[M, K]", "b": "[K, N]", **(inputs or {})}
    friendly = {"M": size, "K": 16, "N": size}
    return shipped(
        operands,
        friendly,
        long_axis="K",
        rows="M",
        width="N",
        traits=traits,
        largest="M N",
        summed="K",
        batch="M",
        real_sizes=real_sizes.PRODUCTS,
        **more,
    )


@_product(_PRODUCT, homogeneous={"a": 1, "b": 1}, probes=PRODUCTS | _MATMUL)
def matmul(a: Any, b: Any) -> Any:
    return dot(a, b)


@gradient_of(matmul, "[M, N]", homogeneous={"dy": 1}, probes={"exact.cover": Probe(cover_with_signs)})
def matmul_backward(a: Any, b: Any, dy: Any) -> Any:
    return dot(dy, b.T), dot(a.T, dy)


@shipped(
    {"x": "[M, K]", "w": "[N, K]", "bias": "[N]"},
    {"M": 8, "K": 16, "N": 8},
    long_axis="K",
    rows="M",
    width="N",
    traits=_PRODUCT,
    largest="M N",
    summed="K",
    batch="M",
    probes=PRODUCTS,
    real_sizes=real_sizes.PRODUCTS,
    paths=({"M": 1},),  # a matrix times a vector
)
def linear(x: Any, w: Any, bias: Any) -> Any:
    return dot(x, w.T) + bias


@gradient_of(linear, "[M, N]", homogeneous={"dy": 1}, probes={"exact.cover": Probe(cover_with_signs)})
def linear_backward(x: Any, w: Any, bias: Any, dy: Any) -> Any:
    return dot(dy, w), dot(dy.T, x), dy.sum(axis=0)


@shipped(
    {"a": "[B, M, K]", "b": "[B, K, N]"},
    {"B": 2, "M": 8, "K": 16, "N": 8},
    long_axis="K",
    rows="M",
    width="N",
    traits=_PRODUCT,
    largest="B M N",
    summed="K",
    batch="M",
    homogeneous={"a": 1, "b": 1},
    real_sizes={"B": (1, 3, 32), "M": real_sizes.FEW_ROWS, "K": (32, 64, 80, 128, 1024), "N": (1, 64, 129)},
)
def bmm(a: Any, b: Any) -> Any:
    return dot(a, b)


@gradient_of(bmm, "[B, M, N]", homogeneous={"dy": 1})
def bmm_backward(a: Any, b: Any, dy: Any) -> Any:
    return dot(dy, b.mT), dot(a.mT, dy)


def _linear_then_gelu(call: Callable[..., Any], a: Any, b: Any, bias: Any) -> Any:
    shape = len(a), b.shape[1]
    return call("gelu", shape, call("matmul", shape, a, b) + wide(bias))


@_product(
    f"{_PRODUCT} fuses",
    {"bias": "[N]"},
    probes=PRODUCTS | _LINEAR_GELU,
    mistakes={TANH_FORM: lambda a, b, bias: gelu_tanh(dot(a, b) + bias)},
    steps=Steps(("matmul", "gelu"), _linear_then_gelu),
)
def linear_gelu(a: Any, b: Any, bias: Any) -> Any:
    return gelu(dot(a, b) + bias)


@shipped(
    {"x": "[B, C, H, W]", "w": "[O, C, h, w]"},
    {"B": 2, "C": 4, "H": 2, "W": 3, "O": 4, "h": 2, "w": 2},
    long_axis="C",
    rows="B",
    width="O",
    traits="reduces sums accumulates",
    largest="B C*h*w+O H-h+1 W-w+1",
    summed="C",
    batch="B",
    homogeneous={"x": 1, "w": 1},
    fitted=lambda sizes: sizes | {"h": min(sizes["h"], sizes["H"]), "w": min(sizes["w"], sizes["W"])},
    probes=PRODUCTS,
    real_sizes={
        "C": (1, 3, 16, 64),
        "O": (1, 8, 64),
        **dict.fromkeys("HW", (7, 14, 33)),
        **dict.fromkeys("hw", (1, 3, 7)),
    },
)
def conv2d(x: Any, w: Any) -> Any:
    return convolve(x, w, Sliding(w.shape[2:], stride=(1, 1), padding=(0, 0), dilation=(1, 1)), 1)


@_product(
    "widens",
    size=16,
    dtypes=FP8_DTYPES,
    allowed=dict.fromkeys("MKN", Allowed(multiple_of=16)),  # Matrix units take whole tiles.
    probes=FP8_PRODUCTS,
)
def matmul_fp8(a: Any, b: Any) -> Any:
    return dot(a.astype(np.float32), b.astype(np.float32))
