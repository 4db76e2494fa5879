from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import AsJson, Exit, gravest, print_json
from basalt_cert.errors import InputError

if TYPE_CHECKING:
    from basalt_cert.sass.model import FileAudit

_STATUSES = {"clean": Exit.HOLDS, "hazards": Exit.VIOLATION, "corrupt": Exit.BAD_INPUT}


def audit(
    paths: Annotated[
        list[Path] | None,
        typer.Argument(
            metavar="[PATH]...",
            help="Cubins, fatbins, libraries, wheels or folders. Default: what is installed.",
        ),
    ] = None,
    arch: Annotated[
        str | None, typer.Option(metavar="sm_NN", help="Only this architecture, with its a and f variants.")
    ] = None,
    repair: Annotated[
        Path | None, typer.Option(metavar="OUT", help="Write a copy of one cubin with its hazards mended.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check the scheduling control bits of NVIDIA machine code. Needs no GPU."""
    from basalt_cert.render.audit import print_audits
    from basalt_cert.render.console import progress_bars
    from basalt_cert.sass.audit import audit_installed, audit_paths

    if repair:
        if not paths or len(paths) > 1:
            raise InputError("--repair takes one cubin: kcert audit kernel.cubin --repair mended.cubin")
        raise typer.Exit(_repair(paths[0], repair, as_json))
    with progress_bars() as progress:
        audits = audit_paths(paths, arch, None, progress) if paths else audit_installed(arch, None, progress)
    if as_json:
        print_json({"files": audits})
    else:
        print_audits(audits)
    raise typer.Exit(_status(audits))


def _status(audits: "list[FileAudit]") -> Exit:
    verdicts = {audit.verdict for audit in audits} - {"no_code"} or {"no_code"}
    return gravest({_STATUSES.get(verdict, Exit.NO_CONCLUSION) for verdict in verdicts})


def _repair(source: Path, target: Path, as_json: bool) -> Exit:
    """The status and the results are those of the copy."""
    from basalt_cert.render.audit import print_audits, print_repair
    from basalt_cert.sass.audit import audit_paths
    from basalt_cert.sass.repair import repair_file

    repair = repair_file(source, target)
    audits = audit_paths([target])
    if as_json:
        print_json({"files": audits, "repair": repair})
    else:
        print_repair(repair)
        print_audits(audits)
    return _status(audits)
