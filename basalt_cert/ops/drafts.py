"""Probes, which fill an op's operands, and how their values become its arguments."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from basalt_cert.numerics.draws import Draws, Shape
from basalt_cert.numerics.formats import FORMATS, Array, Format, storage
from basalt_cert.ops.axes import Sizes
from basalt_cert.ops.model import Args, Op, Variant
from basalt_cert.ops.signature import Kind, Operand

Values: TypeAlias = dict[str, Any]
FAR_ROWS = 61  # how far past either end of a table a bad index goes; its guard bands reach further
ACCUMULATOR_BITS = 21  # 2^10 beside 2^-10; short of 24, so that it is exact on units that truncate
SPECIALS = {"nan": np.nan, "inf": np.inf, "minus_inf": -np.inf}


@dataclass(frozen=True)
class Draft:
    """All that a probe may know about the case that it fills."""

    op: Op
    sizes: Sizes
    format: Format
    variant: Variant
    draws: Draws
    option: str = ""

    def shape(self, name: str) -> Shape:
        return self.op.operand(name).shape(self.sizes)

    def format_of(self, operand: Operand) -> Format:
        return FORMATS[operand.dtype] if operand.dtype else self.format

    def fill(self, draw: Callable[[Shape], Array]) -> Values:
        return {operand.name: draw(operand.shape(self.sizes)) for operand in self.op.reals}

    def _lane_axis(self, operand: Operand) -> int | None:
        if operand.name in self.op.lanes:
            return operand.axes.index(self.op.lanes[operand.name])
        others = [place for place, axis in enumerate(operand.axes) if axis != self.op.summed]
        return others[0] if others and len(operand.axes) > 1 else None

    def lanes(self, operand: Operand) -> tuple[int, int]:
        """The operand seen as a matrix whose rows, the lanes, never meet in a sum: their count and length."""
        shape, axis = operand.shape(self.sizes), self._lane_axis(operand)
        count = 1 if axis is None else shape[axis]
        return count, math.prod(shape) // count

    def from_lanes(self, operand: Operand, lanes: Array) -> Array:
        shape, axis = list(operand.shape(self.sizes)), self._lane_axis(operand)
        if not axis:
            return lanes.reshape(shape)
        return np.moveaxis(lanes.reshape(shape.pop(axis), *shape), 0, axis)


Filler: TypeAlias = Callable[[Draft], Values]


@dataclass(frozen=True)
class Probe:
    fill: Filler  # operands that it leaves out get ordinary values
    options: Callable[[Op], Sequence[str]] = lambda op: ("",)  # one case each, named `probe:option`
    ordinary: bool = False  # its values are random and independent, and so are their rounding errors
    subnormal: bool = False
    bad_index: int = 0  # how many bits its index, which is out of range, needs
    strays: bool = False  # a kernel that checks no index would leave the memory that kcert allocated


Probes: TypeAlias = dict[str, Probe]
NO_PROBE = Probe(lambda draft: {}, options=lambda op: ())  # in an op's own, it turns off a general one


def probe(name: str, *into: Probes, **traits: Any) -> Callable[[Filler], Filler]:
    """Add a probe to those sets. `traits` are the other fields of `Probe`. Its docstring is its manual."""

    def register(fill: Filler) -> Filler:
        for probes in into:
            probes[name] = Probe(fill, **traits)
        return fill

    return register


@np.errstate(all="ignore")
def build_inputs(chosen: Probe, draft: Draft) -> Args:
    values, args = chosen.fill(draft), []
    for operand in draft.op.operands:
        value = values[operand.name] if operand.name in values else ordinary(draft, operand)
        args.append(_stored(value, operand, draft, chosen) if operand.kind == Kind.REAL else value)
    return draft.op.arrange(draft.variant, tuple(args))


def ordinary(draft: Draft, operand: Operand) -> Any:
    if operand.draw:
        return operand.draw(draft)
    shape = operand.shape(draft.sizes)
    limits = operand.limits and [limit(draft.sizes) for limit in operand.limits]
    match operand.kind:
        case Kind.PARAMETER:
            return draft.variant.get(operand.name, operand.values[0])
        case Kind.SIZE:
            return shape[0]
        case Kind.REAL:
            return draft.draws.uniform(shape, *limits) if limits else draft.draws.normal(shape)
    if operand.dtype == "bool":
        return np.asarray(draft.draws.integers(shape, 0, 3) > 0)
    whole = np.iinfo(operand.dtype)
    low, high = map(int, limits or (max(whole.min, -128), min(whole.max, 255)))
    values = draft.draws.integers(shape, low, max(high, low) + 1)
    if values.size:
        values.flat[0], values.flat[-1] = low, max(high, low)
    return values.astype(storage(operand.dtype), copy=False)


def _stored(value: Array, operand: Operand, draft: Draft, chosen: Probe) -> Array:
    format = draft.format_of(operand)
    if value.dtype == format.dtype != np.float64:  # Its probe has chosen the very bits.
        return value
    if operand.dtype and not format.has_infinity:
        value = np.where(np.isnan(value), value, np.clip(value, -format.largest, format.largest))
    if operand.limits:
        value = _within_limits(value, operand, draft)
    size = np.abs(value)
    if (
        not chosen.subnormal
        and not size.min(initial=np.inf) >= format.tiny
        and (subnormal := format.is_subnormal(value)).any()
    ):
        # Keep a device that flushes subnormals from failing contracts that are about something else.
        value = np.where(subnormal, np.copysign(format.tiny, value), value)
    return np.asarray(format.store(value), order="C")


def _within_limits(value: Array, operand: Operand, draft: Draft) -> Array:
    """Ordinary values take the place of those outside the range."""
    assert operand.limits
    format = draft.format_of(operand)
    low, high = (np.asarray(end(draft.sizes), np.float64) for end in operand.limits)
    value = np.where((value >= low) & (value <= high), value, ordinary(draft, operand))
    # The ends are rounded inwards, so that rounding to the format takes no value outside.
    inner_low = np.ceil(low / format.ulp(low)) * format.ulp(low)
    inner_high = np.floor(high / format.ulp(high)) * format.ulp(high)
    return np.asarray(np.clip(value, inner_low, np.minimum(inner_high, format.largest)))


def special_places(op: Op) -> list[str]:
    return [f"{operand.name}.{place}" for operand in op.reals for place in ("first", "middle", "last")]


def planted(draft: Draft, special: float) -> tuple[Values, int]:
    """One special value, and its lane. `first` opens the second lane, where a read past the first lands."""
    name, _, place = draft.option.partition(".")
    operand = draft.op.operand(name)
    lanes, length = draft.lanes(operand)
    cells = {"first": (min(1, lanes - 1), 0), "middle": (0, length // 2), "last": (lanes - 1, length - 1)}
    cell = cells[place]
    values = draft.draws.normal((lanes, length))
    values[cell] = special
    return {name: draft.from_lanes(operand, values)}, cell[0]
