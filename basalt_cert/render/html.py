"""A certificate as one offline page."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import jinja2

from basalt_cert.certificate.model import Check, ContractResult, Run, Verdict, worst
from basalt_cert.certificate.store import Certificate
from basalt_cert.render import words
from basalt_cert.render.console import printable

# Each verdict has a shape of its own, so that the grid reads without colour.
MARKS: dict[Verdict, str] = {
    "pass": "✓",
    "fail": "✗",
    "error": "!",
    "uncalibrated": "?",
    "unsupported": "·",
    "not_run": "○",
}
PLOT_DECADES = (-3, 3)
TICKS = {
    0: "0",
    1e-3: "≤.001",
    0.01: ".01",
    0.1: ".1",
    1: "1",
    10: "10",
    100: "100",
    1e3: "≥1000",
    math.inf: "∞",
}


@dataclass(frozen=True)
class GridCell:
    verdict: Verdict
    checks: Sequence[Check]

    @property
    def declared(self) -> bool:
        return self.verdict == "pass" and any(check.relied_on for check in self.checks)


@dataclass(frozen=True)
class Dot:
    x: float  # percent of the plot's width
    y: float  # percent of its row's height
    check: Check


def grid(run: Run) -> dict[str, list[GridCell | None]]:
    """A row for each op, with a cell for each contract that has it in scope."""

    def cell(contract: ContractResult, op: str) -> GridCell | None:
        checks = [check for check in contract.checks if check.op == op]
        return GridCell(worst(check.verdict for check in checks), checks) if checks else None

    ops = dict.fromkeys(check.op for _, check in run.checks())
    return {op: [cell(contract, op) for contract in run.contracts] for op in ops}


def plot_position(ratio: float) -> float:
    """A logarithmic axis, with a place of its own at each end for zero and for infinity."""
    low, high = PLOT_DECADES
    if ratio == 0 or math.isinf(ratio):
        return 3 if ratio == 0 else 97
    return round(12 + 76 * (min(max(math.log10(ratio), low), high) - low) / (high - low), 2)


def dots(contract: ContractResult) -> list[Dot]:
    measured = [(check, check.worst_ratio) for check in contract.checks if check.worst_ratio is not None]
    return [
        Dot(plot_position(float(ratio)), 22 + number * 23 % 57, check)
        for number, (check, ratio) in enumerate(measured)
    ]


def observations(run: Run) -> dict[tuple[str, str], list[str]]:
    """What was recorded and not judged: for each topic and answer, the ops that gave it."""
    seen: dict[tuple[str, str], dict[str, None]] = {}
    for _, check in run.checks():
        for topic, answer in check.observed.items():
            seen.setdefault((topic.replace("_", " "), answer), {})[check.op] = None
    return {key: list(ops) for key, ops in sorted(seen.items())}


@cache
def templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("basalt_cert.render"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["percent"] = words.percent
    environment.globals.update(
        words=words,
        marks=MARKS,
        ticks=TICKS.items(),
        grid=grid,
        dots=dots,
        plot_position=plot_position,
        observations=observations,
    )
    return environment


def certificate_page(certificate: Certificate) -> str:
    predicate = certificate.predicate
    page = templates().get_template("certificate.html")
    return page.render(
        p=predicate, signer=certificate.envelope.signer_id, problems=list(words.problems(predicate.runs))
    )
