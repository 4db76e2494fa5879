"""Lends the forward ops' probes to their backward passes, with an ordinary gradient coming in."""

from dataclasses import replace

from basalt_cert.numerics.ops import OPS
from basalt_cert.numerics.probes.registry import BACKWARD_OPS, PROBES, Draft, Filler, Values, probe

_LENT = ("far_logits", "row_scales", "large_mean", "near_eps", "masked_giants", "colliding", "exact.cover")


def _forward(fill: Filler) -> Filler:
    return lambda draft: fill(replace(draft, op=OPS[draft.op.backward_of]))


for _op in BACKWARD_OPS:
    for _name in _LENT:
        if _lent := PROBES[_name].get(OPS[_op].backward_of):
            PROBES[_name][_op] = replace(_lent, fill=_forward(_lent.fill))


@probe("exact.cover", ["matmul_backward", "gather_backward"])
def cover_with_signs(draft: Draft) -> Values:
    return draft.fill(draft.draws.signs)
