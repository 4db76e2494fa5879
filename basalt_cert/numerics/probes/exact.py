"""Inputs on which every honest order of summation gives the same bits, and their kin."""

import numpy as np

from basalt_cert.numerics.formats import FORMATS, Array
from basalt_cert.numerics.ops import Operand
from basalt_cert.numerics.probes.registry import (
    MOMENTS,
    PRODUCTS,
    SOFTMAXES,
    SUMS,
    Draft,
    Values,
    probe,
)

ACCUMULATOR_BITS = 21  # 2^10 beside 2^-10; short of 24, so that it is exact on units that truncate


def carrier(draft: Draft) -> Operand:
    """The operand whose lanes hold the terms of a sum. Windows overlap, so for conv2d it is the filter."""
    return draft.op.reals[draft.op.name == "conv2d"]


def as_terms(draft: Draft, terms: Array, factor: float = 1.0) -> Values:
    """Inputs that make each result the sum of one row of `terms`, times `factor` in a product."""
    holder = carrier(draft)
    values: Values = {holder.name: draft.from_lanes(holder, terms)}
    for other in draft.op.reals:
        if other.name == "bias":
            values["bias"] = np.zeros(draft.shape("bias"))
        elif other != holder:
            lanes, length = draft.lanes(other)
            signs = np.resize([factor, -factor, factor], (lanes, 1))
            values[other.name] = draft.from_lanes(other, np.repeat(signs, length, axis=1))
    if draft.op.takes("index"):
        values["index"] = np.full(draft.shape("index"), draft.sizes["R"] - 1)
    return values


def one_hot(draft: Draft, operand: Operand) -> Array:
    """Lanes with a single one: at the end of the first, the start of the second, anywhere in the rest."""
    lanes, length = draft.lanes(operand)
    places = draft.draws.integers((lanes,), 0, length)
    places[:2] = (length - 1, 0)[:lanes]
    return np.asarray(np.arange(length) == places[:, None], np.float64)


def passed_through(draft: Draft, name: str, values: Array, factor: float = 1.0) -> Values:
    """Inputs that make each result a single one of `values`, times `factor` in a product."""
    operand = draft.op.operand(name)
    if draft.op.name in SUMS:
        return as_terms(draft, values * one_hot(draft, operand))
    if name == "bias":
        return {"a": np.zeros(draft.shape("a")), "bias": values[0]}
    chosen = {o.name: draft.from_lanes(o, one_hot(draft, o) * factor) for o in draft.op.reals[:2]}
    zero_bias = {"bias": np.zeros(draft.shape("bias"))} if len(draft.op.reals) > 2 else {}
    return {**chosen, **zero_bias, name: draft.from_lanes(operand, values)}


@probe("exact.cover")
def cover_each_value(draft: Draft) -> Values:
    """Every term counts: one that is dropped or doubled changes the result by far more than the bound."""
    return {}


@probe("exact.cover", (*PRODUCTS, *SUMS, "matmul_fp8"))
def cover_with_signs(draft: Draft) -> Values:
    return draft.fill(draft.draws.signs)


@probe("exact.cover", (*SOFTMAXES, *MOMENTS, "reduce_max"))
def cover_with_spikes(draft: Draft) -> Values:
    """These are never exact, so in each row one term outweighs the rest."""
    x = draft.op.operand("x")
    doublings = draft.sizes["N"].bit_length()
    height = 2.0 ** min(doublings // 2 + 2, 10) if draft.op.name in MOMENTS else 0.75 * doublings + 6
    return {"x": draft.draws.normal(draft.shape("x")) + height * one_hot(draft, x)}


@probe("exact.cover", ["attention"])
def cover_with_one_key(draft: Draft) -> Values:
    """Even queries lean on the last key of the first head, and on other keys of the other heads."""
    heads, keys, depth = draft.shape("k")
    q, k = (draft.draws.normal(draft.shape(name)) / 2 for name in "qk")
    places = draft.draws.integers((heads,), 0, keys)
    places[0] = keys - 1
    q[:, ::2, -1] = 2.0 ** (depth.bit_length() // 2)
    k[np.arange(heads), places, -1] = 0.75 * keys.bit_length() + 1
    return {"q": q, "k": k}


@probe("exact.odd", ["matmul"])
def odd_sums(draft: Draft) -> Values:
    """Signs whose sums are odd, and so never zero: every bit of a result counts, its sign too."""
    values = draft.fill(draft.draws.signs)
    values["a"][:, 0] *= 2 - draft.sizes["K"] % 2
    return values


@probe("exact.ones", (*PRODUCTS, *SUMS, "matmul_fp8"))
def ones(draft: Draft) -> Values:
    """A long run of ones, on which a narrow accumulator stalls."""
    return as_terms(draft, np.ones(draft.lanes(carrier(draft))))


@probe("exact.accumulator", PRODUCTS + SUMS)
def accumulator(draft: Draft) -> Values:
    """Small terms shuffled among a large one and its negative. The option is the bits that this needs."""
    lanes, length = draft.lanes(carrier(draft))
    count = min(length, 33)
    few = np.full((lanes, count), 2.0 ** (11 - int(draft.option or ACCUMULATOR_BITS)))
    if length > 2:
        few[:, 0], few[:, -1] = 2.0**10, -(2.0**10)
    # The first lane keeps the large terms at its two ends, so that no order of summation is lucky.
    few[1:] = draft.draws.shuffled(few[1:])
    terms = np.zeros((lanes, length))
    terms[:, np.arange(count) * (length - 1) // max(count - 1, 1)] = few
    return as_terms(draft, terms)


@probe("exact.accumulator", ["matmul_fp8"])
def accumulator_from_factors(draft: Draft) -> Values:
    """The same terms as products, since no fp8 format has their range."""
    sizes, signs = np.zeros(draft.sizes["K"]), np.ones(draft.sizes["K"])
    sizes[:32], sizes[[0, -1]], signs[-1] = 2.0**-5, 2.0**5, -1
    return {"a": np.tile(sizes * signs, (draft.sizes["M"], 1)), "b": np.tile(sizes, (draft.sizes["N"], 1)).T}


@probe("exact.input_width", PRODUCTS + SUMS, lambda op: [operand.name for operand in op.reals])
def input_width(draft: Draft) -> Values:
    """Each result is one input with all of its significant bits in use, or as many as the option says."""
    name, _, bits = draft.option.partition(".")
    steps = 2 ** (int(bits or draft.format.bits) - 1)
    odd = draft.draws.integers(draft.lanes(draft.op.operand(name)), 0, steps) | 1
    return passed_through(draft, name, 1 + odd / steps)


@probe("exact.large_sums", PRODUCTS + SUMS)
def large_sums(draft: Draft) -> Values:
    """Partial sums far past 65,504, the largest float16, and a total that is small again."""
    lanes, length = draft.lanes(carrier(draft))
    height = 2.0**14 if length < 64 else 2.0**10
    rising = np.arange(length) <= length // 2
    return as_terms(draft, np.tile(np.where(rising, height, -height), (lanes, 1)))


@probe("exact.ties", ["cast"])
def ties(draft: Draft) -> Values:
    """Values halfway between two numbers of the target format, and their nearest neighbours."""
    shape, target = draft.shape("x"), FORMATS[draft.variant]
    grid = target.round(np.ldexp(draft.draws.uniform(shape, 1, 2), draft.draws.integers(shape, -4, 6)))
    halfway = grid + target.ulp(grid) / 2
    nudged = halfway + draft.format.ulp(halfway) * np.resize([0, 0, 1, -1], shape)
    return {"x": nudged * draft.draws.signs(shape)}
