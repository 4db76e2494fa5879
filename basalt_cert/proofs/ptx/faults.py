"""What the executor saw go wrong, or go wrong for some data."""

from collections.abc import Iterable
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
    doubt: str = ""  # why it may be no bug; it then stops a proof, but accuses nobody

    @property
    def is_certain(self) -> bool:
        """Whether it happens for all data."""
        return self.condition == 1 and self.unless_equal is None


@dataclass
class Faults:
    """Grouped by kind, place and doubt, since one bug shows in many threads."""

    groups: dict[tuple[str, str, str], list[Fault]] = field(default_factory=dict)

    def add(self, fault: Fault) -> None:
        key = fault.kind, fault.where, fault.doubt
        if fault.condition == 0 or self.has_certain(*key):
            return
        if fault.is_certain:
            self.groups[key] = [fault]
        else:
            self.groups.setdefault(key, []).append(fault)

    def extend(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self.add(fault)

    def has_certain(self, kind: str, where: str, doubt: str = "") -> bool:
        group = self.groups.get((kind, where, doubt))
        return group is not None and group[0].is_certain

    @property
    def has_bug(self) -> bool:
        return any(group[0].is_certain and not group[0].doubt for group in self.groups.values())
