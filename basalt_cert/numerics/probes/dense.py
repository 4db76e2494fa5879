"""Dense random inputs, judged by the derived bound."""

import numpy as np

from basalt_cert.numerics.formats import FLOAT16
from basalt_cert.numerics.ops import OPS
from basalt_cert.numerics.probes.exact import as_terms, carrier
from basalt_cert.numerics.probes.registry import PRODUCTS, SUMS, Draft, Values, probe


@probe("normal", OPS)
def normal(draft: Draft) -> Values:
    """Bell-shaped values of both signs."""
    return {}


@probe("normal", ["linear_gelu"])
def normal_near_the_bend(draft: Draft) -> Values:
    """Scaled so that the sums fall where GELU curves."""
    return {"b": draft.draws.normal(draft.shape("b")) * 2.0 ** -(draft.sizes["K"].bit_length() // 2)}


@probe("positive", OPS)
def positive(draft: Draft) -> Values:
    """Values between 0 and 1, whose rounding errors do not cancel."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, 0, 1))


@probe("negative")
def negative(draft: Draft) -> Values:
    """Values below zero only, which a maximum that starts from zero gets wrong."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, -3, -0.25))


@probe("constant", OPS)
def constant(draft: Draft) -> Values:
    """0.1 everywhere: every addition rounds the same way, and a narrow sum stalls."""
    return draft.fill(lambda shape: np.full(shape, 0.1))


@probe("moderate", OPS)
def moderate(draft: Draft) -> Values:
    """Sizes between 0.5 and 2, which leave the most room for scaling."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, 0.5, 2) * draft.draws.signs(shape))


@probe("cancelling", OPS)
def uneven(draft: Draft) -> Values:
    """Large terms that cancel inexactly, so that the bits of a sum depend on its order."""
    return draft.fill(lambda shape: np.ldexp(draft.draws.normal(shape), draft.draws.integers(shape, -6, 2)))


@probe("cancelling", PRODUCTS + SUMS)
def cancelling(draft: Draft) -> Values:
    lanes, length = draft.lanes(carrier(draft))
    pairs = (lanes, length // 3)
    # Larger terms would make the sound bound exceed the result.
    top = max(0, (10 if draft.format == FLOAT16 else 18) - 2 * length.bit_length())
    large = np.ldexp(draft.draws.normal(pairs), draft.draws.integers(pairs, 0, top + 1))
    rest = (lanes, length - 2 * pairs[1])
    small = np.ldexp(draft.draws.normal(rest), draft.draws.integers(rest, -14, 1))
    return as_terms(draft, draft.draws.shuffled(np.hstack([large, -large, small])))
