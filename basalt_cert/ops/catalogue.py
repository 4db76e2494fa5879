"""The ops that a run knows: those that kcert ships, and the user's own."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import TypeAlias

from basalt_cert.errors import InputError
from basalt_cert.ops.model import Op
from basalt_cert.ops.shipped import FAMILIES
from basalt_cert.ops.users import ops_in_file, place_of

Catalogue: TypeAlias = Mapping[str, Op]


@cache
def shipped_ops() -> Catalogue:
    modules = (import_module(f"basalt_cert.ops.shipped.{family}") for family in FAMILIES)
    ops = [value for module in modules for value in vars(module).values() if isinstance(value, Op)]
    return {op.name: op for op in sorted(ops, key=lambda op: bool(op.forward))}


def with_ops(catalogue: Catalogue, more: Iterable[Op]) -> Catalogue:
    joined = dict(catalogue)
    for op in more:
        if taken := joined.get(op.name):
            whose = f"the op at {place_of(taken.reference)}" if taken.is_users else "a shipped op"
            raise InputError(f"{place_of(op.reference)}: {op.name} is the name of {whose}; choose another")
        joined[op.name] = op
    return joined


def load_catalogue(files: Sequence[Path] = ()) -> Catalogue:
    return with_ops(
        shipped_ops(), (op for path in dict.fromkeys(files) for op in ops_in_file(path, shipped_ops()))
    )
