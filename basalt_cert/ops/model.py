"""An op: its signature, its reference, and the properties by which contracts choose it."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from basalt_cert.numerics.formats import DTYPES, FORMATS, OPTIONAL_DTYPES, Format
from basalt_cert.ops.axes import Allowed, Sizes
from basalt_cert.ops.covering import pairwise
from basalt_cert.ops.examples.calls import Example
from basalt_cert.ops.signature import Kind, Operand

Args: TypeAlias = tuple[Any, ...]
Variant: TypeAlias = Mapping[str, Any]  # values of parameters, by name
ROLES = ("K", "rows", "width")  # what a contract calls an op's long axis, and two others
MAX_RANKS = 8


class Trait(StrEnum):
    REDUCES = "reduces"  # a result depends on a whole axis
    SUMS = "sums"  # by adding terms up
    ACCUMULATES = "accumulates"  # whose terms are inputs, or products of two
    MULTIPLIES = "multiplies"  # matrices
    FUSES = "fuses"  # it is several steps in one
    INDEXES = "indexes"
    MOVES = "moves"  # it does no arithmetic, so every bit must survive
    COLLECTIVE = "collective"  # its `rows` are ranks
    WIDENS = "widens"  # from fp8 inputs
    # These follow from other fields.
    HOMOGENEOUS = "homogeneous"
    BACKWARD = "backward"


@dataclass(frozen=True)
class Steps:
    """A fused op as calls of other ops. `run` is given a function that makes such a call, then the inputs."""

    ops: tuple[str, ...]
    run: Callable[..., Any]


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    operands: tuple[Operand, ...]
    reference: Callable[..., Any]
    friendly: Sizes  # every axis, at the size that the smoke test uses
    roles: tuple[Mapping[str, str], ...]  # each way to read K, rows and width as its axes
    arrays: str = "numpy"  # that the reference takes
    traits: frozenset[Trait] = frozenset()
    summed: str = ""  # an axis along which terms may be reordered
    batch: str = ""  # an axis along which results are independent
    homogeneous: Mapping[str, int] = field(default_factory=dict)  # degrees, by operand
    dtypes: tuple[str, ...] = DTYPES + OPTIONAL_DTYPES
    allowed: Mapping[str, Allowed] = field(default_factory=dict)  # by axis
    footprint: Callable[[Sizes], int] = lambda sizes: 0  # its largest intermediate or result
    forward: "Op | None" = None  # of a backward pass, whose last operands are that op's results' gradients
    differentiated: tuple[str, ...] = ()  # the operands whose gradients a backward pass returns
    by_replays: bool = False  # the error rules would take too long on its reference, or lack a primitive
    unruled: str = ""  # that primitive
    holds_tensors: bool = False  # its reference may, so it does not run on inputs of just any dtype
    is_heavy: bool = False  # one run of it takes so long that it gets few cases
    remark: str = ""  # for the user, on what cannot be tested of it
    is_users: bool = False  # what goes wrong in its reference is then reported as the user's to mend
    # Of a KernelBench problem: its file, and the shapes of its inputs, which every solution must take.
    problem: str = ""
    given_shapes: tuple[tuple[int, ...], ...] = ()
    given_sizes: Sizes = field(default_factory=dict)  # where those are too large for most cases
    example: Example | None = None  # of an op that has no signature
    examples_file: str = ""  # in which a worker finds that example
    writes: tuple[int, ...] = ()  # the operands that its reference writes into, which are its last results
    result_names: tuple[str, ...] = ()
    # What a shipped op may add.
    probes: Mapping[str, Any] = field(default_factory=dict)
    expect: Callable[..., Any] | None = None  # in place of a plain run of the reference on bounded values
    fitted: Callable[[dict[str, int]], dict[str, int]] = dict  # ties between its axes
    suits: Callable[[Sizes, Variant], bool] = lambda sizes, variant: True  # ties of parameters to sizes
    arrange: Callable[[Variant, Args], Args] = lambda variant, args: args  # a last step after any probe
    own_variants: Callable[[str], Mapping[str, Variant]] | None = None
    formats: Mapping[str, str] = field(default_factory=dict)  # of the inputs, where that is not the dtype's
    lanes: Mapping[str, str] = field(default_factory=dict)  # see `Draft.lanes`
    steps: Steps | None = None
    # References with a common mistake in them, by what to say of a kernel that matches one.
    mistakes: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    # At which libraries change their path, smallest first, by axis or by role.
    real_sizes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    paths: tuple[Sizes, ...] = ()  # changes to the friendly shape for which libraries have other kernels

    def has(self, trait: Trait) -> bool:
        derived = {Trait.HOMOGENEOUS: self.homogeneous, Trait.BACKWARD: self.forward}
        return bool(derived.get(trait, trait in self.traits))

    @property
    def family(self) -> str:
        """Its name, less `_backward`."""
        return (self.forward or self).name

    @cached_property
    def reals(self) -> tuple[Operand, ...]:
        return tuple(operand for operand in self.operands if operand.kind == Kind.REAL)

    @cached_property
    def has_fixed_dtypes(self) -> bool:
        return all(operand.dtype for operand in self.reals)

    def operand(self, name: str) -> Operand:
        return next(operand for operand in self.operands if operand.name == name)

    def input_format(self, dtype: str) -> Format:
        return FORMATS[self.formats.get(dtype, dtype)]

    def variants(self, dtype: str) -> Mapping[str, Variant]:
        """What else tells its cases apart, by the label that it has in a case's ID."""
        return self.own_variants(dtype) if self.own_variants else self._combinations

    @cached_property
    def _combinations(self) -> Mapping[str, Variant]:
        varied = [operand for operand in self.operands if len(operand.values) > 1]
        rows = pairwise([[(operand.name, value) for value in operand.values] for operand in varied])
        return {variant_label(dict(row)): dict(row) for row in rows}

    def fit(self, sizes: Sizes, allowed: Mapping[str, Allowed] | None = None) -> dict[str, int]:
        """The nearest sizes that the op takes."""
        fitting = {axis: sizes[axis] for axis in self.friendly}
        limits = self.allowed if allowed is None else allowed
        for axis, limit in limits.items():
            fitting[axis] = limit.nearest(fitting[axis])
        for dim in self._divided:
            for axis, divisor in dim.divisions(fitting):
                fitting[axis] += -fitting[axis] % max(divisor, 1)
        fitting |= {axis: fitting[limit.same_as] for axis, limit in limits.items() if limit.same_as}
        return self.fitted(fitting)

    @cached_property
    def _divided(self) -> list[Any]:
        return [dim for operand in self.operands for dim in operand.dims if "/" in dim.text]

    def elements(self, sizes: Sizes) -> int:
        """The size of the largest array that judging a case needs."""
        return _elements(self, tuple(sizes.items()))

    def result_name(self, place: int, count: int) -> str:
        if self.forward:
            return f"d{self.differentiated[place]}"
        if place < len(self.result_names):
            return self.result_names[place]
        return f"y{place}" if count > 1 else "y"


@lru_cache(4096)
def _elements(op: Op, axes: tuple[tuple[str, int], ...]) -> int:
    sizes = dict(axes)
    return max(op.footprint(sizes), *(math.prod(operand.shape(sizes)) for operand in op.operands))


def variant_label(values: Variant) -> str:
    return ",".join(re.sub(r"[^\w.+=-]", "_", f"{name}={value}") for name, value in values.items())
