"""The ways in which a proof ends early."""

import time
from dataclasses import dataclass, field


class Refused(Exception):
    """The kernel does something that is not modelled."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(reason)
        self.where = where


class LimitReached(Exception):
    def __init__(self, kind: str, message: str, where: str = "") -> None:
        super().__init__(message)
        self.kind, self.where = kind, where


class Undecided(Exception):
    """One method of proof gives up. Another may still succeed."""


@dataclass(frozen=True)
class Deadline:
    seconds: float
    started: float = field(default_factory=time.monotonic)

    @property
    def left(self) -> float:
        return self.started + self.seconds - time.monotonic()

    def check(self) -> None:
        if self.left < 0:
            raise LimitReached("time_limit", f"No answer within the time limit of {self.seconds:g} s.")
