"""The place of the largest value, and the k largest. Ties may go either way."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.stable import row_any
from basalt_cert.numerics.bounded.value import stored, trace
from basalt_cert.numerics.formats import Array, name_of, wide
from basalt_cert.ops.drafts import NO_PROBE
from basalt_cert.ops.expected import Expected, any_right_answer, expected_of
from basalt_cert.ops.shipped.define import rowwise
from basalt_cert.ops.shipped.real_sizes import LOGITS
from basalt_cert.ops.shipped.row_probes import SELECTIONS, SOFTMAXES

_PROBES = SELECTIONS | {name: SOFTMAXES[name] for name in ("exact.cover", "minus_inf_runs", "extreme_logits")}
_PROBES["exact.input_width"] = NO_PROBE
_INDEX_DTYPES = ("int64", "int32")  # JAX has no wider index unless it is asked for one.


def _largest(x: Array, k: int) -> Array:
    return np.argsort(-x, axis=-1, kind="stable")[:, :k]


def _expect_indices(x: Array, shape: tuple[int, ...]) -> Expected:
    """A row with a NaN has no order, so there any index in range is right."""
    values = wide(x)
    ranked = values - np.where(trace().how.inputs.is_subnormal(values), values, 0) * trace().how.flushes
    true = _largest(values, int(np.prod(shape[1:])))
    wanted = np.take_along_axis(ranked, true, -1)

    def nearest(results: Sequence[Array]) -> Array:
        given = results[-1].reshape(true.shape).astype(np.int64)
        in_range = (given >= 0) & (given < x.shape[1])
        is_tie = np.take_along_axis(ranked, np.where(in_range, given, 0), -1) == wanted
        is_distinct = (np.diff(np.sort(given, -1), axis=-1) > 0).all(-1, keepdims=True)
        is_right = in_range & ((is_tie & is_distinct) | np.isnan(values).any(-1, keepdims=True))
        return wide(np.where(is_right, given, true)).reshape(shape)

    return any_right_answer(nearest, [np.zeros(shape)], _INDEX_DTYPES)


@rowwise("reduces", expect=lambda x: _expect_indices(x, x.shape[:1]), probes=_PROBES, real_sizes=LOGITS)
def argmax(x: Any) -> Any:
    return x.argmax(axis=-1)


def _expect_topk(x: Array, k: int) -> tuple[Expected, Expected]:
    values = expected_of(stored(-np.sort(-wide(x), axis=-1)[:, :k], name_of(x.dtype)))
    return replace(values, unjudged=row_any(np.isnan(x))), _expect_indices(x, (len(x), k))


@rowwise(
    "reduces",
    {"k": [2, 1, 8, 50, 2048]},
    suits=lambda sizes, given: given["k"] <= sizes["N"],
    expect=_expect_topk,
    probes=_PROBES,
    real_sizes=LOGITS,
)
def topk(x: Any, k: int) -> Any:
    indices = _largest(x, k)
    return np.take_along_axis(x, indices, -1), indices
