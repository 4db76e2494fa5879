"""Cross entropy."""

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import Array
from basalt_cert.numerics.primitives import log_softmax
from basalt_cert.ops.drafts import Draft
from basalt_cert.ops.shipped.define import borrowed, gradient_of, shipped
from basalt_cert.ops.shipped.real_sizes import LOGITS
from basalt_cert.ops.shipped.reductions import logsumexp
from basalt_cert.ops.signature import operand


def _targets(draft: Draft) -> Array:
    """The first is the last class, and every third is to be ignored."""
    rows, classes = draft.shape("logits")
    targets = draft.draws.integers((rows,), 0, classes)
    targets[0], targets[2::3] = classes - 1, draft.variant["ignore_index"]
    return targets


@shipped(
    {
        "logits": "[R, N]",
        "target": replace(operand("target", "int64[R]"), draw=_targets),
        "ignore_index": [-100, 0],
    },
    {"R": 4, "N": 32},
    long_axis="N",
    rows="R",
    traits="reduces sums fuses",
    batch="R",
    probes=borrowed(logsumexp, logsumexp.probes, x="logits"),
    real_sizes=LOGITS,
)
def cross_entropy(logits: Any, target: Any, ignore_index: int) -> Any:
    ignored = target == ignore_index
    chosen = np.take_along_axis(log_softmax(logits), np.where(ignored, 0, target)[:, None], axis=-1)
    return np.where(ignored, 0, -chosen[:, 0])


@gradient_of(cross_entropy, "[R]")
def cross_entropy_backward(logits: Any, target: Any, ignore_index: int, dy: Any) -> Any:
    weight, is_target = dy[:, None], target[:, None] == np.arange(logits.shape[1])
    gradient = np.exp(log_softmax(logits)) * weight - np.where(is_target, weight, 0)
    return np.where(target[:, None] == ignore_index, 0, gradient)
