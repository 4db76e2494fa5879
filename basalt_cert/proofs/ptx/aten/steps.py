"""Ops that PyTorch does not decompose, or only into each other, written as calls of those with a rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from basalt_cert.proofs.ptx.stops import Refused


def _spread(index: Any, like: Any, axis: int) -> Any:
    """A list of indices along one axis, as an index for every cell."""
    shape = [*like.shape]
    shape[axis] = index.numel()
    return index.long().reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim)).expand(shape)


def _places(x: Any, indices: Sequence[Any]) -> Any:
    """For each cell of `x[indices]`, its place in `x`."""
    return torch.ops.aten.index(torch.arange(x.numel()).view(x.shape), indices)


def _sole_index(indices: Sequence[Any], is_symbolic: Callable[[Any], bool]) -> int | None:
    """The axis of the index that comes from the data, if one does."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if not any(is_symbolic(indices[axis]) for axis in axes):
        return None
    if len(axes) > 1 or indices[axes[0]].dtype not in (torch.int32, torch.int64):
        raise Refused("indexing by the data is modelled along one axis, and by no mask; use gather or where")
    return axes[0]


def index(is_symbolic: Callable[[Any], bool], x: Any, indices: Sequence[Any]) -> Any:
    if (axis := _sole_index(indices, is_symbolic)) is None:
        places = _places(x, indices)
        return x.flatten().gather(0, places.flatten()).view(places.shape)
    taken = x.gather(axis, _spread(indices[axis], x, axis))
    return taken.reshape([*x.shape[:axis], *indices[axis].shape, *x.shape[axis + 1 :]])


def index_put(
    is_symbolic: Callable[[Any], bool], x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False
) -> Any:
    scatter = torch.scatter_add if accumulate else torch.scatter
    if len(indices) == 1 and indices[0].dtype == torch.bool and not values.ndim:
        mask = indices[0][(..., *[None] * (x.ndim - indices[0].ndim))]
        return torch.where(mask, x + values if accumulate else values, x)
    if (axis := _sole_index(indices, is_symbolic)) is None:
        places = _places(x, indices)
        return scatter(x.flatten(), 0, places.flatten(), values.expand(places.shape).flatten()).view(x.shape)
    places = _spread(indices[axis], x, axis)
    values = values.expand([*x.shape[:axis], *indices[axis].shape, *x.shape[axis + 1 :]])
    return scatter(x, axis, places, values.reshape(places.shape))


def _convolution(
    x: Any,
    weight: Any,
    bias: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    _: Any,
    groups: int,
) -> Any:
    if transposed:
        raise Refused("a transposed convolution is not modelled")
    axes = x.ndim - 2
    stride, padding, dilation = (sizes * (axes // len(sizes)) for sizes in (stride, padding, dilation))
    windows = torch.nn.functional.pad(x, [size for size in padding[::-1] for _ in range(2)])
    for axis, (size, step, gap) in enumerate(zip(weight.shape[2:], stride, dilation, strict=True), 2):
        windows = windows.unfold(axis, (size - 1) * gap + 1, step)[..., ::gap]
    extent = windows.shape[2 : x.ndim]
    windows = windows.reshape(len(x), groups, -1, extent.numel(), weight.shape[2:].numel())
    filters = weight.reshape(groups, -1, weight.shape[1], weight.shape[2:].numel())
    result = torch.einsum("ngcpk,gock->ngop", windows, filters).reshape(len(x), -1, *extent)
    return result if bias is None else result + bias.view(-1, *[1] * axes)


STEPS: dict[str, Callable[..., Any]] = {
    "index_select": lambda x, axis, index: x.gather(axis, _spread(index, x, axis)),
    "convolution": _convolution,
}
