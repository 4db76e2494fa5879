"""A launch's `args`, as the bytes of the kernel's parameters."""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul

from basalt_cert.proofs.ptx.isa.tensor_maps import MAP_BYTES, Tiling
from basalt_cert.proofs.ptx.numbers import encode
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.spec import KINDS, Argument, Field, Number, TensorMap, dtype_named
from basalt_cert.proofs.ptx.stops import LaunchError
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Variable
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Value, arbitrary
from basalt_cert.proofs.ptx.values import split


def parameter_bytes(
    parameter: Variable, arg: Argument, buffers: Mapping[str, Region], where: str
) -> list[Value]:
    size, is_aggregate = parameter.size, parameter.count != 1 or parameter.type == "b8"
    if parameter.type not in TYPE_BITS:
        raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, and that is not modelled")
    if isinstance(arg, TensorMap):
        if size != MAP_BYTES:
            raise LaunchError(f"{where}: the kernel takes {size} bytes here, not a tensor map")
        return split(_tiling(arg, buffers[arg.tensor], where).bits(), size, 8)
    if isinstance(arg, tuple):
        return _structure(arg, size, buffers, where)
    if is_aggregate and (size > 8 or isinstance(arg, float)):
        raise LaunchError(
            f"{where}: the kernel takes a structure of {size} bytes here; list its fields, "
            'as ["x", 64, { dtype = "float16", value = 0.5 }]'
        )
    if isinstance(arg, str):
        if size != 8 or parameter.type in FLOATS:
            raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, not a pointer")
        return split(buffers[arg].base, size, 8)
    # Newer compilers declare floats as plain bits.
    is_float = parameter.type in FLOATS or (isinstance(arg, float) and parameter.type in ("b32", "b64"))
    kind = parameter.type if parameter.type in FLOATS else f"{'f' if is_float else 'b'}{8 * size}"
    if isinstance(arg, float) and not is_float:
        raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, not {arg}")
    return split(_bits(arg, kind, where), size, 8)


def _bits(number: float, kind: str, where: str) -> int:
    if kind in FLOATS:
        return encode(number, kind) | str(number).startswith("-") << WIDTH[kind] - 1
    if isinstance(number, float) or not -(1 << WIDTH[kind] - 1) <= number < 1 << WIDTH[kind]:
        raise LaunchError(f"{where}: {number} does not fit in an integer of {WIDTH[kind]} bits")
    return number % (1 << WIDTH[kind])


def _structure(
    fields: tuple[Field, ...], size: int, buffers: Mapping[str, Region], where: str
) -> list[Value]:
    """Laid out as C does it: each field at a multiple of its own size."""
    what, laid_out, alignment = (
        f"padding in {where}, where a field may be wider than it is given",
        list[Value](),
        1,
    )
    for field in fields:
        number: float
        if isinstance(field, str):
            number, kind = buffers[field].base, "b64"
        elif isinstance(field, Number):
            number, kind = field.value, KINDS[dtype_named(field.dtype)]
        else:
            number, kind = field, "f32" if isinstance(field, float) else "b32"
        length = WIDTH[kind] // 8
        alignment = max(alignment, length)
        laid_out += [arbitrary(what, "", 8) for _ in range(-len(laid_out) % length)]
        laid_out += split(_bits(number, kind, where), length, 8)
    if max(len(laid_out) + -len(laid_out) % alignment, 1) != size:
        raise LaunchError(
            f"{where}: the kernel takes {size} bytes here, but these fields fill {len(laid_out)}"
        )
    return laid_out + [arbitrary(what, "", 8) for _ in range(size - len(laid_out))]


def _tiling(given: TensorMap, buffer: Region, where: str) -> Tiling:
    shape, box = given.shape[::-1], given.box[::-1]
    contiguous, *strides = given.strides[::-1] if given.strides else accumulate((1, *shape[:-1]), mul)
    tiling = Tiling(
        buffer.base, buffer.item, shape, [stride * buffer.item for stride in strides], box, given.swizzle
    )
    if problem := tiling.problem or "its last stride must be 1" * (contiguous != 1):
        raise LaunchError(f"{where}: {problem}")
    return tiling
