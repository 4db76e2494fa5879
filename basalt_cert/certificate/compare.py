"""What differs between a baseline and later certificates."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Literal, TypeAlias

from basalt_cert.certificate.model import (
    JUDGED,
    WRONG,
    Check,
    Predicate,
    Record,
    Source,
    Sparse,
    Verdict,
    Witness,
)
from basalt_cert.certificate.parts import Part, parts_of
from basalt_cert.certificate.trust import Admitted

Outcome: TypeAlias = Literal[
    "same_bits",
    "different_bits",  # both inside the contract: honest rounding
    "both_pass",  # with no bits to compare
    "violation",
    "lost_coverage",
    "gained_coverage",
    "not_comparable",
    "unjudged",  # in both
]
COMPARED: tuple[Outcome, ...] = ("same_bits", "different_bits", "both_pass", "violation")

# The ops whose traits also explain these, which are built on them.
_BUILT_ON = {"linear_gelu": ("matmul", "gelu"), "attention": ("matmul", "softmax")}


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
    change: Literal["regression", "repair"] | None = None
    reason: str = ""  # the diagnosis, or why it is not comparable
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


class Comparison(Record, frozen=True):
    label: str  # of the later certificate; the baseline is A
    regressions: int
    repairs: int
    counts: dict[Outcome, int]
    environment: tuple[Difference, ...]
    pairs: tuple[Pair, ...]

    @property
    def compared(self) -> int:
        return sum(self.counts.get(outcome, 0) for outcome in COMPARED)


class Comparisons(Record, frozen=True):
    certificates: dict[str, Source]  # by label
    comparisons: tuple[Comparison, ...]


def compare_all(certificates: Sequence[Admitted]) -> Comparisons:
    labelled = {_label(number): each for number, each in enumerate(certificates)}
    baseline = certificates[0].predicate
    return Comparisons(
        certificates={label: each.source for label, each in labelled.items()},
        comparisons=tuple(
            compare(baseline, each.predicate, label) for label, each in labelled.items() if label != "A"
        ),
    )


def _label(number: int) -> str:
    return (_label(number // 26 - 1) if number >= 26 else "") + chr(ord("A") + number % 26)


def compare(baseline: Predicate, other: Predicate, label: str = "B") -> Comparison:
    obstacles = _obstacles(baseline, other)
    pairs = tuple(_pair(a, b, obstacles, label) for a, b in _paired(parts_of(baseline), parts_of(other)))
    checks = [check for pair in pairs for check in pair.checks]
    changes = Counter(check.change for check in checks)
    return Comparison(
        label=label,
        regressions=changes["regression"],
        repairs=changes["repair"],
        counts=dict(Counter(check.outcome for check in checks)),
        environment=_differences(_machine_facts(baseline), _machine_facts(other)),
        pairs=pairs,
    )


def _obstacles(baseline: Predicate, other: Predicate) -> dict[str, str]:
    """The contracts whose verdicts cannot be compared, each with the reason."""
    digests = {contract.id: contract.digest for contract in baseline.contracts}
    shared = [contract for contract in other.contracts if contract.id in digests]
    if baseline.level != other.level:
        return {c.id: f"the levels differ: {baseline.level} and {other.level}" for c in shared}
    return {c.id: "the contract's text differs" for c in shared if c.digest != digests[c.id]}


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


def _pair(a: Part | None, b: Part | None, obstacles: Mapping[str, str], label: str) -> Pair:
    first, second = (
        {(name, c.op, c.dtype): c for name, c in (part.checks if part else ())} for part in (a, b)
    )
    checks = tuple(
        _compared(key, first.get(key), second.get(key), obstacles.get(key[0], ""), label)
        for key in first | second
    )
    return Pair(
        baseline=_title(a),
        other=_title(b),
        environment=_differences(_part_facts(a), _part_facts(b)) if a and b else (),
        causes=tuple(_causes(a, b, checks)) if a and b else (),
        checks=checks,
    )


def _title(part: Part | None) -> str:
    if not part:
        return ""
    return f"{part.title} ({part.device.name if part.device else part.vendor})"


def _compared(
    key: tuple[str, str, str], a: Check | None, b: Check | None, obstacle: str, label: str
) -> Compared:
    outcome, reason = _outcome(a, b, obstacle, label)
    sides = {"A": a, label: b} if outcome == "violation" else {}
    guilty = {side: check for side, check in sides.items() if check and check.verdict in WRONG}
    shown = guilty.get(label) or guilty.get("A")
    changes: dict[tuple[str, ...], Literal["regression", "repair"]] = {
        (label,): "regression",
        ("A",): "repair",
    }
    return Compared(
        contract=key[0],
        op=key[1],
        dtype=key[2],
        outcome=outcome,
        baseline=a.verdict if a else None,
        other=b.verdict if b else None,
        at_fault=tuple(guilty),
        change=changes.get(tuple(guilty)),
        reason=shown.diagnosis if shown else reason,
        witness=shown.witness if shown else None,
    )


def _outcome(a: Check | None, b: Check | None, obstacle: str, label: str) -> tuple[Outcome, str]:
    first, second = (check if check and check.verdict in JUDGED else None for check in (a, b))
    if first and not second:
        return "lost_coverage", f"{b.verdict.replace('_', ' ') if b else 'absent'} in {label}"
    if second and not first:
        return "gained_coverage", f"{a.verdict.replace('_', ' ') if a else 'absent'} in A"
    if not (first and second):
        return "unjudged", ""
    if obstacle:
        return "not_comparable", obstacle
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
        if check.outcome == "different_bits" or check.change:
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
        **{f"declares {d.key} {' '.join(d.ops + d.dtypes)}".strip(): d.value for d in stack.declarations},
    }
