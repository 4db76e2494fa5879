from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import REPORTS, AnySigner, AsJson, Exit, FailUnder, Out
from basalt_cert.errors import InputError


def report(
    certificates: Annotated[
        list[Path],
        typer.Argument(metavar="CERT_OR_FOLDER...", help="Certificates, or folders that hold them."),
    ],
    key: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="KEY.pem", help="A public key to trust, or the private key to sign with; repeatable."
        ),
    ] = None,
    out: Out = REPORTS,
    fail_under: FailUnder = None,
    any_signer: AnySigner = False,
    as_json: AsJson = False,
) -> None:
    """Issue one signed vendor report from many certificates."""
    from basalt_cert.certificate import keys
    from basalt_cert.certificate.trust import Trust
    from basalt_cert.cli.issuing import issue_report
    from basalt_cert.files import require_writable
    from basalt_cert.reports.build import build_report

    private = [path for path in key or () if keys.is_private(path)]
    if len(private) > 1:
        raise InputError("--key names more than one private key, and a report has one signer")
    signing_key = keys.signing_key(next(iter(private), None))
    signers = keys.known_signers(path for path in key or () if path not in private)
    signers.setdefault(keys.key_id(signing_key.public_key()), "your own key")
    require_writable(out)
    built = build_report(Trust(signers, any_signer).read_all(certificates))
    if not built.sources:
        raise InputError(f"no certificate was found in {', '.join(map(str, certificates))}")
    issue_report(built, signing_key, out, as_json)
    if fail_under is not None:
        shares = [vendor.pass_percent for vendor in built.vendors if vendor.pass_percent is not None]
        status = Exit.VIOLATION if min(shares, default=100) < fail_under else Exit.HOLDS
        raise typer.Exit(status if shares else Exit.NO_CONCLUSION)
