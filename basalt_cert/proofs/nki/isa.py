"""`nki.isa`. Each instruction is written once, with `dst` first; in the older style `dst` is None."""

from typing import Any

from basalt_cert.proofs.nki import tiles, views
from basalt_cert.proofs.nki.indices import Index, lanes_of
from basalt_cert.proofs.nki.machine import DType, Flow, Tensor, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.shapes import show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import every
from basalt_cert.proofs.nki.tiles import FLOAT32, PSUM, SBUF, as_dtype, emit, like, per_partition, placed

BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")
_BN_STATS_PER_GROUP = 6


def _check_operator(op: Any, *operands: Any) -> None:
    if getattr(op, "__name__", "") in BITWISE:
        tiles.require_integers(operands)


def _pair(a: Any, b: Any, roles: tuple[str, str]) -> list[Tensor]:
    first, second = placed(a, roles[0]), placed(b, roles[1])
    if first.storage.memory == second.storage.memory == "PSUM":
        raise Violation("placement", f"{roles[0]} and {roles[1]} cannot both be in PSUM.")
    return [first, like(second, first.shape, roles[1])]


def _like_first(dst: Any, sources: list[Tensor], dtype: Any, mask: Any) -> Tensor:
    return emit(dst, sources[0].shape, sources, as_dtype(dtype, sources[0].storage.dtype), mask)


def dma_copy(dst: Any, src: Any, *, mask: Any = None, dtype: Any = None, oob_mode: str = "error") -> None:
    if oob_mode != "error":
        raise Unmodelled(f"`oob_mode.{oob_mode}` is not modelled")
    target, source = placed(dst, "`dst`", ("HBM", "SBUF")), placed(src, "`src`", ("HBM", "SBUF"))
    agree = size(target.shape) == size(source.shape)
    if len(target.shape) == len(source.shape) > 0:
        agree = every(agree, target.shape[0] == source.shape[0])
    current().require(
        agree, "shape", lambda: f"`src` has the shape {show(source.shape)}, and `dst` {show(target.shape)}."
    )
    source = views.reshape(source, target.shape)
    tiles.write(views.masked(views.masked(target, lanes_of(mask, target.shape)), source.live), [Flow(source)])


def dma_transpose(dst: Any, src: Any, axes: Any = None, *, dtype: Any = None, mask: Any = None) -> Tensor:
    source = placed(src, "`src`", ("HBM", "SBUF"))
    if axes is None and len(source.shape) != 2:
        raise Unmodelled("`dma_transpose` of more than two axes is modelled only with `axes`")
    if dst is not None:
        placed(dst, "`dst`", ("SBUF",))
    source = views.masked(source, lanes_of(mask, source.shape))
    return _like_first(dst, [views.permute(source, (1, 0) if axes is None else tuple(axes))], dtype, None)


def tensor_copy(dst: Any, src: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _like_first(dst, [placed(src, "`src`")], dtype, mask)


def tensor_copy_predicated(
    dst: Any, src: Any, predicate: Any, *, dtype: Any = None, mask: Any = None
) -> None:
    target = placed(dst, "`dst`")
    operands = [placed(predicate, "`predicate`"), *([] if is_number(src) else [placed(src, "`src`")])]
    flows = [Flow(like(operand, target.shape, "An operand")) for operand in operands]
    if not current().was_written(target.storage):
        raise Unmodelled("`tensor_copy_predicated` into a tile not yet written is not modelled")
    tiles.write(views.masked(target, lanes_of(mask, target.shape)), [*flows, Flow(target)])


def reciprocal(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return _like_first(dst, [placed(data, "`data`")], dtype, mask)


def memset(dst: Any, value: Any) -> None:
    tiles.write(placed(dst, "`dst`"), [])


def memset_new_tile(shape: Any, value: Any, dtype: Any, *, mask: Any = None) -> Tensor:
    extents = tiles.as_shape(shape)
    return emit(None, extents + (1,) * (2 - len(extents)), [], as_dtype(dtype), mask)


def _require_pattern(tile: Tensor, pattern: Any) -> None:
    count = size(tuple(count for _, count in pattern))
    current().require(
        count == size(tile.shape[1:]),
        "shape",
        lambda: f"The pattern gives {count} elements a partition, but the tile is {show(tile.shape)}.",
    )


def iota(dst: Any, pattern: Any, offset: Any = 0, channel_multiplier: Any = 0) -> None:
    _require_pattern(placed(dst, "`dst`"), pattern)
    memset(dst, offset)


def iota_new_tile(expr: Any, dtype: Any, *, mask: Any = None) -> Tensor:
    return memset_new_tile(expr.shape if isinstance(expr, Index) else (1, 1), expr, dtype, mask=mask)


def affine_select(
    dst: Any,
    pattern: Any,
    channel_multiplier: Any,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = None,
    offset: Any = 0,
) -> None:
    tile = placed(on_true_tile, "`on_true_tile`", ("SBUF",))
    _require_pattern(tile, pattern)
    _like_first(dst, [tile], None, None)


def affine_select_new_tile(
    pred: Any, on_true_tile: Any, on_false_value: Any, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    tile = placed(on_true_tile, "`on_true_tile`")
    # The added axis keeps `pred` from masking the result, whose other lanes get `on_false_value`.
    chosen = views.remap(views.masked(tile, lanes_of(pred, tile.shape)), (*tile.shape, 1), lambda at: at[:-1])
    return emit(None, tile.shape, [chosen], as_dtype(dtype, tile.storage.dtype), mask)


def tensor_tensor(
    dst: Any, data1: Any, data2: Any, op: Any, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    _check_operator(op, dst, data1, data2)
    sources = _pair(data1, data2, ("`data1`", "`data2`"))
    return _like_first(dst, sources, as_dtype(dtype, tiles.widest(sources)), mask)


def tensor_tensor_scan(
    dst: Any, data0: Any, data1: Any, initial: Any, op0: Any, op1: Any, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    pair = [tiles.flat(tile) for tile in _pair(data0, data1, ("`data0`", "`data1`"))]
    shape = pair[0].shape
    prefixes = [views.masked(tiles.spread(tile, [1]), lambda at: at[2] <= at[1]) for tile in pair]
    sources = [*prefixes, *per_partition(initial, shape, "`initial`")]
    result = emit(dst, shape, sources, as_dtype(dtype, tiles.widest(pair)), mask)
    return views.reshape(result, placed(data0, "`data0`").shape)


def tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    _check_operator(op0, dst, data)
    tile = placed(data, "`data`")
    first = per_partition(operand0, tile.shape, "`operand0`")
    return _like_first(dst, [tile, *first, *per_partition(operand1, tile.shape, "`operand1`")], dtype, mask)


def scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    pair = _pair(data, operand1, ("`data`", "`operand1`"))
    return _like_first(dst, [*pair, *per_partition(operand0, pair[0].shape, "`operand0`")], dtype, mask)


def _reduce_into(reduce_res: Any, result: Tensor, mask: Any) -> None:
    tiles.reduction(
        placed(reduce_res, "`reduce_res`"), result, [*range(1, len(result.shape))], False, None, mask
    )


def tensor_scalar_reduce(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    result = tensor_scalar(dst, data, op0, operand0, dtype=dtype, mask=mask)
    _reduce_into(reduce_res, result, mask)
    return result


def activation(
    dst: Any,
    op: Any,
    data: Any,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: str = "idle",
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    tile = placed(data, "`data`")
    if isinstance(scale, Tensor) and scale.storage.dtype != FLOAT32:
        raise Violation("dtype", f"`scale` must be float32, not {scale.storage.dtype.name}.")
    if reduce_res is not None and reduce_cmd != "reset_reduce":
        raise Unmodelled(f"`reduce_res` with `reduce_cmd.{reduce_cmd}` is not modelled")
    vectors = [*per_partition(bias, tile.shape, "`bias`"), *per_partition(scale, tile.shape, "`scale`")]
    result = _like_first(dst, [tile, *vectors], dtype, mask)
    if reduce_res is not None:
        _reduce_into(reduce_res, result, mask)
    return result


def activation_reduce(
    dst: Any,
    op: Any,
    data: Any,
    reduce_op: Any,
    reduce_res: Any,
    bias: Any = None,
    scale: Any = 1.0,
    **rest: Any,
) -> Tensor:
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, "reset_reduce", **rest)


def tensor_reduce(
    dst: Any,
    op: Any,
    data: Any,
    axis: Any,
    negate: bool = False,
    keepdims: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    _check_operator(op, dst, data)
    tile = placed(data, "`data`")
    return tiles.reduction(dst, tile, tiles.free_axes(tile, axis), keepdims, dtype, mask)


def tensor_partition_reduce(dst: Any, op: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return tiles.reduction(dst, placed(data, "`data`", ("SBUF",)), [0], True, dtype, mask)


def _summary(dst: Any, data: Any, width: int, dtype: Any, mask: Any) -> Tensor:
    """`width` values a partition, each of which depends on all of that partition of `data`."""
    tile = placed(data, "`data`")
    rows = tiles.reduction(None, tile, [*range(1, len(tile.shape))], False, dtype, mask)
    return _like_first(dst, [views.broadcast_to(rows, (tile.shape[0], width))], dtype, None)


def bn_stats(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    tile = placed(data, "`data`")
    if len(tile.shape) != 2:
        raise Unmodelled("`bn_stats` of more than two axes is not modelled")
    tiles.at_most(tile.shape[1], current().limits.bn_stats_free, "shape", "The free size of `bn_stats`")
    return _summary(dst, tile, _BN_STATS_PER_GROUP, dtype, mask)


def bn_aggr(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    free = size(placed(data, "`data`").shape[1:])
    current().require(
        free % 3 == 0, "shape", lambda: f"`bn_aggr` takes triples, but is given {free} elements."
    )
    return _summary(dst, data, 2, dtype, mask)


def nc_transpose(
    dst: Any, data: Any, engine: str = "unknown", *, dtype: Any = None, mask: Any = None
) -> Tensor:
    limits = current().limits
    tile = placed(data, "`data`")
    tile = tiles.flat(views.masked(tile, lanes_of(mask, tile.shape)))
    to_sbuf = dst is not None and placed(dst, "`dst`").storage.memory == "SBUF"
    on_vector = engine == "vector" or (engine == "unknown" and (to_sbuf or tile.storage.memory == "PSUM"))
    if on_vector:
        for extent in tile.shape:
            what = "Only the Tensor Engine, from SBUF to PSUM, transposes large tiles. A side of this one"
            tiles.at_most(extent, limits.vector_transpose, "placement", what)
    else:
        placed(tile, "`data`", ("SBUF",))
        if dst is not None:
            placed(dst, "`dst`", ("PSUM",))
    source = views.permute(tile, (1, 0))
    return emit(
        dst, source.shape, [source], as_dtype(dtype, tile.storage.dtype), None, SBUF if on_vector else PSUM
    )


def is_single(dtype: DType) -> bool:
    return dtype.name in ("float32", "tfloat32")


def _matmul_operands(stationary: Any, moving: Any) -> tuple[Tensor, Tensor]:
    limits = current().limits
    a = tiles.flat(placed(stationary, "the stationary operand", ("SBUF",)))
    b = tiles.flat(placed(moving, "the moving operand", ("SBUF",)))
    current().require(
        a.shape[0] == b.shape[0],
        "matmul",
        lambda: f"The contraction sizes {a.shape[0]} and {b.shape[0]} differ.",
    )
    tiles.at_most(a.shape[1], limits.stationary_free, "matmul", "The free size of the stationary operand")
    tiles.at_most(b.shape[1], limits.moving_free, "matmul", "The free size of the moving operand")
    left, right = a.storage.dtype, b.storage.dtype
    if not (left.is_float and right.is_float) or is_single(left) != is_single(right):
        raise Violation("dtype", f"The Tensor Engine cannot multiply {left.name} by {right.name}.")
    return a, b


def nc_matmul(
    dst: Any,
    stationary: Any,
    moving: Any,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: Any = None,
    *,
    mask: Any = None,
) -> Tensor:
    if isinstance(mask, Index):
        raise Unmodelled("a matmul with a mask of index tiles is not modelled; mask its operands instead")
    a, b = _matmul_operands(stationary, moving)
    shape = (a.shape[1], b.shape[1])
    left = views.remap(a, (*shape, a.shape[0]), lambda at: (at[2], at[0]))
    right = views.remap(b, (*shape, a.shape[0]), lambda at: (at[2], at[1]))
    sources = [views.masked(left, right.live), views.masked(right, left.live)]
    if dst is None:
        return emit(None, shape, sources, a.storage.dtype if is_transpose else FLOAT32, mask, PSUM)
    target = like(placed(dst, "The result of a matmul", ("PSUM",)), shape, "`dst`")
    if target.storage.dtype != FLOAT32 and not is_transpose:
        raise Violation("dtype", f"The result of a matmul must be float32, not {target.storage.dtype.name}.")
    before = target if accumulate is None else views.masked(target, lanes_of(accumulate, shape))
    flows = [*map(Flow, sources), Flow(before, may_be_unwritten=accumulate is None)]
    tiles.write(views.masked(target, lanes_of(mask, shape)), flows)
    return target
