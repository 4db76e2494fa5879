"""Subnormal numbers as inputs and as results, and the normal ones just above them."""

import numpy as np

from basalt_cert.numerics.draws import Shape
from basalt_cert.numerics.formats import FORMATS, Array
from basalt_cert.numerics.probes.exact import as_terms, carrier, one_hot, passed_through
from basalt_cert.numerics.probes.registry import MOVERS, NORMS, PRODUCTS, SUMS, Draft, Values, probe

_UNCHANGED = (*MOVERS, "relu", "reduce_max", "gelu", "cast")


def _subnormals(draft: Draft, shape: Shape) -> Array:
    """Sixteenths of the smallest normal number: few bits, and far above the smallest subnormal."""
    return np.asarray(draft.draws.integers(shape, 8, 16) * (draft.format.tiny / 16))


@probe("subnormal_inputs", _UNCHANGED, subnormal=True)
def subnormal_inputs(draft: Draft) -> Values:
    """Subnormal inputs that an honest kernel carries into its result."""
    return draft.fill(lambda shape: _subnormals(draft, shape) * np.resize([1, 1, -1], shape))


@probe("subnormal_inputs", SUMS, subnormal=True)
def subnormal_terms(draft: Draft) -> Values:
    return as_terms(draft, _subnormals(draft, draft.lanes(carrier(draft))))


@probe("subnormal_inputs", PRODUCTS, lambda op: [o.name for o in op.reals[:2]], subnormal=True)
def subnormal_factors(draft: Draft) -> Values:
    """The other factor is large, so that only the input is subnormal."""
    values = _subnormals(draft, draft.lanes(draft.op.operand(draft.option)))
    return passed_through(draft, draft.option, values, factor=2.0**10)


@probe("subnormal_inputs", NORMS, subnormal=True)
def subnormal_weights(draft: Draft) -> Values:
    zero_bias = {"bias": np.zeros(draft.shape("weight"))}
    return {"weight": _subnormals(draft, draft.shape("weight")), **zero_bias}


@probe("subnormal_inputs", ["attention"], subnormal=True)
def subnormal_values(draft: Draft) -> Values:
    return {"q": np.zeros(draft.shape("q")), "v": _subnormals(draft, draft.shape("v"))}


@probe("subnormal_results", PRODUCTS)
def subnormal_products(draft: Draft) -> Values:
    """Normal inputs whose true result is subnormal."""
    holder = carrier(draft)
    values = _subnormals(draft, draft.lanes(holder)) * 2.0**6
    return passed_through(draft, holder.name, values, factor=2.0**-6)


@probe("subnormal_results", SUMS)
def subnormal_differences(draft: Draft) -> Values:
    holder = carrier(draft)
    first = one_hot(draft, holder)
    gap = _subnormals(draft, first.shape)
    return as_terms(draft, first * (draft.format.tiny + gap) - np.roll(first, 1, axis=1) * draft.format.tiny)


@probe("subnormal_results", ["exp", "softmax"])
def subnormal_exponentials(draft: Draft) -> Values:
    edge = 0.6931 * draft.format.min_exponent
    x = draft.draws.uniform(draft.shape("x"), edge - 1, edge - 0.5)
    if draft.op.name == "softmax":
        x[:, 0] = 0
    return {"x": x}


@probe("subnormal_results", ["variance"])
def subnormal_variance(draft: Draft) -> Values:
    return {"x": 0.75 * 2.0 ** (draft.format.min_exponent // 2) * draft.draws.signs(draft.shape("x"))}


@probe("subnormal_results", ["cast"], subnormal=True)
def subnormal_in_the_target(draft: Draft) -> Values:
    shape = draft.shape("x")
    return {"x": FORMATS[draft.variant].tiny * draft.draws.uniform(shape, 0, 1) * draft.draws.signs(shape)}


@probe("smallest_normals", (*MOVERS, "relu", "reduce_max", *SUMS))
def smallest_normals(draft: Draft) -> Values:
    """The first normal numbers, which must survive even where subnormals are flushed."""
    return draft.fill(lambda shape: draft.format.tiny * draft.draws.integers(shape, 1, 4))


@probe("smallest_normals", ["gelu", "cast"])
def small_normals(draft: Draft) -> Values:
    tiny = max(draft.format.tiny, FORMATS.get(draft.variant, draft.format).tiny)
    return {"x": tiny * draft.draws.integers(draft.shape("x"), 4, 8)}


@probe("smallest_normals", PRODUCTS)
def smallest_normal_factors(draft: Draft) -> Values:
    holder = carrier(draft)
    values = draft.format.tiny * draft.draws.integers(draft.lanes(holder), 4, 8)
    return passed_through(draft, holder.name, values)
