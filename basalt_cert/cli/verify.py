from pathlib import Path
from typing import Annotated, Any

import typer

from basalt_cert.cli.common import AsJson, Exit, TrustedKeys, gravest, print_json
from basalt_cert.errors import AlteredError, InputError

_STATUSES = {
    "verified": (Exit.HOLDS, "green"),
    "unknown_signer": (Exit.NO_CONCLUSION, "yellow"),
    "altered": (Exit.VIOLATION, "bold red"),
    "unreadable": (Exit.BAD_INPUT, "red"),
}


def verify(
    certificates: Annotated[
        list[Path], typer.Argument(metavar="CERT...", help="Certificates, as JSON or HTML.")
    ],
    key: TrustedKeys = None,
    as_json: AsJson = False,
) -> None:
    """Check a certificate or a report. Is it intact, and who signed it?"""
    from basalt_cert.certificate import keys
    from basalt_cert.render.console import say

    signers = keys.known_signers(key or ())
    results = [_verified(path, signers) for path in certificates]
    if as_json:
        print_json({"certificates": results})
    else:
        for result in results:
            say(result["message"], _STATUSES[result["status"]][1], stderr=result["status"] == "unreadable")
    raise typer.Exit(gravest({_STATUSES[result["status"]][0] for result in results}))


def _verified(path: Path, signers: dict[str, str]) -> dict[str, Any]:
    from basalt_cert.certificate.store import read_signed
    from basalt_cert.certificate.trust import unknown_signer

    try:
        signer = read_signed(path).envelope.signer_id
    except (AlteredError, InputError) as error:
        status = "altered" if isinstance(error, AlteredError) else "unreadable"
        return {"path": path, "status": status, "signer": None, "message": str(error)}
    if signer in signers:
        message = f"{path}: verified: intact, and signed by {signers[signer]} ({signer})"
        return {"path": path, "status": "verified", "signer": signer, "message": message}
    message = f"{unknown_signer(path, signer)} (or give their public key with --key)"
    return {"path": path, "status": "unknown_signer", "signer": signer, "message": message}
