"""What a stack is fit for. A use is a list of ops and contracts, in one dtype."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import Literal, TypeAlias

from msgspec import Struct

from basalt_cert.certificate.model import Predicate, Run
from basalt_cert.errors import InputError, unknown
from basalt_cert.files import read_toml
from basalt_cert.home import shipped_dir
from basalt_cert.judge.results import JUDGED, Check, Record, gravity
from basalt_cert.numerics.formats import DTYPES, format_name

Rating: TypeAlias = Literal["fit", "fit with cautions", "unfit", "not shown"]
Checks: TypeAlias = Sequence[tuple[str, Check]]
_NO_SHARP_CASE = "No case is sharp"
_HIDING = ("domain", "overwrites", "algorithm")  # Behind these, a result that is plainly wrong could pass.


class UseFile(Struct, frozen=True, forbid_unknown_fields=True):
    ops: tuple[str, ...]
    contracts: tuple[str, ...]


class Fitness(Record, frozen=True):
    use: str  # such as training:bfloat16
    rating: Rating
    why: str


@cache
def uses() -> dict[str, UseFile]:
    return {path.stem: read_toml(path, UseFile)[0] for path in sorted(shipped_dir("uses").glob("*.toml"))}


def parse_use(text: str) -> str:
    kind, _, dtype = text.strip().lower().partition(":")
    if kind not in uses():
        raise InputError(unknown("use", kind, uses()))
    if not dtype:
        raise InputError(f"a use needs a dtype, as in {kind}:bfloat16")
    return f"{kind}:{format_name(dtype, DTYPES)}"


def fitness_of_run(run: Run, predicate: Predicate) -> list[Fitness]:
    return fitness(
        list(run.checks()), doubt_about(predicate, run.device.is_stand_in), run.stack.origin == "user"
    )


def doubt_about(predicate: Predicate, is_stand_in: bool = False) -> str:
    """Why nothing in this certificate shows a stack to be fit."""
    if any(contract.replaces_shipped for contract in predicate.contracts):
        return "a contract was replaced by an edited copy"
    if is_stand_in:
        return "the driver is a stand-in"
    return "the quick level shows nothing as fit" if predicate.level == "quick" else ""


def fitness(checks: Checks, doubt: str, is_users: bool) -> list[Fitness]:
    """For every use. A waiver changes nothing here."""
    found = []
    for kind, use in uses().items():
        for dtype in DTYPES:
            own = [
                (contract, check)
                for contract, check in checks
                if check.dtype == dtype and check.op in use.ops and contract in use.contracts
            ]
            rating, why = _rated(use, own, doubt, is_users)
            found.append(Fitness(use=f"{kind}:{dtype}", rating=rating, why=why))
    return found


def _rated(use: UseFile, checks: Checks, doubt: str, is_users: bool) -> tuple[Rating, str]:
    gravest_first = sorted((check for _, check in checks), key=gravity)
    if wrong := [c.op for c in gravest_first if c.severity == "wrong"]:
        return "unfit", f"wrong: {_listed(wrong)}"
    if errors := [c.op for c in gravest_first if c.verdict == "error"]:
        return "unfit", f"an error: {_listed(errors)}"
    judged = {
        check.op for contract, check in checks if contract == use.contracts[0] and check.verdict in JUDGED
    }
    missing = [op for op in use.ops if op not in judged]
    missing += [check.op for contract, check in checks if not _is_shown(contract, check, is_users)]
    if missing or doubt:
        return "not shown", doubt or f"not judged: {_listed(missing)}"
    cautions = [
        f"{severity}: {_listed(ops)}"
        for severity in ("fragile", "imprecise")
        if (ops := [check.op for check in gravest_first if check.severity == severity])
    ]
    if declared := [check.op for check in gravest_first if check.relied_on]:
        cautions.append(f"as declared: {_listed(declared)}")
    return ("fit with cautions", "; ".join(cautions)) if cautions else ("fit", "")


def _is_shown(contract: str, check: Check, is_users: bool) -> bool:
    """A library's declarations have a source. A user's own must not be what makes their kernel fit."""
    if check.verdict == "fail":  # That of an earlier release has no severity.
        return check.severity is not None and not (is_users and check.declined)
    if check.verdict == "pass":
        return not (is_users and (check.excused or any(each.startswith(_HIDING) for each in check.relied_on)))
    is_vacuous = check.diagnosis.startswith(_NO_SHARP_CASE) or (bool(check.excused) and not is_users)
    return check.verdict == "unsupported" and (
        is_vacuous or (contract == "C-EXC-02" and bool(check.withheld))
    )


def _listed(ops: Iterable[str]) -> str:
    names = list(dict.fromkeys(ops))
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
