"""The proof files of the kinds `equivalence` and `safety`."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct
from msgspec.structs import replace

from basalt_cert.errors import InputError, unknown
from basalt_cert.files import convert, read_text, read_toml
from basalt_cert.proofs.ptx.names import parse_name
from basalt_cert.proofs.ptx.terms import WIDTH

KINDS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64"} | {
    f"{sign}int{bits}": f"b{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
MAX_PTX_BYTES = 64 << 20
MAX_SHARED_BYTES = 227 << 10
MAX_LAUNCHES = 64
MAX_INCLUDE_FOLDERS = 64
_MAX_THREADS = 1024
_MAX_EXTENTS = {"grid": ((1 << 31) - 1, 65_535, 65_535), "block": (1024, 1024, 64)}
_SUFFIXES = (".cu", ".cuh", ".h", ".hpp", ".ptx")

Extent = Annotated[tuple[Annotated[int, Meta(ge=1, lt=1 << 31)], ...], Meta(min_length=1, max_length=3)]
Axes = Annotated[tuple[Annotated[int, Meta(ge=1, lt=1 << 32)], ...], Meta(min_length=1, max_length=5)]


def dtype_named(spelling: str) -> str:
    if spelling in KINDS:
        return spelling
    from basalt_cert.numerics.formats import format_name  # It loads NumPy, which proofs otherwise do without.

    return format_name(spelling, tuple(KINDS))


class Buffer(Struct, frozen=True, forbid_unknown_fields=True):
    dtype: str
    count: Annotated[int, Meta(ge=1, le=1 << 32)]
    role: Literal["input", "output", "inout", "scratch"]
    min: int | None = None  # the range of an integer input, such as an index
    max: int | None = None

    @property
    def kind(self) -> str:
        return KINDS[self.dtype]

    @property
    def is_given(self) -> bool:
        return self.role in ("input", "inout")

    @property
    def is_result(self) -> bool:
        return self.role in ("output", "inout")

    @property
    def range(self) -> tuple[int, int]:
        low = -(1 << WIDTH[self.kind] - 1) if self.dtype.startswith("int") else 0
        high = low + (1 << WIDTH[self.kind]) - 1
        return low if self.min is None else self.min, high if self.max is None else self.max


class Number(Struct, frozen=True, forbid_unknown_fields=True):
    """A field of a structure that is neither an `int` nor a `float`."""

    dtype: str
    value: int | float


class TensorMap(Struct, frozen=True, forbid_unknown_fields=True):
    """A `CUtensorMap` of a buffer. Sizes count elements, and the contiguous axis comes last."""

    tensor: str
    shape: Axes
    box: Axes
    strides: Axes | None = None
    swizzle: Literal[0, 32, 64, 128] = 0


Field: TypeAlias = str | int | float | Number
Argument: TypeAlias = str | int | float | tuple[Field, ...] | TensorMap


class Launch(Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    kernel: str
    grid: Extent
    block: Extent | None = None  # Triton's PTX states its own
    args: tuple[Argument, ...] = ()
    shared: Annotated[int, Meta(ge=0, le=MAX_SHARED_BYTES)] | None = None  # bytes of dynamic shared memory
    arch: Annotated[str, Meta(pattern=r"^sm_\d+[af]?$")] = "sm_80"
    defines: dict[str, str | int | float] = {}
    include: Annotated[tuple[str, ...], Meta(max_length=MAX_INCLUDE_FOLDERS)] = ()


Launches: TypeAlias = Launch | Annotated[tuple[Launch, ...], Meta(min_length=1, max_length=MAX_LAUNCHES)]


class Equivalence(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    buffers: dict[str, Buffer]
    reference: Launches
    candidate: Launches

    @property
    def sides(self) -> dict[str, dict[str, Launch]]:
        return {side: keyed(side, getattr(self, side)) for side in ("reference", "candidate")}


class Safety(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    buffers: dict[str, Buffer]
    kernel: Launches

    @property
    def sides(self) -> dict[str, dict[str, Launch]]:
        return {"kernel": keyed("kernel", self.kernel)}


def keyed(side: str, launches: Launches) -> dict[str, Launch]:
    """The launches in order, by what messages call them."""
    if isinstance(launches, Launch):
        return {side: launches}
    return {f"{side}[{index}]": launch for index, launch in enumerate(launches)}


class _Outline(Struct):
    kind: str
    buffers: dict[str, object] = {}


def read_spec(path: Path) -> Equivalence | Safety:
    outline = read_toml(path, _Outline)[0]
    # One by one first, because an error inside a table of tables does not name its key.
    buffers = {name: _checked(table, f"{path}: buffers.{name}") for name, table in outline.buffers.items()}
    spec = read_toml(path, Safety)[0] if outline.kind == "safety" else read_toml(path, Equivalence)[0]
    if isinstance(spec, Equivalence) and not any(buffer.is_result for buffer in buffers.values()):
        raise InputError(
            f"{path}: buffers: none has the role 'output' or 'inout', so nothing would be compared"
        )
    for launches in spec.sides.values():
        for key, launch in launches.items():
            check_launch(launch, list(buffers), path, key)
    return replace(spec, buffers=buffers)


def _checked(table: object, where: str) -> Buffer:
    buffer = convert(table, Buffer, where)
    with _blaming(where):
        buffer = replace(buffer, dtype=dtype_named(buffer.dtype))
    if (buffer.min, buffer.max) != (None, None):
        if "int" not in buffer.dtype or not buffer.is_given:
            raise InputError(f"{where}: only an integer input can have min and max")
        (low, high), (least, most) = buffer.range, replace(buffer, min=None, max=None).range
        if not least <= low <= high <= most:
            raise InputError(f"{where}: min and max must be in order, from {least} to {most}")
    return buffer


def check_launch(launch: Launch, names: list[str], path: Path, key: str) -> None:
    with _blaming(f"{path}: {key}.file"):
        if Path(launch.file).suffix not in _SUFFIXES:
            raise InputError(f"expected a {', '.join(_SUFFIXES[:-1])} or .ptx file, not {launch.file!r}")
        read_text(path.parent / launch.file, MAX_PTX_BYTES, errors="replace")
    with _blaming(f"{path}: {key}.kernel"):
        parse_name(launch.kernel)
    for folder in launch.include:
        if not os.path.isdir(path.parent / folder):  # noqa: PTH112 (Path raises for a name that is too long)
            raise InputError(f"{path}: {key}.include: {path.parent / folder} is not a folder")
    if math.prod(launch.block or ()) > _MAX_THREADS:
        raise InputError(f"{path}: {key}.block: a block has at most {_MAX_THREADS} threads")
    for name, limits in _MAX_EXTENTS.items():
        for axis, size, limit in zip("xyz", getattr(launch, name) or (), limits, strict=False):
            if size > limit:
                raise InputError(f"{path}: {key}.{name}: no device launches more than {limit:,} along {axis}")
    for index, arg in enumerate(launch.args):
        with _blaming(f"{path}: {key}.args[{index}]"):
            for item in arg if isinstance(arg, tuple) else (arg,):
                if isinstance(item, Number):
                    dtype_named(item.dtype)
                buffer = item.tensor if isinstance(item, TensorMap) else item
                if isinstance(buffer, str) and buffer not in names:
                    raise InputError(unknown("buffer", buffer, names))


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
