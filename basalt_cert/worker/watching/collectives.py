"""Collectives. Each rank reports what it sent and received, and the judge puts them together."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch

from basalt_cert.numerics.bounded.aten.shadow import to_array
from basalt_cert.trials.recorded import Packed, Share
from basalt_cert.worker.watching.evidence import tensors_in

_KINDS = {
    "c10d.allreduce_": "all_reduce",
    "c10d.allreduce_coalesced_": "all_reduce",
    "c10d.reduce_": "reduce",
    "c10d.broadcast_": "broadcast",
    "c10d.allgather_": "all_gather",
    "c10d._allgather_base_": "all_gather",
    "c10d.reduce_scatter_": "reduce_scatter",
    "c10d._reduce_scatter_base_": "reduce_scatter",
}
_REDUCTIONS = ("sum", "mean", "prod", "amin", "amax")  # by their numbers in c10d
_counts = Counter[str]()


def is_known(op: Any) -> bool:
    return str(getattr(op, "overloadpacket", "")) in _KINDS


def _joined(tensors: Any) -> Packed:
    return Packed.of(to_array(torch.cat([x.detach().reshape(-1) for x in tensors_in(tensors)])))


def run(op: Any, args: Sequence[Any], module: str, send: Callable[[Share], None]) -> Any:
    """It is waited for at once, which changes when it ends and nothing else."""
    name, given = (
        str(op.overloadpacket),
        dict(zip((a.name for a in op._schema.arguments), args, strict=False)),
    )
    group = torch.distributed.ProcessGroup.unbox(given["process_group"])
    sent = _joined(args[1] if _KINDS[name] in ("all_gather", "reduce_scatter") else args[0])
    result = op(*args)
    if (work := result[-1] if isinstance(result, tuple) else result) is not None:
        torch.distributed.Work.unbox(work).wait()
    _counts[group.group_name] += 1
    members = torch.distributed.get_process_group_ranks(group)
    key = f"{group.group_name} {members} {_counts[group.group_name]}"
    number = given["reduce_op"].op() if "reduce_op" in given else 0
    reduction = _REDUCTIONS[number] if number < len(_REDUCTIONS) else ""
    place = group.rank(), group.size()
    send(
        Share(
            name,
            _KINDS[name],
            key,
            *place,
            module,
            sent,
            _joined(args[0]),
            reduction,
            given.get("root_rank", 0),
        )
    )
    return result
