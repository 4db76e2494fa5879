from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, Exit, gravest, print_json

STATUSES = {
    "proved": Exit.HOLDS,
    "tested": Exit.HOLDS,
    "refuted": Exit.VIOLATION,
    "unknown": Exit.NO_CONCLUSION,
    "refused": Exit.NO_CONCLUSION,
}


def prove(
    files: Annotated[list[Path], typer.Argument(metavar="FILE.toml...", help="Proof files.")],
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="Time limit of one file.")
    ] = 120,
    memory: Annotated[int, typer.Option(min=64, metavar="MIB", help="Memory limit of one file.")] = 2048,
    as_json: AsJson = False,
) -> None:
    """Prove kernels safe or equivalent. It reads CUDA, PTX, NKI and data movers, and needs no device."""
    from basalt_cert.proofs.prove import check_file, prove_file
    from basalt_cert.render.proofs import print_proofs

    for path in files:  # A typo in the last file should not wait for the first proof.
        check_file(path)
    proofs = []
    for path in files:
        proofs.append(prove_file(path, timeout, memory))
        if not as_json:
            print_proofs(proofs[-1:])
    if as_json:
        print_json({"proofs": proofs})
    raise typer.Exit(gravest({STATUSES[proof.verdict] for proof in proofs}))
