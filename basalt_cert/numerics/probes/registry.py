"""How a probe is registered, and how its values become an op's arguments."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from basalt_cert.numerics.draws import Draws, Shape
from basalt_cert.numerics.formats import Array, Format
from basalt_cert.numerics.ops import OPS, Args, Op, Operand, Sizes

Values: TypeAlias = dict[str, Any]

PRODUCTS = ("matmul", "linear_gelu", "conv2d")
SUMS = ("reduce_sum", "cumsum", "scatter_add", "all_reduce")
SOFTMAXES = ("softmax", "logsumexp")
NORMS = ("layernorm", "rmsnorm")
MOMENTS = ("variance", *NORMS)
MOVERS = ("transpose", "gather")
BACKWARD_OPS = tuple(name for name, op in OPS.items() if op.backward_of)
FORWARD_OPS = tuple(name for name in OPS if name not in BACKWARD_OPS)


@dataclass(frozen=True)
class Draft:
    """All that a probe may know about the case that it fills."""

    op: Op
    sizes: Sizes
    format: Format
    variant: str
    draws: Draws
    option: str = ""

    def shape(self, name: str) -> Shape:
        return self.op.operand(name).shape(self.sizes)

    def fill(self, draw: Callable[[Shape], Array]) -> Values:
        return {operand.name: draw(operand.shape(self.sizes)) for operand in self.op.reals}

    def lanes(self, operand: Operand) -> tuple[int, int]:
        """The operand seen as a matrix: how many independent lanes, and how many values in each."""
        count = self.sizes[operand.lanes] if operand.lanes else 1
        return count, math.prod(operand.shape(self.sizes)) // count

    def from_lanes(self, operand: Operand, lanes: Array) -> Array:
        axis = operand.axes.index(operand.lanes) if operand.lanes else 0
        shape = list(operand.shape(self.sizes))
        shape.insert(0, shape.pop(axis))
        return np.moveaxis(lanes.reshape(shape), 0, axis)


Filler: TypeAlias = Callable[[Draft], Values]


@dataclass(frozen=True)
class Probe:
    fill: Filler  # operands that it leaves out get ordinary values
    options: tuple[str, ...]  # one case each, named `probe:option`
    subnormal: bool
    strays: bool  # a kernel that checks no index would leave the memory that kcert allocated


PROBES: dict[str, dict[str, Probe]] = {}  # by name, then by op


def probe(
    name: str,
    ops: Iterable[str] = FORWARD_OPS,
    options: Callable[[Op], Sequence[str]] = lambda op: ("",),
    subnormal: bool = False,
    strays: bool = False,
) -> Callable[[Filler], Filler]:
    """Register a probe for those ops. A later registration of the name replaces it for its own ops."""

    def register(fill: Filler) -> Filler:
        for op in ops:
            PROBES.setdefault(name, {})[op] = Probe(fill, tuple(options(OPS[op])), subnormal, strays)
        return fill

    return register


def build_inputs(name: str, draft: Draft) -> Args:
    chosen = PROBES[name][draft.op.name]
    with np.errstate(all="ignore"):
        values = chosen.fill(draft)
        return tuple(
            _stored(values[o.name] if o.name in values else ordinary(draft, o), o, draft.format, chosen)
            for o in draft.op.operands
        )


def ordinary(draft: Draft, operand: Operand) -> Any:
    shape = operand.shape(draft.sizes)
    match operand.kind:
        case "real":
            return draft.draws.normal(shape)
        case "index":
            index = draft.draws.integers(shape, 0, draft.sizes["R"])
            index[0], index[-1] = 0, draft.sizes["R"] - 1
            return index
        case "mask":
            return _mask(draft, *shape)
        case "eps":
            return 1e-5
        case "rows":
            return draft.sizes["R"]
        case "dtype":
            return draft.variant


def _mask(draft: Draft, queries: int, keys: int) -> Array | None:
    """Every query attends to some key: a fully masked row is a probe of its own."""
    if draft.variant == "none":
        return None
    if draft.variant == "causal":
        return np.tri(queries, keys, max(keys - queries, 0), dtype=bool)
    mask = draft.draws.integers((queries, keys), 0, 3) > 0
    mask[np.arange(queries), draft.draws.integers((queries,), 0, keys)] = True
    return mask


def _stored(value: Any, operand: Operand, format: Format, chosen: Probe) -> Any:
    if operand.kind != "real" or value.dtype == format.dtype:
        return value
    if not chosen.subnormal and (subnormal := format.is_subnormal(value)).any():
        # Keep a device that flushes subnormals from failing contracts that are about something else.
        value = np.where(subnormal, np.copysign(format.tiny, value), value)
    return np.ascontiguousarray(format.store(value))
