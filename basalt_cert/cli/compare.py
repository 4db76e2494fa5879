from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import AnySigner, AsJson, Exit, TrustedKeys, gravest, print_json
from basalt_cert.errors import InputError

if TYPE_CHECKING:
    from basalt_cert.reports.compare import Comparison


def compare(
    certificates: Annotated[
        list[Path],
        typer.Argument(metavar="A B [C]...", help="Certificates, as JSON or HTML. A is the baseline."),
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the comparison as a page too.")
    ] = None,
    key: TrustedKeys = None,
    any_signer: AnySigner = False,
    as_json: AsJson = False,
) -> None:
    """Show what differs between certificates. They may be of two machines, or of one that was upgraded."""
    from basalt_cert.certificate.keys import known_signers
    from basalt_cert.certificate.trust import Trust
    from basalt_cert.files import write_over
    from basalt_cert.render.comparison import print_comparisons
    from basalt_cert.render.console import say
    from basalt_cert.render.html import comparison_page
    from basalt_cert.reports.compare import compare_all

    if len(certificates) < 2:
        raise InputError("give at least two certificates: kcert compare BASELINE OTHER")
    if html and html.exists() and _is_signed(html):
        raise InputError(
            f"{html}: is a signed page, and the comparison would overwrite it; name another file"
        )
    trust = Trust(known_signers(key or ()), any_signer)
    result = compare_all([trust.read(path) for path in certificates])
    if html:
        write_over(html, comparison_page(result).encode())
    if as_json:
        print_json(result)
    else:
        print_comparisons(result)
    if html:
        say(f"Wrote {html}", stderr=as_json)
    raise typer.Exit(gravest(set(map(comparison_status, result.comparisons))))


def comparison_status(comparison: "Comparison") -> Exit:
    if comparison.regressions:
        return Exit.VIOLATION
    return Exit.HOLDS if comparison.compared else Exit.NO_CONCLUSION


def _is_signed(path: Path) -> bool:
    from basalt_cert.certificate.store import read_envelope

    try:
        read_envelope(path)
    except InputError:
        return False
    return True
