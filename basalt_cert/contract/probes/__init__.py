"""Probes: named ways to fill an op's operands, each aimed at one kind of fault."""

from basalt_cert.contract.probes.by_signature import BY_SIGNATURE
from basalt_cert.contract.probes.general import FORWARD, GENERAL
from basalt_cert.ops.catalogue import Catalogue
from basalt_cert.ops.drafts import Probe
from basalt_cert.ops.model import Op


def probe_for(op: Op, name: str) -> Probe | None:
    """The op's own, if it has one."""
    others = BY_SIGNATURE, GENERAL, (FORWARD if not op.forward else {})
    return op.probes.get(name) or next((probes[name] for probes in others if name in probes), None)


def probe_names(catalogue: Catalogue) -> list[str]:
    return sorted(
        {*GENERAL, *FORWARD, *BY_SIGNATURE, *(name for op in catalogue.values() for name in op.probes)}
    )
