"""Variance and the norms."""

from typing import Any

import numpy as np

from basalt_cert.numerics.primitives import norm, norm_gradients
from basalt_cert.ops.drafts import Draft, Probes, Values, probe
from basalt_cert.ops.shipped.define import gradient_of, rowwise
from basalt_cert.ops.shipped.row_probes import MOMENTS
from basalt_cert.ops.shipped.sum_probes import subnormals

_VARIANCE: Probes = {}
_NORMS: Probes = {}
_MOMENT = "reduces sums fuses"


@probe("subnormal_results", _VARIANCE)
def subnormal_variance(draft: Draft) -> Values:
    return {"x": 0.75 * 2.0 ** (draft.format.min_exponent // 2) * draft.draws.signs(draft.shape("x"))}


@probe("near_eps", _NORMS, options=lambda op: ["1e-2", "1e-5", "1e-8"])
def near_eps(draft: Draft) -> Values:
    """A variance about as large as `eps`, so that its value and its place inside the root both matter."""
    eps = draft.variant.get("eps") or max(float(draft.option), draft.format.tiny * 8)
    return {"x": np.sqrt(eps) * draft.draws.normal(draft.shape("x")), "eps": eps}


@probe("subnormal_inputs", _NORMS, subnormal=True)
def subnormal_weights(draft: Draft) -> Values:
    zero_bias = {"bias": np.zeros(draft.shape("weight"))}
    return {"weight": subnormals(draft, draft.shape("weight")), **zero_bias}


_N_LESS_ONE = "The variance is divided by N - 1, not by N."
_EPS_OUTSIDE = "eps is added to the root, not under it."


def _standardised(x: Any, under: float, outside: float = 0, ddof: int = 0) -> Any:
    spread = x.var(axis=-1, keepdims=True, ddof=ddof)
    return (x - x.mean(axis=-1, keepdims=True)) / (np.sqrt(spread + under) + outside)


@rowwise(
    _MOMENT,
    homogeneous={"x": 2},
    probes=MOMENTS | _VARIANCE,
    mistakes={_N_LESS_ONE: lambda x: x.var(axis=-1, ddof=1)},
)
def variance(x: Any) -> Any:
    return x.var(axis=-1)


@rowwise(
    _MOMENT,
    {"weight": "[N]", "bias": "[N]", "eps": [1e-5]},
    probes=MOMENTS | _NORMS,
    mistakes={
        _N_LESS_ONE: lambda x, w, bias, eps: _standardised(x, eps, ddof=1) * w + bias,
        _EPS_OUTSIDE: lambda x, w, bias, eps: _standardised(x, 0, eps) * w + bias,
    },
)
def layernorm(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    return norm(x, weight, bias, eps, True)


@gradient_of(layernorm, "[R, N]")
def layernorm_backward(x: Any, weight: Any, bias: Any, eps: float, dy: Any) -> Any:
    return *norm_gradients(x, weight, eps, dy, True), dy.sum(axis=0)


@rowwise(
    _MOMENT,
    {"weight": "[N]", "eps": [1e-5]},
    homogeneous={"weight": 1},
    probes=MOMENTS | _NORMS,
    mistakes={_EPS_OUTSIDE: lambda x, w, eps: x / (np.sqrt((x * x).mean(axis=-1, keepdims=True)) + eps) * w},
)
def rmsnorm(x: Any, weight: Any, eps: float) -> Any:
    return norm(x, weight, None, eps, False)


@gradient_of(rmsnorm, "[R, N]")
def rmsnorm_backward(x: Any, weight: Any, eps: float, dy: Any) -> Any:
    return norm_gradients(x, weight, eps, dy, False)
