"""The probes that fit any op: dense random inputs, and special values planted among them."""

import numpy as np

from basalt_cert.ops.drafts import Draft, Probes, Values, planted, probe, special_places

GENERAL: Probes = {}
FORWARD: Probes = {}  # not for backward passes


@probe("normal", GENERAL)
def normal(draft: Draft) -> Values:
    """Bell-shaped values of both signs."""
    return {}


@probe("positive", GENERAL)
def positive(draft: Draft) -> Values:
    """Values between 0 and 1, whose rounding errors do not cancel."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, 0, 1))


@probe("negative", FORWARD)
def negative(draft: Draft) -> Values:
    """Values below zero only, which a maximum that starts from zero gets wrong."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, -3, -0.25))


@probe("constant", GENERAL)
def constant(draft: Draft) -> Values:
    """0.1 everywhere: every addition rounds the same way, and a narrow sum stalls."""
    return draft.fill(lambda shape: np.full(shape, 0.1))


@probe("moderate", GENERAL)
def moderate(draft: Draft) -> Values:
    """Sizes between 0.5 and 2, which leave the most room for scaling."""
    return draft.fill(lambda shape: draft.draws.uniform(shape, 0.5, 2) * draft.draws.signs(shape))


@probe("cancelling", GENERAL)
def uneven(draft: Draft) -> Values:
    """Large terms that cancel inexactly, so that the bits of a sum depend on its order."""
    return draft.fill(lambda shape: np.ldexp(draft.draws.normal(shape), draft.draws.integers(shape, -6, 2)))


@probe("exact.cover", GENERAL)
def cover_each_value(draft: Draft) -> Values:
    """Every term counts: one that is dropped or doubled changes the result by far more than the bound."""
    return {}


@probe("nan", FORWARD, options=special_places)
def nan(draft: Draft) -> Values:
    """One NaN, in each operand in turn: first, in the middle and last."""
    return planted(draft, np.nan)[0]


@probe("inf", FORWARD, options=special_places)
def inf(draft: Draft) -> Values:
    """One +Inf, placed like `nan`."""
    return planted(draft, np.inf)[0]


@probe("minus_inf", FORWARD, options=special_places)
def minus_inf(draft: Draft) -> Values:
    """One -Inf, placed like `nan`."""
    return planted(draft, -np.inf)[0]


@probe("negative_zero", FORWARD)
def negative_zero(draft: Draft) -> Values:
    """-0 in every third place."""
    values = draft.fill(draft.draws.normal)
    for first in draft.op.reals[:1]:
        values[first.name].flat[1::3] = -0.0
    return values
