"""A vendor report in the terminal, and the wording that its page shares."""

from rich.console import Console

from basalt_cert.certificate.report_model import Fleet, OddDevice, Report
from basalt_cert.render import deciding, words
from basalt_cert.render.console import console, indented, row, table, text
from basalt_cert.render.terminal import print_scores

_SHOWN = 20  # nodes or devices; the page has them all


def sources_line(report: Report) -> str:
    replaced = sum(not source.stands for source in report.sources)
    notes = [f"{replaced:,} replaced by newer ones"] * bool(replaced)
    notes += [f"{words.plural(report.duplicates, 'duplicate')} counted once"] * bool(report.duplicates)
    return "; ".join([words.plural(len(report.sources), "certificate"), *notes]) + "."


def warnings(report: Report) -> list[str]:
    unknown = sum(not source.trusted for source in report.sources)
    partial = sum(source.stands and not source.complete for source in report.sources)
    counted = (
        (unknown, "from an unknown signer, taken at the issuer's word"),
        (partial, "marked partial"),
    )
    return [f"Includes {words.plural(count, 'certificate')} {what}." for count, what in counted if count]


def oddity(odd: OddDevice) -> str:
    why = f" It sets {', '.join(odd.variables)} otherwise, which may be why." if odd.variables else ""
    return (
        f"Among {odd.peers:,} devices of its model and software, its bits are not the majority's in "
        f"{words.plural(len(odd.checks), 'check')}, such as {odd.checks[0]}.{why}"
    )


def print_report(report: Report) -> None:
    out = console()
    deciding.print_side_by_side(out, report.side_by_side)
    if report.vendors:
        print_scores(out, report.vendors, always_parts=True)
    if len(report.ranking) > 1:
        out.print()
        ranking = table("Rank", "Vendor", "Pass", "Strict", right=("Rank", "Pass", "Strict"))
        for rank in report.ranking:
            row(ranking, rank.rank, rank.name, *words.shares(rank)[:2])
        out.print(ranking)
        out.print(
            text(
                f"Ranked on the {report.shared_checks:,} checks that all of them ran with the same code.",
                "dim",
            )
        )
    elif len(report.vendors) > 1 and not report.ranking:
        out.print(text("Not ranked: no check was run on all vendors with the same code.", "dim"))
    for odd in report.odd_devices[:_SHOWN]:
        out.print()
        out.print(text("ODD", "bold red"), text(report.entries[odd.entry].name, "bold"), sep="  ")
        out.print(indented(text(oddity(odd)), 5))
    if more := len(report.odd_devices[_SHOWN:]):
        out.print(text(f"{more:,} more odd devices; the page has them all."))
    if report.fleet:
        _print_fleet(out, report.fleet)
    out.print()
    for warning in warnings(report):
        out.print(text(warning, "yellow"))
    out.print(text(sources_line(report), "dim"))


def _print_fleet(out: Console, fleet: Fleet) -> None:
    certified = len(fleet.nodes) - len(fleet.missing)
    out.print()
    out.print(text(f"{certified:,} of {words.plural(len(fleet.nodes), 'node')} certified", "bold"))
    if fleet.missing:
        grid = table("Node", "Status", "Detail")
        for node in fleet.missing[:_SHOWN]:
            row(grid, node.name, text(node.status.replace("_", " "), "yellow"), node.detail)
        out.print(grid)
    if rest := fleet.missing[_SHOWN:]:
        out.print(text(f"Also missing: {', '.join(node.name for node in rest)}"))
