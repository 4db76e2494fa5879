"""Writes of one call to one cell. PyTorch leaves open which of them stays, and threads race for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from basalt_cert.numerics.formats import Array

_BY_INDICES = ("index_put", "_index_put_impl", "_unsafe_index_put")
MAY_COLLIDE = ("scatter", "index_copy", "put", "max_unpool2d", "max_unpool3d", *_BY_INDICES)


def _writes(name: str, args: Sequence[Any], cells: Any) -> tuple[Any, Any] | None:
    """The cells that the op overwrites, and with what. None if it adds, or writes one number to all."""
    match name, args:
        case "scatter", (_, dim, index, torch.Tensor() as source) if index.numel() > 1:
            return cells.gather(dim, index.long()), source[tuple(map(slice, index.shape))]
        case "index_copy", (_, dim, index, source) if index.numel() > 1:
            return cells.index_select(dim, index), source
        case "put", (_, index, source, *adds) if not any(adds):
            return cells.take(index), source.reshape(index.shape)
        case "max_unpool2d" | "max_unpool3d", (x, index, size, *_):
            first = -len(size)
            return cells.flatten(first).gather(-1, index.flatten(first)), x.flatten(first)
        case _, (_, indices, values, *adds) if name in _BY_INDICES and not any(adds[:1]):
            return torch.ops.aten.index(cells, indices), values
    return None


def gaps_of_call(name: str, args: Sequence[Any], result: Array) -> Array | None:
    """`gaps_to_other_writes`, for a call of an op that `MAY_COLLIDE`."""
    if not (writes := _writes(name, args, torch.arange(result.size).view(result.shape))):
        return None
    cells, written = torch.broadcast_tensors(*writes)
    return gaps_to_other_writes(cells.numpy(), written.numpy(), result)


@np.errstate(invalid="ignore")
def gaps_to_other_writes(cells: Array, written: Array, result: Array) -> Array | None:
    """For each cell of the result, how far from it the furthest write to it lies. None if none has two."""
    if np.bincount(cells.ravel()).max(initial=0) < 2:
        return None
    kept, gaps = result.take(cells).astype(np.float64), np.zeros(result.shape)
    is_alike = (kept == written) | (np.isnan(kept) & np.isnan(written))
    apart = np.nan_to_num(np.abs(kept - written), nan=np.inf, posinf=np.inf)
    np.maximum.at(gaps.reshape(-1), cells, np.where(is_alike, 0, apart))
    return gaps
