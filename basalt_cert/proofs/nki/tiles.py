"""The rules that all instructions share: allocation, placement, agreement of shapes, and ranges."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from basalt_cert.numerics.formats import storage as numpy_dtype
from basalt_cert.proofs.nki import casts, engines, views
from basalt_cert.proofs.nki.indices import Index, lanes_of
from basalt_cert.proofs.nki.machine import (
    Address,
    Coords,
    DType,
    Flow,
    Lanes,
    Memory,
    Shape,
    Storage,
    Tensor,
    all_lanes,
    current,
)
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.shapes import broadcast, integer, show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Atom, Int, every, implies, some

_FLOATS = ("float32", "float16", "bfloat16", "float8_e4m3", "float8_e4m3fn", "float8_e5m2")
_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32")
DTYPES = {name: DType(name, numpy_dtype(name).itemsize) for name in _FLOATS + _INTEGERS}
_OWN = {"tfloat32": 4, "float8_e4m3fn_x4": 4, "float8_e5m2_x4": 4, "float4_e2m1fn_x4": 2}  # NumPy lacks these
DTYPES |= {name: DType(name, itemsize) for name, itemsize in _OWN.items()}
FLOAT32 = DTYPES["float32"]
ON_CHIP: tuple[Memory, ...] = ("SBUF", "PSUM")


@dataclass(frozen=True)
class Buffer:
    memory: Memory
    is_shared: bool = False
    place: Callable[[Storage], Address | None] | None = None  # an allocator of the older style


SBUF, PSUM = Buffer("SBUF"), Buffer("PSUM")


@dataclass(frozen=True, eq=False)
class PartitionAxis:
    """`nl.par_dim(extent)`."""

    extent: Int


def as_dtype(value: Any, default: DType | None = None) -> DType:
    found = default if value is None else DTYPES.get(value) if isinstance(value, str) else value
    if not isinstance(found, DType):
        raise Unmodelled(f"the dtype {value!r} is not modelled")
    return found


def as_shape(value: Any) -> Shape:
    extents = value if isinstance(value, Sequence) else (value,)
    return tuple(integer(e.extent if isinstance(e, PartitionAxis) else e, "a size") for e in extents)


def allocate(extents: Any, dtype: DType, buffer: Buffer, address: Address | None = None) -> Tensor:
    machine, shape = current(), as_shape(extents)
    if machine.is_importing:
        raise Unmodelled("tensors made outside a kernel are not modelled")
    machine.require(every(*(n >= 0 for n in shape)), "shape", lambda: f"The shape {show(shape)} is negative.")
    blocks = 0
    if buffer.memory != "HBM":
        marks = extents if isinstance(extents, Sequence) else ()
        blocks = next((axis for axis, e in enumerate(marks) if isinstance(e, PartitionAxis)), 0)
        shape += (1,) * (blocks + 2 - len(shape))
        _require_room(shape[blocks:], dtype, buffer.memory)
    name = (
        f"the {buffer.memory} {'tensor' if buffer.memory == 'HBM' else 'tile'} of line {machine.place.line}"
    )
    is_placed = address is not None or buffer.place is not None
    storage = Storage(
        name,
        buffer.memory,
        dtype,
        machine.place,
        shape,
        blocks,
        _loops(),
        is_shared=buffer.is_shared,
        is_placed=is_placed,
    )
    if address := buffer.place(storage) if buffer.place else address:
        if buffer.memory == "HBM" or blocks:
            raise Unmodelled("`address=` in HBM, or with block dimensions, is not modelled")
        require_inside(storage, address)
    sums = None
    if buffer.memory == "PSUM":
        sums = replace(storage, name=f"the sums that a matmul has begun in {name}", memory="registers")
    return _whole(replace(storage, address=address, sums=sums))


def scratch(name: str, shape: Shape) -> Tensor:
    """Cells of our own, for values that are in no tile of the kernel's."""
    return _whole(Storage(name, "registers", FLOAT32, current().place, shape, loops=_loops()))


def _loops() -> tuple[Atom, ...]:
    return tuple(scope.counter for scope in current().scopes if scope.counter)


def _whole(storage: Storage) -> Tensor:
    instance = tuple(counter.term for counter in storage.loops)
    return Tensor(storage, storage.shape, storage.shape, instance, blocks=storage.blocks)


def require_inside(storage: Storage, address: Address) -> None:
    machine, memory = current(), storage.memory
    partitions, room = machine.limits.partitions, machine.room(memory)
    first, last = address.partition, address.partition + storage.shape[storage.blocks] - 1
    machine.require(
        every(first >= 0, last < partitions),
        "partition",
        lambda: f"This tile is placed on partitions {first} to {last}; {memory} has {partitions}.",
    )
    start, end = address.byte, address.byte + storage.bytes_a_partition
    machine.require(
        every(start >= 0, end <= room),
        "capacity",
        lambda: f"This tile is placed on bytes {start} to {end} of each partition; {memory} has {room}.",
    )
    if start % storage.dtype.itemsize != 0:  # AWS says that there is a least alignment, but not what it is.
        raise Unmodelled(
            f"a {storage.dtype} tile whose address is no multiple of its item size is not modelled"
        )
    if memory == "PSUM" and not machine.is_older_style:
        bank = room // machine.limits.psum_banks
        machine.require(
            start % bank == 0,
            "placement",
            lambda: (
                f"A PSUM tile must start where a bank does, at a multiple of {bank} bytes, not at {start}."
            ),
        )


def _require_room(shape: Shape, dtype: DType, memory: Memory) -> None:
    limits = current().limits
    at_most(shape[0], limits.partitions, "partition", f"The partition dimension of this {memory} tile")
    room = current().room(memory)
    needed = size(shape[1:]) * dtype.itemsize
    current().require(
        needed <= room,
        "capacity",
        lambda: (
            f"A {dtype.name} tile of {show(shape)} takes {needed} bytes a partition; {memory} has {room}."
        ),
    )


def at_most(value: Int, limit: int, kind: str, what: str) -> None:
    current().require(value <= limit, kind, lambda: f"{what} is {value}; the limit is {limit}.")


def placed(value: Any, role: str, memories: tuple[Memory, ...] = ON_CHIP) -> Tensor:
    """`value` as an operand, which must be in one of `memories`."""
    if not isinstance(value, Tensor):
        raise Unmodelled(f"a {type(value).__name__} as {role} is not modelled")
    memory = value.storage.memory
    if memory not in memories:
        raise Violation("placement", f"{role} must be in {' or '.join(memories)}, but is in {memory}.")
    if memory == "HBM":
        return value
    if value.blocks:
        raise Unmodelled(f"{role} still has block dimensions, which is not modelled")
    at_most(value.shape[0], current().limits.partitions, "partition", f"The partition dimension of {role}")
    return views.with_rank(value, 2)


def like(tile: Tensor, shape: Shape, role: str) -> Tensor:
    """An instruction sees only how many partitions a tile has, and how many elements in each."""
    current().require(
        every(tile.shape[0] == shape[0], size(tile.shape[1:]) == size(shape[1:])),
        "shape",
        lambda: f"{role} has the shape {show(tile.shape)}, where {show(shape)} is needed.",
    )
    return views.reshape(tile, shape)


def per_partition(value: Any, shape: Shape, role: str) -> list[Tensor]:
    """An operand that is a number, or one value for each partition."""
    if value is None or is_number(value):
        return []
    tile = placed(value, role)
    stretches = current().is_older_style and tile.shape[0] == 1  # That compiler adds the broadcast.
    current().require(
        every(some(tile.shape[0] == shape[0], stretches), size(tile.shape[1:]) == 1),
        "shape",
        lambda: f"{role} has the shape {show(tile.shape)}, where {show((shape[0], 1))} is needed.",
    )
    return [views.broadcast_to(views.reshape(tile, (tile.shape[0], 1)), shape)]


def summarised(tile: Tensor, width: Int) -> Tensor:
    """An operand for `width` results a partition, each of which reads all of that partition of `tile`."""
    return views.remap(tile, (tile.shape[0], width, *tile.shape[1:]), lambda at: (at[0], *at[2:]))


def widest(tiles: Iterable[Tensor]) -> DType:
    dtypes = [tile.dtype for tile in tiles]
    return max(dtypes, key=lambda dtype: (dtype.is_float, dtype.itemsize), default=FLOAT32)


def write(target: Tensor, flows: list[Flow], is_certain: bool = True) -> None:
    """Every instruction ends here. Unless it `is_certain`, values in tiles decide which cells it skips."""
    machine, rank = current(), len(target.shape)
    if not is_certain and target.index is None:
        flows = [*flows, Flow(target, is_certain=False)]
    elif not is_certain:
        flows = [flow._replace(is_certain=False) for flow in flows]
    if target.live is not all_lanes:
        flows = [f._replace(source=views.masked(f.source, lambda at: target.live(at[:rank]))) for f in flows]
    addresses = []
    for tensor in (*(flow.source for flow in flows), target):
        if not tensor.is_whole:
            require_in_range(tensor)
        if tensor.index is not None:
            index = tensor.index.tile
            require_in_range(index)
            if is_certain:  # Otherwise the transfer skips the addresses that are out of range.
                trust(index)
            addresses.append(Flow(views.remap(index, target.shape + index.shape, lambda at: at[rank:])))
    flows = flows + addresses
    if any(f.source.storage.is_argument or f.source.storage in machine.from_arguments for f in flows):
        machine.from_arguments.add(target.storage)
    machine.write(*casts.in_cells(target, flows))


def trust(index: Tensor) -> None:
    """The kernel reads addresses from `index`, and we do not know its values."""
    machine = current()
    if index.storage not in machine.from_arguments:
        # No caller could keep these in range, so assuming that they are would prove a broken kernel.
        raise Unmodelled("addresses that the kernel computes in a tile, from no argument, are not modelled")
    machine.remarks.add("Addresses that the kernel reads from tiles at run time are taken to be in range.")


def require_in_range(tensor: Tensor) -> None:
    def holds(at: Coords) -> Any:
        inside = (every(i >= 0, i < extent) for i, _, extent in tensor.bounds(at))
        return implies(tensor.live(at), every(*inside))

    def explain(at: Coords) -> str:
        i, axis, extent = next(bound for bound in tensor.bounds(at) if not 0 <= bound.position < bound.extent)
        return f"Index {i} is outside axis {axis} of {tensor.storage.name}, whose size is {extent}."

    current().require_all(tensor.shape, holds, "out_of_range", explain)


def emit(
    dst: Any, shape: Shape, sources: list[Tensor], dtype: DType, mask: Any = None, buffer: Buffer = SBUF
) -> Tensor:
    """Write a result of `shape` to `dst`, or to a new tile if there is none."""
    target = allocate(shape, dtype, buffer) if dst is None else like(placed(dst, "`dst`"), shape, "`dst`")
    lanes = mask if callable(mask) else lanes_of(mask, shape)
    for source in sources:
        if len(source.shape) == len(shape):
            lanes = _both(lanes, source.live)
    write(views.masked(target, lanes), [Flow(source) for source in sources])
    return replace(target, made_under=lanes)


def _both(a: Lanes, b: Lanes) -> Lanes:
    return a if b is all_lanes else b if a is all_lanes else lambda at: every(a(at), b(at))


def elementwise(operands: Sequence[Any], dtype: Any = None, mask: Any = None) -> Tensor:
    tiles = [placed(x, "an operand") for x in operands if not is_number(x) and not isinstance(x, Index)]
    if not tiles:
        raise Unmodelled("a tile operation without a tile among its operands is not modelled")
    rank = max(len(tile.shape) for tile in tiles)
    shapes = [views.with_rank(tile, rank).shape for tile in tiles]
    for index in operands:
        if isinstance(index, Index):
            if len(index.shape) != rank:
                raise Unmodelled("an index tile of another rank as an operand is not modelled")
            shapes.append(index.shape)
    shape = reduce(broadcast, shapes)
    sources = [views.broadcast_to(tile, shape) for tile in tiles]
    result = emit(None, shape, sources, as_dtype(dtype, widest(tiles)), mask)
    engines.require_reachable(tiles, mask)
    return result


def require_integers(operands: Iterable[Any]) -> None:
    for tile in operands:
        if isinstance(tile, Tensor) and tile.dtype.is_float:
            raise Violation("dtype", f"A bitwise operation needs integers, not {tile.dtype.name}.")


def free_axes(tile: Tensor, axis: Any) -> list[int]:
    rank = len(tile.shape)
    axes = [int(a) for a in (axis if isinstance(axis, Sequence) else (axis,))]
    if not all(-rank <= a < rank for a in axes):
        raise Violation("shape", f"A tile of {rank} axes cannot be reduced along {axes}.")
    if any(a % rank == 0 for a in axes):
        raise Violation("partition", "A tile cannot be reduced along its partition axis.")
    return sorted({a % rank for a in axes})


def reduction(dst: Any, tile: Tensor, axes: list[int], keepdims: bool, dtype: Any, mask: Any) -> Tensor:
    """The mask lies over the operand. It masks the result too, if it spares the reduced axes."""
    rank = len(tile.shape)
    kept = [axis for axis in range(rank) if keepdims or axis not in axes]
    shape = tuple(1 if axis in axes else tile.shape[axis] for axis in kept)
    shape += (1,) * (2 - len(shape))

    def operand(at: Coords) -> Coords:
        reduced = dict(zip(axes, at[len(shape) :], strict=True))
        return tuple(reduced[axis] if axis in axes else at[kept.index(axis)] for axis in range(rank))

    lanes = lanes_of(mask, tile.shape)
    source = views.remap(views.masked(tile, lanes), shape + tuple(tile.shape[a] for a in axes), operand)
    spares = mask is not None and not (isinstance(mask, Index) and mask.varies.intersection(axes))
    rows: Lanes = (lambda at: lanes(operand(at + (0,) * len(axes)))) if spares else all_lanes
    return emit(dst, shape, [source], as_dtype(dtype, tile.dtype), rows)


def spread(tile: Tensor, axes: list[int]) -> Tensor:
    """An operand of which each element of the result reads all of `axes`, as in a softmax."""
    rank = len(tile.shape)
    return views.remap(
        tile,
        tile.shape + tuple(tile.shape[axis] for axis in axes),
        lambda at: tuple(at[rank + axes.index(axis)] if axis in axes else at[axis] for axis in range(rank)),
    )


def fitted(value: Tensor, target: Tensor) -> Tensor:
    """`value` as it is assigned or stored to `target`."""
    if len(value.shape) != len(target.shape) and size(value.shape) == size(target.shape):
        if target.storage.memory == "HBM":
            return views.reshape(value, target.shape)
        return like(value, target.shape, "The value")
    return views.broadcast_to(value, target.shape)


def assign(target: Tensor, value: Any, accumulates: bool = False) -> None:
    """`target[...] = value`, or `target += value`. The mask of the call that made `value` still holds."""
    if any(isinstance(t, Tensor) and t.storage.memory == "HBM" for t in (target, value)):
        if accumulates:
            raise Violation("placement", "An operand must be in SBUF or PSUM, but is in HBM.")
        raise Unmodelled("assignment to or from HBM is not modelled; use `nl.load` and `nl.store`")
    flows, whole = [], target
    if not is_number(value):
        target, tile = placed(target, "the target"), placed(value, "the value")
        source = fitted(views.masked(tile, tile.made_under), target)
        target, flows = views.masked(target, source.live), [Flow(source)]
    if accumulates:
        # PSUM at a chosen address cannot be given zeros, so it relies on the first matmul overwriting.
        from_matmul = isinstance(value, Tensor) and value.storage.memory == target.storage.memory == "PSUM"
        flows.append(Flow(target, may_be_unwritten=from_matmul and target.storage.is_placed))
    elif isinstance(value, Tensor) and value.accumulates:
        flows.append(Flow(target, may_be_unwritten=True))
    write(target, flows)
    if not isinstance(value, Tensor):
        engines.require_reachable([whole])
    elif accumulates or not value.is_loaded:
        engines.require_reachable([whole, value], None if value.made_under is all_lanes else value.made_under)


def flat(tile: Tensor) -> Tensor:
    """One partition axis and one free axis."""
    return views.reshape(tile, (tile.shape[0], size(tile.shape[1:])))
