"""A contract as its TOML file states it: the eight parts, then its calibration."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from basalt_cert.contract.expression import Expression, parse
from basalt_cert.home import shipped_dir
from basalt_cert.ops.domain import Layout
from basalt_cert.ops.model import Op, Trait

Level: TypeAlias = Literal["quick", "standard", "thorough"]
Relation: TypeAlias = Literal[
    "close", "scaled", "reordered", "repeatable", "ranks_agree", "fused", "scheduled"
]
SideEffect: TypeAlias = Literal["inputs", "guard_bands"]

LEVELS: tuple[Level, ...] = ("quick", "standard", "thorough")

MAX_ELEMENTS, MAX_SCREENED_ELEMENTS = 1 << 26, 1 << 30  # in any one array of a case

Text: TypeAlias = Annotated[str, Meta(min_length=1, max_length=4000)]
Names: TypeAlias = Annotated[tuple[str, ...], Meta(min_length=1)]
# Whole numbers, or ranges such as "129..256".
SizeList: TypeAlias = Annotated[tuple[int | str, ...], Meta(min_length=1)]

BOUND_VARIABLES = ("reference", "roundoff", "rounding", "underflow", "magnitude", "K", "dtype", "accumulator")
USUAL_BOUND = "roundoff + rounding + underflow"
SIGNATURE_VARIABLES = {  # with a sample of each, on which the loader tries a signature
    "op": "matmul",
    "dtype": "float32",
    "probe": "normal",
    "layout": "dense",
    "fault": "value",
    "observed": 1.0,
    "expected": 2.0,
    "bound": 0.5,
    "tiny": 2.0**-126,
    "accumulator_bits": 11,
    "declared_bits": 24,
    "input_bits": 11,
    "declared_input_bits": 24,
}
TRAITS = tuple(map(str, Trait))


@cache
def chooses(where: str, op: Op) -> bool:
    """Whether the op has the properties that an expression such as "sums and not backward" asks for."""
    return bool(where and parse(where, TRAITS).evaluate({str(trait): op.has(trait) for trait in Trait}))


class Part(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class Scope(Part, frozen=True):
    ops: tuple[str, ...] = ()
    where: str = ""  # and every op that has these properties


class Precondition(Part, frozen=True):
    dtypes: Names
    sizes: dict[str, SizeList] = {}
    layouts: Annotated[tuple[Layout, ...], Meta(min_length=1)] = ("dense",)


class Postcondition(Part, frozen=True):
    relation: Relation
    promise: str = ""
    untouched: tuple[SideEffect, ...] = ()


class Tolerance(Part, frozen=True):
    bound: Text
    derivation: Text
    # For contracts that are not about precision, so that one narrow accumulator does not fail them all.
    may_sum_in_dtype: tuple[str, ...] = ()
    may_sum_where: str = ""


class Oracle(Part, frozen=True):
    kind: Literal["float64", "exact", "freivalds"]


class Sweep(Part, frozen=True):
    """More cases. What it leaves out is as in the scope, the precondition and the protocol."""

    probes: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    where: str = ""
    dtypes: tuple[str, ...] = ()
    sizes: dict[str, SizeList] = {}
    layouts: tuple[Layout, ...] = ()
    level: Level = "standard"
    backward: bool = False  # also for the backward passes in scope, which otherwise it must name
    fresh: Annotated[int, Meta(ge=0, le=1000)] = 0
    cover: bool = False  # its lists are crossed pair by pair; with none, those of the op's real sizes are
    each_axis: tuple[Annotated[int, Meta(ge=1, le=1 << 20)], ...] = ()  # sizes that every axis takes in turn
    empty_axis: bool = False  # a sum of no terms: the summed axis, or a backward pass's batch, has length 0
    far_axis: bool = False  # a fresh size past 2^19 along the rows, while the other axes stay small


class Protocol(Part, frozen=True):
    probes: Names
    repeats: Annotated[int, Meta(ge=2, le=10_000)] = 100
    scales: Annotated[tuple[Annotated[int, Meta(ge=-120, le=120)], ...], Meta(min_length=1)] = (-8, 8)
    as_given: bool = False  # also the inputs that an op came with, and new ones of their sizes
    sweep: tuple[Sweep, ...] = ()


class Signature(Part, frozen=True):
    when: Text
    says: Text

    @property
    def condition(self) -> Expression:
        return parse(self.when, tuple(SIGNATURE_VARIABLES))


class Calibration(Part, frozen=True):
    bad: Names
    good: str = ""
    derived: tuple[str, ...] = ()  # faults to put into the reference of a user's op


class Terms(Part, frozen=True):
    id: str
    version: Annotated[int, Meta(ge=1, le=1_000_000)]
    title: Text
    scope: Scope
    precondition: Precondition
    postcondition: Postcondition
    tolerance: Tolerance
    oracle: Oracle
    protocol: Protocol
    signature: Annotated[tuple[Signature, ...], Meta(min_length=1)]
    calibration: Calibration


@dataclass(frozen=True)
class Contract:
    terms: Terms
    path: Path
    digest: str

    @property
    def id(self) -> str:
        return self.terms.id

    @cached_property
    def is_shipped(self) -> bool:
        return self.path.parent == shipped_dir("contracts")

    @property
    def screens(self) -> bool:
        """Whether Freivalds' check picks the cells that the float64 oracle judges."""
        return self.terms.oracle.kind == "freivalds"

    @property
    def max_elements(self) -> int:
        return MAX_SCREENED_ELEMENTS if self.screens else MAX_ELEMENTS

    def may_sum_in_dtype(self, op: Op) -> bool:
        tolerance = self.terms.tolerance
        return op.name in tolerance.may_sum_in_dtype or chooses(tolerance.may_sum_where, op)

    @cached_property
    def bound(self) -> Expression:
        return parse(self.terms.tolerance.bound, BOUND_VARIABLES)

    @cached_property
    def has_usual_bound(self) -> bool:
        return " ".join(self.terms.tolerance.bound.split()) == USUAL_BOUND
