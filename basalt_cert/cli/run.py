from datetime import date
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import (
    REPORTS,
    AsJson,
    Contracts,
    Depth,
    Device,
    Exit,
    FailUnder,
    Level,
    NoAudit,
    Out,
    OwnContracts,
    OwnOps,
    Seed,
    SigningKey,
    Stacks,
    gravest,
)
from basalt_cert.errors import InputError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from basalt_cert.certificate.model import Predicate
    from basalt_cert.devices.model import Device as Found


def run(
    context: typer.Context,
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[-- COMMAND...]", help="Run this Python program, and judge its PyTorch calls."
        ),
    ] = None,
    device: Device = None,
    every_device: Annotated[bool, typer.Option("--all", help="Every usable device.")] = False,
    stack: Stacks = None,
    contract: Contracts = None,
    contracts: OwnContracts = None,
    ops: OwnOps = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.py|FILE.onnx", help="Judge every op call of this model; repeatable."),
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(metavar="NAME_OR_GLOB", help="Only these ops; repeatable.")
    ] = None,
    dtype: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only these dtypes; repeatable.")
    ] = None,
    shape: Annotated[
        list[str] | None, typer.Option(metavar="OP:AXIS=N,...", help="Try this shape too; repeatable.")
    ] = None,
    programs: Annotated[
        int,
        typer.Option(min=0, max=1_000_000, metavar="N", help="Judge N generated programs on each compiler."),
    ] = 0,
    level: Depth = Level.standard,
    seed: Seed = None,
    audit: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="Audit this machine code too; repeatable.")
    ] = None,
    no_audit: NoAudit = False,
    prove: Annotated[
        list[Path] | None, typer.Option(metavar="FILE.toml", help="Add this proof's result; repeatable.")
    ] = None,
    key: SigningKey = None,
    out: Out = REPORTS,
    fail_under: FailUnder = None,
    baseline: Annotated[
        Path | None, typer.Option(metavar="CERT", help="Exit 1 only for what is worse than there.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(
            min=0.1, metavar="SECONDS", help="Time limit of one kernel call: 30, or 600 if thorough."
        ),
    ] = None,
    stray_probes: Annotated[
        bool,
        typer.Option("--stray-probes", help="On a GPU too, try indices that point outside kcert's memory."),
    ] = False,
    strict: Annotated[
        bool,
        typer.Option(
            "--strict", help="A pass through a weaker declaration is a violation; a decline, no conclusion."
        ),
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=256,
            metavar="N",
            envvar="KCERT_JOBS",
            help="Workers and judges; by default from cores and memory.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Calibrate, run the contracts, audit, and sign a certificate."""
    from basalt_cert.certificate import keys
    from basalt_cert.cli.issuing import issue_certificate, status_of, strict_status
    from basalt_cert.cli.waivers import with_waivers
    from basalt_cert.files import require_writable
    from basalt_cert.processes import leaving_no_process
    from basalt_cert.render.console import progress_bars, say
    from basalt_cert.runs.run import Plan, certify, open_pool
    from basalt_cert.runs.searching import require_takers
    from basalt_cert.runs.settings import Selection, Settings, seed_or_fresh
    from basalt_cert.runs.subjects import is_onnx, model_subjects, subjects_for
    from basalt_cert.stacks.libraries import parse_stack
    from basalt_cert.worker.pool import default_jobs

    # What the command line says wins over what the settings file says against it.
    typed = {
        name
        for name in context.params
        if getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"
    }
    every_device &= "every_device" in typed or "device" not in typed
    device = None if "every_device" in typed and "device" not in typed else device
    no_audit &= "no_audit" in typed or "audit" not in typed
    audit = None if "no_audit" in typed and "audit" not in typed else audit
    if every_device and device is not None:
        raise InputError("give --device or --all, not both")
    if audit and no_audit:
        raise InputError("give --audit or --no-audit, not both")
    _check_early([*(audit or ()), *(ops or ()), *(model or ())], prove or [])
    if command:
        from basalt_cert.runs.programs import require_runnable

        require_runnable(command)
    selection = Selection(
        ops_files=tuple(str(path.resolve()) for path in ops or ()),
        own_contracts=str(contracts or ""),
        contracts=tuple(contract or ()),
        ops=tuple(op or ()),
        dtypes=tuple(dtype or ()),
        shapes=tuple(shape or ()),
    )
    specs = [parse_stack(name) for name in stack or ()]
    signing_key = keys.signing_key(key)
    earlier = _read_baseline(baseline, keys.key_id(signing_key.public_key())) if baseline else None
    require_writable(out)
    # An honest kernel can need minutes for a model-sized shape, as NumPy's float16 matmul does.
    seconds = timeout or (600 if level == Level.thorough else 30)
    settings = Settings(level.value, seed_or_fresh(seed), seconds, stray_probes)

    with leaving_no_process(), open_pool(jobs or default_jobs()) as pool:
        devices = _devices(device, every_device)
        runtimes = specs if any(map(is_onnx, model or ())) else []  # --stack then says what runs the file.
        has_stacks = (specs and not runtimes) or contract or not (model or command)
        subjects = subjects_for(devices, specs) if has_stacks else []
        models = model_subjects(model or (), devices, device is not None, runtimes)
        require_takers(subjects, selection.ops, programs)
        program = None
        if command:
            from basalt_cert.runs.programs import judge_program

            program = partial(
                judge_program, command, devices, settings.seed, selection.ops_files, is_quiet=as_json
            )
        plan = Plan(
            selection,
            subjects,
            settings,
            None if no_audit else audit or (),
            prove or (),
            models,
            programs,
            program,
        )
        with progress_bars() as progress:
            predicate = certify(plan, pool, progress, lambda hint: say(hint, "yellow", stderr=True))
    for finished in predicate.runs:
        if finished.device.id not in [chosen.id for chosen in devices]:
            say(f"{finished.stack.name} works on host arrays, so it ran on cpu.", "dim", stderr=True)
    predicate = with_waivers(
        predicate, context.obj.waiver, date.today(), partial(say, style="yellow", stderr=True)
    )
    issue_certificate(predicate, signing_key, out, as_json)

    statuses = {_gate(earlier, predicate, as_json)} if earlier else set()
    if not earlier or fail_under is not None:
        statuses.add(status_of(predicate, fail_under))
    if predicate.was_interrupted:
        statuses.add(Exit.NO_CONCLUSION)
    raise typer.Exit(gravest(statuses | ({strict_status(predicate, as_json)} if strict else set())))


def _devices(wanted: str | None, every_device: bool) -> "Sequence[Found]":
    from basalt_cert.render.console import say
    from basalt_cert.runs.discover import inventory_for
    from basalt_cert.worker.process import Worker

    with Worker() as worker:
        inventory = inventory_for(wanted or "0", worker)
    devices = inventory.usable if every_device else [inventory.pick(wanted or "0")]
    for unusable in inventory.unusable:
        say(f"Not usable: {unusable.id}: {unusable.problem}", "yellow", stderr=True)
    return devices


def _check_early(paths: list[Path], proofs: list[Path]) -> None:
    """A typo should not wait for the end of the run."""
    for path in paths:
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
    for path in proofs:
        from basalt_cert.proofs.prove import check_file

        check_file(path)


def _read_baseline(path: Path, own_signer: str) -> "Predicate":
    from basalt_cert.certificate.store import read_certificate
    from basalt_cert.certificate.trust import require_known

    certificate = read_certificate(path)
    require_known(path, certificate.envelope.signer_id, own_signer)
    return certificate.predicate


def _gate(baseline: "Predicate", predicate: "Predicate", as_json: bool) -> Exit:
    from basalt_cert.cli.compare import comparison_status
    from basalt_cert.render.comparison import print_gate
    from basalt_cert.reports.compare import compare

    comparison = compare(baseline, predicate, "this run")
    print_gate(comparison, stderr=as_json)
    if comparison.regressions or comparison.declines or comparison.newly_offered_failures:
        return Exit.VIOLATION
    return Exit.NO_CONCLUSION if predicate.unjudged - baseline.unjudged else comparison_status(comparison)
