"""`[ranges]`: the sizes that a proof file leaves open."""

from pathlib import Path
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from basalt_cert.errors import InputError
from basalt_cert.files import convert, read_toml

_Bounded: TypeAlias = Annotated[int, Meta(ge=-(2**52), le=2**52)]  # a witness must survive JSON


class Range(Struct, frozen=True, forbid_unknown_fields=True):
    min: _Bounded
    max: _Bounded
    step: Annotated[int, Meta(ge=1)] = 1


class _Outline(Struct):
    ranges: dict[str, object] = {}


def read_ranges(path: Path) -> dict[str, range]:
    """One by one, because an error inside a table of tables does not name its key."""
    tables = read_toml(path, _Outline)[0].ranges
    return {name: _range(name, table, f"{path}: ranges.{name}") for name, table in tables.items()}


def _range(name: str, table: object, where: str) -> range:
    given = convert(table, Range, where)
    if not name.isidentifier():
        raise InputError(f"{where}: the name of a range must be like that of a Python variable")
    if given.min > given.max:
        raise InputError(f"{where}: the range is empty, since min ({given.min}) is above max ({given.max})")
    return range(given.min, given.max + 1, given.step)
