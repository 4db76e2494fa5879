"""A certificate in the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from basalt_cert.certificate.model import (
    Calibration,
    Check,
    ContractResult,
    Predicate,
    Run,
    Soak,
    VendorScore,
    Verdict,
    Witness,
)
from basalt_cert.render import words
from basalt_cert.render.audit import print_audits
from basalt_cert.render.console import console, fitted, indented, row, say, table, text
from basalt_cert.render.proofs import print_proofs

MAX_PROBLEMS = 12  # shown after a run; `show` prints them all

_STYLES: dict[Verdict, str] = {
    "pass": "green",
    "fail": "bold red",
    "error": "bold magenta",
    "uncalibrated": "bold yellow",
    "unsupported": "dim",
    "not_run": "dim",
}


def label(verdict: Verdict) -> Text:
    return text(words.LABELS[verdict], _STYLES[verdict])


def print_certificate(predicate: Predicate, path: str, limit: int | None = None) -> None:
    out = console()
    for run in predicate.runs:
        _print_run(out, predicate, run)
    problems = list(words.problems(predicate.runs))
    shown = problems if limit is None else _varied(problems, limit)
    for run, contract, check in shown:
        out.print()
        print_problem(
            check.verdict,
            f"{contract}  {check.op}  {check.dtype}  {run.title}",
            check.diagnosis,
            check.witness,
        )
        if check.witness:
            say(f"      {words.replay_command(path, predicate, run, check.witness.case)}", "cyan")
    if len(shown) < len(problems):
        out.print()
        say(f"{len(problems) - len(shown)} more like these; `kcert show` and the page have them all.")
    for soak in predicate.soaks:
        _print_soak(out, soak, path, limit)
    for audit in predicate.audits:
        out.print()
        out.print(text(audit.title, "bold"))
        print_audits(audit.files)
        out.print(text(words.audit_calibration(audit), "dim" if audit.calibrated else "yellow"))
    if predicate.proofs:
        out.print()
        print_proofs(predicate.proofs)
    print_scores(out, predicate.vendors)
    _print_footnotes(out, predicate)


def _varied(problems: list[tuple[Run, str, Check]], limit: int) -> list[tuple[Run, str, Check]]:
    """One of each op before a second of any, so that one broken kernel does not fill the screen."""
    seen: Counter[object] = Counter()
    ranks = []
    for run, _, check in problems:
        seen[run.title, check.op] += 1
        ranks.append(seen[run.title, check.op])
    return [problems[i] for i in sorted(sorted(range(len(problems)), key=ranks.__getitem__)[:limit])]


def print_problem(verdict: Verdict, heading: str, diagnosis: str, witness: Witness | None) -> None:
    out = console()
    out.print(label(verdict), text(heading, "bold"), sep="  ")
    for line in words.explanation(diagnosis, witness):
        out.print(indented(text(line)))


def _print_run(out: Console, predicate: Predicate, run: Run) -> None:
    out.print()
    driver = f", {run.device.driver}" if run.device.driver else ""
    out.print(text(run.title, "bold"), text(f"({run.device.name}{driver})"))
    titles = {contract.id: contract.title for contract in predicate.contracts}
    grid = table("Contract", "", "Calibrated", "Passed", "Cases", "Verdict", right=("Passed", "Cases"))
    chosen = [contract for contract in run.contracts if contract.calibration != Calibration()]
    for contract in chosen:
        cases = sum(check.cases for check in contract.checks)
        calibrated = text("yes") if contract.calibration.calibrated else text("NO", _STYLES["uncalibrated"])
        row(
            grid,
            contract.id,
            titles.get(contract.id, ""),
            calibrated,
            _passed(contract),
            f"{cases:,}",
            label(contract.verdict),
        )
    out.print(fitted(grid, out, "", "Cases"))
    if run.coarse:
        out.print(text(words.COARSE, "dim"))
    for contract in chosen:
        if contract.calibration.note:
            out.print(text(f"{contract.id}: {contract.calibration.note}", "yellow"))
    if declined := [
        (c, check) for c, check in run.checks() if check.verdict == "unsupported" and check.diagnosis
    ]:
        contract_id, check = declined[0]
        first = f"{contract_id} {check.op} {check.dtype}: {check.diagnosis}"
        out.print(
            text(f"{len(declined)} checks could not be finished, and lower the coverage. {first}", "yellow")
        )


def _passed(contract: ContractResult) -> str:
    verdicts = Counter(check.verdict for check in contract.checks)
    judged = verdicts["pass"] + verdicts["fail"] + verdicts["error"]
    return f"{verdicts['pass']}/{judged}" if judged else "-"


def _print_soak(out: Console, soak: Soak, path: str, limit: int | None) -> None:
    out.print()
    out.print(text(soak.title, "bold"), text(f"({soak.device.name})"))
    out.print(text(words.soak_summary(soak)))
    for event in soak.events[:limit]:
        out.print()
        print_problem(
            "error" if event.kind == "error" else "fail", words.event_heading(event), "", event.witness
        )
        say(f"      {words.replay_words(path, event.witness.case)}", "cyan")


def print_scores(out: Console, vendors: Sequence[VendorScore], always_parts: bool = False) -> None:
    out.print()
    grid = table("Vendor", "Pass", "Strict", "Coverage", "Checks", right=("Pass", "Strict", "Coverage"))
    for vendor in vendors:
        for score in (vendor, *(vendor.parts if always_parts or len(vendor.parts) > 1 else ())):
            style, name = ("bold", score.name) if score is vendor else ("", f"  {score.name}")
            row(
                grid,
                text(name, style),
                *(text(share, style) for share in words.shares(score)),
                words.counts(score),
            )
    out.print(fitted(grid, out, "Checks"))
    for vendor in filter(words.what_ran, vendors):
        out.print(text(f"{vendor.name}: {words.what_ran(vendor)}", "dim"))


def _print_footnotes(out: Console, predicate: Predicate) -> None:
    if predicate.audit_note:
        out.print(text(predicate.audit_note, "dim"))
    if not predicate.complete:
        out.print(text(words.partial(predicate), "yellow"))
    level = f"Level {predicate.level}, seed" if predicate.runs else "Seed"
    variables = "".join(f", {name}={value}" for name, value in predicate.environment.variables.items())
    out.print(text(f"{level} {predicate.seed}, {predicate.seconds:g} s{variables}", "dim"))
