"""The ways in which a proof ends early."""

import time
from dataclasses import dataclass, field
from typing import Any


class Refused(Exception):
    """The kernel does something that is not modelled."""

    def __init__(self, reason: str, where: str = "") -> None:
        super().__init__(reason)
        self.where = where


class LimitReached(Exception):
    def __init__(self, kind: str, message: str, where: str = "") -> None:
        super().__init__(message)
        self.kind, self.where = kind, where


class Stuck(Exception):
    """The launch cannot go on, or need not, and the fault that says why has been noted."""


class NotAlike(Exception):
    """Blocks that were being run as one do not all do the same. The array `ways` may sort them."""

    def __init__(self, ways: Any = None) -> None:
        self.ways = ways


class LaunchError(Exception):
    """The launch does not suit the kernel. The message names the key, but not the proof file."""


class Undecided(Exception):
    """One method of proof gives up. Another may still succeed."""


class RoundingDecides(Undecided):
    """Two terms are equal over the reals, but that says too little. The message says why."""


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
