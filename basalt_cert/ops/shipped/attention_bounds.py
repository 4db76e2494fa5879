"""Attention's own bounds. They allow for recomputed probabilities, and know what a mask hides."""

from dataclasses import replace

import numpy as np

from basalt_cert.numerics.bounded import stable, sums
from basalt_cert.numerics.bounded.stable import ROUNDINGS_PER_TERM, probabilities, row_any
from basalt_cert.numerics.bounded.value import Bounded, stored, trace
from basalt_cert.numerics.formats import FLOAT32, Array, finite, name_of, wide
from basalt_cert.ops.expected import Expected, Question, expected_of


def _scores(q: Array, k: Array, attends: Array, scale: float) -> tuple[Array, Array]:
    """Scaled and masked q.k, and its bound. The scale and the result may be rounded to the dtype."""
    how, keys = trace().how, k.mT
    size_q, size_k = np.abs(finite(q)), np.abs(finite(keys))
    error = (how.summing(q.shape[-1] + 4) + 4 * how.step) * (size_q @ size_k)
    error += (how.slack(q) + how.floor) @ size_k
    if (slack := how.slack(keys)).any():
        error += size_q @ slack
    return np.where(attends, sums.product(q, keys) * scale, -np.inf), np.where(
        attends, error * abs(scale), 0.0
    )


def _attends(q: Array, k: Array, mask: Array | None) -> Array:
    return np.ones((q.shape[-2], k.shape[-2]), bool) if mask is None else mask


def expect_attention(
    q: Array, k: Array, v: Array, mask: Array | None, scale: float | None = None
) -> Expected:
    how, dtype, attends, (q, k, v) = trace().how, name_of(q.dtype), _attends(q, k, mask), map(wide, (q, k, v))
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    logits, logit_error = _scores(q, k, attends, scale)
    p, p_error = probabilities(logits, logit_error)
    size, keys = np.abs(finite(v)), k.shape[-2]
    magnitude = finite(p) @ size
    relative = how.summing(ROUNDINGS_PER_TERM * keys) + 2 * how.step
    roundoff = (p_error @ size + finite(p) @ how.slack(v)) * (1 + relative) + magnitude * relative
    roundoff += (keys + 1) * how.underflow(how.accumulator)

    seen = row_any(~np.isfinite(v)) & row_any(attends.mT)
    value = sums.product(p, np.where(seen, v, finite(v)))
    no_peak = np.isinf(logits.max(axis=-1, keepdims=True))
    # Done step by step, the product is held in the dtype before it is scaled.
    no_peak |= row_any(np.abs(finite(logits)) > how.inputs.largest * min(abs(scale), 1))
    hides_special = row_any(row_any(~np.isfinite(k) | ~np.isfinite(v)).mT & ~attends)
    nan_ok = row_any(np.isinf(logits) & attends) | np.isinf(v).any(-2, keepdims=True)
    plain = Expected(value, (dtype,), roundoff, magnitude, keys, nan_ok, unjudged=no_peak | hides_special)
    if (empty := ~row_any(attends)).any():
        return replace(plain, question=_masked_row_question(plain, empty, v, relative))
    if hides_special.any():
        answers: dict[str, Expected | None] = {"ignored": replace(plain, unjudged=no_peak), "leaks": plain}
        return replace(plain, question=Question("masked_special", answers, judged=False))
    return plain


def _masked_row_question(plain: Expected, empty: Array, v: Array, relative: float) -> Question:
    def filled(value: Array | float, roundoff: Array | float) -> Expected:
        return replace(
            plain,
            value=np.where(empty, value, plain.value),
            roundoff=np.where(empty, roundoff, plain.roundoff),
            unjudged=plain.unjudged & ~empty,
        )

    mean = filled(v.mean(axis=-2, keepdims=True), 3 * relative * np.abs(v).mean(axis=-2, keepdims=True))
    return Question("masked_row", {"zero": filled(0.0, 0.0), "nan": filled(np.nan, 0.0), "mean": mean})


def attention_gradients(
    q: Array, k: Array, v: Array, mask: Array | None, dy: Array, scale: float | None = None
) -> list[Bounded]:
    dtype, attends, scale = (
        name_of(q.dtype),
        _attends(q, k, mask),
        q.shape[-1] ** -0.5 if scale is None else scale,
    )
    logits, logit_error = _scores(wide(q), wide(k), attends, scale)
    p, p_error = probabilities(logits, logit_error)
    # Flash attention recomputes p as exp(score - logsumexp), whose errors no division takes out again.
    drift = 2 * logit_error.max(axis=-1, keepdims=True) + 8 * FLOAT32.u * np.abs(
        logits.max(axis=-1, keepdims=True)
    )
    weights = Bounded(p, dtype, p_error + (p + p_error) * np.expm1(np.minimum(drift, 50)))
    ds = stable.softmax_gradient(weights, sums.matmul(stored(dy), stored(v.mT), FLOAT32.name))
    ds = replace(ds, error=np.where(attends, ds.errors, 0.0))

    def transposed(x: Bounded) -> Bounded:
        return x.moved(np.matrix_transpose)

    scaled_k, scaled_q = (
        Bounded(wide(x) * scale, dtype, 2 * trace().how.step * np.abs(wide(x) * scale)) for x in (k, q)
    )
    pairs = (ds, scaled_k), (transposed(ds), scaled_q), (transposed(weights), stored(dy))
    return [sums.matmul(left, right, dtype) for left, right in pairs]


def expect_attention_gradients(q: Array, k: Array, v: Array, mask: Array | None, dy: Array) -> list[Expected]:
    return [expected_of(gradient) for gradient in attention_gradients(q, k, v, mask, dy)]
