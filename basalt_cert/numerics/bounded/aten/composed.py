"""ATen's ops that PyTorch does not decompose, written as calls of others."""

from collections.abc import Callable
from itertools import pairwise
from string import ascii_lowercase
from typing import Any

import numpy as np
import torch

from basalt_cert.numerics.bounded.aten import gradients
from basalt_cert.numerics.bounded.value import NoRule

_MOST_COMPARISONS = 1 << 24


def grouped_product(self: Any, mat2: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """One product for each expert. `offs` holds the end of each one's share. The names are ATen's."""
    if bias is not None or out_dtype not in (None, self.dtype):
        raise NoRule("aten._grouped_mm with a bias or another dtype")
    if offs is None:
        return self @ mat2
    shares = [slice(*ends) for ends in pairwise([0, *map(int, offs)])]
    if self.ndim == mat2.ndim:
        return torch.stack([self[:, share] @ mat2[share] for share in shares])
    if shares and shares[-1].stop < (len(self) if self.ndim == 2 else mat2.shape[1]):
        raise NoRule("aten._grouped_mm with cells that belong to no group, and are never written")
    result = self.new_zeros(self.shape[-2], mat2.shape[-1])
    for group, share in enumerate(shares):
        if self.ndim == 2:
            result[share] = self[share] @ mat2[group]
        else:
            result[:, share] = self[group] @ mat2[:, share]
    return result


def _histogram(x: Any, bins: int = 100, low: float = 0, high: float = 0) -> Any:
    if low == high:
        raise NoRule("aten.histc with no limits")
    inside = x[(x >= low) & (x <= high)]
    places = ((inside.float() - low) * bins / (high - low)).floor().clamp(0, bins - 1).long()
    return torch.bincount(places, minlength=bins).to(x.dtype)


def _kth_smallest(x: Any, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Any, ...]:
    found = (part.narrow(dim, k - 1, 1) for part in x.sort(dim))
    return tuple((part if keepdim else part.squeeze(dim)).clone() for part in found)


def _median(x: Any, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(x.flatten(), 0)[0]
    values, indices = _kth_smallest(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    return (
        values.masked_fill(x.isnan().any(dim, keepdim), torch.nan) if x.is_floating_point() else values,
        indices,
    )


def _distances(a: Any, b: Any, p: float, _: Any = None) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


def _distances_of_pairs(x: Any, p: float = 2) -> Any:
    first, second = map(torch.tensor, np.triu_indices(len(x), 1))
    return torch.linalg.vector_norm(x[first] - x[second], p, -1)


def _trilinear(*args: Any) -> Any:
    """Three tensors, the axes that each lacks, and the axes that are summed."""
    letters = ascii_lowercase[: args[0].ndim + len(args[3])]
    *given, kept = ("".join(np.delete(list(letters), axes)) for axes in args[3:7])
    return torch.einsum(f"{','.join(given)}->{kept}", *args[:3])


def _summed_products(bias: Any, a: Any, b: Any, **scales: Any) -> Any:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **scales)


def _search_sorted(
    rows: Any, values: Any, out_int32: bool = False, right: bool = False, side: Any = None, sorter: Any = None
) -> Any:
    rows, values = rows if sorter is None else rows.gather(-1, sorter), torch.as_tensor(values)[..., None]
    if rows.shape[-1] * values.numel() > _MOST_COMPARISONS:
        raise NoRule(f"aten.searchsorted with more than {_MOST_COMPARISONS:,} pairs of values")
    rows = rows.unsqueeze(-2) if rows.ndim > 1 else rows
    beyond = values < rows if right or side == "right" else values <= rows
    return (~beyond).sum(-1, dtype=torch.int32 if out_int32 else torch.int64)


def _index_reduce(x: Any, dim: int, index: Any, source: Any, reduce: str, include_self: bool = True) -> Any:
    places = index.reshape(-1, *[1] * (x.ndim - 1 - dim % max(x.ndim, 1))).expand_as(source)
    return x.scatter_reduce(dim, places.long(), source, reduce, include_self=include_self)


def _put(x: Any, index: Any, source: Any, accumulate: bool = False) -> Any:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).view(x.shape)


STEPS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": grouped_product,
    "histc": _histogram,
    "kthvalue": _kth_smallest,
    "median": _median,
    "_cdist_forward": _distances,
    "_pdist_forward": _distances_of_pairs,
    "_trilinear": _trilinear,
    "addbmm": _summed_products,
    "searchsorted": _search_sorted,
    "index_reduce": _index_reduce,
    "put": _put,
    "equal": lambda a, b: a.shape == b.shape and bool((a == b).all()),
    **gradients.STEPS,
}
