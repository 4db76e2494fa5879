"""`@shipped` is `@op` with the op's properties stated, so that no run has to find them out again."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any

import numpy as np

from basalt_cert.ops.axes import formula
from basalt_cert.ops.drafts import NO_PROBE, Draft, Probe, Probes, Values
from basalt_cert.ops.model import ROLES, Op, Trait
from basalt_cert.ops.shipped.real_sizes import ALONG_ROWS, CELLWISE
from basalt_cert.ops.signature import Kind, Operand, operand, parse_inputs

Define = Callable[[Callable[..., Any]], Op]
# A backward pass gets these of its op's probes, with an ordinary gradient coming in.
_LENT = ("far_logits", "row_scales", "large_mean", "near_eps", "masked_giants", "colliding", "exact.cover")


def shipped(
    inputs: Mapping[str, object],
    friendly: Mapping[str, int],
    *,
    long_axis: str,
    rows: str = "",
    width: str = "",
    traits: str = "",
    largest: str = "1",
    **more: Any,
) -> Define:
    """Contracts know its axes as K (the long one), rows and width. `largest` is the shape of the largest
    array that is not an input. `more` holds other fields of `Op`."""
    dims = [formula(dim) for dim in largest.split()]
    return lambda reference: Op(
        reference.__name__,
        parse_inputs(inputs),
        reference,
        friendly,
        ({role: axis for role, axis in zip(ROLES, (long_axis, rows, width), strict=True) if axis},),
        traits=frozenset(map(Trait, traits.split())),
        footprint=lambda sizes: math.prod([dim(sizes) for dim in dims]),
        **more,
    )


def rowwise(traits: str = "", inputs: Mapping[str, object] | None = None, **more: Any) -> Define:
    """An op along the last axis of `x`, which is [R, N]."""
    more.setdefault("real_sizes", ALONG_ROWS if "reduces" in traits else CELLWISE)
    return shipped(
        {"x": "[R, N]", **(inputs or {})},
        {"R": 4, "N": 32},
        long_axis="N",
        rows="R",
        traits=traits,
        summed="N",
        batch="R",
        **more,
    )


def size_of(axis: str) -> Operand:
    """A parameter on which shapes depend, such as a count of groups. It is planned as an axis."""
    return Operand(axis, Kind.SIZE, (formula(axis),))


def borrowed(op: Op, names: Iterable[str], **renamed: str) -> Probes:
    """Those probes of `op`, for another op with the same axes. `renamed` gives its names for the operands."""

    def lent(probe: Probe) -> Probe:
        def fill(draft: Draft) -> Values:
            values = probe.fill(replace(draft, op=op))
            return {renamed.get(name, name): value for name, value in values.items()}

        return replace(probe, fill=fill, options=lambda _: probe.options(op))

    return {name: lent(op.probes[name]) for name in names if name in op.probes}


def gradient_of(op: Op, dy: str | Callable[[Draft], Sequence[int]], **more: Any) -> Define:
    """The backward pass of `op`. Its reference takes the op's inputs and then `dy`, which has that shape."""
    turned_off = [name for name, probe in op.probes.items() if probe is NO_PROBE]
    probes = borrowed(op, (*_LENT, *turned_off)) | more.pop("probes", {})
    fields: dict[str, Any] = {"expect": None, "steps": None, "homogeneous": {}, "mistakes": {}}
    fields |= {"traits": op.traits - {Trait.MOVES}, "differentiated": tuple(each.name for each in op.reals)}
    fields |= more
    if isinstance(dy, str):
        gradient = operand("dy", dy)
    else:
        gradient = Operand("dy", Kind.GRADIENT, draw=lambda d: d.format.store(d.draws.normal(tuple(dy(d)))))
    return lambda reference: replace(
        op,
        name=reference.__name__,
        operands=(*op.operands, gradient),
        reference=_zeros_for_no_rows(op, reference),
        summed="",
        batch="",
        forward=op,
        probes=probes,
        **fields,
    )


def _zeros_for_no_rows(op: Op, backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def gradients(*args: Any) -> Any:
        if args[-1].size:
            return backward(*args)
        return tuple(
            np.zeros_like(arg) for arg, each in zip(args, op.operands, strict=False) if each in op.reals
        )

    return gradients
