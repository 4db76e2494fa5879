"""NaN, Inf and negative zero, planted among ordinary values."""

import numpy as np

from basalt_cert.numerics.formats import Array, bits_of
from basalt_cert.numerics.ops import Op, Operand
from basalt_cert.numerics.probes.exact import as_terms, carrier
from basalt_cert.numerics.probes.registry import MOVERS, PRODUCTS, SOFTMAXES, SUMS, Draft, Values, probe


def _places(op: Op) -> list[str]:
    return [f"{operand.name}.{place}" for operand in op.reals for place in ("first", "middle", "last")]


def _planted(draft: Draft, special: float) -> Values:
    """One special value. At `first` it opens the second lane, where a read past the first lane finds it."""
    name, _, place = draft.option.partition(".")
    operand = draft.op.operand(name)
    lanes, length = draft.lanes(operand)
    cell = {"first": (min(1, lanes - 1), 0), "middle": (0, length // 2), "last": (lanes - 1, length - 1)}
    values = draft.draws.normal((lanes, length))
    values[cell[place]] = special
    planted: Values = {name: draft.from_lanes(operand, values)}
    if draft.op.name == "gather":
        planted["index"] = np.resize([cell[place][0], 0, lanes - 1], draft.shape("index"))
    if draft.op.takes("mask"):  # What a masked-out special value does is not judged.
        planted["mask"] = None if draft.variant == "none" else np.ones(draft.shape("mask"), bool)
    return planted


@probe("nan", options=_places)
def nan(draft: Draft) -> Values:
    """One NaN, in each operand in turn: first, in the middle and last."""
    return _planted(draft, np.nan)


@probe("inf", options=_places)
def inf(draft: Draft) -> Values:
    """One +Inf, placed like `nan`."""
    return _planted(draft, np.inf)


@probe("minus_inf", options=_places)
def minus_inf(draft: Draft) -> Values:
    """One -Inf, placed like `nan`."""
    return _planted(draft, -np.inf)


@probe("opposite_infs", PRODUCTS + SUMS)
def opposite_infs(draft: Draft) -> Values:
    """+Inf and -Inf in one sum, which is NaN."""
    terms = draft.draws.normal(draft.lanes(carrier(draft)))
    terms[0, 0], terms[0, -1] = np.inf, -np.inf
    return as_terms(draft, terms)


@probe("zero_times_inf", PRODUCTS, lambda op: [operand.name for operand in op.reals[:2]])
def zero_times_inf(draft: Draft) -> Values:
    """A zero that meets an Inf, which a kernel that skips zero terms turns into a number."""
    values = draft.fill(draft.draws.normal)
    for operand in draft.op.reals[:2]:
        _slice(values[operand.name], operand, draft)[...] = 0 if operand.name == draft.option else np.inf
    return values


def _slice(values: Array, operand: Operand, draft: Draft) -> Array:
    along = np.moveaxis(values, operand.axes.index(draft.op.summed), 0)
    return np.asarray(along[len(along) // 2])


@probe("minus_inf_runs", (*SOFTMAXES, "reduce_max", "exp"))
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


@probe("minus_inf_runs", ["attention"])
def masked_runs(draft: Draft) -> Values:
    queries, keys = draft.shape("mask")
    first_seen = np.resize([keys - 1, keys // 2, 0], (queries, 1))
    return {"mask": np.arange(keys) >= first_seen}


@probe("negative_zero")
def negative_zero(draft: Draft) -> Values:
    """-0 in every third place."""
    values = draft.fill(draft.draws.normal)
    values[draft.op.reals[0].name].flat[1::3] = -0.0
    return values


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


@probe("masked_row", ["attention"])
def masked_row(draft: Draft) -> Values:
    """A query that may attend to nothing. Zero, NaN and the mean are all legal, if it is always the same."""
    mask = np.ones(draft.shape("mask"), bool)
    mask[len(mask) // 2] = False
    # The query is zero, so that "the mean" is the same whether the mask replaces scores or is added to them.
    q = draft.draws.normal(draft.shape("q"))
    q[:, len(mask) // 2] = 0
    return {"q": q, "mask": mask, "v": 1 + draft.draws.normal(draft.shape("v"))}


@probe("masked_special", ["attention"], lambda op: ["k", "v"])
def masked_special(draft: Draft) -> Values:
    """NaN in a masked-out key or value of the first head. What it does there is recorded, not judged."""
    mask = np.ones(draft.shape("mask"), bool)
    mask[:, 1:2] = False
    values = draft.draws.normal(draft.shape(draft.option))
    values[0, 1:2] = np.nan
    return {draft.option: values, "mask": mask}
