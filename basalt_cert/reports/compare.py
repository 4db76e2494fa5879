"""What differs between a baseline and later certificates."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from basalt_cert.certificate.fitness import doubt_about
from basalt_cert.certificate.model import Predicate, Source
from basalt_cert.certificate.parts import Part, parts_of
from basalt_cert.certificate.report_model import SideBySide
from basalt_cert.certificate.score import release_of
from basalt_cert.certificate.trust import Admitted
from basalt_cert.judge.results import JUDGED, WRONG, Check, Record, Sparse, Verdict, Witness
from basalt_cert.reports.machines import Tested, side_by_side
from basalt_cert.reports.parting import Parting, parting

Outcome: TypeAlias = Literal[
    "same_bits",
    "different_bits",  # both inside the contract: honest rounding
    "both_pass",  # with no bits to compare
    "violation",
    "lost_coverage",
    "gained_coverage",
    "unjudged",  # in both
]
Change: TypeAlias = Literal[
    "regression",
    "repair",
    "newly_offered",  # a failure of what the baseline lacked
    "new_failure",  # of what the baseline did not run
    "declined",
    "waived",
    "suite_changed",  # the same subject got another verdict from other cases
]
COMPARED: tuple[Outcome, ...] = ("same_bits", "different_bits", "both_pass", "violation")

# The ops whose traits also explain these, which are built on them.
_BUILT_ON = {"linear_gelu": ("matmul", "gelu"), "attention": ("matmul", "softmax")}

_MUCH_WORSE = 4  # times the error with which a case failed in the baseline


class Difference(Record, frozen=True):
    what: str
    baseline: str
    other: str


class Compared(Sparse, frozen=True, kw_only=True):
    contract: str
    op: str
    dtype: str
    outcome: Outcome
    baseline: Verdict | None  # None where the certificate has no such check
    other: Verdict | None
    at_fault: tuple[str, ...] = ()  # the labels of the certificates
    change: Change | None = None
    reason: str = ""  # the diagnosis, or why no bits were compared
    witness: Witness | None = None


class Cause(Record, frozen=True):
    """How the fingerprints of one op and dtype differ, and how many checks differ with them."""

    kernel: str
    traits: tuple[Difference, ...]
    checks: int


class Pair(Record, frozen=True):
    baseline: str  # a part's title; empty if the other has no counterpart
    other: str
    environment: tuple[Difference, ...]
    causes: tuple[Cause, ...]
    checks: tuple[Compared, ...]
    parting: Parting | None = None  # of two runs of a program


class Comparison(Record, frozen=True):
    label: str  # of the later certificate; the baseline is A
    regressions: int
    repairs: int
    counts: dict[Outcome, int]
    environment: tuple[Difference, ...]
    pairs: tuple[Pair, ...]
    declines: int = 0  # of checks that passed in the baseline
    newly_offered_failures: int = 0
    suite: tuple[str, ...] = ()  # how the suite has changed

    @property
    def compared(self) -> int:
        return sum(self.counts.get(outcome, 0) for outcome in COMPARED)


class Comparisons(Record, frozen=True):
    certificates: dict[str, Source]  # by label
    comparisons: tuple[Comparison, ...]
    side_by_side: SideBySide


def compare_all(certificates: Sequence[Admitted]) -> Comparisons:
    labelled = {_label(number): each for number, each in enumerate(certificates)}
    baseline = certificates[0].predicate
    return Comparisons(
        certificates={label: each.source for label, each in labelled.items()},
        comparisons=tuple(
            compare(baseline, each.predicate, label) for label, each in labelled.items() if label != "A"
        ),
        side_by_side=side_by_side(
            [
                Tested(
                    f"{label}: {run.stack.name} on {run.device.name}",
                    run.stack,
                    list(run.checks()),
                    doubt_about(each.predicate, run.device.is_stand_in),
                )
                for label, each in labelled.items()
                for run in each.predicate.runs
            ]
        ),
    )


def _label(number: int) -> str:
    return (_label(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def compare(baseline: Predicate, other: Predicate, label: str = "B") -> Comparison:
    suite = tuple(_suite_changes(baseline, other))
    is_same_machine = _setting(baseline) == _setting(other)
    pairs = tuple(
        _pair(a, b, bool(suite), is_same_machine, label)
        for a, b in _paired(parts_of(baseline, 1), parts_of(other, 1))
    )
    checks = [check for pair in pairs for check in pair.checks]
    changes = Counter(check.change for check in checks)
    return Comparison(
        label=label,
        regressions=changes["regression"],
        repairs=changes["repair"],
        counts=dict(Counter(check.outcome for check in checks)),
        environment=_differences(_machine_facts(baseline), _machine_facts(other)),
        pairs=pairs,
        declines=changes["declined"],
        newly_offered_failures=changes["newly_offered"],
        suite=suite,
    )


def _suite_changes(baseline: Predicate, other: Predicate) -> Iterator[str]:
    if baseline.kcert != other.kcert:
        yield f"kcert {baseline.kcert} and {other.kcert}"
    if baseline.level != other.level:
        yield f"the levels {baseline.level} and {other.level}"
    earlier = {contract.id: contract.digest for contract in baseline.contracts}
    edited = [each.id for each in other.contracts if earlier.get(each.id, each.digest) != each.digest]
    if edited and baseline.kcert == other.kcert:
        yield f"two texts of {', '.join(edited)}"


def _paired(first: list[Part], second: list[Part]) -> Iterator[tuple[Part | None, Part | None]]:
    """The closest likeness first. One part of a kind on each side is a pair, whatever it ran on."""
    counts = [Counter(part.kind for part in parts) for parts in (first, second)]
    likenesses: list[Callable[[Part], object]] = [
        lambda p: p.device and p.stack and p.device.uuid and (p.device.uuid, p.stack.name),
        lambda p: (p.title, p.device.name if p.device else p.vendor),
        lambda p: p.device and p.stack and (p.device.name, p.stack.name),
        lambda p: p.stack and p.stack.name,
        lambda p: p.kind == "run" and counts[0][p.kind] == counts[1][p.kind] == 1,
    ]
    partners: dict[int, Part] = {}
    unmatched = list(second)
    for likeness in likenesses:
        for number, part in enumerate(first):
            if number in partners or not likeness(part):
                continue
            alike = (
                i for i, p in enumerate(unmatched) if (p.kind, likeness(p)) == (part.kind, likeness(part))
            )
            if (place := next(alike, None)) is not None:
                partners[number] = unmatched.pop(place)
    yield from ((part, partners.get(number)) for number, part in enumerate(first))
    yield from ((None, part) for part in unmatched)


def _pair(a: Part | None, b: Part | None, has_new_suite: bool, is_same_machine: bool, label: str) -> Pair:
    first, second = (
        {(name, c.op, c.dtype): c for name, c in (part.checks if part else ())} for part in (a, b)
    )
    is_users = bool(a and b and b.stack and b.stack.origin == "user")
    unchanged = _unchanged_kernels(a, b, is_same_machine) if a and b and has_new_suite else set()
    checks = tuple(
        _compared(key, first.get(key), second.get(key), label, is_users, key[1:] in unchanged)
        for key in first | second
    )
    return Pair(
        baseline=_title(a),
        other=_title(b),
        environment=_differences(_part_facts(a), _part_facts(b)) if a and b else (),
        causes=tuple(_causes(a, b, checks)) if a and b else (),
        checks=checks,
        parting=parting(a.model, b.model, label) if a and b and a.model and b.model else None,
    )


def _unchanged_kernels(a: Part, b: Part, is_same_machine: bool) -> set[tuple[str, str]]:
    """Every one, of the same subject. Of the same code on another machine, those with a known defect."""
    if is_same_machine and _subject(a) == _subject(b):
        return {(check.op, check.dtype) for _, check in b.checks}
    if a.stack and b.stack and (release_of(a.stack), a.stack.digest) == (release_of(b.stack), b.stack.digest):
        return {(check.op, check.dtype) for _, check in a.checks if check.verdict in WRONG}
    return set()


def _title(part: Part | None) -> str:
    if not part:
        return ""
    return f"{part.title} ({part.device.name if part.device else part.vendor})"


def _compared(
    key: tuple[str, str, str],
    a: Check | None,
    b: Check | None,
    label: str,
    is_users: bool,
    is_same_subject: bool,
) -> Compared:
    outcome, reason = _outcome(a, b, label)
    change = _change(a, b, is_users)
    if b and b.waived and change != "repair":
        change = "waived" if change else None
    elif change and is_same_subject and _is_suites_doing(a, b):
        change = "suite_changed"
    sides = {"A": a, label: b} if outcome == "violation" else {}
    guilty = {side: check for side, check in sides.items() if check and check.verdict in WRONG}
    shown = guilty.get(label) or guilty.get("A")
    return Compared(
        contract=key[0],
        op=key[1],
        dtype=key[2],
        outcome=outcome,
        baseline=a.verdict if a else None,
        other=b.verdict if b else None,
        at_fault=tuple(guilty),
        change=change,
        reason=shown.diagnosis if shown else reason,
        witness=shown.witness if shown else None,
    )


def _change(a: Check | None, b: Check | None, is_users: bool) -> Change | None:
    """A library cannot be said to have newly offered an op that the baseline's kcert did not know."""
    before, now = (check.verdict if check else None for check in (a, b))
    if now in WRONG and before not in JUDGED:
        return "newly_offered" if before == "unsupported" or (is_users and not a) else "new_failure"
    if before == "pass":
        return "regression" if now in WRONG else "declined" if now == "unsupported" else None
    if a and b and before in WRONG and now in WRONG:
        return "regression" if _is_worse(a, b) else None
    return "repair" if before in WRONG and now == "pass" else None


def _is_suites_doing(a: Check | None, b: Check | None) -> bool:
    """Whether other cases may explain another verdict. Other results of equal inputs rule that out."""
    if not (a and b and b.cases_digest and a.verdict in JUDGED):
        return not a or a.verdict == "unsupported"
    if not a.cases_digest:  # Older certificates have none.
        return (a.cases, a.fixed_inputs_digest) != (b.cases, b.fixed_inputs_digest)
    has_same_inputs = bool(a.fixed_inputs_digest) and a.fixed_inputs_digest == b.fixed_inputs_digest
    return a.cases_digest != b.cases_digest and not (
        has_same_inputs and a.fixed_outputs_digest != b.fixed_outputs_digest
    )


def _is_worse(a: Check, b: Check) -> bool:
    """A known defect must not hide a new one in the same check."""
    if (a.verdict, b.verdict) == ("fail", "error"):
        return True
    known = {case.digest: float(case.error) for case in a.failed_cases}
    knows_all = a.cases_digest == b.cases_digest and a.verdict == "fail"
    return any(
        float(case.error) > _MUCH_WORSE * known[case.digest] if case.digest in known else knows_all
        for case in b.failed_cases
        if not case.is_marginal
    )


def _outcome(a: Check | None, b: Check | None, label: str) -> tuple[Outcome, str]:
    first, second = (check if check and check.verdict in JUDGED else None for check in (a, b))
    if first and not second:
        return "lost_coverage", f"{b.verdict.replace('_', ' ') if b else 'absent'} in {label}"
    if second and not first and second.verdict in WRONG:
        return "violation", ""
    if second and not first:
        return "gained_coverage", f"{a.verdict.replace('_', ' ') if a else 'absent'} in A"
    if not (first and second):
        return "unjudged", ""
    if first.verdict in WRONG or second.verdict in WRONG:
        return "violation", ""
    if not first.fixed_inputs_digest or not second.fixed_inputs_digest:
        return "both_pass", "there are no fixed cases"
    if first.fixed_inputs_digest != second.fixed_inputs_digest:
        return "both_pass", "their fixed cases differ"
    return "same_bits" if first.fixed_outputs_digest == second.fixed_outputs_digest else "different_bits", ""


def _causes(a: Part, b: Part, checks: Sequence[Compared]) -> Iterator[Cause]:
    differing: Counter[str] = Counter()
    for check in checks:
        if check.outcome == "different_bits" or check.change in ("regression", "repair"):
            op = check.op.removesuffix("_backward")
            differing.update(f"{name}.{check.dtype}" for name in (op, *_BUILT_ON.get(op, ())))
    for kernel, first in a.fingerprint.items():
        second = b.fingerprint.get(kernel, {})
        shared = [{name: traits[name] for name in first if name in second} for traits in (first, second)]
        if traits := _differences(*shared):
            yield Cause(kernel=kernel, traits=traits, checks=differing[kernel])


def _differences(first: Mapping[str, object], second: Mapping[str, object]) -> tuple[Difference, ...]:
    return tuple(
        Difference(what=name, baseline=str(first.get(name, "")), other=str(second.get(name, "")))
        for name in {**first, **second}
        if first.get(name, "") != second.get(name, "")
    )


def _setting(predicate: Predicate) -> object:
    return predicate.environment.system, predicate.environment.variables


def _subject(part: Part) -> dict[str, str]:
    """The portable kernels are kcert's own, and so a part of the suite."""
    facts = _part_facts(part)
    if part.stack and part.stack.origin == "portable":
        del facts["SHA-256 of the stack"]
    return facts


def _machine_facts(predicate: Predicate) -> dict[str, str]:
    environment = predicate.environment
    return {
        "node": environment.node,
        "system": environment.system,
        "kcert": predicate.kcert,
        "level": predicate.level,
        **{f"judged with {name}": version for name, version in environment.versions.items()},
        **environment.variables,
    }


def _part_facts(part: Part) -> dict[str, str]:
    if not (part.device and part.stack):
        return {f"SHA-256 of {check.op}": check.inputs_digest for _, check in part.checks}
    device, stack = part.device, part.stack
    return {
        "device": device.name,
        "driver": device.driver,
        "UUID": device.uuid,
        **device.details,
        "stack": stack.name,
        "SHA-256 of the stack": stack.digest,
        **stack.versions,
        **{f"SHA-256 of {name}": digest for name, digest in stack.modules.items()},
        **stack.variables,
        **{f"declares {d.key} {' '.join(d.ops + d.dtypes)}".strip(): d.value for d in stack.declarations},
    }
