"""The contracts and ops of a run, and which of their checks the user has selected."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from msgspec import Struct

from basalt_cert.contract.loader import load_suite, select
from basalt_cert.contract.model import MAX_ELEMENTS, Contract
from basalt_cert.contract.plan import checks_of
from basalt_cert.errors import InputError, unknown
from basalt_cert.numerics.formats import DTYPES, FNUZ_DTYPES, FP8_DTYPES, OPTIONAL_DTYPES, format_name
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.catalogue import Catalogue, load_catalogue
from basalt_cert.ops.model import Op, Trait
from basalt_cert.ops.signature import WHOLE_DTYPES
from basalt_cert.runs.settings import Selection

OP_SETS = ("aten.", "onnx.")  # how the names of libraries' own ops start


class Slot(Struct, frozen=True, array_like=True):
    """A check that the suite has."""

    contract: str
    op: str
    dtype: str
    selected: bool
    is_users: bool
    is_slow: bool
    is_optional: bool  # in a dtype that was not asked for, and is not tested otherwise


@dataclass(frozen=True)
class Suite:
    catalogue: Catalogue
    contracts: Mapping[str, Contract]
    selected: tuple[str, ...]  # of the contracts
    slots: tuple[Slot, ...]
    shapes: Mapping[str, tuple[Sizes, ...]]  # by op
    dtypes: tuple[str, ...]  # that were asked for


def open_suite(selection: Selection, catalogue: Catalogue | None = None) -> Suite:
    catalogue = catalogue or load_catalogue([Path(file) for file in selection.ops_files])
    contracts = load_suite(catalogue, Path(selection.own_contracts) if selection.own_contracts else None)
    chosen = tuple(contract.id for contract in select(contracts, selection.contracts))
    known = (*DTYPES, *OPTIONAL_DTYPES, *FP8_DTYPES, *WHOLE_DTYPES, "complex64")
    ops, dtypes = _ops(selection.ops, catalogue), tuple(format_name(each, known) for each in selection.dtypes)
    slots = tuple(
        Slot(
            contract.id,
            op.name,
            dtype,
            contract.id in chosen and op.name in ops and (not dtypes or dtype in dtypes),
            op.is_users,
            op.has(Trait.COLLECTIVE) or op.has(Trait.MULTIPLIES) or max(len(op.friendly), len(op.reals)) > 3,
            dtype in OPTIONAL_DTYPES + FNUZ_DTYPES and dtype not in dtypes,
        )
        for contract in contracts
        for op, dtype in checks_of(contract, catalogue)
    )
    shapes: dict[str, tuple[Sizes, ...]] = {}
    for name, sizes in (_shape(text, catalogue) for text in selection.shapes):
        shapes[name] = (*shapes.get(name, ()), sizes)
    return Suite(catalogue, {contract.id: contract for contract in contracts}, chosen, slots, shapes, dtypes)


def _ops(patterns: tuple[str, ...], catalogue: Catalogue) -> set[str]:
    chosen = set() if patterns else set(catalogue)
    for pattern in (each for each in patterns if not each.lower().startswith(OP_SETS)):
        if not (
            matches := {name for name in catalogue if fnmatchcase(name.lower(), pattern.strip().lower())}
        ):
            raise InputError(unknown("op", pattern, catalogue))
        chosen |= matches
    return chosen


def _shape(text: str, catalogue: Catalogue) -> tuple[str, Sizes]:
    name, _, listed = text.replace(" ", "").partition(":")
    try:
        if not re.fullmatch(r"(\w+=[1-9]\d{0,11},?)+", listed):
            raise InputError("write it like attention:H=8,S=4,T=4096,D=128")
        if name not in catalogue:
            raise InputError(unknown("op", name, catalogue))
        return name, _checked(
            catalogue[name], {axis: int(size) for axis, size in re.findall(r"(\w+)=(\d+)", listed)}
        )
    except InputError as error:
        raise InputError(f"--shape {text}: {error}") from None


def _checked(op: Op, given: Sizes) -> Sizes:
    for axis in given.keys() - op.friendly.keys():
        raise InputError(unknown("axis", axis, op.friendly))
    sizes = op.fit({**op.friendly, **given})
    if any(sizes[axis] != size for axis, size in given.items()):
        nearest = ",".join(f"{axis}={size}" for axis, size in sizes.items())
        raise InputError(f"{op.name} does not take these sizes; the nearest are {nearest}")
    if op.elements(sizes) > MAX_ELEMENTS:
        raise InputError(
            f"too large for memory: it needs an array of {op.elements(sizes):,} elements, "
            f"and the limit is {MAX_ELEMENTS:,}"
        )
    return sizes
