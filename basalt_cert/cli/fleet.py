import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from basalt_cert.cli.common import (
    REPORTS,
    AsJson,
    Contracts,
    Exit,
    Level,
    NoAudit,
    Out,
    Seed,
    SigningKey,
    Stacks,
    gravest,
    seconds_in,
)
from basalt_cert.errors import InputError

if TYPE_CHECKING:
    from basalt_cert.certificate.report_model import Fleet, Report


def fleet(
    nodes: Annotated[
        str | None, typer.Argument(metavar="[NODES]", help="A node set, such as 'gpu[001-128]'.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="N|NAME", help="Only this device of each node.")
    ] = None,
    stack: Stacks = None,
    contract: Contracts = None,
    level: Annotated[Level | None, typer.Option(case_sensitive=False, help="How many cases.")] = None,
    seed: Seed = None,
    no_audit: NoAudit = False,
    soak: Annotated[
        str | None, typer.Option(metavar="TIME", help="Soak for this long, in place of a run.")
    ] = None,
    retry: Annotated[
        Path | None, typer.Option(metavar="REPORT", help="Run again on the nodes that this report lacks.")
    ] = None,
    remote_command: Annotated[
        str, typer.Option(metavar="COMMAND", help="The shell command that starts kcert on a node.")
    ] = "kcert",
    ssh_option: Annotated[
        list[str] | None,
        typer.Option("--ssh-option", "-o", metavar="NAME=VALUE", help="As ssh's -o; repeatable."),
    ] = None,
    fanout: Annotated[int, typer.Option(min=1, max=1024, metavar="N", help="Nodes at a time.")] = 64,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Time limit of one node, besides any soak.")
    ] = "30m",
    connect_timeout: Annotated[str, typer.Option(metavar="TIME", help="Time limit of connecting.")] = "15s",
    accept_changed_keys: Annotated[
        bool, typer.Option("--accept-changed-keys", help="Enrol anew a node whose key has changed.")
    ] = False,
    key: SigningKey = None,
    out: Out = REPORTS,
    as_json: AsJson = False,
) -> None:
    """Certify many machines over ssh, and issue one report."""
    from basalt_cert.certificate import keys
    from basalt_cert.certificate.report_model import Fleet
    from basalt_cert.certificate.trust import Trust
    from basalt_cert.cli.issuing import issue_report
    from basalt_cert.files import require_writable
    from basalt_cert.render.console import progress_bars, say
    from basalt_cert.reports.build import build_report
    from basalt_cert.runs.fleet.collect import collect
    from basalt_cert.runs.fleet.ssh import Ssh, node_names
    from basalt_cert.runs.settings import seed_or_fresh

    signing_key = keys.signing_key(key)
    if retry:
        if any((device, stack, contract, level, seed is not None, no_audit, soak)):
            raise InputError(
                "--retry runs what the report ran; leave out the options that choose what to run"
            )
        before, out = _fleet_in(retry, keys.key_id(signing_key.public_key())), retry.parent
    elif nodes:
        seed = seed_or_fresh(seed)
        arguments = _arguments(device, stack or [], contract or [], level, no_audit, soak)
        before = Fleet(seed=seed, arguments=(*arguments, f"--seed={seed}"), nodes=())
    else:
        raise InputError("name the nodes, as in: kcert fleet 'gpu[001-128]'")
    names = node_names(nodes) if nodes else [node.name for node in before.missing]
    seconds = seconds_in(timeout, "--timeout") + _soak_seconds(before.arguments)
    ssh = Ssh(
        remote_command, ssh_option or (), fanout, seconds, seconds_in(connect_timeout, "--connect-timeout")
    )
    require_writable(out)

    with progress_bars() as progress:
        after = collect(before, names, ssh, out, accept_changed_keys, progress)
    # Each of these was admitted as it arrived. One whose node has since been enrolled anew is marked.
    trust = Trust(keys.known_signers(), anyone=True)
    report = build_report((trust.read(out / n.standing) for n in after.nodes if n.standing), after)
    path = issue_report(report, signing_key, out, as_json)
    if after.missing:
        say(
            f"To try those again (add your ssh options): kcert fleet --retry {shlex.quote(str(path))}",
            stderr=as_json,
        )
    raise typer.Exit(_status(report, after))


def _arguments(
    device: str | None,
    stacks: list[str],
    contracts: list[str],
    level: Level | None,
    no_audit: bool,
    soak: str | None,
) -> list[str]:
    chosen = [*([f"--device={device}"] if device else []), *(f"--stack={stack}" for stack in stacks)]
    if soak:
        if contracts or level or len(stacks) > 1:
            raise InputError("--soak takes one stack, and neither --contract nor --level")
        return ["soak", f"--duration={seconds_in(soak, '--soak'):.1f}", *chosen]
    chosen += [f"--contract={contract}" for contract in contracts]
    return [
        "run",
        *["--all"] * (not device),
        *chosen,
        f"--level={level or Level.standard}",
        *["--no-audit"] * no_audit,
    ]


def _soak_seconds(arguments: tuple[str, ...]) -> float:
    return sum(float(each.partition("=")[2]) for each in arguments if each.startswith("--duration="))


def _fleet_in(path: Path, own_signer: str) -> "Fleet":
    from basalt_cert.certificate.store import SignedReport, read_signed
    from basalt_cert.certificate.trust import require_known

    read = read_signed(path)
    require_known(path, read.envelope.signer_id, own_signer)
    if not isinstance(read, SignedReport) or not read.report.fleet:
        raise InputError(f"{path}: is not a report that `kcert fleet` wrote")
    return read.report.fleet


def _status(report: "Report", fleet: "Fleet") -> Exit:
    def any_check(*verdicts: str) -> bool:
        return any(vendor.counts[verdict] for vendor in report.vendors for verdict in verdicts)

    violated = any_check("fail") or report.odd_devices or any(n.status == "key_changed" for n in fleet.nodes)
    unsure = fleet.missing or any_check("error", "uncalibrated") or not any_check("pass")
    return gravest(
        {status for status, so in ((Exit.VIOLATION, violated), (Exit.NO_CONCLUSION, unsure)) if so}
    )
