"""The choices that hold for a whole run."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from basalt_cert.contract.model import Level
from basalt_cert.runner.remote import CALL_SECONDS, RemoteStack

# Told the task, its present step, how many steps are finished and how many there are.
Progress = Callable[[str, str, int, int], None]


def seed_or_fresh(seed: int | None = None) -> int:
    return secrets.randbits(32) if seed is None else seed


@dataclass(frozen=True)
class Settings:
    level: Level = "standard"
    seed: int = field(default_factory=seed_or_fresh)
    call_seconds: float = CALL_SECONDS
    stray: bool = False  # run on a GPU the probes that may leave our memory

    def coarse_for(self, stack: RemoteStack) -> bool:
        return stack.info.compiles_each_shape and self.level != "thorough"
