"""A collective as one call: from what every rank sent, to what every rank received."""

from collections.abc import Sequence

import numpy as np

from basalt_cert.trials.recorded import Packed, Recorded, Share, Step


def as_one_call(shares: Sequence[Share]) -> Recorded:
    first, shares = shares[0], sorted(shares, key=lambda share: share.rank)
    blank = first.op, first.module, first.sent.dtype, (first.sent.shape,)
    if not first.reduction or len({(each.sent.shape, each.received.shape) for each in shares}) > 1:
        return Recorded(*blank, obstacle="kcert does not know its reduction, or its ranks differ in size")
    sent, received = (
        np.stack([getattr(each, way).array() for each in shares]) for way in ("sent", "received")
    )
    latest = [{"value": number} for number in range(3)]
    if first.kind == "broadcast":
        steps = [Step("aten.select.int", [latest[0], 0, first.root], {})]
    elif first.kind == "all_gather":
        steps = [Step("aten.flatten.using_ints", [latest[0]], {})]
    else:
        reduce = {"sum": "sum.dim_IntList", "mean": "mean.dim", "prod": "prod.dim_int"}.get(first.reduction)
        axis = 0 if first.reduction == "prod" else [0]
        kept = {"dtype": {"torch": first.sent.dtype}} if reduce else {}
        steps = [Step(f"aten.{reduce or f'{first.reduction}.default'}", [latest[0], axis], kept)]
    if first.kind == "reduce":
        received = received[first.root]
    arrange = "aten.view.default" if first.kind == "reduce_scatter" else "aten.expand.default"
    steps.append(Step(arrange, [latest[1], list(received.shape)], {}))
    results = (Packed.of(received),)
    return Recorded(*blank, tuple(steps), (Packed.of(sent),), outputs=(2,), results=results, is_aside=True)
