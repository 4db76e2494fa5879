"""Probes for the ops whose results are sums of inputs, or of products of two. Most are exact in any order."""

import numpy as np

from basalt_cert.numerics.draws import Shape
from basalt_cert.numerics.formats import FLOAT16, Array
from basalt_cert.ops.drafts import ACCUMULATOR_BITS, Draft, Probes, Values, probe
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import Operand

SUMS: Probes = {}
PRODUCTS: Probes = {}
FP8_PRODUCTS: Probes = {}


def _reals(op: Op) -> list[str]:
    return [operand.name for operand in op.reals]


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
    if draft.op.has(Trait.INDEXES):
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
    if len(draft.op.reals) == 1:
        return as_terms(draft, values * one_hot(draft, operand))
    if name == "bias":
        return {carrier(draft).name: np.zeros(draft.shape(carrier(draft).name)), "bias": values[0]}
    chosen = {o.name: draft.from_lanes(o, one_hot(draft, o) * factor) for o in draft.op.reals[:2]}
    zero_bias = {"bias": np.zeros(draft.shape("bias"))} if len(draft.op.reals) > 2 else {}
    return {**chosen, **zero_bias, name: draft.from_lanes(operand, values)}


@probe("exact.cover", SUMS, PRODUCTS, FP8_PRODUCTS)
def cover_with_signs(draft: Draft) -> Values:
    return draft.fill(draft.draws.signs)


@probe("exact.ones", SUMS, PRODUCTS, FP8_PRODUCTS)
def ones(draft: Draft) -> Values:
    """A long run of ones, on which a narrow accumulator stalls."""
    return as_terms(draft, np.ones(draft.lanes(carrier(draft))))


@probe("exact.accumulator", SUMS, PRODUCTS)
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


@probe("exact.accumulator", FP8_PRODUCTS)
def accumulator_from_factors(draft: Draft) -> Values:
    """The same terms as products, since no fp8 format has their range."""
    sizes, signs = np.zeros(draft.sizes["K"]), np.ones(draft.sizes["K"])
    bits = int(draft.option.rpartition(".")[2] or ACCUMULATOR_BITS)
    small = 2.0 ** (11 - bits)
    sizes[:32], sizes[[0, -1]], signs[-1] = 2.0 ** ((11 - bits) // 2), 2.0**5, -1
    others = np.where(sizes == 2.0**5, sizes, small / sizes[1] * (sizes > 0))
    return {"a": np.tile(sizes * signs, (draft.sizes["M"], 1)), "b": np.tile(others, (draft.sizes["N"], 1)).T}


@probe("exact.input_width", SUMS, PRODUCTS, options=_reals)
def input_width(draft: Draft) -> Values:
    """Each result is one input with all of its significant bits in use, or as many as the option says."""
    name, _, bits = draft.option.partition(".")
    steps = 2 ** (int(bits or draft.format.bits) - 1)
    odd = draft.draws.integers(draft.lanes(draft.op.operand(name)), 0, steps) | 1
    return passed_through(draft, name, 1 + odd / steps)


@probe("exact.large_sums", SUMS, PRODUCTS)
def large_sums(draft: Draft) -> Values:
    """Partial sums far past 65,504, the largest float16, and a total that is small again."""
    lanes, length = draft.lanes(carrier(draft))
    height = 2.0**14 if length < 64 else 2.0**10
    rising = np.arange(length) <= length // 2
    return as_terms(draft, np.tile(np.where(rising, height, -height), (lanes, 1)))


@probe("cancelling", SUMS, PRODUCTS)
def cancelling(draft: Draft) -> Values:
    lanes, length = draft.lanes(carrier(draft))
    pairs = (lanes, length // 3)
    # Larger terms would make the sound bound exceed the result.
    top = max(0, (10 if draft.format == FLOAT16 else 18) - 2 * length.bit_length())
    large = np.ldexp(draft.draws.normal(pairs), draft.draws.integers(pairs, 0, top + 1))
    rest = (lanes, length - 2 * pairs[1])
    small = np.ldexp(draft.draws.normal(rest), draft.draws.integers(rest, -14, 1))
    return as_terms(draft, draft.draws.shuffled(np.hstack([large, -large, small])))


@probe("opposite_infs", SUMS, PRODUCTS)
def opposite_infs(draft: Draft) -> Values:
    """+Inf and -Inf in one sum, which is NaN."""
    terms = draft.draws.normal(draft.lanes(carrier(draft)))
    terms[0, 0], terms[0, -1] = np.inf, -np.inf
    return as_terms(draft, terms)


@probe("zero_times_inf", PRODUCTS, options=lambda op: _reals(op)[:2])
def zero_times_inf(draft: Draft) -> Values:
    """A zero that meets an Inf, which a kernel that skips zero terms turns into a number."""
    values = draft.fill(draft.draws.normal)
    for operand in draft.op.reals[:2]:
        _slice(values[operand.name], operand, draft)[...] = 0 if operand.name == draft.option else np.inf
    return values


def _slice(values: Array, operand: Operand, draft: Draft) -> Array:
    along = np.moveaxis(values, operand.axes.index(draft.op.summed), 0)
    return np.asarray(along[len(along) // 2])


def subnormals(draft: Draft, shape: Shape) -> Array:
    """Sixteenths of the smallest normal number: few bits, and far above the smallest subnormal."""
    return np.asarray(draft.draws.integers(shape, 8, 16) * (draft.format.tiny / 16))


@probe("subnormal_inputs", SUMS, subnormal=True)
def subnormal_terms(draft: Draft) -> Values:
    return as_terms(draft, subnormals(draft, draft.lanes(carrier(draft))))


@probe("subnormal_inputs", PRODUCTS, options=lambda op: _reals(op)[:2], subnormal=True)
def subnormal_factors(draft: Draft) -> Values:
    """The other factor is large, so that only the input is subnormal."""
    values = subnormals(draft, draft.lanes(draft.op.operand(draft.option)))
    return passed_through(draft, draft.option, values, factor=2.0**10)


@probe("subnormal_results", PRODUCTS)
def subnormal_products(draft: Draft) -> Values:
    """Normal inputs whose true result is subnormal."""
    holder = carrier(draft)
    values = subnormals(draft, draft.lanes(holder)) * 2.0**6
    return passed_through(draft, holder.name, values, factor=2.0**-6)


@probe("subnormal_results", SUMS)
def subnormal_differences(draft: Draft) -> Values:
    holder = carrier(draft)
    first = one_hot(draft, holder)
    gap = subnormals(draft, first.shape)
    return as_terms(draft, first * (draft.format.tiny + gap) - np.roll(first, 1, axis=1) * draft.format.tiny)


@probe("smallest_normals", SUMS)
def smallest_normals(draft: Draft) -> Values:
    """The first normal numbers, which must survive even where subnormals are flushed."""
    return draft.fill(lambda shape: draft.format.tiny * draft.draws.integers(shape, 1, 4))


@probe("smallest_normals", PRODUCTS)
def smallest_normal_factors(draft: Draft) -> Values:
    holder = carrier(draft)
    values = draft.format.tiny * draft.draws.integers(draft.lanes(holder), 4, 8)
    return passed_through(draft, holder.name, values)
