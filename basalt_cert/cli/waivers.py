"""A waived failure stays in the certificate and the score. It only stops changing the exit status."""

from collections.abc import Callable, Sequence
from datetime import date
from fnmatch import fnmatchcase

from msgspec.structs import replace

from basalt_cert.certificate.model import ModelRun, Predicate, Run
from basalt_cert.certificate.parts import MODEL
from basalt_cert.cli.settings_file import Waiver
from basalt_cert.judge.results import GRAVEST_FIRST, Check
from basalt_cert.privacy import scrub


def _names(waiver: Waiver, stack: str, contract: str, check: Check) -> bool:
    pairs = (
        (waiver.op, check.op),
        (waiver.dtype, check.dtype),
        (waiver.stack, stack),
        (waiver.contract, contract),
    )
    return check.verdict == "fail" and all(
        fnmatchcase(name.lower(), pattern.lower()) for pattern, name in pairs
    )


def _reaches(waiver: Waiver, check: Check) -> bool:
    return GRAVEST_FIRST.index(check.severity or "wrong") >= GRAVEST_FIRST.index(waiver.severity)


def with_waivers(
    predicate: Predicate, waivers: Sequence[Waiver], today: date, tell: Callable[[str], None]
) -> Predicate:
    in_force = [each for each in waivers if not each.until or today <= each.until]
    named: dict[Waiver, list[Check]] = {each: [] for each in waivers}

    def waived(stack: str, contract: str, check: Check) -> Check:
        for waiver in (each for each in waivers if _names(each, stack, contract, check)):
            named[waiver].append(check)
            if waiver in in_force and _reaches(waiver, check):
                until = f" (until {waiver.until})" if waiver.until else ""
                check = replace(check, waived=scrub(waiver.reason) + until)
        return check

    def of_run(run: Run) -> Run:
        contracts = (
            replace(each, checks=tuple(waived(run.stack.name, each.id, check) for check in each.checks))
            for each in run.contracts
        )
        return replace(run, contracts=tuple(contracts))

    def of_model(model: ModelRun) -> ModelRun:
        return replace(model, checks=tuple(waived(model.name, MODEL, check) for check in model.checks))

    runs, models = tuple(map(of_run, predicate.runs)), tuple(map(of_model, predicate.models))
    for waiver, checks in named.items():
        if waiver not in in_force:
            tell(f"The waiver for {waiver.op} ran out on {waiver.until}, and no longer counts.")
        elif not checks:
            tell(f"The waiver for {waiver.op} matches no failure of this run.")
        elif graver := [check.severity for check in checks if not _reaches(waiver, check)]:
            tell(
                f"The waiver for {waiver.op} is for what is {waiver.severity}, but a failure is {graver[0]}."
            )
    return replace(predicate, runs=runs, models=models)
