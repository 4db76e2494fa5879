"""ATen's ops that PyTorch does not decompose, written as calls of others."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from basalt_cert.numerics.bounded.value import NoRule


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


def _distances(a: Any, b: Any, p: float, _: Any) -> Any:
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1)


STEPS: dict[str, Callable[..., Any]] = {
    "_grouped_mm": grouped_product,
    "histc": _histogram,
    "kthvalue": _kth_smallest,
    "median": _median,
    "_cdist_forward": _distances,
}
