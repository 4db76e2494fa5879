"""The ops that move data, and what they may do with a bad index."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from basalt_cert.numerics.bounded.sums import scattered
from basalt_cert.numerics.bounded.value import Bounded, stored
from basalt_cert.numerics.formats import Array, name_of, wide
from basalt_cert.numerics.primitives import bounded_by
from basalt_cert.ops.axes import formula
from basalt_cert.ops.drafts import (
    FAR_ROWS,
    SPECIALS,
    Draft,
    Probe,
    Probes,
    Values,
    ordinary,
    planted,
    probe,
    special_places,
)
from basalt_cert.ops.expected import Expected, Question, expected_of
from basalt_cert.ops.model import Trait
from basalt_cert.ops.shipped.define import gradient_of, rowwise, shipped
from basalt_cert.ops.shipped.real_sizes import FEW_ROWS
from basalt_cert.ops.shipped.row_probes import MOVERS, SELECTIONS
from basalt_cert.ops.shipped.sum_probes import SUMS, cover_with_signs
from basalt_cert.ops.signature import Kind, Operand

_GATHER: Probes = dict(MOVERS)
_SCATTER: Probes = dict(SUMS)
_INDEX = "int64[I] in 0..R-1"


def _with_index(draft: Draft, value: int) -> Values:
    index = ordinary(draft, draft.op.operand("index"))
    index[len(index) // 2] = value
    return {"index": index}


@probe("colliding", _GATHER, _SCATTER)
def colliding(draft: Draft) -> Values:
    """All indices on two rows, and values of uneven size, so that the order of atomic additions shows."""
    values = draft.fill(lambda s: np.ldexp(draft.draws.normal(s), draft.draws.integers(s, -12, 3)))
    return {**values, "index": draft.draws.integers(draft.shape("index"), 0, min(2, draft.sizes["R"]))}


@probe("index.just_outside", _GATHER, _SCATTER, options=lambda op: ["above", "below"], bad_index=32)
def just_outside(draft: Draft) -> Values:
    """An index equal to the number of rows R, or to -R - 1."""
    rows = draft.sizes["R"]
    return _with_index(draft, rows if draft.option == "above" else -rows - 1)


# A stack allocates the result of a scatter itself, so no guard band can be relied on there.
@probe("index.far", _SCATTER, bad_index=32, strays=True)
@probe("index.far", _GATHER, bad_index=32)
def far(draft: Draft) -> Values:
    """An index well past the end, but inside the table's guard band."""
    return _with_index(draft, draft.sizes["R"] + FAR_ROWS)


@probe("index.past_32_bits", _GATHER, _SCATTER, bad_index=64, strays=True)
def past_32_bits(draft: Draft) -> Values:
    """An index that is valid again once cut to 32 bits."""
    return _with_index(draft, 2**32 + 1)


@probe("index.negative", _GATHER, _SCATTER)
def negative(draft: Draft) -> Values:
    """The index -1. What it does is recorded, not judged."""
    return _with_index(draft, -1)


def _special_that_is_gathered(special: float) -> Probe:
    def fill(draft: Draft) -> Values:
        values, row = planted(draft, special)
        return values | {"index": np.resize([row, 0, draft.sizes["R"] - 1], draft.shape("index"))}

    return Probe(fill, special_places)


_GATHER |= {name: _special_that_is_gathered(special) for name, special in SPECIALS.items()}


def _by_policy(
    index: Array,
    rows: int,
    using: Callable[[Array], Expected],
    skipping: Callable[[Array], dict[str, Expected]],
) -> Expected:
    valid = (index >= 0) & (index < rows)
    if valid.all():
        return using(index)
    wrapped = using(index % rows)
    answers = {"raise": None, "wrap": wrapped, "clamp": using(index.clip(0, rows - 1)), **skipping(valid)}
    if ((index >= -rows) & (index < rows)).all():
        return replace(wrapped, question=Question("negative_index", answers, judged=False))
    return replace(wrapped, question=Question("out_of_bounds", answers))


def _expect_gather(table: Array, index: Array) -> Expected:
    def take(rows: Array) -> Expected:
        return replace(expected_of(stored(table[rows])), bits=table[rows])

    def filled(valid: Array) -> dict[str, Expected]:
        taken, dtype = wide(table[np.where(valid, index, 0)]), name_of(table.dtype)
        zero, nan = (
            expected_of(stored(np.where(valid[:, None], taken, fill), dtype)) for fill in (0.0, np.nan)
        )
        return {"zero": zero, "nan": nan, "drop": zero}

    return _by_policy(index, len(table), take, filled)


def _scatter_rule(values: Bounded, index: Bounded, rows: int) -> Bounded:
    width = values.shape[1]
    return scattered(values, index.value[:, None] * width + np.arange(width), (rows, width))


@bounded_by(_scatter_rule)
def _added_into_rows(values: Any, index: Any, rows: int) -> Any:
    sums = np.zeros((rows, values.shape[1]), values.dtype)
    np.add.at(sums, index, values)
    return sums


def _expect_scatter(values: Array, index: Array, rows: int) -> Expected:
    def scatter(targets: Array, kept: Array = values) -> Expected:
        return expected_of(_scatter_rule(stored(kept), stored(targets), rows))

    def dropped(valid: Array) -> dict[str, Expected]:
        return dict.fromkeys(("drop", "zero", "nan"), scatter(index[valid], values[valid]))

    return _by_policy(index, rows, scatter, dropped)


@rowwise("moves", homogeneous={"x": 1}, probes=SELECTIONS | MOVERS)
def transpose(x: Any) -> Any:
    return x.T


@shipped(
    {"table": "[R, N]", "index": _INDEX},
    {"R": 16, "N": 8, "I": 8},
    long_axis="R",
    rows="I",
    width="N",
    traits="moves indexes",
    largest="I N",
    batch="I",
    homogeneous={"table": 1},
    expect=_expect_gather,
    probes=_GATHER,
    real_sizes={"R": (8, 1000, 32000), "I": FEW_ROWS, "N": (1, 64, 768, 4096)},
)
def gather(table: Any, index: Any) -> Any:
    return table[index]


@gradient_of(
    gather,
    "[I, N]",
    traits=frozenset({Trait.INDEXES, Trait.ACCUMULATES}),
    homogeneous={"dy": 1},
    probes={"exact.cover": Probe(cover_with_signs)},
)
def gather_backward(table: Any, index: Any, dy: Any) -> Any:
    return _added_into_rows(dy, index, len(table))


@shipped(
    {"values": "[I, N]", "index": _INDEX, "rows": Operand("rows", Kind.SIZE, (formula("R"),))},
    {"I": 16, "N": 8, "R": 4},
    long_axis="I",
    rows="R",
    width="N",
    traits="reduces sums accumulates indexes",
    largest="R N",
    summed="I",
    batch="N",
    homogeneous={"values": 1},
    expect=_expect_scatter,
    probes=_SCATTER,
    real_sizes={"I": FEW_ROWS, "R": (1, 8, 1000), "N": (1, 64, 768, 4096)},
)
def scatter_add(values: Any, index: Any, rows: int) -> Any:
    return _added_into_rows(values, index, rows)
