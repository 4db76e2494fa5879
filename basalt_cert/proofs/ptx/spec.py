"""An equivalence proof file."""

import math
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from basalt_cert.errors import InputError, unknown
from basalt_cert.files import convert, read_text, read_toml
from basalt_cert.numerics.formats import format_name
from basalt_cert.proofs.ptx.terms import WIDTH

KINDS = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "float64": "f64"} | {
    f"{sign}int{bits}": f"b{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
MAX_PTX_BYTES = 64 << 20
MAX_SHARED_BYTES = 227 << 10
_MAX_BLOCK = 1024

Extent = Annotated[tuple[Annotated[int, Meta(ge=1, lt=1 << 31)], ...], Meta(min_length=1, max_length=3)]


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


class Launch(Struct, frozen=True, forbid_unknown_fields=True):
    file: str
    kernel: str
    grid: Extent
    block: Extent
    args: tuple[str | int | float, ...]
    shared: Annotated[int, Meta(ge=0, le=MAX_SHARED_BYTES)] | None = None  # bytes of dynamic shared memory
    arch: Annotated[str, Meta(pattern=r"^sm_\d+[af]?$")] = "sm_80"
    defines: dict[str, str | int | float] = {}


class Equivalence(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    buffers: dict[str, Buffer]
    reference: Launch
    candidate: Launch

    @property
    def launches(self) -> dict[str, Launch]:
        return {"reference": self.reference, "candidate": self.candidate}


class _Buffers(Struct):
    buffers: dict[str, object] = {}


def read_equivalence(path: Path) -> Equivalence:
    # One by one first, because an error inside a table of tables does not name its key.
    given = read_toml(path, _Buffers)[0].buffers
    buffers = {name: _checked(table, f"{path}: buffers.{name}") for name, table in given.items()}
    spec = replace(read_toml(path, Equivalence)[0], buffers=buffers)
    if not any(buffer.is_result for buffer in buffers.values()):
        raise InputError(
            f"{path}: buffers: none has the role 'output' or 'inout', so nothing would be compared"
        )
    for side, launch in spec.launches.items():
        check_launch(launch, list(buffers), path, side)
    return spec


def _checked(table: object, where: str) -> Buffer:
    buffer = convert(table, Buffer, where)
    try:
        buffer = replace(buffer, dtype=format_name(buffer.dtype, tuple(KINDS)))
    except InputError as error:
        raise InputError(f"{where}: {error}") from error
    if (buffer.min, buffer.max) != (None, None):
        if "int" not in buffer.dtype or not buffer.is_given:
            raise InputError(f"{where}: only an integer input can have min and max")
        (low, high), (least, most) = buffer.range, replace(buffer, min=None, max=None).range
        if not least <= low <= high <= most:
            raise InputError(f"{where}: min and max must be in order, from {least} to {most}")
    return buffer


def check_launch(launch: Launch, names: list[str], path: Path, side: str) -> None:
    if Path(launch.file).suffix not in (".cu", ".ptx"):
        raise InputError(f"{path}: {side}.file: expected a .cu or .ptx file, not {launch.file!r}")
    try:
        read_text(path.parent / launch.file, MAX_PTX_BYTES, errors="replace")
    except InputError as error:
        raise InputError(f"{path}: {side}.file: {error}") from error
    if math.prod(launch.block) > _MAX_BLOCK:
        raise InputError(f"{path}: {side}.block: a block has at most {_MAX_BLOCK} threads")
    for index, arg in enumerate(launch.args):
        if isinstance(arg, str) and arg not in names:
            raise InputError(f"{path}: {side}.args[{index}]: {unknown('buffer', arg, names)}")
