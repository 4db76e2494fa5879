"""Instructions that fill a tile, or copy, pick and search within each partition."""

from typing import Any

from basalt_cert.proofs.nki import engines, tiles, views
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.indices import Index, lanes_of
from basalt_cert.proofs.nki.isa.accumulators import ReduceCommand, accumulate
from basalt_cert.proofs.nki.isa.rules import (
    COMPARISONS,
    like_first,
    operator,
    pair,
    require_dtype,
    require_free_size,
    runs_on,
)
from basalt_cert.proofs.nki.machine import Coords, Flow, Tensor, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.shapes import integer, reshaped, show, size
from basalt_cert.proofs.nki.terms import COMPARE, Truth, every, some
from basalt_cert.proofs.nki.tiles import DTYPES, as_dtype, emit, like, per_partition, placed

_SEARCHED = (8, 16384)  # the fewest and the most elements of a partition that the searches take
_PARTITIONS_A_PROCESSOR = 16  # of the GpSimd Engine
_MOST_GATHERED = 4096
_SYMBOLS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}


@runs_on(Engine.vector, Engine.scalar, Engine.gpsimd)
def tensor_copy(
    dst: Any, src: Any, engine: Any = Engine.unknown, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    if engine is Engine.scalar and not current().is_older_style:
        engines.require_generation(3, f"`tensor_copy` on {Engine.scalar}")
    return like_first(dst, [placed(src, "`src`")], dtype, mask)


@runs_on(Engine.vector)
def tensor_copy_predicated(
    dst: Any, src: Any, predicate: Any, reverse_pred: bool = False, *, dtype: Any = None, mask: Any = None
) -> None:
    target = placed(dst, "`dst`")
    if not current().is_older_style:
        require_dtype(predicate, "`predicate`", "bool", "uint8", "uint16", "uint32")
        require_dtype(src, "`src`, like `dst`,", target.dtype.name)
    operands = (
        [placed(predicate, "`predicate`")]
        if is_number(src)
        else pair(predicate, src, ("`predicate`", "`src`"))
    )
    chooser, *chosen = (like(operand, target.shape, "An operand") for operand in operands)
    flows = [Flow(chooser), *(Flow(tile, is_certain=False) for tile in chosen)]
    tiles.write(views.masked(target, lanes_of(mask, target.shape)), flows, is_certain=False)


@runs_on(Engine.vector, Engine.gpsimd)
def memset(dst: Any, value: Any, engine: Any = Engine.unknown) -> None:
    tiles.write(placed(dst, "`dst`"), [])


@runs_on(Engine.vector, Engine.gpsimd)
def memset_new_tile(
    shape: Any, value: Any, dtype: Any, *, mask: Any = None, engine: Any = Engine.unknown
) -> Tensor:
    extents = tiles.as_shape(shape)
    return emit(None, extents + (1,) * (2 - len(extents)), [], as_dtype(dtype), mask)


@runs_on(Engine.vector, Engine.gpsimd)
def rng(dst: Any, engine: Any = Engine.vector) -> None:
    if engine is Engine.gpsimd:
        engines.require_generation(3, f"`rng` on {Engine.gpsimd}")
    require_dtype(dst, "`dst`", "int8", "int16", "int32", "uint8", "uint16", "uint32")
    tiles.write(placed(dst, "`dst`"), [])


def _counts(tile: Tensor, pattern: Any) -> Coords:
    counts = tuple(integer(count, "a count") for _, count in pattern)
    tiles.at_most(len(counts), 4, "shape", "The number of axes in the pattern")
    current().require(
        size(counts) == size(tile.shape[1:]),
        "shape",
        lambda: f"The pattern gives {size(counts)} elements a partition, but the tile is {show(tile.shape)}.",
    )
    return counts


@runs_on(Engine.gpsimd)
def iota(dst: Any, pattern: Any, offset: Any = 0, channel_multiplier: Any = 0) -> None:
    _counts(placed(dst, "`dst`"), pattern)
    tiles.write(placed(dst, "`dst`"), [])


def iota_new_tile(expr: Any, dtype: Any, *, mask: Any = None) -> Any:
    return memset_new_tile(expr.shape if isinstance(expr, Index) else (1, 1), expr, dtype, mask=mask)


def _where(tile: Tensor, holds: Any) -> Tensor:
    """`tile`, read only where `holds`. The added axis keeps that from masking the result."""
    return views.remap(views.masked(tile, holds), (*tile.shape, 1), lambda at: at[:-1])


@runs_on(Engine.gpsimd)
def affine_select(
    dst: Any,
    pattern: Any,
    channel_multiplier: Any,
    on_true_tile: Any,
    on_false_value: Any,
    cmp_op: Any = None,
    offset: Any = 0,
) -> None:
    tile = placed(on_true_tile, "`on_true_tile`")
    counts, steps = _counts(tile, pattern), [integer(step, "a step") for step, _ in pattern]
    compare = COMPARE[_SYMBOLS["equal" if cmp_op is None else operator(cmp_op, COMPARISONS)]]
    start, rise = integer(offset, "an offset"), integer(channel_multiplier, "a multiplier")

    def holds(at: Coords) -> Truth:
        digits = reshaped(at[1:], tile.shape[1:], counts)
        return compare(sum((s * i for s, i in zip(steps, digits, strict=True)), start + rise * at[0]), 0)

    emit(dst, tile.shape, [_where(tile, holds)], tile.dtype)


@runs_on(Engine.gpsimd)
def affine_select_new_tile(
    pred: Any, on_true_tile: Any, on_false_value: Any, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    tile = placed(on_true_tile, "`on_true_tile`")
    return emit(
        None, tile.shape, [_where(tile, lanes_of(pred, tile.shape))], as_dtype(dtype, tile.dtype), mask
    )


def _selected(dst: Any, maybe: list[Tensor], surely: list[Tensor]) -> Tensor:
    """A result that takes each cell of `maybe` or leaves it, as values that we do not know decide."""
    target = like(placed(dst, "`dst`"), surely[0].shape, "`dst`")
    tiles.write(target, [*(Flow(tile, is_certain=False) for tile in maybe), *map(Flow, surely)])
    return target


@runs_on(Engine.vector, since=3)
def range_select(
    dst: Any,
    on_true_tile: Any,
    comp_op0: Any,
    comp_op1: Any,
    bound0: Any,
    bound1: Any,
    reduce_cmd: Any = ReduceCommand.reset_reduce,
    reduce_res: Any = None,
    reduce_op: Any = None,
    range_start: Any = 0,
    on_false_value: Any = None,
) -> None:
    tile, bounds = placed(on_true_tile, "`on_true_tile`"), []
    for op, bound, role in ((comp_op0, bound0, "`bound0`"), (comp_op1, bound1, "`bound1`")):
        operator(op, COMPARISONS - {"not_equal"})
        require_dtype(bound, role, "float32")
        bounds += per_partition(placed(bound, role), tile.shape, role)
    if reduce_op is not None:
        operator(reduce_op, ["maximum"])
    accumulate(Engine.vector, _selected(dst, [tile], bounds), reduce_cmd, reduce_res)


@runs_on(Engine.vector)
def select_reduce(
    dst: Any,
    predicate: Any,
    on_true: Any,
    on_false: Any,
    reduce_res: Any = None,
    reduce_cmd: Any = ReduceCommand.idle,
    reduce_op: Any = None,
    reverse_pred: bool = False,
) -> None:
    chooser, tile = pair(predicate, on_true, ("`predicate`", "`on_true`"))
    require_dtype(predicate, "`predicate`", "bool", "int8", "uint8", "int16", "uint16")
    if reduce_op is not None:
        operator(reduce_op, ["maximum"])
    result = _selected(dst, [tile, *per_partition(on_false, tile.shape, "`on_false`")], [chooser])
    accumulate(Engine.vector, result, reduce_cmd, reduce_res)


@runs_on(Engine.gpsimd)
def nc_n_gather(dst: Any, data: Any, indices: Any) -> None:
    tile, index = placed(data, "`data`"), tiles.flat(placed(indices, "`indices`"))
    require_dtype(index, "`indices`", "uint32")
    require_dtype(dst, "`dst`, like `data`,", tile.dtype.name)
    like(tile, (index.shape[0], *tile.shape[1:]), "`data`")
    tiles.trust(index)
    _selected(dst, [tiles.summarised(tile, index.shape[1])], [index])


@runs_on(Engine.gpsimd)
def local_gather(
    dst: Any, src_buffer: Any, index: Any, num_elem_per_idx: Any = 1, num_valid_indices: Any = None
) -> None:
    """Each partition gathers from itself, by the indices of all the partitions that its processor reaches."""
    tile, table = placed(src_buffer, "`src_buffer`"), tiles.flat(placed(index, "`index`"))
    require_dtype(table, "`index`", "uint16")
    require_dtype(dst, "`dst`, like `src_buffer`,", tile.dtype.name)
    rows, group = table.shape[0], _PARTITIONS_A_PROCESSOR
    like(tile, (rows, *tile.shape[1:]), "`src_buffer`")
    count = group * table.shape[1] if num_valid_indices is None else num_valid_indices
    current().require(
        every(
            rows % group == 0, count <= _MOST_GATHERED, some(*(num_elem_per_idx == 2**n for n in range(6)))
        ),
        "shape",
        lambda: (
            f"`local_gather` takes a multiple of {group} partitions, up to {_MOST_GATHERED} indices, "
            "and 1, 2, 4, 8, 16 or 32 elements for each."
        ),
    )

    def index_of(at: Coords) -> Coords:
        number = at[1] // num_elem_per_idx
        return at[0] - at[0] % group + number % group, number // group

    tiles.trust(table)
    shape = (rows, count * num_elem_per_idx)
    _selected(dst, [tiles.summarised(tile, shape[1])], [views.remap(table, shape, index_of, checked=True)])


@runs_on(Engine.gpsimd, since=3)
def nonzero_with_count(dst: Any, src: Any, index_offset: Any = 0, padding_val: Any = -1) -> None:
    """Each processor takes only the first of its partitions, and adds a count after the indices."""
    tile = placed(src, "`src`")
    require_dtype(tile, "`src`", "float32", "int32")
    require_dtype(dst, "`dst`", "int32")
    rows = tiles.summarised(tile, size(tile.shape[1:]) + 1)
    emit(dst, rows.shape[:2], [rows], rows.dtype, lambda at: at[0] % _PARTITIONS_A_PROCESSOR == 0)


def _eight_of(value: Any, role: str) -> Tensor:
    """Eight results a partition, each of which depends on all of that partition of `value`."""
    tile = placed(value, role)
    require_free_size(tile, role, *_SEARCHED)
    return tiles.summarised(tile, 8)


def _matches(dst: Any, data: Any, vals: Any) -> Tensor:
    require_dtype(dst, "A tile of indices", "uint16", "uint32")
    rows = _eight_of(data, "`data`")
    wanted = like(placed(vals, "`vals`"), rows.shape[:2], "`vals`")
    return emit(dst, wanted.shape, [rows, wanted], DTYPES["uint32"])


@runs_on(Engine.vector)
def max8(dst: Any, src: Any) -> Tensor:
    rows = _eight_of(src, "`src`")
    return emit(dst, rows.shape[:2], [rows], rows.dtype)


@runs_on(Engine.vector)
def nc_find_index8(dst: Any, data: Any, vals: Any) -> Tensor:
    return _matches(dst, data, vals)


@runs_on(Engine.vector)
def nc_match_replace8(dst: Any, data: Any, vals: Any, imm: Any, dst_idx: Any = None) -> Tensor:
    _matches(dst_idx, data, vals)
    tile = tiles.flat(placed(data, "`data`"))
    return like_first(dst, [tile, tiles.summarised(placed(vals, "`vals`"), tile.shape[1])])
