"""Faults that amount to working on other inputs, each with the inputs on which its result would be right."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from basalt_cert.numerics.formats import BFLOAT16, FLOAT16, TF32, Array, Format, is_real, wide
from basalt_cert.ops.inference import along
from basalt_cert.ops.model import Args, Op, Trait
from basalt_cert.stacks.calibration.derived import cut, flushed


@dataclass(frozen=True)
class Cause:
    key: str  # the same for every check that has this defect
    says: str


def altered_inputs(op: Op, args: Args, format: Format) -> Iterator[tuple[Cause, Args]]:
    yield from altered_values(args, [operand.name for operand in op.operands], format)
    for place, operand in enumerate(op.operands):
        usual = [0.0, 1.0] if type(args[place]) is float else []
        for value in dict.fromkeys([*operand.values, *usual]) if operand.values else ():
            if value != args[place]:
                says = f"The parameter {operand.name} is ignored: the result is that for {value}."
                if op.problem and operand.name == "weights":
                    says = "A weight is ignored: the result is that for the ones and zeros of a new layer."
                yield Cause(f"parameter {operand.name}", says), (*args[:place], value, *args[place + 1 :])
    yield from _without_tail(op, args)


def altered_values(args: Args, names: Sequence[str], format: Format) -> Iterator[tuple[Cause, Args]]:
    """Those that need no knowledge of the op."""
    reals = [place for place, arg in enumerate(args) if is_real(arg)]

    def changed(
        cause: Cause, change: Callable[[Array], Array], places: list[int]
    ) -> Iterator[tuple[Cause, Args]]:
        altered = tuple(
            np.asarray(change(arg), arg.dtype) if n in places else arg for n, arg in enumerate(args)
        )
        if any(altered[n].tobytes() != args[n].tobytes() for n in places):
            yield cause, altered

    for fill, words in ((-np.inf, "-Inf"), (0.0, "zero"), (np.inf, "+Inf")):
        cause = Cause("nan", f"A NaN is dropped: the result is that for {words} in its place.")
        yield from changed(cause, partial(_in_place_of_nan, fill), reals)
    yield from changed(
        Cause("flush", "Subnormal inputs become zero, and no flushing is declared."), flushed, reals
    )
    for narrow in (each for each in (TF32, FLOAT16, BFLOAT16) if each.bits < format.bits):
        cause = Cause(
            "narrow inputs", f"The inputs keep {narrow.bits} significant bits; {format.bits} are declared."
        )
        for places in [reals, *([place] for place in reals if len(reals) > 1)]:
            for rounding in (partial(cut, bits=narrow.bits), lambda x, f=narrow: f.round(wide(x))):
                yield from changed(cause, rounding, places)
    for place, value in product(reals if len(reals) > 1 else (), (1, 0)):
        cause = Cause(
            f"operand {names[place]}", f"The input {names[place]} is ignored, as if it were all {value}."
        )
        yield from changed(cause, partial(np.full_like, fill_value=value), [place])


def _in_place_of_nan(fill: float, x: Array) -> Array:
    return np.where(np.isnan(x), x.dtype.type(fill), x)


def _without_tail(op: Op, args: Args) -> Iterator[tuple[Cause, Args]]:
    lengths = [
        a.shape[o.axes.index(op.summed)]
        for o, a in zip(op.operands, args, strict=True)
        if is_real(a) and op.summed in o.axes
    ]
    for length in lengths[:1] if op.has(Trait.REDUCES) else ():
        for kept in sorted(
            {length - 1, *(length >> n << n for n in range(1, length.bit_length()))} - {0, length}
        )[::-1]:
            says = f"The end of the axis {op.summed} is dropped: only {kept} of its {length} values count."
            yield Cause("tail", says), along(op, args, op.summed, np.arange(kept))


def padded_inputs(op: Op, args: Args, axis: str, length: int) -> Args:
    """With zeros up to that length, as a masked load gives them."""

    def padded(arg: Array, axes: Sequence[str]) -> Array:
        widths = [
            (0, length - size if name == axis else 0) for name, size in zip(axes, arg.shape, strict=True)
        ]
        return np.pad(arg, widths)

    return tuple(
        padded(arg, operand.axes) if isinstance(arg, np.ndarray) and axis in operand.axes else arg
        for operand, arg in zip(op.operands, args, strict=True)
    )
