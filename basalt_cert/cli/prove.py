import re
import sys
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, Exit, gravest, print_json
from basalt_cert.errors import InputError

STATUSES = {
    "proved": Exit.HOLDS,
    "tested": Exit.HOLDS,
    "refuted": Exit.VIOLATION,
    "unknown": Exit.NO_CONCLUSION,
    "refused": Exit.NO_CONCLUSION,
}


def prove(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE.toml... | -- COMMAND...",
            help="Proof files, or a Python program that launches Triton kernels.",
        ),
    ],
    timeout: Annotated[
        float, typer.Option(min=0.1, max=1e6, metavar="SECONDS", help="Time limit of one file or launch.")
    ] = 120,
    memory: Annotated[
        int, typer.Option(min=64, metavar="MIB", help="Memory limit of one file or launch.")
    ] = 2048,
    arch: Annotated[
        str | None,
        typer.Option(metavar="sm_NN", help="What a command's kernels are compiled for.  [default: sm_90]"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Prove kernels safe or equivalent. It reads CUDA, PTX, Triton, NKI and data movers, with no device."""
    from basalt_cert.proofs.prove import check_file, prove_file
    from basalt_cert.proofs.triton.command import prove_command
    from basalt_cert.render.proofs import print_proofs

    files, command = _files_and_command(words)
    if arch and not (command and re.fullmatch(r"sm_(8[0-9]|90|1[0-2][0-9])[af]?", arch)):
        raise InputError("--arch is for a command, and is sm_80 or later; a proof file has a key `arch`")
    for path in files:  # A typo in the last file should not wait for the first proof.
        check_file(path)
    proofs = []
    launches = prove_command(command, arch or "sm_90", timeout, memory) if command else ()
    for proof in chain((prove_file(path, timeout, memory) for path in files), launches):
        proofs.append(proof)
        if not as_json:
            print_proofs(proofs[-1:])
    if as_json:
        print_json({"proofs": proofs})
    raise typer.Exit(gravest({STATUSES[proof.verdict] for proof in proofs}))


def _files_and_command(words: list[str]) -> tuple[list[Path], list[str]]:
    """The parser drops the `--`, so it is looked for in the command line itself."""
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    if command and command[0].endswith(".toml"):  # `--` may also just end the options.
        command = []
    elif re.fullmatch(r"python[\d.]*|pytest", Path(words[0]).name):  # That is plain without a `--`.
        command = words
    files = words[: len(words) - len(command)]
    if script := next((word for word in files if word.endswith(".py")), None):
        raise InputError(
            f"{script} is no proof file; to prove its launches, run: kcert prove -- python {script}"
        )
    return list(map(Path, files)), command
