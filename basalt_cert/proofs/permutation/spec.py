"""A permutation proof file."""

import math
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

from basalt_cert.errors import InputError
from basalt_cert.files import read_text, read_toml
from basalt_cert.numerics.formats import format_name
from basalt_cert.proofs.ptx.reading import blaming, check_files, with_arguments
from basalt_cert.proofs.ptx.spec import KINDS, Launch

MAX_CELLS = 1 << 22
BUFFERS = ("input", "output")

Shape = tuple[int, ...]


class Permutation(Struct, frozen=True, forbid_unknown_fields=True):
    kind: str
    reference: str
    candidate: str | Launch
    shapes: Annotated[
        list[Annotated[tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1, max_length=16)]],
        Meta(min_length=1),
    ]
    dtype: str = "float32"


def sizes(shape: Shape) -> dict[str, int]:
    """The names by which a launch's `args` refer to the shape."""
    return {"size": math.prod(shape)} | {f"shape[{axis}]": size for axis, size in enumerate(shape)}


def read_permutation(path: Path) -> Permutation:
    spec = read_toml(path, Permutation)[0]
    for index, shape in enumerate(spec.shapes):
        if math.prod(shape) > MAX_CELLS:
            raise InputError(f"{path}: shapes[{index}]: more than the limit of {MAX_CELLS:,} cells")
    for side, given in (("reference", spec.reference), ("candidate", spec.candidate)):
        if isinstance(given, Launch):
            check_files(given, path, side)
            with blaming(str(path)):
                with_arguments(given, BUFFERS, sizes(min(spec.shapes, key=len)), side)
            continue
        file, _, name = given.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f'{path}: {side}: expected "FILE.py:function", not {given!r}')
        try:
            read_text(path.parent / file)
        except InputError as error:
            raise InputError(f"{path}: {side}: {error}") from error
    try:
        return replace(spec, dtype=format_name(spec.dtype, tuple(KINDS)))
    except InputError as error:
        raise InputError(f"{path}: dtype: {error}") from error
