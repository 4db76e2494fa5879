"""A read that races does no harm if its value is never used, as where Triton's spare threads load copies.

By the time the race shows, the value may have gone anywhere. So the launch is run again, with junk for what
each such read gives. The race is reported if that junk reaches a buffer or brings about a fault.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from basalt_cert.proofs.ptx.faults import Fault
from basalt_cert.proofs.ptx.races import Access
from basalt_cert.proofs.ptx.regions import Region
from basalt_cert.proofs.ptx.terms import FREE, JUNK, RACY, Junk, Term, both, either, make, negate
from basalt_cert.proofs.ptx.values import select


@dataclass
class RacyReads:
    """Each has the race that it is in, with the condition under which it is in any."""

    followed: dict[Hashable, Fault] = field(default_factory=dict)  # from earlier runs
    found: dict[Hashable, Fault] = field(default_factory=dict)  # in this one

    def is_found(self, region: Region, offset: int, read: Access) -> bool:
        race = self.found.get(_key(region, offset, read))
        return race is not None and race.is_certain

    def note(self, region: Region, offset: int, read: Access, race: Fault) -> None:
        _include(self.found, _key(region, offset, read), race)

    def for_next_run(self) -> "RacyReads":
        followed = self.followed.copy()
        for key, race in self.found.items():
            _include(followed, key, race)
        return RacyReads(followed)

    def with_junk(self, region: Region, offset: int, read: Access) -> Access | None:
        """If it is being followed: the read with its junk, and a guard for the data that do not race."""
        # The cell may have been split by the time that the race was found.
        races = (self.followed.get(_key(region, at, read)) for at in range(offset, offset + region.unit))
        if not (race := next(filter(None, races), None)):
            return None
        width, source = 8 * region.unit, Junk("a read that races", race, read.port.where)
        kind = read.value.kind if isinstance(read.value, Term) else f"b{width}"
        junk = make("var", kind, data=source, flags=FREE | JUNK | RACY)
        return read._replace(
            guard=both(read.guard, negate(race.condition)),
            value=select(race.condition, junk, read.value, width),
        )


def _key(region: Region, offset: int, read: Access) -> Hashable:
    return region.base, offset, read.port.position, read.moment.block, read.moment.rank, read.moment.clock


def _include(races: dict[Hashable, Fault], key: Hashable, race: Fault) -> None:
    earlier = races.get(key)
    if earlier and not race.is_certain:
        race = replace(earlier, condition=either(earlier.condition, race.condition))
    races[key] = race
