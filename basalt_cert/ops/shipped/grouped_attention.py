"""Attention as models run it: grouped heads, a causal mask, a paged cache, and rotary positions."""

from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded import sums
from basalt_cert.numerics.formats import Array, name_of
from basalt_cert.numerics.primitives import dot
from basalt_cert.ops.drafts import NO_PROBE, Draft, Probes, Values, ordinary, probe
from basalt_cert.ops.expected import Expected, expected_of
from basalt_cert.ops.shipped.attention import MASK_LEAKS, extreme_scores, gradients_of, weights_of
from basalt_cert.ops.shipped.attention_bounds import attention_gradients, expect_attention
from basalt_cert.ops.shipped.define import gradient_of, shipped
from basalt_cert.ops.shipped.real_sizes import FEW_ROWS, HEAD_SIZES, KEYS, ROWS
from basalt_cert.ops.shipped.row_probes import LEVELS, extreme_levels
from basalt_cert.ops.shipped.sum_probes import subnormals
from basalt_cert.ops.signature import operand

# Behind a softmax no sum is exact, so the probes that rest on that would only cost time.
_INEXACT = ("exact.accumulator", "exact.large_sums", "exact.input_width", "large_mean", "large_squares")
_SDPA: Probes = dict.fromkeys((*_INEXACT, "near_eps", "minus_inf_runs"), NO_PROBE)
_PAGED: Probes = dict(_SDPA)
_SCALES = [0.125, 0.3]
_HEADS = {"H": (1, 2, 4, 7, 8), "G": (1, 2, 8)}


def _whole_groups(sizes: dict[str, int]) -> dict[str, int]:
    heads = sizes["H"]
    return sizes | {"G": next(g for g in range(min(sizes["G"], heads), 0, -1) if heads % g == 0)}


def _leaning_on(draft: Draft, keys: str, favoured: Any, lead: float, level: float = 0) -> Values:
    """Scores around `level`, with those of the favoured keys higher by `lead`."""
    q, k = (draft.draws.normal(draft.shape(name)) / 2 for name in ("q", keys))
    q[..., -1] = 1 / draft.variant["scale"]
    k[..., -1] += level
    k[..., -1][favoured] += lead
    return {"q": q, keys: k}


@probe("exact.cover", _SDPA, options=lambda op: ["end", "anywhere"])
def cover_the_keys(draft: Draft) -> Values:
    """Some keys outweigh the rest: the last ones, along which a causal mask runs, or any one."""
    queries, keys = draft.sizes["S"], draft.sizes["T"]
    start = keys - queries if draft.option == "end" else int(draft.draws.integers((1,), 0, keys)[0])
    stop = keys if draft.option == "end" else start + 1
    return _leaning_on(draft, "k", np.s_[..., start:stop], 0.75 * keys.bit_length() + 1)


@probe("far_logits", _SDPA, options=lambda op: ["high", "low"])
def far_scores(draft: Draft) -> Values:
    return _leaning_on(draft, "k", np.s_[..., 0], 24, 1.25 * LEVELS[draft.option])


@probe("extreme_logits", _SDPA, options=extreme_levels)
def extreme_scores_of_groups(draft: Draft) -> Values:
    return extreme_scores(draft, "k", np.s_[..., 0], draft.variant["scale"])


def _sunken(draft: Draft, keys: str, leading: Any) -> Values:
    q, k = (draft.draws.normal(draft.shape(name)) for name in ("q", keys))
    q[..., 0], k[..., 0] = 256, -60_000 / (256 * draft.variant["scale"])
    k[..., 0][leading] *= 0.75
    return {"q": q, keys: k}


@probe("sunken_logits", _SDPA)
def sunken_scores(draft: Draft) -> Values:
    """Every score lies below -45,000, where a running maximum that starts from a finite number stays."""
    return _sunken(draft, "k", np.s_[..., 0])


@probe("masked_giants", _SDPA)
def giant_last_key(draft: Draft) -> Values:
    """Under a causal mask only the last query may see it."""
    lead = min(2.0**50, 0.8 * draft.format.largest * draft.variant["scale"])
    return _leaning_on(draft, "k", np.s_[..., -1], lead)


@probe("subnormal_inputs", _SDPA, _PAGED, subnormal=True)
def subnormal_values(draft: Draft) -> Values:
    values = draft.op.reals[2].name
    return {"q": np.zeros(draft.shape("q")), values: subnormals(draft, draft.shape(values))}


def _by_head(q: Any, k: Any, v: Any, causal: bool) -> tuple[Any, Any, Any, Array | None]:
    """The keys and values of each head, and the mask."""
    (queries, keys), repeats = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    mask = np.tri(queries, keys, keys - queries, dtype=bool) if causal else None
    return q, k.repeat(repeats, axis=1), v.repeat(repeats, axis=1), mask


def _mask_from_the_first_key(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    q, k, v, mask = _by_head(q, k, v, causal)
    return dot(weights_of(q, k, np.tri(*mask.shape, dtype=bool) if mask is not None else None, scale), v)


def _unmasked(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    return sdpa.reference(q, k, v, False, scale)


def _groups_in_turn(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    turns = np.arange(q.shape[1]) % k.shape[1]
    return sdpa.reference(q, k[:, turns], v[:, turns], causal, scale)


def _usual_scale(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    return sdpa.reference(q, k, v, causal, q.shape[-1] ** -0.5)


def _expect_sdpa(q: Array, k: Array, v: Array, causal: bool, scale: float) -> Expected:
    """A query from which the mask hides a NaN is not judged, and the others are."""
    return replace(expect_attention(*_by_head(q, k, v, causal), scale), question=None)


@shipped(
    {
        "q": "[B, H, S, D]",
        "k": "[B, G, T, D]",
        "v": "[B, G, T, D]",
        "causal": [False, True],
        "scale": _SCALES,
    },
    {"B": 1, "H": 4, "S": 8, "D": 8, "G": 2, "T": 16},
    long_axis="T",
    rows="S",
    width="D",
    traits="reduces sums fuses",
    largest="B H T S+D",
    batch="B",
    homogeneous={"v": 1},
    fitted=lambda sizes: _whole_groups(sizes) | {"S": min(sizes["S"], sizes["T"])},
    lanes={"q": "S", "k": "G", "v": "D"},
    expect=_expect_sdpa,
    probes=_SDPA,
    paths=({"S": 1},),  # decoding
    mistakes={
        MASK_LEAKS: _unmasked,
        "The causal mask starts at the first key; it must end at the last.": _mask_from_the_first_key,
        "Head h uses group h % G, not h // (H/G).": _groups_in_turn,
        "The scale is always 1/sqrt(D).": _usual_scale,
    },
    real_sizes={"B": (1, 2), **_HEADS, "S": ROWS, "T": KEYS, "D": HEAD_SIZES},
)
def sdpa(q: Any, k: Any, v: Any, causal: bool, scale: float) -> Any:
    q, k, v, mask = _by_head(q, k, v, causal)
    return dot(weights_of(q, k, mask, scale), v)


def _by_group(x: Any, like: Array) -> Any:
    return x.reshape(*like.shape[:2], -1, *like.shape[2:])


def _expect_sdpa_gradients(q: Array, k: Array, v: Array, causal: bool, scale: float, dy: Array) -> Any:
    dq, *others = attention_gradients(*_by_head(q, k, v, causal), dy, scale)
    summed = (sums.reduce_sum(d.moved(lambda a: _by_group(a, k)), 2, False, name_of(q.dtype)) for d in others)
    return [expected_of(gradient) for gradient in (dq, *summed)]


@gradient_of(sdpa, "[B, H, S, D]", expect=_expect_sdpa_gradients)
def sdpa_backward(q: Any, k: Any, v: Any, causal: bool, scale: float, dy: Any) -> Any:
    dq, dk, dv = gradients_of(*_by_head(q, k, v, causal), dy, scale)
    return dq, _by_group(dk, k).sum(axis=2), _by_group(dv, v).sum(axis=2)


def _scattered_pages(draft: Draft) -> Array:
    """No page is used twice before all have been used."""
    return np.resize(draft.draws.order((draft.sizes["P"],)), draft.shape("table")).astype(np.int32)


def _lengths(draft: Draft) -> Array:
    """The first sequence ends inside its last page, the second fills it, and the third has one token."""
    slots = draft.sizes["Q"] * draft.sizes["L"]
    lengths = draft.draws.integers(draft.shape("lengths"), 1, slots + 1)
    lengths[:3] = (slots - draft.sizes["L"] // 2, slots, 1)[: len(lengths)]
    return lengths.astype(np.int32)


def _pages_and_slots(draft: Draft, longest: int | None = None) -> tuple[Values, Array]:
    """A table and lengths, and for each sequence its slots' numbers in the cache; -1 past its end."""
    table, lengths = (ordinary(draft, draft.op.operand(name)) for name in ("table", "lengths"))
    size, lengths = draft.sizes["L"], lengths.clip(1, longest)
    slots = (table[:, :, None] * size + np.arange(size)).reshape(len(table), -1)
    used = np.arange(slots.shape[1]) < lengths[:, None]
    return {"table": table, "lengths": lengths}, np.where(used, slots, -1)


@probe("exact.cover", _PAGED)
def cover_the_last_slot(draft: Draft) -> Values:
    values, slots = _pages_and_slots(draft)
    last = np.divmod(slots[np.arange(len(slots)), values["lengths"] - 1], draft.sizes["L"])
    return values | _leaning_on(draft, "k_cache", last, 0.75 * slots.shape[1].bit_length() + 1)


@probe("far_logits", _PAGED, options=lambda op: ["high", "low"])
def far_scores_in_pages(draft: Draft) -> Values:
    values, _ = _pages_and_slots(draft)
    return values | _leaning_on(draft, "k_cache", (values["table"][:, 0], 0), 24, 1.25 * LEVELS[draft.option])


@probe("extreme_logits", _PAGED, options=extreme_levels)
def extreme_scores_in_pages(draft: Draft) -> Values:
    values, _ = _pages_and_slots(draft)
    return values | extreme_scores(draft, "k_cache", (values["table"][:, 0], 0), draft.variant["scale"])


@probe("sunken_logits", _PAGED)
def sunken_scores_in_pages(draft: Draft) -> Values:
    values, _ = _pages_and_slots(draft)
    return values | _sunken(draft, "k_cache", (values["table"][:, 0], 0))


@probe("masked_special", _PAGED, options=lambda op: ["k_cache", "v_cache"])
def nan_in_unused_slots(draft: Draft) -> Values:
    # Where sequences share pages, long ones would leave no slot unused.
    longest = max(1, draft.sizes["P"] // draft.sizes["B"]) * draft.sizes["L"]
    values, slots = _pages_and_slots(draft, max(1, longest - 1))
    cache = draft.draws.normal(draft.shape(draft.option))
    numbers = np.arange(len(cache) * draft.sizes["L"]).reshape(cache.shape[:2])
    cache[~np.isin(numbers, slots)] = np.nan
    return values | {draft.option: cache}


def _gathered(q: Any, k_cache: Any, v_cache: Any, table: Any, lengths: Any) -> tuple[Any, Any, Any, Any]:
    """As the arguments of attention with one query, and with zeros in the unused slots."""
    used = np.arange(table.shape[1] * k_cache.shape[1]) < lengths[:, None]

    def keys(cache: Any) -> Any:
        slots = cache[table].reshape(len(table), -1, *cache.shape[2:]).swapaxes(1, 2)
        return np.where(used[:, None, :, None], slots, np.zeros((), cache.dtype))

    return *_by_head(q[:, :, None], keys(k_cache), keys(v_cache), False)[:3], used[:, None, None]


def _expect_paged(
    q: Array, k_cache: Array, v_cache: Array, table: Array, lengths: Array, scale: float
) -> Any:
    found = expect_attention(*_gathered(q, k_cache, v_cache, table, lengths), scale)
    arrays: Values = {
        name: part[:, :, 0] for name, part in vars(found).items() if isinstance(part, np.ndarray)
    }
    return replace(found, **arrays)


@shipped(
    {
        "q": "[B, H, D]",
        "k_cache": "[P, L, G, D]",
        "v_cache": "[P, L, G, D]",
        "table": replace(operand("table", "int32[B, Q] in 0..P-1"), draw=_scattered_pages),
        "lengths": replace(operand("lengths", "int32[B] in 1..Q*L"), draw=_lengths),
        "scale": [*_SCALES, 1.0],  # Only with 1 can float16 hold the lowest scores before they are scaled.
    },
    {"B": 3, "H": 4, "D": 8, "P": 16, "L": 4, "G": 2, "Q": 3},
    long_axis="Q",
    rows="B",
    width="D",
    traits="reduces sums fuses",
    largest="B H Q L D",
    homogeneous={"v_cache": 1},
    fitted=_whole_groups,
    expect=_expect_paged,
    probes=_PAGED,
    real_sizes={
        "B": (1, 3, 8),
        **_HEADS,
        "D": HEAD_SIZES,
        "P": (4, 40),
        "L": (1, 16, 32),
        "Q": (1, 3, 9, 33),
    },
)
def paged_attention(q: Any, k_cache: Any, v_cache: Any, table: Any, lengths: Any, scale: float) -> Any:
    q, k, v, mask = _gathered(q, k_cache, v_cache, table, lengths)
    return dot(weights_of(q, k, mask, scale), v)[:, :, 0]


def _neighbours_rotated(x: Any, cos: Any, sin: Any) -> Any:
    even, odd = x[..., ::2], x[..., 1::2]
    return np.stack([even * cos - odd * sin, odd * cos + even * sin], axis=-1).reshape(x.shape)


@shipped(
    {"x": "[H, S, D]", "cos": "[S, D/2] in -1..1", "sin": "[S, D/2] in -1..1"},
    {"H": 2, "S": 8, "D": 8},
    long_axis="D",
    rows="S",
    width="H",
    traits="fuses",
    batch="S",
    homogeneous={"x": 1},
    mistakes={"Neighbouring elements are rotated together, not i with i + D/2.": _neighbours_rotated},
    real_sizes={"H": (1, 7, 8, 32), "S": FEW_ROWS, "D": HEAD_SIZES},
)
def rope(x: Any, cos: Any, sin: Any) -> Any:
    first, second = np.split(x, 2, axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


@gradient_of(rope, "[H, S, D]", differentiated=("x",))
def rope_backward(x: Any, cos: Any, sin: Any, dy: Any) -> Any:
    return rope.reference(dy, cos, -sin)
