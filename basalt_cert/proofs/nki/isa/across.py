"""Instructions that cross partitions: matmuls, transposes, shuffles and sums over partitions."""

from dataclasses import replace
from enum import Enum
from typing import Any

from basalt_cert.proofs.nki import engines, tiles, views
from basalt_cert.proofs.nki.engines import QUADRANT, Engine
from basalt_cert.proofs.nki.indices import Index, lanes_of
from basalt_cert.proofs.nki.isa.rules import choice, operator, require_dtype, runs_on
from basalt_cert.proofs.nki.machine import Coords, DType, Flow, Tensor, current
from basalt_cert.proofs.nki.shapes import integer, show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, Truth, every, greatest, lookup, some
from basalt_cert.proofs.nki.tiles import FLOAT32, PSUM, SBUF, as_dtype, emit, like, placed

_UNCHANGED = 255  # in the mask of a shuffle


class PerfMode(Enum):
    none = "none"
    double_row = "double_row"


def is_single(dtype: DType) -> bool:
    return dtype.name in ("float32", "tfloat32")


def _contraction_first(value: Any, role: str, mode: PerfMode) -> Tensor:
    """An operand as [contraction, free]. In `double_row` mode each partition holds two of its rows."""
    tile = placed(value, role, ("SBUF",))
    if mode is PerfMode.none:
        return tiles.flat(tile)
    engines.require_generation(3, "`double_row`")
    require_dtype(tile, f"With `double_row`, {role}", "float8_e4m3", "float8_e5m2")
    current().require(
        len(tile.shape) > 2 and tile.shape[1] == 2,
        "matmul",
        lambda: f"With `double_row`, {role} must be [partitions, 2, ...], not {show(tile.shape)}.",
    )
    return views.reshape(tile, (2 * tile.shape[0], size(tile.shape[2:])))


def _operands(stationary: Any, moving: Any, mode: PerfMode) -> tuple[Tensor, Tensor]:
    limits = current().limits
    a = _contraction_first(stationary, "the stationary operand", mode)
    b = _contraction_first(moving, "the moving operand", mode)
    current().require(
        a.shape[0] == b.shape[0],
        "matmul",
        lambda: f"The contraction sizes {a.shape[0]} and {b.shape[0]} differ.",
    )
    tiles.at_most(a.shape[1], limits.stationary_free, "matmul", "The free size of the stationary operand")
    tiles.at_most(b.shape[1], limits.moving_free, "matmul", "The free size of the moving operand")
    left, right = a.dtype, b.dtype
    if not (left.is_float and right.is_float) or is_single(left) != is_single(right):
        raise Violation("dtype", f"The Tensor Engine cannot multiply {left.name} by {right.name}.")
    return a, b


def _require_array_part(used: Coords, position: Any, part: Any) -> None:
    """`tile_size` and `tile_position` pick the rows and columns of the systolic array for one matmul."""
    if not position and not part:
        return
    if not position or not part:
        raise Unmodelled("only one of `tile_position` and `tile_size` is not modelled")
    for side, *numbers in zip(("rows", "columns"), used, position, part, strict=True):
        _require_side(side, *(integer(number, "a part of the array") for number in numbers))


def _require_side(side: str, used: Int, start: Int, width: Int) -> None:
    machine = current()
    whole = machine.limits.partitions
    widths = (whole // 4, whole // 2, whole)[machine.limits.generation < 3 :]
    machine.require(
        some(*(every(width == n, start % n == 0, start >= 0, start + n <= whole) for n in widths)),
        "matmul",
        lambda: (
            f"The Tensor Engine has no part of {width} {side} from {start}. "
            f"A part has {' or '.join(map(str, widths))}, and starts at a multiple of that."
        ),
    )
    machine.require(
        used <= width, "matmul", lambda: f"The stationary operand has {used} {side}, and `tile_size` {width}."
    )


def _require_one_bank(target: Tensor) -> None:
    """The Tensor Engine writes to one bank of PSUM at a time, and every tile starts where a bank does."""
    machine, storage = current(), target.storage
    bank = machine.limits.psum_bytes // machine.limits.psum_banks
    if machine.knows(storage.bytes_a_partition <= bank):
        return

    def bank_of(at: Coords) -> Int:
        return views.free_offset(target, at) * target.dtype.itemsize // bank

    def holds(at: Coords) -> Truth:
        return bank_of((0, *at[1:])) == bank_of((0,) * len(at))

    message = f"The result must lie in one bank of {bank} bytes, but spans two of {storage.name}."
    machine.require_all(target.shape, holds, "matmul", lambda _: message)


def _multiplied(a: Tensor, b: Tensor) -> list[Tensor]:
    shape = (a.shape[1], b.shape[1], a.shape[0])
    left = views.remap(a, shape, lambda at: (at[2], at[0]))
    right = views.remap(b, shape, lambda at: (at[2], at[1]))
    return [views.masked(left, right.live), views.masked(right, left.live)]


@runs_on(Engine.tensor)
def nc_matmul(
    dst: Any,
    stationary: Any,
    moving: Any,
    is_stationary_onezero: bool = False,
    is_moving_onezero: bool = False,
    is_transpose: bool = False,
    accumulate: Any = None,
    tile_position: Any = (),
    tile_size: Any = (),
    perf_mode: Any = None,
    *,
    mask: Any = None,
) -> Tensor:
    if isinstance(mask, Index):
        raise Unmodelled("a matmul with a mask of index tiles is not modelled; mask its operands instead")
    a, b = _operands(stationary, moving, choice(perf_mode or "none", PerfMode))
    _require_array_part((stationary.shape[0], a.shape[1]), tile_position, tile_size)
    shape, sources = (a.shape[1], b.shape[1]), _multiplied(a, b)
    if dst is None:
        return emit(None, shape, sources, a.dtype if is_transpose else FLOAT32, mask, PSUM)
    target = like(placed(dst, "The result of a matmul", ("PSUM",)), shape, "`dst`")
    if not is_transpose:
        require_dtype(target, "The result of a matmul", "float32")
    _require_one_bank(dst)
    before = target if accumulate is None else views.masked(target, lanes_of(accumulate, shape))
    flows = [*map(Flow, sources), Flow(before, may_be_unwritten=accumulate is None)]
    if accumulate is not None:  # What another engine has put there, such as zeros, cannot be added to.
        flows.append(Flow(_sums(before)))
    written = views.masked(target, lanes_of(mask, shape))
    tiles.write(written, flows)
    tiles.write(_sums(written), [])
    return target


def _sums(tile: Tensor) -> Tensor:
    assert tile.storage.sums
    return replace(tile, storage=tile.storage.sums)


@runs_on(Engine.tensor, Engine.vector)
def nc_transpose(
    dst: Any, data: Any, engine: Any = Engine.unknown, *, dtype: Any = None, mask: Any = None
) -> Tensor:
    tile = placed(data, "`data`")
    tile = tiles.flat(views.masked(tile, lanes_of(mask, tile.shape)))
    to_sbuf = dst is not None and placed(dst, "`dst`").storage.memory == "SBUF"
    on_vector = engine is Engine.vector or (
        engine is Engine.unknown and (to_sbuf or tile.storage.memory == "PSUM")
    )
    if on_vector:
        for extent in tile.shape:
            what = "Only the Tensor Engine, from SBUF to PSUM, transposes large tiles. A side of this one"
            tiles.at_most(extent, current().limits.vector_transpose, "placement", what)
    else:
        placed(tile, "`data`", ("SBUF",))
        if dst is not None:
            _require_one_bank(placed(dst, "`dst`", ("PSUM",)))
    source = views.permute(tile, (1, 0))
    return emit(dst, source.shape, [source], as_dtype(dtype, tile.dtype), None, SBUF if on_vector else PSUM)


@runs_on(Engine.gpsimd)
def tensor_partition_reduce(dst: Any, op: Any, data: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    operator(op, ("add", "average", "maximum", "bitwise_or", "bitwise_and"), dst, data)
    return tiles.reduction(dst, placed(data, "`data`"), [0], True, dtype, mask)


@runs_on(Engine.vector)
def nc_stream_shuffle(dst: Any, src: Any, shuffle_mask: Any) -> None:
    """In each quadrant, partition `i` of `dst` gets partition `shuffle_mask[i]` of `src`."""
    source, target = tiles.flat(placed(src, "`src`")), tiles.flat(placed(dst, "`dst`"))
    require_dtype(target, "`dst`, like `src`,", source.dtype.name)
    like(target, (target.shape[0], source.shape[1]), "`dst`")
    order = [int(partition) for partition in shuffle_mask]
    if len(order) != QUADRANT or not all(0 <= p < QUADRANT or p == _UNCHANGED for p in order):
        raise Violation(
            "partition", f"`shuffle_mask` must be {QUADRANT} partitions below {QUADRANT}, or 255."
        )
    for tile in (source, target):
        engines.require_start(tile, greatest(source.shape[0], target.shape[0]))

    def origin(row: Int) -> Int:
        lane = row % QUADRANT
        return row - lane + lookup(order, lane)

    moved = views.remap(source, target.shape, lambda at: (origin(at[0]), at[1]), checked=True)
    if _UNCHANGED in order:
        target = views.masked(target, lambda at: lookup(order, at[0] % QUADRANT) != _UNCHANGED)
    tiles.write(target, [Flow(moved)])
