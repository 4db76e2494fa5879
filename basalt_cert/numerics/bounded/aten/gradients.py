"""ATen's backward ops that PyTorch does not decompose, written as calls of others."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from basalt_cert.numerics.bounded.value import NoRule

_MEAN, _MAX = 1, 2  # of the modes of an embedding bag


def _slopes(differences: Any, distances: Any, p: float) -> Any:
    """Of a distance, in each coordinate."""
    distances = distances.unsqueeze(-1)
    if p == 0:
        return torch.zeros_like(differences)
    if p == 1 or math.isinf(p):
        return differences.sign() * (p == 1 or differences.abs() == distances)
    ratios = differences / distances
    slopes = ratios if p == 2 else ratios.sign() * ratios.abs() ** (p - 1)
    return torch.where((distances == 0) | (differences == 0), 0, slopes)


def _distances(dy: Any, a: Any, b: Any, p: float, distances: Any) -> Any:
    if not dy.numel():
        return torch.zeros_like(a)
    return (dy.unsqueeze(-1) * _slopes(a.unsqueeze(-2) - b.unsqueeze(-3), distances, p)).sum(-2)


def _distances_of_pairs(dy: Any, x: Any, p: float, distances: Any) -> Any:
    first, second = map(torch.tensor, np.triu_indices(len(x), 1))
    terms = dy.unsqueeze(-1) * _slopes(x[first] - x[second], distances, p)
    return torch.zeros_like(x).index_add(0, torch.cat([first, second]), torch.cat([terms, -terms]))


def _members(dy: Any, index: Any, offsets: Any, padding: int) -> tuple[Any, Any]:
    """The places in `index` that belong to a bag, and their bags."""
    bags = torch.searchsorted(offsets.long(), torch.arange(len(index)), right=True) - 1
    [places] = torch.nonzero((index != padding) & (bags < len(dy)), as_tuple=True)
    return places, bags[places]


def _embedding_table(dy: Any, index: Any, offsets: Any, *args: Any) -> Any:
    rows, by_frequency, mode, sparse, weights = args[3:8]
    if by_frequency or sparse or mode == _MAX:
        raise NoRule("aten._embedding_bag_backward that is sparse, scaled by frequency, or of a maximum")
    places, bags = _members(dy, index, offsets, (*args, -1)[8])
    terms = dy[bags] if weights is None else dy[bags] * weights[places, None]
    if mode == _MEAN:
        terms = terms / torch.bincount(bags)[bags, None]
    return dy.new_zeros(rows, dy.shape[1]).index_add(0, index[places], terms)


def _embedding_weights(dy: Any, table: Any, index: Any, offsets: Any, *args: Any) -> Any:
    places, bags = _members(dy, index, offsets, (*args, -1)[2])
    return dy.new_zeros(len(index)).index_put((places,), (dy[bags] * table[index[places]]).sum(-1))


def _shrink(dy: Any, x: Any, limit: float) -> Any:
    return torch.where((x >= -limit) & (x <= limit), 0, dy)


STEPS: dict[str, Callable[..., Any]] = {
    "_cdist_backward": _distances,
    "_pdist_backward": _distances_of_pairs,
    "_embedding_bag_backward": _embedding_table,
    "_embedding_bag_per_sample_weights_backward": _embedding_weights,
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward"), _shrink),
}
