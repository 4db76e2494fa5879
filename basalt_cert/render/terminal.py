"""A certificate in the terminal."""

from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from basalt_cert.certificate.model import ContractResult, ModelRun, Predicate, Run, Soak, VendorScore
from basalt_cert.diagnose.defects import Defect
from basalt_cert.judge.results import Calibration, Check, Verdict, Witness
from basalt_cert.render import deciding, words
from basalt_cert.render.audit import print_audits
from basalt_cert.render.console import console, fitted, indented, row, say, table, text
from basalt_cert.render.proofs import print_proofs

MAX_PROBLEMS = 12  # defects shown after a run; `show` prints them all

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


def _severity(check: Check) -> Text:
    if not check.severity:
        return label(check.verdict)
    return text(check.severity.upper(), "bold red" if check.severity == "wrong" else "bold yellow")


def print_certificate(predicate: Predicate, path: str, limit: int | None = None) -> None:
    out = console()
    for run in predicate.runs:
        defects = words.run_defects(run)
        _print_defects(out, predicate, run, defects, path, limit)
        if not run.problem and (limit is None or not defects):
            _print_contracts(out, predicate, run)
        _print_sharpness(out, [check for _, check in run.checks()])
        for note in words.run_notes(run):
            out.print(text(note, "yellow"))
    for soak in predicate.soaks:
        _print_soak(out, soak, path, limit)
    for model in predicate.models:
        _print_model(out, model, path, limit)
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


def _print_defects(
    out: Console, predicate: Predicate, run: Run, defects: Sequence[Defect], path: str, limit: int | None
) -> None:
    out.print()
    out.print(text(words.defects_heading(run, defects), "bold red" if defects else "bold"))
    driver = f", {run.device.driver}" if run.device.driver else ""
    out.print(text(words.whose_fault(run) if defects else f"{run.device.name}{driver}", "dim"))
    deciding.print_fitness(out, deciding.worth_showing(run, predicate))
    for number, defect in enumerate(defects[:limit], start=1):
        contract, check = defect.checks[0]
        out.print()
        title = [text(f"{number}."), _severity(check)]
        out.print(
            *title, text(words.defect_title(defect), "bold"), text(f" {', '.join(defect.contracts)}", "dim")
        )
        if check.witness:
            for line in (
                words.explanation(check.diagnosis, check.witness)[1:]
                + check.witness.traceback.splitlines()[-3:]
            ):
                out.print(indented(text(line), 3))
            if advice := deciding.advice(defect, run, predicate):
                out.print(indented(text(advice), 3))
            say(
                f"   {words.replay_command(path, predicate, run, f'{contract}/{check.op}/{check.dtype}')}",
                "cyan",
            )
    if hidden := len(defects[limit:]) if limit else 0:
        out.print()
        say(f"{hidden} more; `kcert show` and the page have them all.")


def _print_sharpness(out: Console, checks: Sequence[Check]) -> None:
    if sharpness := words.sharpness(checks):
        out.print(text(sharpness))
    for note in words.judging_notes(checks):
        out.print(text(note, "dim"))


def print_problem(verdict: Verdict, heading: str, diagnosis: str, witness: Witness | None) -> None:
    out = console()
    out.print(label(verdict), text(heading, "bold"), sep="  ")
    for line in words.explanation(diagnosis, witness):
        out.print(indented(text(line)))
    for line in filter(None, [witness.inputs, *witness.traceback.splitlines()]) if witness else ():
        out.print(indented(text(line, "dim")))


def _print_contracts(out: Console, predicate: Predicate, run: Run) -> None:
    out.print()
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


def _print_model(out: Console, model: ModelRun, path: str, limit: int | None) -> None:
    failures = words.model_failures(model)
    out.print()
    out.print(text(words.model_heading(model), "bold red" if failures else "bold"))
    library = model.runtime.partition(":")[0] or "torch"
    out.print(text(f"{model.device.name}, {library} {model.stack.versions.get(library, '')}", "dim"))
    for number, check in enumerate(failures[:limit], start=1):
        assert check.witness
        out.print()
        out.print(
            text(f"{number}."),
            _severity(check),
            text(f"{check.op}, {check.dtype}: {check.diagnosis}", "bold"),
        )
        for line in words.explanation(check.diagnosis, check.witness)[1:]:
            out.print(indented(text(line), 3))
        out.print(indented(text(f"Wrong calls: {check.failed} of {check.cases}."), 3))
        if command := words.model_replay_command(path, model, check.witness):
            say(f"   {command}", "cyan")
    _print_sharpness(out, model.checks)
    for note in words.model_notes(model):
        out.print(text(note, "yellow"))
    if model.at_shapes:
        out.print()
        out.print(text(words.at_shapes_summary(model)))
    for hazard in words.model_hazards(model)[:limit]:
        out.print(indented(text(f"{words.defect_title(hazard)} {', '.join(hazard.contracts)}", "yellow"), 3))


def print_scores(out: Console, vendors: Sequence[VendorScore], always_parts: bool = False) -> None:
    out.print()
    grid = table(
        "Vendor",
        "Pass",
        "Strict",
        "Coverage",
        "Of offered",
        "Checks",
        right=("Pass", "Strict", "Coverage", "Of offered"),
    )
    for vendor in vendors:
        for score in (vendor, *(vendor.parts if always_parts or len(vendor.parts) > 1 else ())):
            style, name = ("bold", score.name) if score is vendor else ("", f"  {score.name}")
            row(
                grid,
                text(name, style),
                *(text(share, style) for share in words.shares(score)),
                text(words.percent(score.offered_coverage_percent), style),
                words.counts(score),
            )
    out.print(fitted(grid, out, "Checks", "Of offered"))
    for vendor in filter(words.marks, vendors):
        out.print(
            text(f"{vendor.name}: checks that the score does not show: {words.marks(vendor)}.", "yellow")
        )
    for vendor in filter(words.what_ran, vendors):
        out.print(text(f"{vendor.name}: {words.what_ran(vendor)}", "dim"))


def _print_footnotes(out: Console, predicate: Predicate) -> None:
    if predicate.audit_note:
        out.print(text(predicate.audit_note, "dim"))
    if predicate.level == "quick" and predicate.runs:
        out.print(text(deciding.QUICK, "dim"))
    if not predicate.complete:
        out.print(text(words.partial(predicate), "yellow"))
    level = f"Level {predicate.level}, seed" if not predicate.soaks else "Seed"
    variables = "".join(f", {name}={value}" for name, value in predicate.environment.variables.items())
    out.print(text(f"{level} {predicate.seed}, {predicate.seconds:g} s{variables}", "dim"))
