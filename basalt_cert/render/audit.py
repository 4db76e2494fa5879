"""Audit results on a terminal."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from basalt_cert.render.console import console, row, say, table, text
from basalt_cert.sass.model import FileAudit, Finding, Repair

if TYPE_CHECKING:
    from basalt_cert.sass.editing import Assembly, Rescheduling

_STYLES = {"clean": "green", "hazards": "bold red", "corrupt": "red", "no_code": "dim"}
_SHOWN = 10  # Findings, problems and names for each file. The JSON has them all.


def print_audits(audits: Sequence[FileAudit]) -> None:
    if not audits:
        say("No NVIDIA machine code was found, so nothing was audited.", "yellow")
        return
    for audit in audits:
        _print_details(audit)
    numbers = ("Kernels", "Instructions", "Unchecked", "Errors", "Warnings")
    summary = table("File", "Verdict", "sm", *numbers, right=numbers)
    audits = with_clean_cubins_as_one(audits)
    names = [Path(audit.path).name for audit in audits]
    are_distinct = len(set(names)) == len(names)
    for name, audit in zip(names, audits, strict=True):
        counts = audit.kernels, audit.instructions, audit.unchecked, audit.errors, audit.warnings
        row(
            summary,
            name if are_distinct else audit.path,
            text(audit.verdict, _STYLES.get(audit.verdict, "yellow")),
            " ".join(arch.removeprefix("sm_") for arch in audit.architectures),
            *(f"{count:,}" for count in counts),
        )
    console().print(summary)


def with_clean_cubins_as_one(audits: Sequence[FileAudit]) -> list[FileAudit]:
    """A kernel cache holds hundreds, which would bury the libraries."""
    small = [audit for audit in audits if audit.verdict == "clean" and audit.path.endswith(".cubin")]
    if len(small) <= _SHOWN:
        return list(audits)
    counted = ("kernels", "instructions", "unchecked", "warnings")
    totals = {name: sum(getattr(audit, name) for audit in small) for name in counted}
    together = replace(small[0], path=f"{len(small):,} cubins", sha256=None, **totals)
    return [*(audit for audit in audits if audit not in small), together]


def _print_details(audit: FileAudit) -> None:
    findings = sorted(audit.findings, key=lambda finding: finding.severity)
    for finding in findings[:_SHOWN]:
        _print_finding(audit.path, finding)
    for problem in audit.problems[:_SHOWN]:
        say(f"{audit.path}: {problem}", "red", stderr=True)
    if hidden := len(findings[_SHOWN:]) + len(audit.problems[_SHOWN:]):
        say(f"{audit.path}: {hidden:,} more; --json lists them all")
    if names := [f"{name} ({count:,})" for name, count in audit.unchecked_names.items()]:
        more = f" and {len(names) - _SHOWN:,} more" if len(names) > _SHOWN else ""
        say(f"{audit.path}: not modelled, so unchecked: {', '.join(names[:_SHOWN])}{more}", "yellow")
    if audit.verdict == "not_run":
        say(f"{audit.path}: the time ran out; `kcert audit` on it goes on from there", "yellow")


def _print_finding(path: str, finding: Finding) -> None:
    style = "bold red" if finding.severity == "error" else "yellow"
    say(f"{finding.severity.upper()}  {finding.kind}  {finding.arch}  {finding.kernel}", style)
    say(f"      {finding.message}{f' ({finding.source})' if finding.source else ''}.")
    if finding.earlier_offset is not None:
        say(f"      {finding.earlier_offset:#06x}  {finding.earlier_instruction}")
    say(f"      {finding.offset:#06x}  {finding.instruction}")
    say(f"      in {', '.join(filter(None, (path, finding.place)))}", "dim")
    say("")


def print_repair(repair: Repair) -> None:
    for change in repair.changes:
        say(f"{change.kernel} {change.offset:#06x}: {change.description}")
    say(f"Issue cycles added: {repair.added_cycles:,}. Waits added: {repair.added_waits:,}.")
    if repair.changes:
        say("Only the audit's model has checked the copy; test it on a GPU before you rely on it.", "yellow")


def print_assembly(result: "Assembly") -> None:
    _print_outcome(result.audit, result.is_written, "; --allow-hazards writes it all the same")
    if result.moved and result.is_written:
        say(f"Instructions moved in {_some(result.moved)}. Debugging information was not updated.")
    if result.filled_in and result.is_written:
        say(f"Lines filled in: {result.filled_in:,}. Others adjusted: {result.adjusted:,}.")
        _print_evidence(result.audit)


def print_rescheduling(result: "Rescheduling") -> None:
    _print_outcome(result.audit, result.is_written, ", and control fields alone cannot mend that")
    if result.is_written:
        say(f"Stall cycles: {result.cycles_after:,}; the input had {result.cycles_before:,}.")
        _print_evidence(result.audit)


def _print_outcome(audit: FileAudit, is_written: bool, remedy: str) -> None:
    _print_details(audit)
    if is_written:
        outcome = f"Wrote {audit.path}: {audit.instructions:,} instructions. Audit: {audit.verdict}."
        say(outcome, _STYLES.get(audit.verdict, "yellow"))
    else:
        say(f"{audit.path} was not written: the audit finds hazards{remedy}.", "bold red")


def _print_evidence(audit: FileAudit) -> None:
    say(
        "Our schedules have run on sm_90 alone. Passing our own audit is not independent evidence.",
        "yellow",
    )


def _some(names: Sequence[str]) -> str:
    return names[0][:80] + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
