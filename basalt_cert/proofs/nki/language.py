"""`nki.language`: allocation, loads and stores, and the operations that read like NumPy."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from basalt_cert.proofs.nki import engines, shapes, tiles, views
from basalt_cert.proofs.nki.indices import lanes_of
from basalt_cert.proofs.nki.isa import across
from basalt_cert.proofs.nki.isa.rules import BITWISE, like_first
from basalt_cert.proofs.nki.machine import Address, Flow, Memory, Tensor, current
from basalt_cert.proofs.nki.scalars import is_number
from basalt_cert.proofs.nki.stops import Unmodelled, Violation
from basalt_cert.proofs.nki.terms import Int, variables
from basalt_cert.proofs.nki.tiles import SBUF, Buffer, as_dtype, placed

HBM, SHARED_HBM = Buffer("HBM"), Buffer("HBM", is_shared=True)


def ndarray(shape: Any, dtype: Any, buffer: Buffer | None = None, *, address: Any = None) -> Tensor:
    machine = current()
    where = None if address is None else Address(*tiles.as_shape(address))
    tensor = tiles.allocate(shape, as_dtype(dtype), buffer or SBUF, where)
    if buffer != SHARED_HBM or not machine.core.program:
        return tensor
    # Every program of a launch runs this line, and all of them mean the same tensor.
    ids = variables(*(number for number, _ in machine.core.program))
    if variables(*tensor.instance) - ids or variables(*tensor.shape) & ids:
        raise Unmodelled("a shared tensor that depends on a loop or on the program is not modelled")
    made = machine.shared.setdefault(machine.place, [])
    counts = machine.core.shared_taken
    taken = counts[machine.place] = counts.get(machine.place, -1) + 1
    if taken == len(made):
        made.append(replace(tensor, instance=()))
    if not shapes.identical(made[taken].shape, tensor.shape) or made[taken].dtype != tensor.dtype:
        raise Unmodelled("a shared tensor that differs from one program to another is not modelled")
    return made[taken]


def zeros(shape: Any, dtype: Any, buffer: Buffer | None = None) -> Tensor:
    tensor = ndarray(shape, dtype, buffer)
    tiles.write(tensor, [])
    return tensor


def full(shape: Any, fill_value: Any, dtype: Any, buffer: Buffer | None = None) -> Tensor:
    return zeros(shape, dtype, buffer)


def rand(shape: Any, dtype: Any = tiles.FLOAT32, buffer: Buffer | None = None) -> Tensor:
    return zeros(shape, dtype, buffer)


def shaped_like(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def like(a: Tensor, dtype: Any = None, buffer: Buffer | None = None) -> Tensor:
        shape = [tiles.PartitionAxis(n) if axis == a.blocks else n for axis, n in enumerate(a.shape)]
        return make(shape, as_dtype(dtype, a.dtype), buffer or Buffer(a.storage.memory))

    return like


def constant(shape: Any, dtype: Any = tiles.FLOAT32) -> Tensor:
    """A NumPy array made by the kernel. Only its shape and dtype matter."""
    return zeros(shape, dtype, HBM)


def shared_constant(array: Tensor, dtype: Any = None) -> Tensor:
    return constant(array.shape, as_dtype(dtype, array.dtype))


def shared_identity_matrix(n: Int, dtype: Any = "uint8", dst: Any = None) -> Tensor:
    if dst is None:
        return zeros((n, n), dtype)
    return tiles.emit(placed(dst, "`dst`", ("SBUF",)), (n, n), [], as_dtype(dtype))


def load(src: Any, dtype: Any = None, *, mask: Any = None) -> Tensor:
    source = placed(src, "The source of a load", ("HBM",))
    source = views.masked(source, lanes_of(mask, source.shape))
    source = views.reshape(source, (1, *source.shape)) if source.is_row else views.with_rank(source, 2)
    return replace(like_first(None, [source], dtype), is_loaded=True)


def load_transpose2d(src: Any, dtype: Any = None, *, mask: Any = None) -> Tensor:
    source = _two_axes(src, "The source of a transposing load", ("HBM",))
    turned = views.permute(views.masked(source, lanes_of(mask, source.shape)), (1, 0))
    return replace(like_first(None, [turned], dtype), is_loaded=True)


def store(dst: Any, value: Any, *, mask: Any = None) -> None:
    target = placed(dst, "The target of a store", ("HBM",))
    target = views.masked(target, lanes_of(mask, target.shape))
    if is_number(value):
        return tiles.write(target, [])
    source = tiles.fitted(placed(value, "The value of a store"), target)
    if source.storage.memory == "PSUM" and not current().is_older_style:
        # DMA cannot reach PSUM, but the documentation leaves open whether the compiler copies first.
        raise Unmodelled("`nki.language.store` from PSUM is not modelled; copy the tile to SBUF first")
    if len(target.shape) > 1 and len(target.shape) == len(value.shape):
        tiles.at_most(target.shape[0], current().limits.partitions, "partition", "The first axis of a store")
    return tiles.write(views.masked(target, source.live), [Flow(source)])


def pointwise(name: str, roles: Sequence[str]) -> Callable[..., Tensor]:
    """An elementwise function whose operands are called `roles`."""

    def function(*args: Any, dtype: Any = None, mask: Any = None, **named: Any) -> Tensor:
        if set(named) != set(roles[len(args) :]) or len(args) > len(roles):
            raise TypeError(f"`{name}` takes the operands {', '.join(roles)}")
        operands = [*args, *named.values()]
        if name in BITWISE:
            tiles.require_integers(operands)
        return tiles.elementwise(operands, dtype, mask)

    function.__name__ = name
    return function


def reduce(x: Any, axis: Any, dtype: Any = None, keepdims: bool = False, *, mask: Any = None) -> Tensor:
    tile = placed(x, "The operand of a reduction")
    result = tiles.reduction(None, tile, tiles.free_axes(tile, axis), keepdims, dtype, mask)
    engines.require_reachable([tile], mask)
    return result


def softmax(
    x: Any, axis: Any = -1, dtype: Any = None, compute_dtype: Any = None, *, mask: Any = None
) -> Tensor:
    return tiles.elementwise([x, reduce(x, axis, keepdims=True, mask=mask)], dtype, mask)


def rms_norm(
    x: Any,
    w: Any,
    axis: Any,
    n: Any,
    epsilon: Any = 0,
    dtype: Any = None,
    compute_dtype: Any = None,
    *,
    mask: Any = None,
) -> Tensor:
    return tiles.elementwise([x, w, reduce(x, axis, keepdims=True, mask=mask)], dtype, mask)


def loop_reduce(x: Any, op: Any, loop_indices: Any, *, dtype: Any = None, mask: Any = None) -> Tensor:
    tile = tiles.elementwise([x], dtype, mask)
    return replace(tile, accumulates=True)


def _two_axes(value: Any, role: str, memories: tuple[Memory, ...] = tiles.ON_CHIP) -> Tensor:
    tile = placed(value, role, memories)
    if len(tile.shape) != 2:
        raise Violation("shape", f"{role} must have two axes, not {len(tile.shape)}.")
    return tile


def transpose(x: Any, dtype: Any = None, *, mask: Any = None) -> Tensor:
    tile = _two_axes(x, "The operand of a transpose")
    engines.require_reachable([tile], mask)
    source = views.permute(views.masked(tile, lanes_of(mask, tile.shape)), (1, 0))
    return tiles.emit(None, source.shape, [source], as_dtype(dtype, tile.dtype))


def matmul(x: Any, y: Any, transpose_x: bool = False, *, mask: Any = None) -> Any:
    left, right = placed(x, "`x`", ("SBUF",)), placed(y, "`y`", ("SBUF",))
    a, b = left.dtype, right.dtype
    if a.is_float and b.is_float and across.is_single(a) != across.is_single(b):
        # The instruction cannot, but the documentation leaves open whether the compiler casts first.
        raise Unmodelled(f"`nki.language.matmul` of {a.name} by {b.name} is not modelled; cast one of them")
    if not transpose_x:
        tiles.at_most(
            _two_axes(left, "`x`").shape[1], current().limits.partitions, "matmul", "The contraction size"
        )
        turned = transpose(left)
        left = views.masked(turned, turned.made_under)
    return across.nc_matmul(None, left, right, mask=mask)


def broadcast_to(src: Any, shape: Any) -> Tensor:
    return views.broadcast_to(src, tiles.as_shape(shape))


def expand_dims(data: Tensor, axis: int) -> Tensor:
    at = int(axis) % (len(data.shape) + 1)
    return views.reshape(data, (*data.shape[:at], 1, *data.shape[at:]))


def ds(start: Int, size: Int) -> slice:
    return slice(start + 0, start + size)


def program_id(axis: int = 0) -> Int:
    return _program(axis)[0]


def num_programs(axes: Any = None) -> Int:
    chosen = range(program_ndim()) if axes is None else axes if isinstance(axes, Sequence) else (axes,)
    return shapes.size(tuple(_program(axis)[1] for axis in chosen))


def program_ndim() -> int:
    return len(current().core.program)


def _program(axis: int) -> tuple[Int, Int]:
    program = current().core.program
    if not program:
        current().remarks.add(
            "The kernel is launched with no grid, so it runs as one program, whose ID is 0."
        )
        return 0, 1
    if not 0 <= axis < len(program):
        raise Violation("out_of_range", f"The launch grid has no axis {axis}.")
    return program[axis]
