from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from basalt_cert.cli.common import AsJson, Exit, Level, TrustedKeys, gravest, print_json, seconds_in
from basalt_cert.errors import AlteredError, InputError

if TYPE_CHECKING:
    from basalt_cert.certificate.policy import Policy

_STATUSES = {
    "verified": (Exit.HOLDS, "green"),
    "unknown_signer": (Exit.NO_CONCLUSION, "yellow"),
    "altered": (Exit.VIOLATION, "bold red"),
    "unreadable": (Exit.BAD_INPUT, "red"),
    "met": (Exit.HOLDS, "green"),
    "unfit": (Exit.VIOLATION, "bold red"),
    "not_shown": (Exit.NO_CONCLUSION, "yellow"),
}


def verify(
    certificates: Annotated[
        list[Path], typer.Argument(metavar="CERT...", help="Certificates, as JSON or HTML.")
    ],
    key: TrustedKeys = None,
    require: Annotated[
        list[str] | None,
        typer.Option(
            metavar="USE", help="A stack must be fit for this, such as training:bfloat16; repeatable."
        ),
    ] = None,
    level: Annotated[
        Level | None, typer.Option(case_sensitive=False, help="The lowest level that counts.")
    ] = None,
    max_age: Annotated[
        str | None, typer.Option(metavar="TIME", help="The greatest age, such as 90d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check a certificate or a report. Is it intact, who signed it, and does it meet your policy?"""
    from basalt_cert.certificate import keys
    from basalt_cert.certificate.fitness import parse_use
    from basalt_cert.certificate.policy import Policy
    from basalt_cert.render.console import say

    seconds = seconds_in(max_age, "--max-age", years=100) if max_age else None
    policy = Policy(tuple(map(parse_use, require or ())), level.value if level else None, seconds)
    signers = keys.known_signers(key or ())
    results = [_verified(path, signers, policy) for path in certificates]
    lines = [line for result in results for line in (result, *result.get("policy", ()))]
    if as_json:
        print_json({"certificates": results})
    else:
        for line in lines:
            say(line["message"], _STATUSES[line["status"]][1], stderr=line["status"] == "unreadable")
    raise typer.Exit(gravest({_STATUSES[line["status"]][0] for line in lines}))


def _verified(path: Path, signers: dict[str, str], policy: "Policy") -> dict[str, Any]:
    from basalt_cert.certificate.store import SignedReport, read_signed
    from basalt_cert.certificate.trust import unknown_signer

    try:
        signed = read_signed(path)
        if policy and isinstance(signed, SignedReport):
            raise InputError(f"{path}: is a report; a policy is about one machine's certificate")
    except (AlteredError, InputError) as error:
        status = "altered" if isinstance(error, AlteredError) else "unreadable"
        return {"path": path, "status": status, "signer": None, "message": str(error)}
    if (signer := signed.envelope.signer_id) not in signers:
        message = f"{unknown_signer(path, signer)} (or give their public key with --key)"
        return {"path": path, "status": "unknown_signer", "signer": signer, "message": message}
    message = f"{path}: verified: intact, and signed by {signers[signer]} ({signer})"
    result: dict[str, Any] = {"path": path, "status": "verified", "signer": signer, "message": message}
    if policy and not isinstance(signed, SignedReport):
        answers = policy.answers(signed.predicate)
        result["policy"] = [{"status": status, "message": f"  {says}"} for status, says in answers]
    return result
