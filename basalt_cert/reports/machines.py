"""Any number of machines as one grid of ops, with what each is fit for."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from basalt_cert.certificate.fitness import Checks, fitness
from basalt_cert.certificate.model import StackRecord
from basalt_cert.certificate.report_model import Machine, OpResult, SharedFailure, SideBySide
from basalt_cert.judge.results import WRONG, Check, gravity


@dataclass(frozen=True)
class Tested:
    name: str
    stack: StackRecord
    checks: Checks
    doubt: str  # why it shows nothing as fit


def work_of(stack: StackRecord) -> str:
    """`cuda` and `opencl` run the same kernels."""
    mode = stack.name.partition(":")[2]
    return f"portable kernels {mode}".strip() if stack.origin == "portable" else stack.name


def side_by_side(tested: Sequence[Tested]) -> SideBySide:
    machines = (
        Machine(
            name=each.name,
            fitness=tuple(fitness(each.checks, each.doubt, each.stack.origin == "user")),
            ops=dict(_op_results(each.checks)),
        )
        for each in tested
    )
    return SideBySide(machines=tuple(machines), shared=tuple(_shared(tested)))


def _op_results(checks: Checks) -> Iterator[tuple[str, OpResult]]:
    by_op: defaultdict[str, list[Check]] = defaultdict(list)
    for _, check in checks:
        by_op[check.op].append(check)
    for op, own in by_op.items():
        if (gravest := min(own, key=gravity)).verdict != "unsupported":
            dtypes = tuple(dict.fromkeys(check.dtype for check in own if check.verdict in WRONG))
            yield op, OpResult(gravest.verdict, gravest.severity, dtypes)


def _shared(tested: Sequence[Tested]) -> Iterator[SharedFailure]:
    by_library: defaultdict[str, list[dict[tuple[str, str], Check]]] = defaultdict(list)
    for each in tested:
        wrong = sorted(
            (check for _, check in each.checks if check.verdict in WRONG), key=gravity, reverse=True
        )
        by_library[work_of(each.stack)].append({(check.op, check.dtype): check for check in wrong})
    for library, (first, *others) in by_library.items():
        by_op: defaultdict[str, list[Check]] = defaultdict(list)
        for kernel, check in reversed(first.items()):
            if others and all(kernel in each and gravity(each[kernel]) == gravity(check) for each in others):
                by_op[check.op].append(check)
        for op, checks in by_op.items():
            gravest, dtypes = min(checks, key=gravity), tuple(sorted(check.dtype for check in checks))
            yield SharedFailure(
                library=library, op=op, dtypes=dtypes, severity=gravest.severity, diagnosis=gravest.diagnosis
            )
