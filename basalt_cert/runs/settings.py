"""The choices that hold for a whole run."""

import secrets
from collections.abc import Callable

from msgspec import Struct, field

from basalt_cert.contract.model import Level
from basalt_cert.worker.remote import CALL_SECONDS

# Told the task, its present step, how many steps are finished and how many there are.
Progress = Callable[[str, str, int, int], None]


def seed_or_fresh(seed: int | None = None) -> int:
    return secrets.randbits(32) if seed is None else seed


class Settings(Struct, frozen=True):
    level: Level = "standard"
    seed: int = field(default_factory=seed_or_fresh)
    call_seconds: float = CALL_SECONDS
    stray: bool = False  # run on a GPU the probes that may leave our memory


class Selection(Struct, frozen=True, kw_only=True):
    """What to test, as the command line says it."""

    ops_files: tuple[str, ...] = ()
    own_contracts: str = ""
    contracts: tuple[str, ...] = ()
    ops: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    shapes: tuple[str, ...] = ()
