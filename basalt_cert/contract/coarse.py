"""Fewer shapes, for stacks that compile once for each.

XLA takes up to half a second a shape, so the full sweeps would keep it busy for half an hour. Below the
thorough level such a stack gets the same probes on a few common shapes, and its certificate says so.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from basalt_cert.contract.case import Case
from basalt_cert.numerics.ops import Sizes

COMMON_SHAPES = (  # K, rows, width
    (3, 2, 2),
    (33, 5, 3),
    (100, 34, 17),
    (1100, 4, 3),
    (4100, 3, 2),
    (131072, 1, 1),
    (5, 4100, 3),
)
KEPT_ONE_IN = (
    17  # of a check's fixed shapes; odd, so that those kept from a run of tails differ in every modulus
)


def coarse(cases: Sequence[Case]) -> list[Case]:
    shapes = list(dict.fromkeys(tuple(case.sizes.values()) for case in cases if case.seed is None))
    kept = set(shapes[KEPT_ONE_IN - 1 :: KEPT_ONE_IN])
    moved = (case if tuple(case.sizes.values()) in kept else _on_common_shape(case) for case in cases)
    return list({case.id: case for case in moved}.values())


def _on_common_shape(case: Case) -> Case:
    op = case.op

    def by_axis(shape: tuple[int, ...]) -> dict[str, int]:
        roles = zip(("K", "rows", "width"), shape, strict=True)
        return op.fit({**op.friendly, **{op.roles[role]: size for role, size in roles if role in op.roles}})

    def distance(sizes: Sizes) -> float:
        return sum(math.log(size / case.sizes[axis]) ** 2 for axis, size in sizes.items())

    return replace(case, sizes=min(map(by_axis, COMMON_SHAPES), key=distance))
