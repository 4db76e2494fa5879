from typing import Annotated

import typer

from basalt_cert.cli.common import (
    REPORTS,
    AsJson,
    Device,
    Exit,
    Out,
    Seed,
    SigningKey,
    Timeout,
    gravest,
    seconds_in,
)
from basalt_cert.errors import InputError


def soak(
    device: Device = None,
    duration: Annotated[
        str, typer.Option(metavar="TIME", help="How long, such as 45s, 10m or 1h30m.")
    ] = "10m",
    stack: Annotated[
        str | None, typer.Option(metavar="NAME[:MODE]|FILE.py", help="Whose matmul to run.")
    ] = None,
    seed: Seed = None,
    key: SigningKey = None,
    out: Out = REPORTS,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Hunt for silent data corruption. Ctrl-C signs what was done."""
    from basalt_cert.certificate.keys import signing_key
    from basalt_cert.cli.issuing import issue_certificate, status_of
    from basalt_cert.files import require_writable
    from basalt_cert.processes import leaving_no_process
    from basalt_cert.render.console import progress_bars
    from basalt_cert.runs import soak as soaking
    from basalt_cert.runs.discover import inventory_for
    from basalt_cert.runs.settings import Settings, seed_or_fresh
    from basalt_cert.runs.subjects import subjects_for
    from basalt_cert.stacks.libraries import parse_stack
    from basalt_cert.worker.process import Worker

    if stack and stack.lower() == "all":
        raise InputError("a soak runs one stack; name it")
    seconds, specs = seconds_in(duration, "--duration"), [parse_stack(stack)] if stack else []
    signer = signing_key(key)
    require_writable(out)
    with Worker() as worker:
        chosen = inventory_for(device or "0", worker).pick(device or "0")
    # On a GPU the last default stack is a tuned library, which loads the card as real work does.
    subject = subjects_for([chosen], specs)[0 if chosen.kind == "cpu" else -1]
    with leaving_no_process(), progress_bars() as progress:
        predicate = soaking.soak(
            subject, seconds, Settings(seed=seed_or_fresh(seed), call_seconds=timeout), progress
        )
    issue_certificate(predicate, signer, out, as_json)
    raise typer.Exit(
        gravest({status_of(predicate), Exit.HOLDS if predicate.complete else Exit.NO_CONCLUSION})
    )
