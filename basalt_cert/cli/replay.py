from pathlib import Path
from typing import Annotated

import typer

from basalt_cert.cli.common import AsJson, CertificateFile, Exit, OwnContracts, OwnOps, Timeout, print_json
from basalt_cert.errors import InputError


def replay(
    certificate: CertificateFile,
    case: Annotated[str, typer.Argument(metavar="CASE", help="A case's ID, or the start of a witness's.")],
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a standalone reproducer.")
    ] = None,
    stack: Annotated[
        str | None, typer.Option(metavar="NAME[:MODE]|FILE.py", help="Run it on this stack instead.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="N|NAME", help="Run it on this device instead.")
    ] = None,
    contracts: OwnContracts = None,
    ops: OwnOps = None,
    timeout: Timeout = 30,
    as_json: AsJson = False,
) -> None:
    """Run one case of a certificate again."""
    from basalt_cert.certificate.store import read_certificate
    from basalt_cert.files import write_over
    from basalt_cert.processes import leaving_no_process
    from basalt_cert.render.console import say
    from basalt_cert.render.terminal import print_problem
    from basalt_cert.runs import replay as replaying

    predicate = read_certificate(certificate).predicate
    with leaving_no_process():
        if script and (text := replaying.stored_script(predicate, case)):
            write_over(script, text.encode())
            say(
                f"Wrote {script}. It is the certificate's own text, so read it before you run it.",
                stderr=as_json,
            )
            raise typer.Exit(Exit.VIOLATION)
        if not case.startswith("model/"):
            target = replaying.find_target(predicate, case, stack, device, contracts, ops or ())
            again = replaying.replay(predicate, target, device, timeout, script)
        elif script:
            raise InputError("there is no script for this call; `replay` without --script runs it")
        else:
            again = replaying.replay_model_call(predicate, case, stack, device, timeout)
    if as_json:
        print_json(again)
    else:
        print_problem(
            again.verdict, f"{again.case}  {again.stack} on {again.device}", again.diagnosis, again.witness
        )
        if again.recorded and again.verdict == "pass":
            say("      The certificate's failure does not show here.")
        elif again.recorded and again.witness and again.recorded.detail == again.witness.detail:
            say("      This is what the certificate recorded.")
        for note in again.notes:
            say(f"      {note}", "yellow")
    if script:
        say(
            f"Wrote {script}" if again.script else "No script was written: the case did not fail.",
            stderr=as_json,
        )
    raise typer.Exit({"pass": Exit.HOLDS, "fail": Exit.VIOLATION}.get(again.verdict, Exit.NO_CONCLUSION))
