"""A certificate for other tools: a CI's test view, a spreadsheet, a pull request."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from basalt_cert.certificate.model import Predicate
from basalt_cert.certificate.parts import parts_of
from basalt_cert.certificate.score import checks_in
from basalt_cert.judge.results import WRONG, Check
from basalt_cert.render import words
from basalt_cert.render.console import printable

# An uncalibrated check must not look like a harmless skip.
_JUNIT_TAGS = {
    "fail": "failure",
    "error": "error",
    "uncalibrated": "error",
    "unsupported": "skipped",
    "not_run": "skipped",
}
_CSV_COLUMNS = (
    "vendor",
    "device",
    "stack",
    "contract",
    "op",
    "dtype",
    "verdict",
    "cases",
    "failed",
    "worst_ratio",
    "relied_on",
    "diagnosis",
    "witness",
)


def to_junit(predicate: Predicate) -> str:
    parts = parts_of(predicate, predicate.scoring)
    root = Element("testsuites", _junit_counts(checks_in(parts)), name="kcert", time=str(predicate.seconds))
    del root.attrib["skipped"]  # JUnit's schema allows it only on each suite.
    for part in parts:
        name = printable(f"{part.title} ({part.device.name if part.device else part.vendor})")
        suite = SubElement(root, "testsuite", _junit_counts(checks_in([part])), name=name)
        for contract, check in part.checks:
            names = {
                "classname": printable(f"{part.title}.{contract}"),
                "name": printable(f"{check.op} {check.dtype}"),
            }
            case = SubElement(suite, "testcase", names)
            if tag := _JUNIT_TAGS.get(check.verdict):
                outcome = SubElement(
                    case, tag, type=check.verdict, message=printable(check.diagnosis or check.verdict)
                )
                if check.witness:
                    outcome.text = "\n".join(map(printable, words.problem_lines(contract, check)))
    indent(root)
    document: bytes = tostring(root, "us-ascii", xml_declaration=True)
    return f"{document.decode()}\n"


def _junit_counts(checks: Sequence[Check]) -> dict[str, str]:
    tags = Counter(_JUNIT_TAGS.get(check.verdict) for check in checks)
    counts = {
        "tests": len(checks),
        "failures": tags["failure"],
        "errors": tags["error"],
        "skipped": tags["skipped"],
    }
    return {name: str(count) for name, count in counts.items()}


def to_csv(predicate: Predicate) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(_CSV_COLUMNS)
    for part in parts_of(predicate, predicate.scoring):
        where = (
            part.vendor,
            part.device.name if part.device else "",
            part.stack.name if part.stack else part.title,
        )
        for contract, c in part.checks:
            what = (
                contract,
                c.op,
                c.dtype,
                c.verdict,
                c.cases,
                c.failed,
                "" if c.worst_ratio is None else c.worst_ratio,
            )
            why = " ".join(c.relied_on), c.diagnosis, c.witness.case if c.witness else ""
            writer.writerow(map(_csv_cell, (*where, *what, *why)))
    return out.getvalue()


def _csv_cell(content: object) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    text = printable(content)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_markdown(predicate: Predicate, signed_by: str = "") -> str:
    parts = parts_of(predicate, predicate.scoring)
    devices = dict.fromkeys(part.device.name for part in parts if part.device)
    scores = [
        (score.name, *words.shares(score), "; ".join(filter(None, [words.counts(score), words.marks(score)])))
        for vendor in predicate.vendors
        for score in (vendor, *(vendor.parts if len(vendor.parts) > 1 else ()))
    ]
    problems = [
        (
            words.LABELS[c.verdict],
            part.title,
            contract,
            c.op,
            c.dtype,
            " ".join(words.explanation(c.diagnosis, c.witness)),
        )
        for part in parts
        for contract, c in part.checks
        if c.verdict in (*WRONG, "uncalibrated")
    ]
    notes = [
        f"{vendor.name}: {words.what_ran(vendor)}" for vendor in filter(words.what_ran, predicate.vendors)
    ]
    notes += [] if predicate.complete else [words.partial(predicate)]
    notes += [
        f"Level {predicate.level}, seed {predicate.seed}, made {predicate.created}"
        f"{signed_by and ', '}{signed_by}."
    ]
    blocks = [
        f"## kcert: {_literal(', '.join(devices))}",
        _markdown_table(("Vendor", "Pass", "Strict", "Coverage", "Checks"), scores),
        *map(_literal, notes),
        _markdown_table(("Verdict", "Where", "Contract", "Op", "Dtype", "Why"), problems)
        if problems
        else "No check failed.",
    ]
    return "\n\n".join(blocks) + "\n"


def _markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headers, ["---"] * len(headers), *([_literal(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _literal(content: str) -> str:
    text = printable(content).replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"[\\`*\[\]|#~$@!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


EXPORTS: dict[str, Callable[[Predicate], str]] = {"junit": to_junit, "csv": to_csv, "markdown": to_markdown}
