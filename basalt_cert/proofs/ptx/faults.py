"""What the executor saw go wrong, or go wrong for some data."""

from dataclasses import dataclass, field
from typing import Any

from basalt_cert.proofs.ptx.terms import Value


@dataclass(frozen=True)
class Fault:
    kind: str
    message: str
    where: str
    details: dict[str, Any]
    condition: Value = 1  # it happens for the data that satisfy this
    unless_equal: tuple[Value, Value, int] | None = None  # two racing stores, and their width

    @property
    def is_certain(self) -> bool:
        return self.condition == 1 and self.unless_equal is None


@dataclass
class Faults:
    """Grouped by kind and place, since one bug shows in many threads."""

    groups: dict[tuple[str, str], list[Fault]] = field(default_factory=dict)

    def add(self, fault: Fault) -> None:
        if fault.condition == 0 or self.has_certain(fault.kind, fault.where):
            return
        if fault.is_certain:
            self.groups[fault.kind, fault.where] = [fault]
        else:
            self.groups.setdefault((fault.kind, fault.where), []).append(fault)

    def has_certain(self, kind: str, where: str) -> bool:
        group = self.groups.get((kind, where))
        return group is not None and group[0].is_certain
