"""Ways to change a sample of PyTorch's tests, so that it meets other values, sizes and layouts."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

Sample: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]
Change: TypeAlias = Callable[[Any], Any]


def with_data(sample: Sample, change: Change) -> Sample:
    """Changes the dense tensors that have the first one's dtype or a real one, which indices seldom do."""
    first = sample[0][0] if isinstance(sample[0], list | tuple) and sample[0] else sample[0]

    def changed(x: Any) -> Any:
        is_data = x.is_floating_point() or x.dtype == getattr(first, "dtype", None)
        return change(x.detach()) if is_data and x.layout == torch.strided else x

    head, others = tree_map_only(torch.Tensor, changed, sample[:2])
    return head, others, sample[2]


def with_first(sample: Sample, change: Change) -> Sample:
    first, others, options = sample
    is_dense = torch.is_tensor(first) and first.layout == torch.strided
    return change(first.detach()) if is_dense else first, others, options


def strided(x: Any) -> Any:
    filler = torch.nan if x.is_floating_point() else 1
    return torch.stack([x, x.new_full(x.shape, filler)], -1)[..., 0]


def reordered(x: Any) -> Any:
    """In memory, an image has its channels last, and a matrix is transposed."""
    axis = 1 if x.ndim > 3 else -2
    return x.movedim(axis, -1).contiguous().movedim(-1, axis) if x.ndim > 1 else x


def repeated(x: Any) -> Any:
    """With a stride of 0."""
    return x[:1].expand(x.shape) if x.ndim else x


def lengthened(sample: Sample, length: int, axis: int = -1) -> Sample:
    """That axis of the first tensor, and of each that has it too, takes slices from all over itself."""
    first = sample[0]
    if not (torch.is_tensor(first) and first.ndim and first.numel() and first.layout == torch.strided):
        return sample
    axis -= first.ndim if axis >= 0 else 0

    def longer(x: Any) -> Any:
        if x.ndim < -axis or x.shape[axis] != first.shape[axis] or x.layout != torch.strided:
            return x
        return x.index_select(axis, torch.randint(x.shape[axis], (length,), device=x.device))

    head, others, options = tree_map_only(torch.Tensor, longer, sample)
    return head, others, options


def spread_out(x: Any) -> Any:
    """Real values over 17 binades. Whole ones from end to end of their range, but no 0 or -1 to divide by."""
    if x.is_floating_point() or x.is_complex():
        return x * torch.randint(-10, 7, x.shape, device=x.device).exp2().to(x.dtype)
    if x.dtype == torch.bool:
        return torch.rand(x.shape, device=x.device) < 0.5
    limits = torch.iinfo(x.dtype)
    values = torch.empty(x.numel(), dtype=x.dtype).random_(limits.min, None)
    values[1::2] >>= torch.randint(limits.bits - 1, values[1::2].shape, dtype=x.dtype)
    values[2::4] >>= limits.bits // 2 - 1  # near the sign bit of a word half as wide
    values[::7], values[3::7] = limits.max, limits.min
    values[(values == 0) | (values.long() == -1)] = 3
    return values[torch.randperm(len(values))].view(x.shape).to(x.device)


def with_special(special: float) -> Change:
    def planted(x: Any) -> Any:
        copy = x.clone()
        copy[np.unravel_index(x.numel() // 2, x.shape)] = special
        return copy

    return planted
