"""Which architectures have a table. Asking needs no NumPy."""

from functools import cache
from pathlib import Path

DATA = Path(__file__).with_name("data")


@cache
def known_architectures() -> list[int]:
    return sorted(int(path.stem.removeprefix("sm_")) for path in DATA.glob("sm_*.toml"))
