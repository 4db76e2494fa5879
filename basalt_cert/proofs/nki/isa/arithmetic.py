"""Instructions that compute within each partition."""

from typing import Any

from basalt_cert.proofs.nki import engines, tiles, views
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.isa.accumulators import ReduceCommand, accumulate
from basalt_cert.proofs.nki.isa.rules import (
    ARITHMETIC,
    BITWISE,
    REDUCING,
    UNARY,
    like_first,
    operator,
    pair,
    require_dtype,
    runs_on,
)
from basalt_cert.proofs.nki.machine import Tensor, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.shapes import size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.tiles import as_dtype, emit, per_partition, placed

ACTIVATIONS = """abs arctan copy erf erf_dx exp gelu gelu_apprx_sigmoid gelu_apprx_sigmoid_dx gelu_apprx_tanh
    gelu_dx log mish reciprocal relu rsqrt sigmoid sign silu silu_dx sin softplus sqrt square tanh"""
_BN_STATS_PER_GROUP = 6


@runs_on(Engine.vector)
def reciprocal(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    return like_first(dst, [placed(data, "`data`")], dtype, mask)


@runs_on(Engine.vector)
def dropout(dst: Any, data: Any, prob: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    tile = placed(data, "`data`")
    require_dtype(dst, "`dst`, like `data`,", tile.dtype.name)
    return like_first(dst, [tile, *per_partition(prob, tile.shape, "`prob`")], dtype, mask)


@runs_on(Engine.vector, Engine.gpsimd)
def tensor_tensor(
    dst: Any,
    data1: Any,
    data2: Any,
    op: Any,
    engine: Any = Engine.unknown,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    if operator(op, ARITHMETIC | BITWISE, dst, data1, data2) == "power":
        engines.require_engine("`power`", engine, (Engine.gpsimd,), [dst, data1, data2])
    sources = pair(data1, data2, ("`data1`", "`data2`"))
    return like_first(dst, sources, as_dtype(dtype, tiles.widest(sources)), mask)


@runs_on(Engine.vector)
def tensor_tensor_scan(
    dst: Any,
    data0: Any,
    data1: Any,
    initial: Any,
    op0: Any,
    op1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    for op in (op0, op1):
        operator(op, ARITHMETIC)
    both = [tiles.flat(tile) for tile in pair(data0, data1, ("`data0`", "`data1`"))]
    shape = both[0].shape
    prefixes = [views.masked(tiles.spread(tile, [1]), lambda at: at[2] <= at[1]) for tile in both]
    sources = [*prefixes, *per_partition(initial, shape, "`initial`")]
    result = emit(dst, shape, sources, as_dtype(dtype, tiles.widest(both)), mask)
    return views.reshape(result, placed(data0, "`data0`").shape)


@runs_on(Engine.vector, Engine.scalar, Engine.gpsimd)
def tensor_scalar(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any = None,
    reverse0: bool = False,
    op1: Any = None,
    operand1: Any = None,
    reverse1: bool = False,
    engine: Any = Engine.unknown,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    ops = [operator(op, ARITHMETIC | BITWISE | UNARY, dst, data) for op in (op0, op1) if op is not None]
    if BITWISE.intersection(ops):
        engines.require_engine("A bitwise `tensor_scalar`", engine, (Engine.vector,), [])
        if not BITWISE.issuperset(ops):
            raise Violation("dtype", f"`{ops[0]}` and `{ops[1]}` must be both bitwise or both arithmetic.")
    elif not current().is_older_style:
        exact = () if placed(data, "`data`").dtype.is_float else ("int32", "uint32")  # for address arithmetic
        require_dtype(operand0, "`operand0`", "float32", *exact)
        require_dtype(operand1, "`operand1`", "float32", *exact)
    if engine is Engine.scalar and ops not in (["multiply", "add"], ["multiply"], ["add"]):
        raise Violation(
            "engine",
            f"On {Engine.scalar}, `tensor_scalar` can multiply and add, but not {' and '.join(ops)}.",
        )
    if engine is Engine.gpsimd and ops != ["rsqrt"]:
        raise Violation("engine", f"On {Engine.gpsimd}, `tensor_scalar` can only take `rsqrt`.")
    tile = placed(data, "`data`")
    first = per_partition(operand0, tile.shape, "`operand0`")
    return like_first(dst, [tile, *first, *per_partition(operand1, tile.shape, "`operand1`")], dtype, mask)


@runs_on(Engine.vector)
def scalar_tensor_tensor(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    op1: Any,
    operand1: Any,
    reverse0: bool = False,
    reverse1: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    for op in (op0, op1):
        operator(op, ARITHMETIC)
    both = pair(data, operand1, ("`data`", "`operand1`"))
    return like_first(dst, [*both, *per_partition(operand0, both[0].shape, "`operand0`")], dtype, mask)


@runs_on(Engine.vector)
def tensor_scalar_reduce(
    dst: Any,
    data: Any,
    op0: Any,
    operand0: Any,
    reduce_op: Any,
    reduce_res: Any = None,
    reverse0: bool = False,
    reduce_cmd: Any = ReduceCommand.reset_reduce,
    reduce_init: Any = None,
    reduce_res_negate: bool = False,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    operator(op0, ARITHMETIC | UNARY)
    operator(reduce_op, ("add", "multiply", "maximum", "minimum"))
    tile = placed(data, "`data`")
    result = like_first(dst, [tile, *per_partition(operand0, tile.shape, "`operand0`")], dtype, mask)
    accumulate(Engine.vector, result, reduce_cmd, reduce_res, mask, reduce_init)
    return result


@runs_on(Engine.scalar)
def activation(
    dst: Any,
    op: Any,
    data: Any,
    bias: Any = None,
    scale: Any = 1.0,
    reduce_op: Any = None,
    reduce_res: Any = None,
    reduce_cmd: Any = ReduceCommand.idle,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    operator(op, ACTIVATIONS.split())
    if reduce_op is not None:
        operator(reduce_op, ["add"])
    require_dtype(scale, "`scale`", "float32")
    if is_number(bias) and not current().is_older_style:
        engines.require_generation(3, "A `bias` that is a number")
    tile = placed(data, "`data`")
    vectors = [*per_partition(bias, tile.shape, "`bias`"), *per_partition(scale, tile.shape, "`scale`")]
    result = like_first(dst, [tile, *vectors], dtype, mask)
    accumulate(Engine.scalar, result, reduce_cmd, reduce_res, mask if reduce_res is not None else None)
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
) -> Any:
    return activation(dst, op, data, bias, scale, reduce_op, reduce_res, ReduceCommand.reset_reduce, **rest)


@runs_on(Engine.vector)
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
    operator(op, REDUCING, dst, data)
    tile = placed(data, "`data`")
    axes = tiles.free_axes(tile, axis)
    if not current().is_older_style and axes != [*range(len(tile.shape) - len(axes), len(tile.shape))]:
        raise Violation("shape", f"`tensor_reduce` takes the last axes of its {len(tile.shape)}, not {axes}.")
    return tiles.reduction(dst, tile, axes, keepdims, dtype, mask)


def _summary(dst: Any, tile: Tensor, width: int, dtype: Any, mask: Any) -> Tensor:
    rows = tiles.reduction(None, tile, [*range(1, len(tile.shape))], False, dtype, mask)
    return like_first(dst, [views.broadcast_to(rows, (tile.shape[0], width))], dtype)


@runs_on(Engine.vector)
def bn_stats(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    tile = placed(data, "`data`")
    if size(tile.shape[1:-1]) != 1:
        raise Unmodelled("`bn_stats` of more than two axes is not modelled")
    tiles.at_most(tile.shape[-1], current().limits.bn_stats_free, "shape", "The free size of `bn_stats`")
    return _summary(dst, tile, _BN_STATS_PER_GROUP, dtype, mask)


@runs_on(Engine.vector)
def bn_aggr(dst: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    tile = placed(data, "`data`")
    free = size(tile.shape[1:])
    current().require(
        free % 3 == 0, "shape", lambda: f"`bn_aggr` takes triples, but is given {free} elements."
    )
    return _summary(dst, tile, 2, dtype, mask)
