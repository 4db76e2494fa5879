"""What people decide by: fitness for a use, what to do about a defect, and machines side by side."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from basalt_cert.certificate.fitness import Fitness, Rating, fitness_of_run
from basalt_cert.certificate.model import Predicate, Run
from basalt_cert.certificate.report_model import OpResult, SharedFailure, SideBySide
from basalt_cert.diagnose.defects import Defect
from basalt_cert.judge.results import WRONG, resolutions
from basalt_cert.ops.aten_names import as_shipped
from basalt_cert.render import words
from basalt_cert.render.console import indented, row, table, text

QUICK = "The quick level tries few sizes and layouts, and no long sums, so it shows nothing as fit."
STYLES: dict[Rating, str] = {
    "fit": "green",
    "fit with cautions": "yellow",
    "unfit": "bold red",
    "not shown": "dim",
}
_MOST_COLUMNS = 6  # of machines, in a terminal


def by_use(fitness: Sequence[Fitness]) -> dict[str, dict[str, Fitness]]:
    """By kind of use, and then by dtype."""
    rows: dict[str, dict[str, Fitness]] = {}
    for each in fitness:
        kind, _, dtype = each.use.partition(":")
        rows.setdefault(kind, {})[dtype] = each
    return rows


def worth_showing(run: Run, predicate: Predicate) -> list[Fitness]:
    """Nothing for a few kernels that hold, of which no use can be made."""
    found = fitness_of_run(run, predicate)
    is_whole = predicate.complete and run.stack.origin != "user" and predicate.level != "quick"
    return found if is_whole or any(each.rating != "not shown" for each in found) else []


def advice(defect: Defect, run: Run, predicate: Predicate) -> str:
    """The dtypes and the modes in which its op holds, and whether a model of the certificate has it."""
    op, said = defect.first.op, []
    holding = [dtype for name, dtype in resolutions(check for _, check in run.checks()) if name == op]
    library = run.stack.name.partition(":")[0]
    for other in predicate.runs:
        passed = resolutions(check for _, check in other.checks())
        is_a_mode = other is not run and other.stack.name.partition(":")[0] == library
        if is_a_mode and all((op, dtype) in passed for dtype in defect.dtypes):
            holding.append(other.title)
    if holding and len(defect.ops) == 1:
        said.append(f"It holds in {' and '.join(holding)}.")
    said += _touched_models(defect, predicate)
    if waived := defect.first.waived:
        said.append(f"Waived: {waived}")
    return " ".join(said)


def _touched_models(defect: Defect, predicate: Predicate) -> Iterator[str]:
    kernels = {(check.op, check.dtype) for _, check in defect.checks}
    for model in predicate.models:
        used = {(as_shipped(check.op.rpartition(".")[2], ())[0], check.dtype) for check in model.checks}
        tried = [each.check for each in model.at_shapes if (each.check.op, each.check.dtype) in kernels]
        if not used & kernels:
            yield f"{model.name} does not use it."
        elif any(check.verdict in WRONG for check in tried):
            yield f"It touches {model.name}, at that model's own shapes."
        else:
            yield f"{model.name} uses it" + (", at shapes where it holds." if tried else ".")


def op_word(result: OpResult | None) -> str:
    if not result:
        return "-"
    return result.severity or words.LABELS[result.verdict].lower()


def ops_of(side: SideBySide) -> dict[str, bool]:
    """Each op, and whether the machines that ran it differ in it."""
    ops = dict.fromkeys(op for machine in side.machines for op in machine.ops)
    results = {op: [machine.ops[op] for machine in side.machines if op in machine.ops] for op in ops}
    return {
        op: len({each for each in found if each.verdict != "not_run"}) > 1 for op, found in results.items()
    }


def shared_line(failure: SharedFailure) -> str:
    kernel = f"{failure.library}, {failure.op}, {', '.join(failure.dtypes)}"
    return f"{kernel} ({failure.severity or 'fails'}): {failure.diagnosis}"


def print_fitness(out: Console, fitness: Sequence[Fitness]) -> None:
    if not fitness:
        return
    rows = by_use(fitness)
    grid = table("Fit for", *next(iter(rows.values())))
    for kind, by_dtype in rows.items():
        cells = (
            text(each.rating, STYLES[each.rating]).append(f"\n{each.why}" if each.why else "", "not bold dim")
            for each in by_dtype.values()
        )
        row(grid, kind, *cells)
    out.print(grid)


def print_side_by_side(out: Console, side: SideBySide) -> None:
    for machine in side.machines[:_MOST_COLUMNS]:
        if any(each.rating != "not shown" for each in machine.fitness):
            out.print()
            out.print(text(machine.name, "bold"))
            print_fitness(out, machine.fitness)
    shown = side.machines[:_MOST_COLUMNS]
    if differing := [op for op, differs in ops_of(side).items() if differs]:
        out.print()
        grid = table("Ops that differ", *(machine.name for machine in shown))
        for op in differing:
            results = [machine.ops.get(op) for machine in shown]
            row(grid, op, *(f"{op_word(each)} {', '.join(each.dtypes if each else ())}" for each in results))
        out.print(grid)
    if more := len(side.machines) - len(shown):
        out.print(text(f"{more:,} more machines; the page has them all.", "dim"))
    if side.shared:
        out.print()
        out.print(text("On every machine, and so the library's own:", "bold"))
        for failure in side.shared:
            out.print(indented(text(shared_line(failure), "dim"), 2))
