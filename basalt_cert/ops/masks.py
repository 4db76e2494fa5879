"""Finds where a NaN or an Inf may leak through a causal mask, which a reference need not spell out."""

from dataclasses import replace
from itertools import pairwise

import numpy as np

from basalt_cert.numerics.formats import Array, is_real, wide
from basalt_cert.ops.expected import Results
from basalt_cert.ops.model import Args, Op, Trait
from basalt_cert.ops.references import run_plain


def with_causal_leaks(op: Op, args: Args, results: Results) -> Results:
    """A recurrence is often run as a masked product, in which a later NaN reaches earlier rows too."""
    specials = {n: ~np.isfinite(wide(arg)) for n, arg in enumerate(args) if is_real(arg)}
    if not op.has(Trait.FUSES) or not any(each.any() for each in specials.values()):
        return results
    tame = tuple(
        np.where(specials[n], arg.dtype.type(0), arg) if n in specials else arg for n, arg in enumerate(args)
    )
    for place, special in specials.items():
        for axis in (axis for axis, size in enumerate(special.shape) if size > 1 and special.any()):
            length = special.shape[axis]
            spots = sorted({0, length // 2, length - 1})
            reached = [
                _reached(op, tame, place, np.asarray(special.any(axis, keepdims=True)), axis, spot)
                for spot in spots
            ]
            results = tuple(
                replace(each, nan_ok=each.nan_ok | _causal_reach([cells[n] for cells in reached]))
                for n, each in enumerate(results)
            )
    return results


def _reached(op: Op, args: Args, place: int, lines: Array, axis: int, spot: int) -> list[Array]:
    """The cells of each result that NaN reaches from that spot of those lines of an operand."""
    planted = args[place].copy()
    at_spot = np.indices(planted.shape, sparse=True)[axis] == spot
    planted[lines & at_spot] = np.nan
    return [np.isnan(wide(each)) for each in run_plain(op, (*args[:place], planted, *args[place + 1 :]))]


def _causal_reach(reached: list[Array]) -> Array | bool:
    """An axis is causal if each spot along it reaches a part of what its neighbour on one side does."""
    for nested in (reached, reached[::-1]):
        pairs = pairwise(nested)
        if nested[-1].any() and all((more >= less).all() and (more > less).any() for more, less in pairs):
            return nested[0]
    return False
