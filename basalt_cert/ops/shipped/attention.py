"""Attention, with a mask."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.formats import FLOAT16, Array
from basalt_cert.numerics.primitives import dot, softmax, softmax_gradient
from basalt_cert.ops.drafts import SPECIALS, Draft, Probe, Probes, Values, planted, probe, special_places
from basalt_cert.ops.model import Steps
from basalt_cert.ops.shipped.attention_bounds import expect_attention, expect_attention_gradients
from basalt_cert.ops.shipped.define import gradient_of, shipped
from basalt_cert.ops.shipped.real_sizes import HEAD_SIZES, KEYS, ROWS
from basalt_cert.ops.shipped.row_probes import LEVELS, extreme_levels, leader_and_others
from basalt_cert.ops.shipped.sum_probes import subnormals
from basalt_cert.ops.signature import operand

MASK_LEAKS = "Masked keys reach the result, as if the mask were a finite penalty or were ignored."
_PROBES: Probes = {}


def _ordinary_mask(draft: Draft) -> Array | None:
    """Every query attends to some key: a fully masked row is a probe of its own."""
    queries, keys = draft.shape("mask")
    if draft.variant["mask"] == "none":
        return None
    if draft.variant["mask"] == "causal":
        return np.tri(queries, keys, max(keys - queries, 0), dtype=bool)
    mask = draft.draws.integers((queries, keys), 0, 3) > 0
    mask[np.arange(queries), draft.draws.integers((queries,), 0, keys)] = True
    return mask


def _special_that_is_seen(special: float) -> Probe:
    """What a masked-out special value does is not judged, so nothing is masked."""

    def fill(draft: Draft) -> Values:
        mask = None if draft.variant["mask"] == "none" else np.ones(draft.shape("mask"), bool)
        return planted(draft, special)[0] | {"mask": mask}

    return Probe(fill, special_places)


_PROBES |= {name: _special_that_is_seen(special) for name, special in SPECIALS.items()}


@probe("exact.cover", _PROBES)
def cover_with_one_key(draft: Draft) -> Values:
    """Even queries lean on the last key of the first head, and on other keys of the other heads."""
    heads, keys, depth = draft.shape("k")
    q, k = (draft.draws.normal(draft.shape(name)) / 2 for name in "qk")
    places = draft.draws.integers((heads,), 0, keys)
    places[0] = keys - 1
    q[:, ::2, -1] = 2.0 ** (depth.bit_length() // 2)
    k[np.arange(heads), places, -1] = 0.75 * keys.bit_length() + 1
    return {"q": q, "k": k}


@probe("far_logits", _PROBES, options=lambda op: ["high", "low"])
def far_scores(draft: Draft) -> Values:
    """One key stands well above the rest, so that the case stays sharp where scores round to 8 bits."""
    heads, keys, depth = draft.shape("k")
    q, k = (draft.draws.normal(draft.shape(name)) for name in "qk")
    q[..., 0] = np.sqrt(depth)
    k[..., 0] = 1.25 * LEVELS[draft.option]
    k[np.arange(heads), draft.draws.integers((heads,), 0, keys), 0] += 24
    return {"q": q, "k": k}


def extreme_scores(draft: Draft, keys: str, leading: Any, scale: float) -> Values:
    """The first component decides the scores, and the keys at `leading` are far ahead of the rest."""
    leader, others = leader_and_others(draft, draft.format.largest * min(scale, 1))
    q, k = (draft.draws.normal(draft.shape(name)) for name in ("q", keys))
    root = 2.0 ** (int(np.log2(abs(leader))) // 2)
    # Each query's scores round in another way.
    q[..., 0] = root * np.resize(1 - np.arange(7) / 32, q.shape[:-1])
    k[..., 0] = others / (root * scale)
    k[..., 0][leading] = leader / (root * scale)
    return {"q": q, keys: k}


@probe("extreme_logits", _PROBES, options=extreme_levels)
def extreme_scores_of_heads(draft: Draft) -> Values:
    return extreme_scores(draft, "k", np.s_[..., 0], draft.sizes["D"] ** -0.5)


@probe("row_scales", _PROBES)
def queries_of_different_size(draft: Draft) -> Values:
    scales = np.resize([1.0, 128.0, 1 / 64], (draft.sizes["S"], 1))
    return {"q": scales * draft.draws.normal(draft.shape("q"))}


@probe("masked_giants", _PROBES)
def masked_giants(draft: Draft) -> Values:
    """Masked logits that dwarf the rest: a finite penalty, or a maximum taken before masking, shows."""
    queries, keys = draft.shape("mask")
    hidden = np.arange(keys) % 3 == 1
    q, k = (draft.draws.normal(draft.shape(name)) for name in "qk")
    q[..., 0] = 1
    k[:, hidden, 0] = 60000 if draft.format == FLOAT16 else 2.0**50
    return {"q": q, "k": k, "mask": np.tile(~hidden, (queries, 1))}


@probe("minus_inf_runs", _PROBES)
def masked_runs(draft: Draft) -> Values:
    queries, keys = draft.shape("mask")
    first_seen = np.resize([keys - 1, keys // 2, 0], (queries, 1))
    return {"mask": np.arange(keys) >= first_seen}


@probe("masked_row", _PROBES)
def masked_row(draft: Draft) -> Values:
    """A query that may attend to nothing. Zero, NaN and the mean are all legal, if it is always the same."""
    mask = np.ones(draft.shape("mask"), bool)
    mask[len(mask) // 2] = False
    # The query is zero, so that "the mean" is the same whether the mask replaces scores or is added to them.
    q = draft.draws.normal(draft.shape("q"))
    q[:, len(mask) // 2] = 0
    return {"q": q, "mask": mask, "v": 1 + draft.draws.normal(draft.shape("v"))}


@probe("masked_special", _PROBES, options=lambda op: ["k", "v"])
def masked_special(draft: Draft) -> Values:
    """NaN in a masked-out key or value of the first head. What it does there is recorded, not judged."""
    mask = np.ones(draft.shape("mask"), bool)
    mask[:, 1:2] = False
    values = draft.draws.normal(draft.shape(draft.option))
    values[0, 1:2] = np.nan
    return {draft.option: values, "mask": mask}


@probe("subnormal_inputs", _PROBES, subnormal=True)
def subnormal_values(draft: Draft) -> Values:
    return {"q": np.zeros(draft.shape("q")), "v": subnormals(draft, draft.shape("v"))}


def _by_steps(call: Callable[..., Array], q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    def head(q: Array, k: Array, v: Array) -> Array:
        scores = call("matmul", (len(q), len(k)), q, k.T) / np.sqrt(q.shape[1])
        weights = call("softmax", scores.shape, scores if mask is None else np.where(mask, scores, -np.inf))
        return call("matmul", q.shape, weights, v)

    return np.stack(list(map(head, q, k, v)))


def weights_of(q: Any, k: Any, mask: Any, scale: float) -> Any:
    scores = dot(q, k.mT) * scale
    return softmax(scores if mask is None else np.where(mask, scores, -np.inf))


def _attended(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return dot(weights_of(q, k, mask, q.shape[-1] ** -0.5), v)


def gradients_of(q: Any, k: Any, v: Any, mask: Any, dy: Any, scale: float) -> Any:
    p = weights_of(q, k, mask, scale)
    ds = softmax_gradient(p, dot(dy, v.mT)) * scale
    return dot(ds, k), dot(ds.mT, q), dot(p.mT, dy)


@shipped(
    {
        "q": "[H, S, D]",
        "k": "[H, T, D]",
        "v": "[H, T, D]",
        "mask": replace(operand("mask", "bool[S, T]"), draw=_ordinary_mask),
    },
    {"H": 2, "S": 8, "T": 16, "D": 8},
    long_axis="T",
    rows="S",
    width="D",
    traits="reduces sums fuses",
    largest="H S T",
    summed="T",
    batch="S",
    homogeneous={"v": 1},
    own_variants=lambda dtype: {kind: {"mask": kind} for kind in ("none", "causal", "random")},
    lanes={"q": "S", "v": "D"},
    expect=expect_attention,
    mistakes={
        MASK_LEAKS: lambda q, k, v, mask: _attended(q, k, v, None),
        "Every query gets the first query's mask.": (
            lambda q, k, v, mask: _attended(q, k, v, None if mask is None else mask[:1])
        ),
    },
    steps=Steps(("matmul", "softmax"), _by_steps),
    probes=_PROBES,
    real_sizes={"H": (1, 2, 8), "S": ROWS, "T": KEYS, "D": HEAD_SIZES},
)
def attention(q: Any, k: Any, v: Any, mask: Any) -> Any:
    return _attended(q, k, v, mask)


@gradient_of(attention, "[H, S, D]", expect=expect_attention_gradients)
def attention_backward(q: Any, k: Any, v: Any, mask: Any, dy: Any) -> Any:
    return gradients_of(q, k, v, mask, dy, q.shape[-1] ** -0.5)
