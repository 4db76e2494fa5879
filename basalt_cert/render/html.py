"""Certificates, reports and comparisons, each as one offline page."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import jinja2

from basalt_cert.certificate.model import Run
from basalt_cert.certificate.store import Certificate, SignedReport
from basalt_cert.diagnose.fingerprint.sums import PIVOTS
from basalt_cert.judge.results import Check, Verdict, resolutions, worst
from basalt_cert.render import comparison, deciding, report, words
from basalt_cert.render.audit import with_clean_cubins_as_one
from basalt_cert.render.console import printable
from basalt_cert.reports.compare import Comparisons

# Each verdict has a shape of its own, so that the grid reads without colour.
MARKS: dict[Verdict, str] = {
    "pass": "✓",
    "fail": "✗",
    "error": "!",
    "uncalibrated": "?",
    "unsupported": "·",
    "not_run": "○",
}
DTYPE_MARKS = {"float32": "●", "float16": "▲", "bfloat16": "■"}
SHOWN = 25  # items of one list, past which a page folds or cuts it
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
class Dot:
    x: float  # percent of the plot's width
    check: Check


def grid(run: Run) -> dict[str, list[list[Check]]]:
    """A row for each op that the stack offers, with each contract's checks of it."""
    rows: dict[str, list[list[Check]]] = {}
    for place, contract in enumerate(run.contracts):
        for check in contract.checks:
            rows.setdefault(check.op, [[] for _ in run.contracts])[place].append(check)
    offered = {check.op for _, check in run.checks() if check.verdict != "unsupported" or check.diagnosis}
    return {op: cells for op, cells in rows.items() if op in offered}


def plot_position(ratio: float) -> float:
    """A logarithmic axis, with a place of its own at each end for zero and for infinity."""
    low, high = PLOT_DECADES
    if ratio == 0 or math.isinf(ratio):
        return 3 if ratio == 0 else 97
    return round(12 + 76 * (min(max(math.log10(ratio), low), high) - low) / (high - low), 2)


def dots(run: Run) -> dict[str, list[Dot]]:
    """For each op, the check of each dtype whose error was the largest beside its bound."""
    largest: dict[str, dict[str, Check]] = {}
    measured = (check for _, check in run.checks() if check.worst_ratio is not None)
    for check in sorted(measured, key=lambda check: float(check.worst_ratio or 0)):
        largest.setdefault(check.op, {})[check.dtype] = check
    return {
        op: [Dot(plot_position(float(check.worst_ratio or 0)), check) for check in by_dtype.values()]
        for op, by_dtype in sorted(largest.items())
    }


def branches(order_tree: str) -> Iterator[tuple[int, float]]:
    """For each probed term of a sum, its place, and how far up the tree it meets the first term."""
    for place, size in zip(PIVOTS, order_tree.split(), strict=False):
        if size.isdecimal():
            yield place, round(5 * math.log2(max(int(size), 1)), 1)


def runs_in(line: str) -> Iterator[tuple[int, range]]:
    """The stretches of one digit in a row of a picture."""
    for found in re.finditer(r"([0-9])\1*", line):
        yield int(found[1]), range(*found.span())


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
    environment.filters["commas"] = "{:,}".format
    environment.filters["moment"] = lambda created: created.replace("T", " ").replace("Z", " UTC")
    environment.globals.update(
        words=words,
        comparing=comparison,
        deciding=deciding,
        branches=branches,
        dtype_marks=DTYPE_MARKS,
        reporting=report,
        shown=SHOWN,
        marks=MARKS,
        ticks=TICKS.items(),
        grid=grid,
        worst=worst,
        dots=dots,
        runs_in=runs_in,
        resolutions=resolutions,
        plot_position=plot_position,
        observations=observations,
        with_clean_cubins_as_one=with_clean_cubins_as_one,
    )
    return environment


def _page(template: str, **values: object) -> str:
    return templates().get_template(template).render(values)


def certificate_page(certificate: Certificate) -> str:
    p, signer = certificate.predicate, certificate.envelope.signer_id
    return _page(
        "certificate.html",
        p=p,
        signer=signer,
        tested=p.tested,
    )


def report_page(signed: SignedReport) -> str:
    lowest_first = sorted(signed.report.entries, key=lambda entry: entry.pass_percent or 0)
    return _page("report.html", r=signed.report, signer=signed.envelope.signer_id, lowest_first=lowest_first)


def comparison_page(result: Comparisons) -> str:
    return _page("comparison.html", result=result)
