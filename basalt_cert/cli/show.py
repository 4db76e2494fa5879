from enum import StrEnum
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, CertificateFile, print_json
from basalt_cert.errors import InputError


class Format(StrEnum):
    text = "text"
    dsse = "dsse"
    junit = "junit"
    csv = "csv"
    markdown = "markdown"


def show(
    certificate: CertificateFile,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="What to convert it to.")
    ] = Format.text,
    as_json: AsJson = False,
) -> None:
    """Print a certificate or a report, or convert it. An altered one is refused."""
    from basalt_cert.certificate.keys import known_signers
    from basalt_cert.certificate.store import Certificate, read_signed
    from basalt_cert.render.console import say
    from basalt_cert.render.exports import EXPORTS, to_markdown
    from basalt_cert.render.report import print_report
    from basalt_cert.render.terminal import print_certificate

    if as_json and format in EXPORTS:
        raise InputError(f"give --json or --format {format}, not both")
    read = read_signed(certificate)
    signer = read.envelope.signer_id
    signed_by = f"signed by {known_signers().get(signer, 'an unknown signer')} ({signer})"
    if format == Format.dsse:
        print_json(read.envelope.to_dsse())
    elif as_json:
        print(read.envelope.to_json(), end="")
    elif format in EXPORTS:
        if not isinstance(read, Certificate):
            raise InputError(
                f"{certificate}: is a vendor report, and only a certificate converts to {format}"
            )
        is_markdown = format == Format.markdown
        print(
            to_markdown(read.predicate, signed_by) if is_markdown else EXPORTS[format](read.predicate), end=""
        )
    elif isinstance(read, Certificate):
        print_certificate(read.predicate, str(certificate))
        say(f"Made {read.predicate.created}, {signed_by}")
    else:
        print_report(read.report)
        say(f"Made {read.report.created}, {signed_by}")
