"""A launch's `args`, as the bytes of the kernel's parameters."""

from collections.abc import Mapping
from itertools import accumulate
from operator import mul

from basalt_cert.proofs.ptx.isa.tensor_maps import MAP_BYTES, Tiling
from basalt_cert.proofs.ptx.numbers import encode
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.spec import KINDS, Argument, Number, Pointer, TensorMap
from basalt_cert.proofs.ptx.stops import LaunchError
from basalt_cert.proofs.ptx.syntax import TYPE_BITS, Variable
from basalt_cert.proofs.ptx.terms import FLOATS, WIDTH, Value, arbitrary
from basalt_cert.proofs.ptx.values import split

_PLAIN_DTYPES = {bool: "uint8", int: "int32", float: "float32"}
_MAX_OFFSET = 1 << 35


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
    arg = Pointer(arg) if isinstance(arg, str) else arg
    if isinstance(arg, tuple | Number) and not isinstance(arg, Pointer):
        return _structure(arg, parameter, buffers, where)
    if is_aggregate and (size > 8 or isinstance(arg, float)):
        raise LaunchError(
            f"{where}: the kernel takes a structure of {size} bytes here; list its fields, "
            'as ["x", 64, { dtype = "float16", value = 0.5 }]'
        )
    if isinstance(arg, Pointer):
        if size != 8 or parameter.type in FLOATS:
            raise LaunchError(f"{where}: the kernel takes a .{parameter.type} here, not a pointer")
        return split(address_of(arg, buffers), size, 8)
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


def address_of(pointer: Pointer, buffers: Mapping[str, Region]) -> int:
    region = buffers[pointer.buffer]
    if abs(pointer.offset) > _MAX_OFFSET:
        raise LaunchError(f"the offset from {pointer.buffer} is past the limit of 2^35 elements")
    return region.base + pointer.offset * region.item


def _structure(arg: Argument, parameter: Variable, buffers: Mapping[str, Region], where: str) -> list[Value]:
    """Laid out as C does it: each field at a multiple of its own alignment."""

    def padded(laid_out: list[Value], alignment: int) -> list[Value]:
        what = f"padding in {where}, where a field may be wider than it is given"
        return laid_out + [arbitrary(what, "", 8) for _ in range(-len(laid_out) % alignment)]

    def lay_out(field: Argument) -> tuple[list[Value], int]:
        """Its bytes and its alignment."""
        if isinstance(field, str | Pointer):
            return split(address_of(Pointer(field) if isinstance(field, str) else field, buffers), 8, 8), 8
        if isinstance(field, TensorMap):  # CUDA 12 aligns one to 64 bytes, and CUDA 13 to 128.
            bits = _tiling(field, buffers[field.tensor], where).bits()
            return split(bits, MAP_BYTES, 8), MAP_BYTES if parameter.alignment >= MAP_BYTES else 64
        if isinstance(field, tuple):
            laid_out, alignment = list[Value](), 1
            for own, needed in map(lay_out, field):
                laid_out, alignment = padded(laid_out, needed) + own, max(alignment, needed)
            return padded(laid_out, alignment) or [0], alignment
        number = field if isinstance(field, Number) else Number(_PLAIN_DTYPES[type(field)], field)
        length = WIDTH[KINDS[number.dtype]] // 8
        return split(_bits(number.value, KINDS[number.dtype], where), length, 8) * number.count, length

    laid_out = lay_out(arg)[0]
    # Only `alignas` asks for more than a pointer does. Any other gap at the end is a field that was left out.
    whole = padded(laid_out, parameter.alignment) if parameter.alignment > 8 else laid_out
    if len(whole) != parameter.size:
        raise LaunchError(
            f"{where}: the kernel takes {parameter.size} bytes here, but these fields fill {len(laid_out)}"
        )
    return whole


def _tiling(given: TensorMap, buffer: Region, where: str) -> Tiling:
    shape, box = given.shape[::-1], given.box[::-1]
    contiguous, *strides = given.strides[::-1] if given.strides else accumulate((1, *shape[:-1]), mul)
    tiling = Tiling(
        buffer.base + given.offset * buffer.item,
        buffer.item,
        shape,
        [stride * buffer.item for stride in strides],
        box,
        given.swizzle,
    )
    if problem := tiling.problem or "its last stride must be 1" * (contiguous != 1):
        raise LaunchError(f"{where}: {problem}")
    return tiling
