from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import AsJson, Exit, OwnContracts, Timeout
from basalt_cert.errors import InputError

if TYPE_CHECKING:
    from basalt_cert.certificate.model import Predicate


class Level(StrEnum):
    quick = "quick"
    standard = "standard"
    thorough = "thorough"


def run(
    device: Annotated[
        str | None, typer.Option(metavar="N|NAME", help="A device's number, ID or name.  [default: 0]")
    ] = None,
    every_device: Annotated[bool, typer.Option("--all", help="Every usable device.")] = False,
    stack: Annotated[
        list[str] | None, typer.Option(metavar="NAME[:MODE]|FILE.py", help="What to certify; repeatable.")
    ] = None,
    contract: Annotated[
        list[str] | None, typer.Option(metavar="ID_OR_GLOB", help="Only these contracts; repeatable.")
    ] = None,
    contracts: OwnContracts = None,
    level: Annotated[Level, typer.Option(case_sensitive=False, help="How many cases.")] = Level.standard,
    seed: Annotated[
        int | None,
        typer.Option(min=0, max=2**53 - 1, metavar="N", help="Seed of the fresh cases; new each run."),
    ] = None,
    key: Annotated[
        Path | None, typer.Option(metavar="PRIVATE.pem", help="Sign with this key, not your own.")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the certificate goes.")] = Path("reports"),
    fail_under: Annotated[
        float | None,
        typer.Option(
            min=0, max=100, metavar="PERCENT", help="Exit 1 for a score below this, not for any failure."
        ),
    ] = None,
    timeout: Timeout = 30,
    stray_probes: Annotated[
        bool,
        typer.Option("--stray-probes", help="On a GPU too, try indices that point outside kcert's memory."),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Calibrate, run the contracts and sign a certificate."""
    from dataclasses import replace

    from basalt_cert.certificate import keys, store
    from basalt_cert.certificate.page import sign_page
    from basalt_cert.contract.loader import load_suite, select
    from basalt_cert.files import require_writable
    from basalt_cert.render.console import progress_bars, say
    from basalt_cert.render.html import certificate_page
    from basalt_cert.render.terminal import MAX_PROBLEMS, print_certificate
    from basalt_cert.runner.discover import inventory_for
    from basalt_cert.runner.run import Plan, certify
    from basalt_cert.runner.settings import Settings
    from basalt_cert.runner.subjects import subjects_for
    from basalt_cert.runner.worker import Worker
    from basalt_cert.stacks.catalogue import parse_stack

    if every_device and device is not None:
        raise InputError("give --device or --all, not both")
    suite = load_suite(contracts)
    selected, specs = select(suite, contract or ()), [parse_stack(name) for name in stack or ()]
    signing_key = keys.read_private(key) if key else keys.own_key()
    require_writable(out)
    settings = Settings(level.value, call_seconds=timeout, stray=stray_probes)
    settings = settings if seed is None else replace(settings, seed=seed)

    with Worker() as worker:
        inventory = inventory_for(device or "0", worker)
        devices = inventory.usable if every_device else [inventory.pick(device or "0")]
        for unusable in inventory.unusable:
            say(f"Not usable: {unusable.id}: {unusable.problem}", "yellow", stderr=True)
        with progress_bars() as progress:
            predicate = certify(
                Plan(suite, selected, subjects_for(devices, specs), settings), worker, progress
            )

    certificate = store.sign(predicate, signing_key)
    texts = {
        ".json": certificate.envelope.to_json(),
        ".html": sign_page(certificate_page(certificate), certificate.envelope, signing_key),
    }
    first = predicate.runs[0]
    paths = store.write_together(
        out, store.file_stem(f"{first.vendor} {first.device.name}", predicate.created), texts
    )
    if as_json:
        print(texts[".json"], end="")
    else:
        print_certificate(predicate, str(paths[0]), MAX_PROBLEMS)
    for finished in predicate.runs:
        if finished.device.id not in [chosen.id for chosen in devices]:
            say(f"{finished.stack.name} works on host arrays, so it ran on cpu.", "dim", stderr=True)
    for path in paths:
        say(f"Wrote {path}", stderr=as_json)
    raise typer.Exit(exit_status(predicate, fail_under))


def exit_status(predicate: "Predicate", fail_under: float | None) -> Exit:
    verdicts = {check.verdict for run in predicate.runs for _, check in run.checks()}
    if fail_under is None:
        violated = "fail" in verdicts
    else:
        violated = any(v.pass_percent is not None and v.pass_percent < fail_under for v in predicate.vendors)
    if violated:
        return Exit.VIOLATION
    unsharp = any(
        c.calibration.kernels and not c.calibration.calibrated for r in predicate.runs for c in r.contracts
    )
    if unsharp or verdicts & {"error", "uncalibrated"} or not verdicts & {"pass", "fail"}:
        return Exit.NO_CONCLUSION
    return Exit.HOLDS
