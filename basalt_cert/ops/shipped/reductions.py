"""Sums, scans, maxima and softmax along rows, and the sum over ranks."""

from typing import Any

import numpy as np

from basalt_cert.numerics import primitives
from basalt_cert.ops.axes import Allowed
from basalt_cert.ops.drafts import Probe
from basalt_cert.ops.model import MAX_RANKS
from basalt_cert.ops.shipped.define import gradient_of, rowwise, shipped
from basalt_cert.ops.shipped.real_sizes import LOGITS
from basalt_cert.ops.shipped.row_probes import SELECTIONS, SOFTMAXES, subnormal_exponentials
from basalt_cert.ops.shipped.sum_probes import SUMS


@rowwise("reduces sums accumulates", homogeneous={"x": 1}, probes=SUMS)
def reduce_sum(x: Any) -> Any:
    return x.sum(axis=-1)


@rowwise("reduces sums accumulates", homogeneous={"x": 1}, probes=SUMS)
def cumsum(x: Any) -> Any:
    return x.cumsum(axis=-1)


_SPIKES_AND_RUNS = {name: SOFTMAXES[name] for name in ("exact.cover", "minus_inf_runs")}


@rowwise("reduces", homogeneous={"x": 1}, probes=SELECTIONS | _SPIKES_AND_RUNS)
def reduce_max(x: Any) -> Any:
    return x.max(axis=-1)


@rowwise("reduces sums fuses", probes=SOFTMAXES, real_sizes=LOGITS)
def logsumexp(x: Any) -> Any:
    return primitives.logsumexp(x)


@rowwise(
    "reduces sums fuses",
    probes=SOFTMAXES | {"subnormal_results": Probe(subnormal_exponentials)},
    real_sizes=LOGITS,
)
def softmax(x: Any) -> Any:
    return primitives.softmax(x)


@gradient_of(softmax, "[R, N]")
def softmax_backward(x: Any, dy: Any) -> Any:
    return primitives.softmax_gradient(primitives.softmax(x), dy)


@rowwise("reduces sums fuses", probes=SOFTMAXES, real_sizes=LOGITS)
def log_softmax(x: Any) -> Any:
    return primitives.log_softmax(x)


@gradient_of(log_softmax, "[R, N]")
def log_softmax_backward(x: Any, dy: Any) -> Any:
    return dy - np.exp(primitives.log_softmax(x)) * dy.sum(axis=-1, keepdims=True)


@shipped(
    {"shards": "[P, N]"},
    {"P": 4, "N": 32},
    long_axis="N",
    rows="P",
    traits="reduces sums accumulates collective",
    summed="P",
    batch="N",
    homogeneous={"shards": 1},
    allowed={"P": Allowed(max=MAX_RANKS)},
    probes=SUMS,
)
def all_reduce(shards: Any) -> Any:
    return np.tile(shards.sum(axis=0), (len(shards), 1))
