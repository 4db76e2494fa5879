"""A comparison in the terminal, and the wording that its page shares."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console

from basalt_cert.ops.aten_names import as_shipped
from basalt_cert.render import deciding, words
from basalt_cert.render.console import console, indented, row, table, text
from basalt_cert.reports.compare import (
    Cause,
    Compared,
    Comparison,
    Comparisons,
    Difference,
    Outcome,
    Pair,
)
from basalt_cert.reports.parting import Drift, FirstCall

OUTCOMES: dict[Outcome, str] = {
    "same_bits": "same bits",
    "different_bits": "different bits, both inside the contract",
    "both_pass": "both pass, with no bits to compare",
    "violation": "a violation",
    "lost_coverage": "coverage lost",
    "gained_coverage": "coverage gained",
    "unjudged": "judged in neither",
}
_PRODUCTS = ("linear", "bmm")  # They are built on matmul.
_SHOWN = 12  # checks of one kind; the JSON and the page have them all


def headline(comparison: Comparison) -> str:
    if not comparison.compared:
        return "Nothing could be compared."
    changes = words.plural(comparison.regressions, "regression"), words.plural(comparison.repairs, "repair")
    more = {
        "passed before and not offered or declined now": comparison.declines,
        "newly offered and wrong": comparison.newly_offered_failures,
    }
    return " ".join(
        [
            _counted(changes, comparison),
            *(f"{words.plural(n, 'check')} {what}." for what, n in more.items() if n),
        ]
    )


def suite_note(comparison: Comparison) -> str:
    return f"The suite has changed ({'; '.join(comparison.suite)}), so checks are compared by their verdicts."


def _counted(changes: Sequence[str], comparison: Comparison) -> str:
    return f"{', '.join(changes)} in {words.plural(comparison.compared, 'compared check')}."


def violations(pair: Pair) -> dict[str, list[Compared]]:
    headings = {
        "regression": "Regressions",
        "newly_offered": "Newly offered, and wrong",
        "new_failure": "Wrong, and not judged in A",
        "repair": "Repairs",
        "waived": "Worse, and waived",
        "suite_changed": "The same subject, with another verdict since the suite has changed",
        None: "Wrong in both",
    }
    found = {
        heading: [c for c in pair.checks if c.outcome == "violation" and c.change == change]
        for change, heading in headings.items()
    }
    return {heading: checks for heading, checks in found.items() if checks}


def named_groups(pair: Pair) -> dict[str, str]:
    """The checks that need naming but no diagnosis, under their outcome and its reason."""
    groups: defaultdict[str, list[Compared]] = defaultdict(list)
    for outcome in ("different_bits", "lost_coverage", "gained_coverage"):
        for check in (c for c in pair.checks if c.outcome == outcome):
            groups[
                OUTCOMES[check.outcome].capitalize() + (f" ({check.reason})" if check.reason else "")
            ].append(check)
    return {
        f"{heading}: {words.plural(len(checks), 'check')}": _names(checks)
        for heading, checks in groups.items()
    }


def _names(checks: Sequence[Compared]) -> str:
    if len(checks) <= _SHOWN // 2:
        return ", ".join(f"{c.contract} {c.op} {c.dtype}" for c in checks)
    ops = Counter(check.op for check in checks)
    contracts = dict.fromkeys(check.contract for check in checks)
    return f"{', '.join(f'{op} ({count})' for op, count in ops.items())}, under {', '.join(contracts)}"


def explained(cause: Cause) -> str:
    return "; ".join(f"{words.trait(t.what)}: {t.baseline} → {t.other}" for t in cause.traits)


def parting_lines(pair: Pair, label: str) -> Iterator[str]:
    if not (found := pair.parting):
        return
    if not found.has_same_weights:
        yield "The weights differed from the start."
    if not (call := found.first_call):
        yield f"All {found.calls:,} calls that both made have the same bits."
        return
    where = f"call {call.number:,}, {call.op} in {call.module or 'the model itself'} ({call.dtype})"
    if not call.is_same_op:
        yield f"The two runs take other ops from {where}."
    elif not call.has_same_inputs:
        yield f"The inputs differed from the start: first at {where}, after calls that all had the same bits."
    else:
        yield f"The bits first differ at {where}, on the same inputs. {_whose(call)}"
        shipped = as_shipped(call.op.rpartition(".")[2], ())[0]
        kernels = [
            f"{name}.{call.dtype}" for name in ((shipped, "matmul") if shipped in _PRODUCTS else (shipped,))
        ]
        for cause in (cause for cause in pair.causes if cause.kernel in kernels):
            yield f"Its arithmetic differs, A → {label}: {explained(cause)}."
    if choice := found.first_choice:
        margins = " and ".join(words.share(margin) for margin in choice.margins)
        yield (
            f"The first choice to go another way is {choice.op} number {choice.count:,} "
            f"(token {choice.count:,}, if it picks tokens), at call {choice.call:,}. "
            f"Its margin was {margins} of the largest value."
        )
    else:
        yield "No choice, such as an argmax, went another way."


def _whose(call: FirstCall) -> str:
    if call.at_fault:
        return f"At fault: {' and '.join(call.at_fault)}."
    return "Both are honest rounding." if call.is_honest else "It was not judged in both."


def drift_dots(drift: Sequence[Drift]) -> Iterator[tuple[float, float, Drift]]:
    """In percent of a plot, whose height runs from an error of 1 down to 1e-8."""
    for each in drift:
        decades = min(max(-math.log10(each.error or 1e-9), 0), 9)
        yield round(2 + 96 * each.call / drift[-1].call, 2), round(5 + 10 * decades, 2), each


def pair_title(pair: Pair, label: str) -> str:
    if pair.baseline and pair.other:
        return f"A: {pair.baseline}  ·  {label}: {pair.other}"
    return f"Only in A: {pair.baseline}" if pair.baseline else f"Only in {label}: {pair.other}"


def print_comparisons(result: Comparisons) -> None:
    out = console()
    for label, source in result.certificates.items():
        out.print(text(label, "bold"), text(f"{source.name}, made {source.created} on {source.node}"))
        if not source.trusted:
            out.print(
                indented(text(f"From an unknown signer ({source.signer}), taken at your word.", "yellow"), 2)
            )
    deciding.print_side_by_side(out, result.side_by_side)
    for comparison in result.comparisons:
        out.print()
        out.rule(text(f"{comparison.label} against A", "bold"), align="left", style="dim")
        _print_differences(out, comparison.environment, comparison.label)
        for pair in comparison.pairs:
            _print_pair(out, pair, comparison.label)
        out.print()
        counts = table("Checks", "Outcome", right=("Checks",))
        for outcome, name in OUTCOMES.items():
            if outcome in comparison.counts:
                row(counts, f"{comparison.counts[outcome]:,}", name)
        out.print(counts)
        _print_headline(out, comparison)


def print_gate(comparison: Comparison, stderr: bool) -> None:
    """All that a run with a baseline needs to say."""
    out = console(stderr)
    out.print()
    for pair in comparison.pairs:
        for heading, checks in violations(pair).items():
            if checks[0].change in ("regression", "newly_offered", "new_failure", "suite_changed"):
                _print_violations(out, f"{heading} in {pair.other}", checks)
        _print_groups(out, (g for g in named_groups(pair).items() if g[0].startswith("Coverage lost")))
    _print_headline(out, comparison, "Against the baseline: ")


def _print_headline(out: Console, comparison: Comparison, lead: str = "") -> None:
    is_worse = comparison.regressions or comparison.newly_offered_failures
    style = "bold red" if is_worse else "bold green" if comparison.compared else "bold yellow"
    if comparison.suite:
        out.print(text(suite_note(comparison), "yellow"))
    out.print(text(lead + headline(comparison), style))


def _print_pair(out: Console, pair: Pair, label: str) -> None:
    out.print()
    out.print(text(pair_title(pair, label), "bold"))
    _print_differences(out, pair.environment, label)
    for line in parting_lines(pair, label):
        out.print(text(line))
    for heading, checks in violations(pair).items():
        _print_violations(out, heading, checks)
    _print_groups(out, named_groups(pair).items())
    if pair.causes:
        out.print()
        causes = table("Kernel", f"How its arithmetic differs, A → {label}", "Checks", right=("Checks",))
        for cause in sorted(pair.causes, key=lambda cause: -cause.checks)[:_SHOWN]:
            row(causes, cause.kernel, explained(cause), cause.checks)
        out.print(causes)
        _print_rest(out, len(pair.causes))


def _print_differences(out: Console, differences: Sequence[Difference], label: str) -> None:
    if differences:
        grid = table("Differs", "A", label)
        for each in differences:
            row(grid, each.what, each.baseline or "-", each.other or "-")
        out.print(grid)


def _print_violations(out: Console, heading: str, checks: Sequence[Compared]) -> None:
    out.print()
    out.print(text(f"{heading}: {len(checks)}", "bold red" if checks[0].change == "regression" else "bold"))
    for check in checks[:_SHOWN]:
        name = f"{check.contract}  {check.op}  {check.dtype}"
        out.print(indented(text(f"{name}  at fault: {' and '.join(check.at_fault)}"), 2))
        if check.change:
            out.print(indented(text(check.reason, "dim")))
    _print_rest(out, len(checks))


def _print_groups(out: Console, groups: Iterable[tuple[str, str]]) -> None:
    for heading, names in groups:
        out.print()
        out.print(text(heading, "bold"))
        out.print(indented(text(names), 2))


def _print_rest(out: Console, count: int) -> None:
    if count > _SHOWN:
        out.print(
            indented(
                text(f"and {count - _SHOWN} more; `compare --json` and `--html` have them all", "dim"), 2
            )
        )
