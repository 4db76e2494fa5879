"""`kcert.toml`, or `[tool.kcert]` in `pyproject.toml`: defaults for the options of `run`, and waivers."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from basalt_cert.files import convert, read_toml

_PARAMETERS = {"all": "every_device", "json": "as_json"}  # where those differ from the options' names
_LISTS = ("stack", "contract", "ops", "model", "op", "dtype", "shape", "audit", "prove")


class Waiver(Struct, frozen=True, forbid_unknown_fields=True):
    op: str
    reason: Annotated[str, Meta(min_length=1)]
    severity: Literal["wrong", "fragile", "imprecise"] = "imprecise"
    until: date | None = None
    dtype: str = "*"
    stack: str = "*"
    contract: str = "*"


class SettingsFile(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    device: str | int | None = None
    all: bool = False
    stack: tuple[str, ...] = ()
    contract: tuple[str, ...] = ()
    contracts: str | None = None
    ops: tuple[str, ...] = ()
    model: tuple[str, ...] = ()
    op: tuple[str, ...] = ()
    dtype: tuple[str, ...] = ()
    shape: tuple[str, ...] = ()
    level: Literal["quick", "standard", "thorough"] | None = None
    programs: int = 0
    seed: int | None = None
    audit: tuple[str, ...] = ()
    no_audit: bool = False
    prove: tuple[str, ...] = ()
    key: str | None = None
    out: str | None = None
    fail_under: float | None = None
    baseline: str | None = None
    timeout: float | None = None
    stray_probes: bool = False
    strict: bool = False
    jobs: int | None = None
    json: bool = False
    waiver: tuple[Waiver, ...] = ()

    def defaults(self) -> dict[str, Any]:
        """By the names of the parameters of `run`."""
        given = msgspec.to_builtins(self)
        return {_PARAMETERS.get(name, name): value for name, value in given.items() if name != "waiver"}


def read_settings() -> SettingsFile:
    """Of the working folder."""
    own, shared = Path("kcert.toml"), Path("pyproject.toml")
    if own.exists():
        table, where = read_toml(own, dict[str, Any])[0], str(own)
    elif shared.exists():
        table, where = read_toml(shared, _Project)[0].tool.kcert, f"{shared}: tool.kcert"
    else:
        return SettingsFile()
    named = {name.replace("-", "_"): value for name, value in table.items()}
    listed = {name: [value] for name, value in named.items() if name in _LISTS and isinstance(value, str)}
    return convert(named | listed, SettingsFile, where)


class _Tools(Struct, frozen=True):
    kcert: dict[str, Any] = {}


class _Project(Struct, frozen=True):
    tool: _Tools = _Tools()
