"""What the executor saw go wrong, or go wrong for some data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, cast

from basalt_cert.proofs.ptx.terms import RACY, Term, Value, both, either, negate, source_of
from basalt_cert.proofs.ptx.values import reaches


@dataclass(frozen=True, eq=False)
class Fault:
    kind: str
    message: str
    where: str
    details: dict[str, Any]
    condition: Value = 1  # it happens for the data that satisfy this
    unless_equal: tuple[Value, Value, int] | None = None  # two racing stores, and their width
    doubt: str = ""  # why it may be no bug; it then stops a proof, but accuses nobody
    unless_unused: bool = False  # a read that races, whose value has not been followed; see `racy_reads.py`

    @property
    def is_certain(self) -> bool:
        """Whether it happens for all data."""
        return self.condition == 1 and self.unless_equal is None


@dataclass
class Faults:
    """Grouped by kind, place and doubt, since one bug shows in many threads."""

    groups: dict[tuple[str, str, str, bool], list[Fault]] = field(default_factory=dict)

    def __iter__(self) -> Iterator[Fault]:
        return (fault for group in self.groups.values() for fault in group)

    def add(self, fault: Fault) -> None:
        # Where the value of a racy read brings it about, the race is to blame.
        if is_racy := self.note_use(fault.condition, *(fault.unless_equal or ())[:2]):
            fault = replace(fault, condition=both(fault.condition, negate(is_racy)))
        self._keep(fault)

    def extend(self, faults: Iterable[Fault]) -> None:
        for fault in faults:
            self.add(fault)

    def note_use(self, guard: Value, *values: Value) -> Value:
        """These matter, so any race that they come from does. Returns the condition for that."""
        is_racy: Value = 0
        for value in (guard, *values):
            if isinstance(value, Term) and value.flags & RACY:
                race, flows = cast(Fault, source_of(value, RACY).owner), reaches(value, RACY)
                self._keep(replace(race, condition=both(guard, flows), unless_unused=False))
                is_racy = either(is_racy, flows)
        return is_racy

    def merge(self, others: Iterable[Fault]) -> None:
        """Those that another `Faults` has taken in already."""
        for fault in others:
            self._keep(fault)

    def _keep(self, fault: Fault) -> None:
        key = fault.kind, fault.where, fault.doubt, fault.unless_unused
        if fault.condition == 0 or self.has_certain(*key):
            return
        if fault.is_certain:
            self.groups[key] = [fault]
        else:
            self.groups.setdefault(key, []).append(fault)

    def has_certain(self, kind: str, where: str, doubt: str = "", unless_unused: bool = False) -> bool:
        group = self.groups.get((kind, where, doubt, unless_unused))
        return group is not None and group[0].is_certain

    @property
    def certain(self) -> list[Fault]:
        return [group[0] for group in self.groups.values() if group[0].is_certain and not group[0].doubt]
