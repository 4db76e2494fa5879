"""ATen's ops that pick, place and scatter cells. Each is run again on labels, to see where the cells go."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from basalt_cert.numerics.bounded import arithmetic, selection, sums
from basalt_cert.numerics.bounded.aten.calls import Call, rule
from basalt_cert.numerics.bounded.aten.collisions import MAY_COLLIDE, gaps_of_call, gaps_to_other_writes
from basalt_cert.numerics.bounded.casts import cast
from basalt_cert.numerics.bounded.value import Bounded, NoRule, constant, joined, stored, trace, working
from basalt_cert.numerics.formats import Array

_INDEX_ARGUMENTS = ("index", "indices", "mask")
_SUM, _MEAN = 0, 1  # of the modes of an embedding bag


def _plain_form(call: Call) -> Any:
    return getattr(torch.ops.aten, call.op.overloadpacket.__name__.removesuffix("_"))


def _labels(shape: tuple[int, ...], first: int = 0) -> Any:
    return torch.arange(first, first + int(np.prod(shape)), dtype=torch.float64).reshape(shape)


def _index(x: Bounded) -> Any:
    return torch.from_numpy(np.array(selection.decided(x) if x.dtype == "bool" else x.value))


def _another_index(x: Bounded) -> Any:
    return torch.from_numpy(np.where(x.errors > 0, np.where(x.value > 0, x.value - 1, 1), x.value))


def _named(call: Call, args: tuple[Any, ...], options: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((argument.name for argument in call.op._schema.arguments), args, strict=False)) | options


def _moved(call: Call, named: dict[str, Any], as_index: Any = _index) -> tuple[Array, list[Bounded]]:
    """The label of each cell of the result, and the arrays whose cells were labelled. Label 0 is a zero."""
    parts = [stored(0, call.dtype)]

    def labelled(x: Bounded) -> Any:
        first = sum(part.value.size for part in parts)
        parts.append(cast(x, call.dtype))
        return _labels(x.shape, first)

    args = {
        name: tree_map_only(Bounded, as_index if name in _INDEX_ARGUMENTS else labelled, value)
        for name, value in named.items()
    }
    if "value" in args and not isinstance(named["value"], Bounded):  # what a pad or a fill puts in
        args["value"] = labelled(call.operand(named["value"])).item()
    return _plain_form(call)(*args.values()).numpy().astype(np.int64), parts


def _gathered(call: Call, labels: Array, parts: list[Bounded]) -> Bounded:
    trace().steps.append(("move", labels.size))
    return joined(lambda arrays: np.concatenate([a.ravel() for a in arrays])[labels], parts, call.dtype)


def _doubtful(named: dict[str, Any]) -> list[Bounded]:
    indices = [x for name in _INDEX_ARGUMENTS for x in np.atleast_1d(np.array(named.get(name), object))]
    return [x for x in indices if isinstance(x, Bounded) and x.errors.any()]


@rule("cat", "stack", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd", "im2col")
@rule("reflection_pad1d", "reflection_pad2d", "replication_pad1d", "replication_pad2d", "pixel_shuffle")
@rule("slice_scatter", "select_scatter", "slice_backward", "select_backward", "upsample_nearest2d")
@rule("index", "_unsafe_index", "index_select", "gather", "embedding", "take", "masked_select")
@rule("masked_scatter_backward")
def _pick(call: Call, *args: Any, **options: Any) -> Bounded:
    named = _named(call, args, options)
    named.pop("sparse_grad", None)
    labels, parts = _moved(call, named)
    picked = _gathered(call, labels, parts)
    if not _doubtful(named):
        return picked
    return selection.unknown_where(picked, labels != _moved(call, named, _another_index)[0])


def _placed(result: Bounded, named: dict[str, Any]) -> Bounded:
    """What is put in through a doubtful index may land anywhere along that index's axis."""
    for index in _doubtful(named):
        unsure = (index.errors > 0).any(named.get("dim", 0), keepdims=True) if index.shape else np.array(True)
        fits = (
            unsure.ndim == result.value.ndim
            and np.broadcast_shapes(unsure.shape, result.shape) == result.shape
        )
        result = selection.unknown_where(result, unsure if fits and "dim" in named else np.array(True))
    return result


def _with_any_write_kept(result: Bounded, gaps: Array | None, source: Bounded) -> Bounded:
    if gaps is None or not gaps.any():
        return result
    worst = source.errors.max(initial=0)  # The write that stays brings its own error.
    return replace(result, error=np.where(gaps > 0, gaps + worst, result.errors))


@rule("scatter", "index_copy", "index_fill", "masked_scatter")
def _put(call: Call, *args: Any, **options: Any) -> Bounded:
    if "reduce" in options:
        raise NoRule("aten.scatter with reduce=")
    named = _named(call, args, options)
    result = _gathered(call, *_moved(call, named))
    if (name := _plain_form(call).__name__) in MAY_COLLIDE and isinstance(args[-1], Bounded):
        _, dim, index, source = args
        tensors = None, dim, _index(index), torch.from_numpy(np.array(source.value))
        result = _with_any_write_kept(result, gaps_of_call(name, tensors, result.value), source)
    return _placed(result, named)


@rule("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    call: Call, x: Bounded, indices: Any, values: Bounded, accumulate: bool = False, *_: Any
) -> Bounded:
    if not accumulate and not values.shape and len(indices) == 1 and indices[0].dtype == "bool":
        mask = indices[0].moved(lambda m: m.reshape(m.shape + (1,) * (x.value.ndim - m.ndim)))
        return selection.where(mask, values, x, call.dtype)
    cells = torch.ops.aten.index(_labels(x.shape), tree_map_only(Bounded, _index, indices)).long().numpy()
    terms = values.moved(lambda array: np.broadcast_to(array, cells.shape))

    def assigned(arrays: list[Array]) -> Array:
        changed = arrays[0].copy()
        changed.flat[cells] = arrays[1]
        return changed

    if accumulate:
        result = sums.added_into(x, cells, terms)
    else:
        result = joined(assigned, [x, terms], call.dtype)
        result = _with_any_write_kept(result, gaps_to_other_writes(cells, terms.value, result.value), values)
    return _placed(result, {"indices": indices})


@rule("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
@rule("upsample_nearest1d_backward", "upsample_nearest2d_backward", "upsample_nearest3d_backward")
@rule(*(f"_upsample_nearest_exact{axes}d_backward" for axes in (1, 2, 3)))
def _gradient_of_copies(call: Call, dy: Bounded, first: Any, second: Any, *scales: Any) -> Bounded:
    """Each cell gets the sum over the copies that the forward op makes of it."""
    forward = getattr(torch.ops.aten, call.op.overloadpacket.__name__.removesuffix("_backward"))
    widths_or_sizes = second if isinstance(first, Bounded) else first
    cells = forward.default(_labels(call.shape), widths_or_sizes, *scales)
    return sums.scattered(dy, cells.long().numpy(), call.shape)


@rule("scatter_add")
def _scatter_add(call: Call, x: Bounded, dim: int, index: Bounded, source: Bounded) -> Bounded:
    cells = _labels(x.shape).gather(dim, _index(index)).long().numpy()
    terms = source.moved(lambda array: array[tuple(map(slice, cells.shape))])
    return _placed(sums.added_into(x, cells, terms), {"dim": dim, "index": index})


@rule("scatter_reduce")
def _scatter_reduce(
    call: Call, x: Bounded, dim: int, index: Bounded, source: Bounded, reduce: str, include_self: bool = True
) -> Bounded:
    cells = _labels(x.shape).gather(dim, _index(index)).long().numpy()
    own = np.arange(x.value.size) if include_self else np.setdiff1d(np.arange(x.value.size), cells)
    used = tuple(map(slice, cells.shape))
    terms = joined(lambda a: np.concatenate([a[0].ravel()[own], a[1][used].ravel()]), [x, source], call.dtype)
    places = np.concatenate([own, cells.ravel()])
    counts = np.bincount(places).reshape(x.shape)
    if reduce in ("amax", "amin"):
        order, starts = np.argsort(places), np.cumsum(counts) - counts.ravel()
        pick = np.maximum if reduce == "amax" else np.minimum
        result = selection.ranked(
            "max", lambda v: pick.reduceat(v[order], starts).reshape(x.shape), terms, int(counts.max())
        )
    elif reduce == "sum" or (reduce == "mean" and x.is_real):
        result = sums.scattered(terms, places, x.shape)
        if reduce == "mean":
            result = arithmetic.divide(result, constant(counts, working().name), call.dtype)
    else:
        raise NoRule(f"aten.scatter_reduce with {reduce}")
    return _placed(result, {"dim": dim, "index": index})


@rule("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(call: Call, *args: Any, **options: Any) -> list[Bounded]:
    named = _named(call, args, options)
    index, weights, mode = named["indices"], named.get("per_sample_weights"), named.get("mode", 0)
    if mode not in (_SUM, _MEAN):
        raise NoRule("aten._embedding_bag with mode max")
    kept = np.flatnonzero(index.value != named.get("padding_idx", -1))
    bags, (count, width) = np.searchsorted(named["offsets"].value, kept, "right") - 1, call.shape
    kept, bags = kept[bags < count], bags[bags < count]
    rows = named["weight"].moved(lambda table: table[index.value[kept]])
    if weights:
        rows = arithmetic.multiply(rows, weights.moved(lambda array: array[kept, None]), call.dtype)
    result = sums.scattered(rows, bags[:, None] * width + np.arange(width), call.shape)
    if mode == _MEAN:
        lengths = np.maximum(np.bincount(bags, minlength=count), 1)[:, None]
        result = arithmetic.divide(result, constant(lengths, working().name), call.dtype)
    # The others are what the kernel saves for its backward pass.
    saved = [
        selection.unknown_where(stored(each.numpy().copy()), np.array(True)) for each in call.tensors[1:]
    ]
    return [_placed(result, {"indices": index}), *saved]


@rule("index_add")
def _index_add(
    call: Call, x: Bounded, dim: int, index: Bounded, source: Bounded, alpha: float = 1
) -> Bounded:
    cells = _labels(x.shape).index_select(dim, _index(index)).long().numpy()
    terms = source if alpha == 1 else arithmetic.multiply(source, call.operand(alpha), call.dtype)
    return _placed(sums.added_into(x, cells, terms), {"index": index})


@rule("bincount")
def _bincount(call: Call, index: Bounded, weights: Bounded | None = None, minlength: int = 0) -> Bounded:
    terms = weights or stored(np.ones(index.shape), call.dtype)
    return _placed(sums.scattered(terms, index.value, call.shape), {"index": index})


@rule("repeat_interleave")
def _repeated_places(call: Call, repeats: Bounded, **_: Any) -> Bounded:
    return stored(np.repeat(np.arange(repeats.value.size), selection.decided(repeats).ravel()))


@rule("_unique", "_unique2", "unique_consecutive")
def _unique(call: Call, x: Bounded, *args: Any, **options: Any) -> list[Bounded]:
    """The values, and if they are asked for, where each cell's is among them, and their counts."""
    cells = selection.decided(x).ravel()
    if _named(call, (x, *args), options).get("dim") is not None or not x.is_finite:
        raise NoRule("aten.unique along an axis, or of NaN")
    if call.op.overloadpacket.__name__ == "unique_consecutive":
        is_first = np.append(True, cells[1:] != cells[:-1])
        firsts, places = np.flatnonzero(is_first), is_first.cumsum() - 1
    else:
        _, firsts, places = np.unique(cells, return_index=True, return_inverse=True)
    found = [
        x.moved(lambda array: array.ravel()[firsts]),
        stored(places.reshape(x.shape)),
        stored(np.bincount(places)),
    ]
    return found[: len(call.tensors)]


@rule("nonzero")
def _nonzero(call: Call, x: Bounded) -> Bounded:
    return stored(np.argwhere(selection.decided(cast(x, "bool"))))
