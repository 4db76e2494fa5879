"""The `kcert` command. Each module parses, calls the library and prints.

They import the library inside their commands, so that `--help` loads neither NumPy nor a driver.
"""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from basalt_cert.cli import (
    audit,
    compare,
    contracts,
    devices,
    fleet,
    keys,
    prove,
    replay,
    report,
    run,
    sass,
    show,
    soak,
    verify,
)
from basalt_cert.cli.common import Exit
from basalt_cert.errors import AlteredError, InputError, KcertError
from basalt_cert.version import __version__

_STATUSES = "Exit status: 0 it holds, 1 a violation, 2 bad usage or input, 3 no conclusion."
_EXAMPLES = {
    "kcert": ("run", "run --stack torch", "run -- python train.py", "compare a.json b.json"),
    "run": (
        "run --stack torch --level quick",
        "run --stack my_kernels.py --op softmax",
        "run -- python train.py --steps 3",
        "run --model net.onnx",
    ),
    "replay": ("replay cert.json C-PRC-01/scatter_add/float16 --script bug.py",),
    "verify": ("verify cert.json --require training:bfloat16 --level standard --max-age 90d",),
    "compare": ("compare before.json after.json --html page.html",),
    "report": ("report reports/",),
    "fleet": ("fleet 'gpu[001-128]' --stack torch",),
    "soak": ("soak --duration 10m",),
}


def _examples(command: str) -> str:
    """Click leaves the lines after a backspace as they are."""
    lines = [f"  kcert {each}" for each in _EXAMPLES.get(command, ())]
    return "\n".join(["\b", "Examples:", *lines]) if lines else ""


app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=f"{_examples('kcert')}\n\n{_STATUSES}",
)
for command in (
    devices.devices,
    run.run,
    replay.replay,
    verify.verify,
    show.show,
    compare.compare,
    report.report,
    fleet.fleet,
    soak.soak,
    audit.audit,
    prove.prove,
):
    app.command(epilog=_examples(command.__name__))(command)
app.add_typer(contracts.app, name="contracts")
app.add_typer(keys.app, name="keys")
app.add_typer(sass.app, name="sass")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kcert {__version__}")
        raise typer.Exit


@app.callback()
def kcert(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Certify that a device's ML kernels compute what they claim."""
    if context.invoked_subcommand == "run":
        from basalt_cert.cli.settings_file import read_settings

        context.obj = read_settings()
        context.default_map = {"run": context.obj.defaults()}


def _interrupt_once(number: int, _: object) -> None:
    """Slurm sends its signal more than once, and a second would cut short the signing of what was done."""
    signal.signal(number, lambda *_: None)
    raise KeyboardInterrupt


def _spare_the_last_collection() -> None:
    """Python would search every object for cycles as it exits. Triton needs that, or it reports leaks."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    # Schedulers and closed terminals end us with these. Unwind as for Ctrl-C, so that no worker is left.
    for name in ("SIGTERM", "SIGHUP"):
        if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:
            signal.signal(getattr(signal, name), _interrupt_once)
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # or its threads spin while NumPy is imported
    atexit.register(_spare_the_last_collection)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kcert")
    except OSError as error:  # such as a full disk behind standard output
        print(
            f"kcert: {error.filename or 'cannot go on'}: {error.strerror or error}",
            file=sys.stderr,
            flush=True,
        )
        os._exit(Exit.BAD_INPUT)  # Python's own exit would flush, and fail, again.
    except KcertError as error:
        from basalt_cert.render.console import say

        say(f"kcert: {error}", "red", stderr=True)
        if isinstance(error, InputError):
            sys.exit(Exit.BAD_INPUT)
        sys.exit(Exit.VIOLATION if isinstance(error, AlteredError) else Exit.NO_CONCLUSION)
