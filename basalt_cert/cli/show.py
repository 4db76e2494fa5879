from enum import StrEnum
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, CertificateFile, print_json


class Format(StrEnum):
    text = "text"
    dsse = "dsse"


def show(
    certificate: CertificateFile,
    format: Annotated[
        Format, typer.Option(case_sensitive=False, help="What to convert it to.")
    ] = Format.text,
    as_json: AsJson = False,
) -> None:
    """Print a certificate, or convert it. An altered one is refused."""
    from basalt_cert.certificate.keys import known_signers
    from basalt_cert.certificate.store import read_certificate
    from basalt_cert.render.console import say
    from basalt_cert.render.terminal import print_certificate

    read = read_certificate(certificate)
    if format == Format.dsse:
        print_json(read.envelope.to_dsse())
    elif as_json:
        print(read.envelope.to_json(), end="")
    else:
        print_certificate(read.predicate, str(certificate))
        signer = read.envelope.signer_id
        who = known_signers().get(signer, "an unknown signer")
        say(f"Made {read.predicate.created}, signed by {who} ({signer})")
