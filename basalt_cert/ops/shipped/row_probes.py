"""Probes for the ops that work along rows, on which a textbook formula overflows, cancels or flushes."""

import numpy as np

from basalt_cert.numerics.formats import FLOAT16, bits_of
from basalt_cert.ops.drafts import Draft, Probes, Values, probe
from basalt_cert.ops.model import Op
from basalt_cert.ops.shipped.sum_probes import one_hot, smallest_normals, subnormals

SOFTMAXES: Probes = {}
MOMENTS: Probes = {}  # variance and the norms
SELECTIONS: Probes = {}  # whose results are some of their inputs
MOVERS: Probes = {}
LEVELS = {"high": 120.0, "low": -120.0, "very_high": 12288.0, "very_low": -12288.0}

probe("smallest_normals", SELECTIONS, MOVERS)(smallest_normals)


def _with_spikes(draft: Draft, height: float) -> Values:
    return {"x": draft.draws.normal(draft.shape("x")) + height * one_hot(draft, draft.op.operand("x"))}


@probe("exact.cover", SOFTMAXES)
def cover_with_logits(draft: Draft) -> Values:
    """These are never exact, so in each row one term outweighs the rest."""
    return _with_spikes(draft, 0.75 * draft.sizes["N"].bit_length() + 6)


@probe("exact.cover", MOMENTS)
def cover_with_squares(draft: Draft) -> Values:
    return _with_spikes(draft, 2.0 ** min(draft.sizes["N"].bit_length() // 2 + 2, 10))


@probe("far_logits", SOFTMAXES, options=lambda op: list(LEVELS))
def far_logits(draft: Draft) -> Values:
    """Logits so far above or below zero that exp overflows or underflows unless the maximum is taken off."""
    return {"x": LEVELS[draft.option] + 2 * draft.draws.normal(draft.shape("x"))}


def extreme_levels(op: Op) -> list[str]:
    """Signs and exponents. They pass the usual stand-ins for -Inf: -1e4, -5e4, -1e9 and -1e30."""
    return ["-14", "-17", "-34", "-104", "17", "34"]


def leader_and_others(draft: Draft, largest: float) -> tuple[float, float]:
    """Two levels that no rounding can bring near each other."""
    exponent = int(draft.option)
    size = min(1.37 * 2.0 ** abs(exponent), 0.8 * largest)
    return (-size, -1.2 * size) if exponent < 0 else (size, 0.8 * size)


@probe("extreme_logits", SOFTMAXES, options=extreme_levels)
def extreme_logits(draft: Draft) -> Values:
    """Logits far below any finite stand-in for -Inf, or far above zero. One in each row leads."""
    leader, others = leader_and_others(draft, draft.format.largest)
    return {"x": np.where(one_hot(draft, draft.op.operand("x")) > 0, leader, others)}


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


@probe("large_mean", MOMENTS, options=lambda op: ["near", "far"])
def large_mean(draft: Draft) -> Values:
    """A mean far above the spread, where E[x^2] - E[x]^2 cancels."""
    exponent = min(draft.format.bits - 1, 10 if draft.option == "near" else 14)
    return {"x": 1.25 * 2.0**exponent + draft.draws.integers(draft.shape("x"), -3, 4)}


@probe("large_squares", MOMENTS)
def large_squares(draft: Draft) -> Values:
    """Values whose squares, and their sums, pass 65,504 though the result does not."""
    return {"x": draft.draws.normal(draft.shape("x")) * (128 if draft.op.name == "variance" else 1024)}


@probe("minus_inf_runs", SOFTMAXES)
def minus_inf_runs(draft: Draft) -> Values:
    """Rows that open, close or are nearly filled with -Inf, as padding masks leave them."""
    x = draft.draws.normal(draft.shape("x"))
    length = x.shape[1]
    x[0::3, : length - 1] = -np.inf
    x[1::3, 1 + length // 8 :] = -np.inf
    x[2::3, : length // 2] = -np.inf
    if draft.op.name == "reduce_max":
        x[3:4] = -np.inf
    return {"x": x}


@probe("whole_range", SELECTIONS)
def every_binade(draft: Draft) -> Values:
    shape, reach = draft.shape("x"), -draft.format.min_exponent - 2
    spread = np.ldexp(draft.draws.uniform(shape, 1, 2), draft.draws.integers(shape, -reach, reach + 1))
    bend = draft.draws.uniform(shape, 0, 8)
    return {"x": np.where(draft.draws.signs(shape) > 0, spread, bend) * draft.draws.signs(shape)}


@probe("subnormal_inputs", SELECTIONS, MOVERS, subnormal=True)
def subnormal_inputs(draft: Draft) -> Values:
    """Subnormal inputs that an honest kernel carries into its result."""
    return draft.fill(lambda shape: subnormals(draft, shape) * np.resize([1, 1, -1], shape))


def subnormal_exponentials(draft: Draft) -> Values:
    edge = 0.6931 * draft.format.min_exponent
    x = draft.draws.uniform(draft.shape("x"), edge - 1, edge - 0.5)
    if draft.op.name == "softmax":
        x[:, 0] = 0
    return {"x": x}


@probe("bit_patterns", MOVERS)
def bit_patterns(draft: Draft) -> Values:
    """Quiet NaNs with payloads and zeros of both signs, which an op that only moves data must keep."""
    operand = draft.op.reals[0]
    shape = draft.shape(operand.name)
    values = draft.format.store(np.resize([np.nan, -0.0, 1.5, 0.0, -np.nan], shape))
    raw = bits_of(values)
    payloads = draft.draws.integers(shape, 1, 2 ** (draft.format.bits - 2)).astype(raw.dtype)
    raw |= payloads * np.isnan(values)
    return {operand.name: values}
