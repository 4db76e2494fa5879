"""Indices that collide, and indices outside the table."""

import numpy as np

from basalt_cert.numerics.probes.registry import Draft, Values, ordinary, probe

_INDEXED = ("gather", "scatter_add")

FAR_ROWS = 61  # how far past either end a bad index goes; the guard bands reach further


def _with_index(draft: Draft, value: int) -> Values:
    index = ordinary(draft, draft.op.operand("index"))
    index[len(index) // 2] = value
    return {"index": index}


@probe("colliding", _INDEXED)
def colliding(draft: Draft) -> Values:
    """All indices on two rows, and values of uneven size, so that the order of atomic additions shows."""
    values = draft.fill(lambda s: np.ldexp(draft.draws.normal(s), draft.draws.integers(s, -12, 3)))
    return {**values, "index": draft.draws.integers(draft.shape("index"), 0, min(2, draft.sizes["R"]))}


@probe("index.just_outside", _INDEXED, lambda op: ["above", "below"])
def just_outside(draft: Draft) -> Values:
    """An index equal to the number of rows R, or to -R - 1."""
    rows = draft.sizes["R"]
    return _with_index(draft, rows if draft.option == "above" else -rows - 1)


# A stack allocates the result of a scatter itself, so no guard band can be relied on there.
@probe("index.far", ["scatter_add"], strays=True)
@probe("index.far", ["gather"])
def far(draft: Draft) -> Values:
    """An index well past the end, but inside the table's guard band."""
    return _with_index(draft, draft.sizes["R"] + FAR_ROWS)


@probe("index.past_32_bits", _INDEXED, strays=True)
def past_32_bits(draft: Draft) -> Values:
    """An index that is valid again once cut to 32 bits."""
    return _with_index(draft, 2**32 + 1)


@probe("index.negative", _INDEXED)
def negative(draft: Draft) -> Values:
    """The index -1. What it does is recorded, not judged."""
    return _with_index(draft, -1)
