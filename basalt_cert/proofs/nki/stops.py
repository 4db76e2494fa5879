"""The ways in which a run of a kernel ends early."""

from collections.abc import Iterable
from typing import NamedTuple


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Stop(Exception):
    """`place` is filled in by the run, unless the raiser knows better."""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place
        self.callers: list[Place] = []  # the calls that led there, the innermost first


class Violation(Stop):
    """The kernel breaks a rule."""

    def __init__(self, kind: str, message: str, place: Place | None = None) -> None:
        super().__init__(message, place)
        self.kind = kind


class Rejected(Stop):
    """The kernel's own `assert` or `raise` turns this input away."""


class Unmodelled(Stop):
    """The kernel uses something that we cannot judge."""


class Undecided(Stop):
    """This run cannot tell. One in which some of `variables` have fixed values may."""

    def __init__(self, message: str, variables: Iterable[object] = (), place: Place | None = None) -> None:
        super().__init__(message, place)
        self.variables = frozenset(variables)


class Exhausted(Stop):
    """The time is up, or a loop does not end. No further run is worth starting."""
