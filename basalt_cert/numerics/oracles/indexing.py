"""Oracles of the ops that move data, and of what they may do with a bad index."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from basalt_cert.numerics.declarations import Arithmetic
from basalt_cert.numerics.formats import Array, wide
from basalt_cert.numerics.oracles.reference import Question, Reference, exactly
from basalt_cert.numerics.oracles.sums import summed


def transpose(how: Arithmetic, x: Array) -> Reference:
    return exactly(wide(x.T), bits=x.T)


def gather(how: Arithmetic, table: Array, index: Array) -> Reference:
    def take(rows: Array) -> Reference:
        return exactly(wide(table[rows]), bits=table[rows])

    def filled(valid: Array) -> dict[str, Reference]:
        taken = wide(table[np.where(valid, index, 0)])
        zero, nan = (exactly(np.where(valid[:, None], taken, fill)) for fill in (0.0, np.nan))
        return {"zero": zero, "nan": nan, "drop": zero}

    return _indexed(index, len(table), take, filled)


def scatter_add(how: Arithmetic, values: Array, index: Array, rows: int) -> Reference:
    def scatter(targets: Array, kept: Array = values) -> Reference:
        def add(terms: Array) -> Array:
            cells = (targets[:, None] * terms.shape[1] + np.arange(terms.shape[1])).ravel()
            return np.bincount(cells, terms.ravel(), rows * terms.shape[1]).reshape(rows, -1)

        return summed(how, kept, add, int(np.bincount(targets, minlength=1).max()))

    def dropped(valid: Array) -> dict[str, Reference]:
        return dict.fromkeys(("drop", "zero", "nan"), scatter(index[valid], values[valid]))

    return _indexed(index, rows, scatter, dropped)


def _indexed(
    index: Array,
    rows: int,
    using: Callable[[Array], Reference],
    skipping: Callable[[Array], dict[str, Reference]],
) -> Reference:
    valid = (index >= 0) & (index < rows)
    if valid.all():
        return using(index)
    wrapped = using(index % rows)
    answers = {"raise": None, "wrap": wrapped, "clamp": using(index.clip(0, rows - 1)), **skipping(valid)}
    if ((index >= -rows) & (index < rows)).all():
        return replace(wrapped, question=Question("negative_index", answers, judged=False))
    return replace(wrapped, question=Question("out_of_bounds", answers))
