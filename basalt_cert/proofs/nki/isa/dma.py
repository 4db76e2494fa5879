"""Instructions of the DMA engines, which join HBM to SBUF and one core to the other."""

from enum import Enum
from typing import Any

from basalt_cert.proofs.nki import engines, tiles, views
from basalt_cert.proofs.nki.cores import meet, own_rank
from basalt_cert.proofs.nki.engines import Engine
from basalt_cert.proofs.nki.indices import lanes_of
from basalt_cert.proofs.nki.isa.rules import choice, like_first, note_other_dtype, operator, require_dtype
from basalt_cert.proofs.nki.machine import Flow, Memory, Tensor, current
from basalt_cert.proofs.nki.shapes import show, size
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import every, some
from basalt_cert.proofs.nki.tiles import placed

_REACHED: tuple[Memory, ...] = ("HBM", "SBUF")
_TRANSPOSES = {2: (1, 0), 3: (2, 1, 0), 4: (3, 1, 2, 0)}
_MOST_SOURCES = 16
_GPSIMD_DMA_ELEMENTS = 256  # a partition


class DgeMode(Enum):
    """Who writes the descriptors of a transfer: the runtime, the GpSimd Engine, or a block of hardware."""

    unknown = 0
    swdge = 1
    hwdge = 2
    none = 3


class OobMode(Enum):
    error = 0
    skip = 1


class DmaEngine(Enum):
    dma = 1
    gpsimd_dma = 2


def _descriptors(dge_mode: Any, priority: Any, *tensors: Tensor) -> DgeMode:
    mode = choice(dge_mode, DgeMode)
    if priority is not None:
        engines.require_generation(4, "`priority`")
    if mode is DgeMode.hwdge:
        engines.require_generation(3, "`dge_mode.hwdge`")
    if mode is DgeMode.none and any(tensor.index is not None for tensor in tensors):
        raise Violation("engine", "`dge_mode.none` cannot follow an address that is read from a tile.")
    return mode


def _skips(oob_mode: Any, *tensors: Tensor) -> bool:
    """Whether parts of the transfer may be left out, since an address read from a tile is out of range."""
    if choice(oob_mode, OobMode) is OobMode.error:
        return False
    if all(tensor.index is None for tensor in tensors):
        raise Unmodelled("`oob_mode.skip` with no address that is read from a tile is not modelled")
    return True


def _shaped_for(target: Tensor, value: Any, role: str) -> Tensor:
    """DMA streams elements in order, so only their number has to agree."""
    source = placed(value, role, _REACHED)
    current().require(
        size(target.shape) == size(source.shape),
        "shape",
        lambda: f"{role} has the shape {show(source.shape)}, and `dst` {show(target.shape)}.",
    )
    return views.reshape(source, target.shape)


def dma_copy(
    dst: Any,
    src: Any,
    priority: Any = None,
    oob_mode: Any = OobMode.error,
    dge_mode: Any = DgeMode.unknown,
    engine: Any = Engine.unknown,
    *,
    mask: Any = None,
    dtype: Any = None,
) -> None:
    target = placed(dst, "`dst`", _REACHED)
    source = _shaped_for(target, src, "`src`")
    note_other_dtype(target, dtype)
    mode = _descriptors(dge_mode, priority, target, source)
    engines.require_engine("`dma_copy`", engine, (Engine.sync, Engine.scalar), [])
    if engine is not Engine.unknown and mode is not DgeMode.hwdge:
        raise Violation("engine", "`dma_copy` takes an `engine` only with `dge_mode.hwdge`.")
    target = views.masked(views.masked(target, lanes_of(mask, target.shape)), source.live)
    tiles.write(target, [Flow(source)], is_certain=not _skips(oob_mode, target, source))


def dma_transpose(
    dst: Any,
    src: Any,
    axes: Any = None,
    priority: Any = None,
    dge_mode: Any = DgeMode.unknown,
    oob_mode: Any = OobMode.error,
    *,
    dtype: Any = None,
    mask: Any = None,
) -> Tensor:
    source = placed(src, "`src`", _REACHED)
    order = _TRANSPOSES.get(len(source.shape))
    if order is None or (axes is not None and tuple(axes) != order):
        raise Violation("shape", "`dma_transpose` has the axes (1, 0), (2, 1, 0) or (3, 1, 2, 0).")
    mode = _descriptors(dge_mode, priority, source)
    if mode not in (DgeMode.unknown, DgeMode.hwdge if source.index is None else DgeMode.swdge):
        raise Violation("engine", f"This `dma_transpose` cannot have `dge_mode.{mode.name}`.")
    if mode is DgeMode.hwdge or source.index is not None:
        _require_generated_transpose(source)
    moved = views.permute(views.masked(source, lanes_of(mask, source.shape)), order)
    if dst is None:
        return like_first(None, [moved], dtype)
    target = tiles.like(placed(dst, "`dst`", ("SBUF",)), moved.shape, "`dst`")
    note_other_dtype(target, dtype)
    require_dtype(target, "`dst`, like `src`,", source.dtype.name)
    tiles.write(views.masked(target, moved.live), [Flow(moved)], is_certain=not _skips(oob_mode, source))
    return target


def _require_generated_transpose(source: Tensor) -> None:
    shape = source.shape
    engines.require_generation(3, "A `dma_transpose` whose descriptors are made on the device")
    rows = shape[0] % 16 == 0
    if source.index is None:
        few = some(*(shape[0] == n for n in (1, 2, 4, 8, 16)))
        rows = shape[0] == 16 if len(shape) == 2 else every(few, shape[0] * shape[-2] % 16 == 0)
    current().require(
        every(rows, shape[-1] <= 128, source.dtype.itemsize == 2),
        "shape",
        lambda: (
            "A transpose whose descriptors are made on the device moves 16 rows at a time, of up to 128 "
            f"elements of 2 bytes. This one is {source.dtype.name}{show(shape)}."
        ),
    )


def dma_compute(
    dst: Any,
    srcs: Any,
    reduce_op: Any,
    scales: Any = None,
    unique_indices: bool = True,
    oob_mode: Any = OobMode.error,
) -> None:
    operator(reduce_op, ["add"])
    if not unique_indices or any(scale != 1 for scale in scales or ()):
        raise Unmodelled("`dma_compute` with repeated indices, or scales other than 1, is not modelled")
    target = placed(dst, "`dst`", _REACHED)
    sources = [_shaped_for(target, source, "A source") for source in srcs]
    tiles.at_most(len(sources), _MOST_SOURCES, "shape", "The number of sources")
    tiles.write(target, [*map(Flow, sources)], is_certain=not _skips(oob_mode, target, *sources))


def sendrecv(
    src: Any, dst: Any, send_to_rank: Any, recv_from_rank: Any, pipe_id: Any, dma_engine: Any = DmaEngine.dma
) -> None:
    engines.require_generation(3, "`sendrecv`")
    source, target = placed(src, "`src`", ("SBUF",)), placed(dst, "`dst`", ("SBUF",))
    require_dtype(target, "`dst`, like `src`,", source.dtype.name)
    tiles.like(target, source.shape, "`dst`")
    if choice(dma_engine, DmaEngine) is DmaEngine.gpsimd_dma:
        tiles.at_most(
            size(source.shape[1:]), _GPSIMD_DMA_ELEMENTS, "shape", "With `gpsimd_dma`, the free size"
        )
    other = 1 - own_rank("`sendrecv`")
    for rank in (send_to_rank, recv_from_rank):
        current().require(some(rank == 0, rank == 1), "out_of_range", lambda: "A rank must be 0 or 1.")
        if rank != other:
            raise Unmodelled("a `sendrecv` of a core with itself is not modelled")
    # The other core takes the values as they are now, whatever this one goes on to do to `src`.
    parcel = tiles.scratch("the tile that the other core sends", source.shape)
    tiles.write(parcel, [Flow(source)])
    received = meet(f"`sendrecv` on pipe {int(pipe_id)}", parcel)
    tiles.write(target, [Flow(tiles.like(received, target.shape, "What the other core sends"))])


def core_barrier(data: Any, cores: Any, engine: Any = Engine.gpsimd) -> None:
    engines.require_generation(3, "`core_barrier`")
    choice(engine, Engine)
    if not placed(data, "`data`", ("HBM",)).storage.is_shared:
        raise Violation("placement", f"`data` must be in shared HBM, unlike {data.storage.name}.")
    if tuple(cores) != (0, 1):
        raise Violation("out_of_range", "`cores` must be (0, 1).")
    own_rank("`core_barrier`")
    meet("`core_barrier`", None)
