"""Finite inputs on which the textbook formula overflows or cancels."""

import numpy as np

from basalt_cert.numerics.formats import FLOAT16, FLOAT32, FORMATS
from basalt_cert.numerics.probes.registry import MOMENTS, NORMS, SOFTMAXES, Draft, Values, probe

_LEVELS = {"high": 120.0, "low": -120.0, "very_high": 12288.0, "very_low": -12288.0}


@probe("far_logits", SOFTMAXES, lambda op: list(_LEVELS))
def far_logits(draft: Draft) -> Values:
    """Logits so far above or below zero that exp overflows or underflows unless the maximum is taken off."""
    return {"x": _LEVELS[draft.option] + 2 * draft.draws.normal(draft.shape("x"))}


@probe("far_logits", ["attention"], lambda op: ["high", "low"])
def far_scores(draft: Draft) -> Values:
    """One key stands well above the rest, so that the case stays sharp where scores round to 8 bits."""
    heads, keys, depth = draft.shape("k")
    q, k = (draft.draws.normal(draft.shape(name)) for name in "qk")
    q[..., 0] = np.sqrt(depth)
    k[..., 0] = 1.25 * _LEVELS[draft.option]
    k[np.arange(heads), draft.draws.integers((heads,), 0, keys), 0] += 24
    return {"q": q, "k": k}


@probe("row_scales", SOFTMAXES)
def rows_at_different_levels(draft: Draft) -> Values:
    """Rows of very different size, which one maximum or one scale for all of them cannot serve."""
    rows, length = draft.shape("x")
    levels, spreads = np.resize([0, 300, -300, 40], (rows, 1)), np.resize([1, 1, 4, 30, 200], (rows, 1))
    return {"x": levels + spreads * draft.draws.normal((rows, length))}


@probe("row_scales", MOMENTS)
def rows_of_different_spread(draft: Draft) -> Values:
    rows, length = draft.shape("x")
    exponents = [0, 6, -5, 3] if draft.format == FLOAT16 else [0, 40, -30, 12]
    return {"x": np.ldexp(draft.draws.normal((rows, length)), np.resize(exponents, (rows, 1)))}


@probe("row_scales", ["attention"])
def queries_of_different_size(draft: Draft) -> Values:
    scales = np.resize([1.0, 128.0, 1 / 64], (draft.sizes["S"], 1))
    return {"q": scales * draft.draws.normal(draft.shape("q"))}


@probe("large_mean", MOMENTS, lambda op: ["near", "far"])
def large_mean(draft: Draft) -> Values:
    """A mean far above the spread, where E[x^2] - E[x]^2 cancels."""
    exponent = min(draft.format.bits - 1, 10 if draft.option == "near" else 14)
    return {"x": 1.25 * 2.0**exponent + draft.draws.integers(draft.shape("x"), -3, 4)}


@probe("large_squares", MOMENTS)
def large_squares(draft: Draft) -> Values:
    """Values whose squares, and their sums, pass 65,504 though the result does not."""
    return {"x": draft.draws.normal(draft.shape("x")) * (128 if draft.op.name == "variance" else 1024)}


@probe("near_eps", NORMS, lambda op: ["1e-2", "1e-5", "1e-8"])
def near_eps(draft: Draft) -> Values:
    """A variance about as large as `eps`, so that its value and its place inside the root both matter."""
    eps = max(float(draft.option), draft.format.tiny * 8)
    return {"x": np.sqrt(eps) * draft.draws.normal(draft.shape("x")), "eps": eps}


@probe("masked_giants", ["attention"])
def masked_giants(draft: Draft) -> Values:
    """Masked logits that dwarf the rest: a finite penalty, or a maximum taken before masking, shows."""
    queries, keys = draft.shape("mask")
    hidden = np.arange(keys) % 3 == 1
    q, k = (draft.draws.normal(draft.shape(name)) for name in "qk")
    q[..., 0] = 1
    k[:, hidden, 0] = 60000 if draft.format == FLOAT16 else 2.0**50
    return {"q": q, "k": k, "mask": np.tile(~hidden, (queries, 1))}


@probe("whole_range", ["exp"])
def exp_range(draft: Draft) -> Values:
    """Arguments from all over the range in which the result is a normal number."""
    reach = 0.68 * draft.format.min_exponent
    return {"x": draft.draws.uniform(draft.shape("x"), reach, -reach)}


@probe("whole_range", ["gelu", "relu", "reduce_max", "transpose"])
def every_binade(draft: Draft) -> Values:
    shape, reach = draft.shape("x"), -draft.format.min_exponent - 2
    spread = np.ldexp(draft.draws.uniform(shape, 1, 2), draft.draws.integers(shape, -reach, reach + 1))
    bend = draft.draws.uniform(shape, 0, 8)
    return {"x": np.where(draft.draws.signs(shape) > 0, spread, bend) * draft.draws.signs(shape)}


@probe("whole_range", ["linear_gelu"])
def large_activations(draft: Draft) -> Values:
    scales = np.resize([1.0, 2.0**7 if draft.format == FLOAT16 else 2.0**45, 2.0**-6], (draft.sizes["M"], 1))
    return {"a": scales * draft.draws.normal(draft.shape("a"))}


@probe("cancelling_bias", ["linear_gelu"])
def cancelling_bias(draft: Draft) -> Values:
    """A large product that the bias takes off again, leaving what a narrow intermediate loses."""
    a, b = (draft.draws.signs(draft.shape(name)) / 4 for name in "ab")
    height = 2.0 ** (12 if draft.format == FLOAT32 else draft.format.bits - 6)
    a[:, 0], b[0] = 1, height
    return {"a": a, "b": b, "bias": np.full(draft.shape("bias"), -height)}


@probe("overflow", ["cast"])
def cast_overflow(draft: Draft) -> Values:
    """Values on both sides of the largest number of the target format."""
    shape, largest = draft.shape("x"), FORMATS[draft.variant].largest
    sizes = np.minimum(largest * np.resize([2, 1, 0.5, 1.0001, 1.2, 16], shape), draft.format.largest)
    return {"x": sizes * draft.draws.signs(shape)}


@probe("overflow", ["exp"])
def exp_overflow(draft: Draft) -> Values:
    return {"x": np.resize([100.0, -200.0, 1.0, 3000.0, -60000.0], draft.shape("x"))}
