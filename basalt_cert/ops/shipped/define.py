"""`@shipped` is `@op` with the op's properties stated, so that no run has to find them out again."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from basalt_cert.ops.axes import formula
from basalt_cert.ops.drafts import Draft, Probe, Values
from basalt_cert.ops.model import ROLES, Op, Trait
from basalt_cert.ops.signature import operand, parse_inputs

Define = Callable[[Callable[..., Any]], Op]
# A backward pass gets these of its op's probes, with an ordinary gradient coming in.
_LENT = ("far_logits", "row_scales", "large_mean", "near_eps", "masked_giants", "colliding", "exact.cover")


def shipped(
    inputs: Mapping[str, object],
    friendly: Mapping[str, int],
    roles: str,
    traits: str = "",
    largest: str = "1",
    **more: Any,
) -> Define:
    """`roles` names the axes that are K, rows and width. `largest` is the shape of the largest array that is
    not an input. `more` holds other fields of `Op`."""
    dims = [formula(dim) for dim in largest.split()]
    return lambda reference: Op(
        reference.__name__,
        parse_inputs(inputs),
        reference,
        friendly,
        (dict(zip(ROLES, roles.split(), strict=False)),),
        traits=frozenset(map(Trait, traits.split())),
        footprint=lambda sizes: math.prod([dim(sizes) for dim in dims]),
        **more,
    )


def rowwise(traits: str = "", inputs: Mapping[str, object] | None = None, **more: Any) -> Define:
    """An op along the last axis of `x`, which is [R, N]."""
    return shipped(
        {"x": "[R, N]", **(inputs or {})}, {"R": 4, "N": 32}, "N R", traits, summed="N", batch="R", **more
    )


def gradient_of(op: Op, dy: str, **more: Any) -> Define:
    """The backward pass of `op`. Its reference takes the op's inputs and then `dy`."""

    def lent(probe: Probe) -> Probe:
        def fill(draft: Draft) -> Values:
            return probe.fill(replace(draft, op=op))

        return replace(probe, fill=fill, options=lambda _: probe.options(op))

    probes = {name: lent(op.probes[name]) for name in _LENT if name in op.probes} | more.pop("probes", {})
    fields: dict[str, Any] = {"expect": None, "steps": None, "homogeneous": {}}
    fields |= {"traits": op.traits - {Trait.MOVES}} | more
    return lambda reference: replace(
        op,
        name=reference.__name__,
        operands=(*op.operands, operand("dy", dy)),
        reference=reference,
        summed="",
        batch="",
        forward=op,
        differentiated=tuple(each.name for each in op.reals),
        probes=probes,
        **fields,
    )
