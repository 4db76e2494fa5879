import gc
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import AsJson, Exit, print_json
from basalt_cert.errors import InputError, unknown

if TYPE_CHECKING:
    from basalt_cert.sass.model import FileAudit

app = typer.Typer(
    help="Edit NVIDIA machine code as text, and schedule it. Needs no GPU.", no_args_is_help=True
)

_MAX_INPUT_BYTES = 64 << 20

Cubin = Annotated[Path, typer.Argument(metavar="IN.cubin", help="One cubin, for sm_75 to sm_121.")]
NewCubin = Annotated[Path, typer.Option("--output", "-o", metavar="OUT.cubin", help="Where the cubin goes.")]


@app.callback()
def _collect_garbage_seldom() -> None:
    # A large listing is millions of tuples that live to the end. Searching them takes a fifth of the time.
    gc.set_threshold(1_000_000)


@app.command()
def disassemble(
    cubin: Cubin,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT.sass", help="Default: standard output.")
    ] = None,
) -> None:
    """Write a cubin as text that can be edited."""
    from basalt_cert.files import write_over
    from basalt_cert.sass.assembler.disassemble import disassemble_file
    from basalt_cert.sass.opening import require_other_file

    if output:
        require_other_file(cubin, output)
        write_over(output, disassemble_file(cubin).encode())
    else:
        print(disassemble_file(cubin), end="")


@app.command()
def assemble(
    text: Annotated[Path, typer.Argument(metavar="IN.sass", help="As `disassemble` wrote it, and edited.")],
    output: NewCubin,
    allow_hazards: Annotated[
        bool, typer.Option("--allow-hazards", help="Write the cubin even if the audit finds errors.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Turn the text back into a cubin, and audit it."""
    from basalt_cert.render.audit import print_assembly
    from basalt_cert.sass.editing import assemble_file

    result = assemble_file(text, output, allow_hazards)
    (print_json if as_json else print_assembly)(result)
    raise typer.Exit(_status(result.audit, result.is_written))


@app.command()
def encode(arch: Annotated[str, typer.Option(metavar="sm_NN", help="The architecture.")]) -> None:
    """Print the bits of each instruction on standard input, as 32 hex digits."""
    from basalt_cert.render.console import printable
    from basalt_cert.sass.architectures import known_architectures
    from basalt_cert.sass.cubin import arch_name, parse_arch
    from basalt_cert.sass.encoder.lines import encode_lines

    if parse_arch(arch) not in known_architectures():
        raise InputError(unknown("architecture", arch, map(arch_name, known_architectures())))
    results = encode_lines(_standard_input().split("\n"), parse_arch(arch))
    for line, word in results:
        if isinstance(word, int):
            print(f"{word:032x}")
        else:
            print(printable(f"refused: line {line}, column {word.column + 1}: {word}"))
    raise typer.Exit(Exit.HOLDS if all(isinstance(word, int) for _, word in results) else Exit.BAD_INPUT)


@app.command()
def schedule(cubin: Cubin, output: NewCubin, as_json: AsJson = False) -> None:
    """Discard a cubin's control fields and work them out anew. No instruction moves."""
    from basalt_cert.render.audit import print_rescheduling
    from basalt_cert.sass.editing import schedule_file

    result = schedule_file(cubin, output)
    (print_json if as_json else print_rescheduling)(result)
    raise typer.Exit(_status(result.audit, result.is_written))


def _status(audit: "FileAudit", is_written: bool) -> Exit:
    if not is_written:
        return Exit.VIOLATION
    return Exit.NO_CONCLUSION if audit.unchecked else Exit.HOLDS


def _standard_input() -> str:
    """By way of a file, so that a pipe's UTF-16 or CRLF reads as any file's does."""
    from basalt_cert.files import read_text

    if len(data := sys.stdin.buffer.read(_MAX_INPUT_BYTES + 1)) > _MAX_INPUT_BYTES:
        raise InputError(f"standard input: larger than the limit of {_MAX_INPUT_BYTES >> 20} MiB")
    with tempfile.TemporaryDirectory(prefix="kcert-sass-") as folder:
        Path(folder, "input").write_bytes(data)
        return read_text(Path(folder, "input"), _MAX_INPUT_BYTES, errors="replace")
