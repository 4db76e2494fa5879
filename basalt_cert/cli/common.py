"""What the commands share: exit statuses and a few options."""

import json
import re
from enum import IntEnum, StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from basalt_cert.errors import InputError


class Exit(IntEnum):
    HOLDS = 0
    VIOLATION = 1
    BAD_INPUT = 2
    NO_CONCLUSION = 3


class Level(StrEnum):
    quick = "quick"
    standard = "standard"
    thorough = "thorough"


def gravest(statuses: set[Exit]) -> Exit:
    return next(
        (s for s in (Exit.VIOLATION, Exit.BAD_INPUT, Exit.NO_CONCLUSION) if s in statuses), Exit.HOLDS
    )


AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]
CertificateFile = Annotated[Path, typer.Argument(metavar="CERT", help="A certificate, as JSON or HTML.")]
OwnContracts = Annotated[
    Path | None,
    typer.Option(
        "--contracts", metavar="DIR", help="Your own contracts; one with a shipped ID replaces that one."
    ),
]
OwnOps = Annotated[
    list[Path] | None,
    typer.Option("--ops", metavar="FILE.py", help="Ops of your own, as references; repeatable."),
]
FailUnder = Annotated[
    float | None,
    typer.Option(min=0, max=100, metavar="PERCENT", help="Exit 1 only for a vendor's score below this."),
]
Timeout = Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Time limit of one kernel call.")]


Device = Annotated[
    str | None, typer.Option(metavar="N|NAME", help="A device's number, ID or name.  [default: 0]")
]
Stacks = Annotated[
    list[str] | None, typer.Option(metavar="NAME[:MODE]|FILE.py", help="What to certify; repeatable.")
]
Contracts = Annotated[
    list[str] | None, typer.Option(metavar="ID_OR_GLOB", help="Only these contracts; repeatable.")
]
Depth = Annotated[Level, typer.Option(case_sensitive=False, help="How many cases.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**53 - 1, metavar="N", help="Seed of the fresh cases; new each run.")
]
NoAudit = Annotated[bool, typer.Option("--no-audit", help="Leave out the audit of NVIDIA machine code.")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="Where the signed files go.")]
SigningKey = Annotated[
    Path | None, typer.Option(metavar="PRIVATE.pem", help="Sign with this key, not your own.")
]
TrustedKeys = Annotated[
    list[Path] | None, typer.Option(metavar="PUBLIC.pem", help="Trust this signer too; repeatable.")
]
AnySigner = Annotated[
    bool, typer.Option("--allow-unknown-signers", help="Take intact certificates from anyone, and say so.")
]
REPORTS = Path("reports")

_SECONDS_IN = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(duration: str, option: str, years: int = 1) -> float:
    """`90`, `45s`, `10m` or `1h30m`."""
    compact = duration.lower().replace(" ", "").replace("min", "m")
    pieces = re.findall(r"(\d+(?:\.\d+)?)([smhd]?)", compact)
    seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in pieces)
    if "".join(map("".join, pieces)) != compact or not 0 < seconds <= years * 365 * _SECONDS_IN["d"]:
        raise InputError(
            f"{option}: {duration!r} is no duration up to {'a year' if years == 1 else f'{years} years'}; "
            "write it like 45s, 1h30m or 90d"
        )
    return seconds


def print_json(document: Any) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(document, enc_hook=str), indent=1, allow_nan=False))
