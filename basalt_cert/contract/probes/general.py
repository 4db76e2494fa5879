"""The probes that fit any op: dense random inputs, and special values planted among them."""

import numpy as np

from basalt_cert.numerics.formats import FLOAT32
from basalt_cert.ops.drafts import SPECIALS, Draft, Probes, Values, planted, probe, special_places
from basalt_cert.ops.model import Op

GENERAL: Probes = {}
FORWARD: Probes = {}  # not for backward passes


@probe("normal", GENERAL, ordinary=True)
def normal(draft: Draft) -> Values:
    """Bell-shaped values of both signs."""
    return {}


@probe("positive", GENERAL, ordinary=True)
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


def _first_two(op: Op) -> list[str]:
    return [operand.name for operand in op.reals[:2]]


@probe("zero_blocks", FORWARD, options=_first_two)
def zero_blocks(draft: Draft) -> Values:
    """Whole rows of zeros, and aligned runs of them in the other rows, as padding and pruning leave."""
    values = np.atleast_1d(draft.draws.normal(draft.shape(draft.option)))
    rows = values.reshape(-1, values.shape[-1])
    rows[1::3] = 0
    rows[:, np.arange(rows.shape[1]) // 128 % 3 == 1] = 0
    return {draft.option: values.reshape(draft.shape(draft.option))}


@probe("outliers", FORWARD, options=lambda op: _first_two(op)[:1])
def outliers(draft: Draft) -> Values:
    """A few channels hundreds of times as large as the rest, as in a transformer's residual stream."""
    shape = draft.shape(draft.option)
    return {draft.option: draft.draws.normal(shape) * np.where(draft.draws.words(shape[-1:]) % 23, 1, 300)}


@probe("ties", FORWARD, options=lambda op: [""] * bool(op.reals))
def ties(draft: Draft) -> Values:
    """Five values only, so that each comes many times, the largest too."""
    return draft.fill(lambda shape: draft.draws.integers(shape, -2, 3) / 2)


@probe("crowded", FORWARD, options=lambda op: _first_two(op)[:1])
def crowded(draft: Draft) -> Values:
    """Many values that differ only in their low bits."""
    return {draft.option: draft.draws.uniform(draft.shape(draft.option), 1, 1.0625)}


@probe("plateau", FORWARD, options=lambda op: [operand.name for operand in op.reals[:3]])
def plateau(draft: Draft) -> Values:
    """One operand is large everywhere and the rest zero, so that a sum overflows before it is divided."""
    return draft.fill(np.zeros) | {draft.option: np.full(draft.shape(draft.option), 1536.0)}


@probe(
    "far_scales",
    FORWARD,
    options=lambda op: [f"{o.name}.{end}" for o in op.reals[:4] for end in ("tiny", "vast")],
)
def far_scales(draft: Draft) -> Values:
    """One operand far smaller or larger than usual, as the weights and the scales of a dead expert are."""
    name, _, end = draft.option.partition(".")
    reach = draft.format_of(draft.op.operand(name)).min_exponent
    return {
        name: np.ldexp(
            draft.draws.normal(draft.shape(name)), 2 * reach // 3 if end == "tiny" else -reach // 3
        )
    }


@probe("special_rows", FORWARD, options=lambda op: list(SPECIALS) * bool(op.reals))
def special_rows(draft: Draft) -> Values:
    """Whole rows of NaN or of an infinity, among ordinary rows."""
    first = draft.op.reals[0].name
    values = np.atleast_1d(draft.draws.normal(draft.shape(first)))
    values.reshape(-1, values.shape[-1])[::3] = SPECIALS[draft.option]
    return {first: values.reshape(draft.shape(first))}


@probe("edges", FORWARD, options=_first_two)
def edges(draft: Draft) -> Values:
    """Values round those at which an exponential, a square, a cube or a reciprocal leaves the format."""
    format, shape = draft.format_of(draft.op.operand(draft.option)), draft.shape(draft.option)
    limits = np.array([format.largest, 1 / format.tiny, FLOAT32.largest, 1 / FLOAT32.tiny])
    exponents = np.outer([1, 1 / 2, 1 / np.log(2)], np.log(limits)).ravel()
    roots = np.outer([1 / 2, 1 / 3], np.log(limits[:2])).ravel()
    centres = np.concatenate(
        [exponents, np.exp(roots), np.exp(-roots), [format.largest / 5, format.tiny * 2]]
    )
    values = np.resize(centres, shape) * (1 - np.ldexp(draft.draws.uniform(shape, -1, 3), -9))
    return {draft.option: values * draft.draws.signs(shape)}


@probe("negative_zero", FORWARD)
def negative_zero(draft: Draft) -> Values:
    """-0 in every third place."""
    values = draft.fill(draft.draws.normal)
    for first in draft.op.reals[:1]:
        values[first.name].flat[1::3] = -0.0
    return values
