"""What the commands share: exit statuses and a few options."""

import json
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any

import typer


class Exit(IntEnum):
    HOLDS = 0
    VIOLATION = 1
    BAD_INPUT = 2
    NO_CONCLUSION = 3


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
Timeout = Annotated[float, typer.Option(min=0.1, metavar="SECONDS", help="Time limit of one kernel call.")]


def print_json(document: Any) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(document, enc_hook=str), indent=1, allow_nan=False))
