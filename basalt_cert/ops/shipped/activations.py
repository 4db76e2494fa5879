"""Smooth activations, gated or not, and the logarithm and the reciprocal root."""

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics import primitives
from basalt_cert.ops.drafts import NO_PROBE, Draft, Probes, Values, probe
from basalt_cert.ops.shipped.define import gradient_of, rowwise, shipped
from basalt_cert.ops.shipped.real_sizes import CELLWISE
from basalt_cert.ops.signature import operand

_OF_POSITIVE: Probes = {}
_BLIND_TO_SUBNORMALS = {"subnormal_inputs": NO_PROBE}  # An honest formula may lose them, so zeros pass.
_POSITIVE = {"x": replace(operand("x", "[R, N]"), draw=lambda d: d.draws.uniform(d.shape("x"), 0.1, 4))}


@probe("whole_range", _OF_POSITIVE)
def every_positive_binade(draft: Draft) -> Values:
    shape, reach = draft.shape("x"), -draft.format.min_exponent
    return {"x": np.ldexp(draft.draws.uniform(shape, 1, 2), draft.draws.integers(shape, -reach, reach + 1))}


@rowwise()
def sigmoid(x: Any) -> Any:
    return primitives.sigmoid(x)


@gradient_of(sigmoid, "[R, N]")
def sigmoid_backward(x: Any, dy: Any) -> Any:
    y = primitives.sigmoid(x)
    return dy * (y * (1 - y))


@rowwise(probes=_BLIND_TO_SUBNORMALS)
def tanh(x: Any) -> Any:
    return np.tanh(x)


@gradient_of(tanh, "[R, N]")
def tanh_backward(x: Any, dy: Any) -> Any:
    y = np.tanh(x)
    return dy * (1 - y * y)


@rowwise("fuses")
def silu(x: Any) -> Any:
    return x * primitives.sigmoid(x)


@gradient_of(silu, "[R, N]")
def silu_backward(x: Any, dy: Any) -> Any:
    gate = primitives.sigmoid(x)
    return dy * gate * (1 + x * (1 - gate))


def _halves_swapped(x: Any) -> Any:
    return silu_mul.reference(np.roll(x, x.shape[1] // 2, axis=1))


@shipped(
    {"x": "[R, 2*N]"},
    {"R": 4, "N": 32},
    long_axis="N",
    rows="R",
    traits="fuses",
    batch="R",
    probes=_BLIND_TO_SUBNORMALS,
    mistakes={"The two halves are swapped.": _halves_swapped},
    real_sizes=CELLWISE,
)
def silu_mul(x: Any) -> Any:
    gate, up = np.split(x, 2, axis=-1)
    return silu.reference(gate) * up


@gradient_of(silu_mul, "[R, N]")
def silu_mul_backward(x: Any, dy: Any) -> Any:
    gate, up = np.split(x, 2, axis=-1)
    return np.concatenate([silu_backward.reference(gate, dy * up), dy * silu.reference(gate)], axis=-1)


@rowwise("fuses", mistakes={"The exact GELU stands in for its tanh form.": primitives.gelu})
def gelu_tanh(x: Any) -> Any:
    return primitives.gelu_tanh(x)


@gradient_of(gelu_tanh, "[R, N]")
def gelu_tanh_backward(x: Any, dy: Any) -> Any:
    slope, cubic = (2 / np.pi) ** 0.5, 0.044715
    t = np.tanh(slope * (x + cubic * x**3))
    return dy * (0.5 * (1 + t) + 0.5 * x * (1 - t * t) * slope * (1 + 3 * cubic * x * x))


@rowwise(inputs=_POSITIVE, probes=_OF_POSITIVE)
def log(x: Any) -> Any:
    return np.log(x)


@gradient_of(log, "[R, N]")
def log_backward(x: Any, dy: Any) -> Any:
    return dy / x


@rowwise(inputs=_POSITIVE, probes=_OF_POSITIVE)
def rsqrt(x: Any) -> Any:
    return primitives.rsqrt(x)


@gradient_of(rsqrt, "[R, N]")
def rsqrt_backward(x: Any, dy: Any) -> Any:
    return -0.5 * dy * primitives.rsqrt(x) ** 3
