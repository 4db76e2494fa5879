"""Percentages. They are rounded down, so that 100 means no failure at all.

A certificate records the rule that scored it. Rule 2 adds the marks that stand beside a score, and differs
from rule 1 in what `parts_of` counts where. Under rule 3 a clean audit raises no score, and a user's kernels
cover only what they offer. Any change needs a new rule, so that old certificates verify.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import asdict, replace

from basalt_cert.certificate.model import SCORING, USER_KERNELS, Predicate, Score, StackRecord, VendorScore
from basalt_cert.certificate.parts import AUDIT, Part, parts_of
from basalt_cert.judge.results import JUDGED, WORST_FIRST, Check


def percent(part: int, whole: int) -> float | None:
    return 1000 * part // whole / 10 if whole else None


def score(name: str, checks: Sequence[Check]) -> Score:
    counts = Counter(check.verdict for check in checks)
    judged = sum(counts[verdict] for verdict in JUDGED)
    strictly = sum(check.verdict == "pass" and not check.relied_on for check in checks)
    offered = sum(check.verdict != "unsupported" or bool(check.diagnosis) for check in checks)
    in_a_domain = sum(any(reason.startswith("domain") for reason in check.relied_on) for check in checks)
    return Score(
        name=name,
        pass_percent=percent(counts["pass"], judged),
        strict_percent=percent(strictly, judged),
        coverage_percent=percent(judged, len(checks)) or 0.0,
        counts={verdict: counts[verdict] for verdict in WORST_FIRST},
        offered_coverage_percent=percent(judged, offered),
        declined=sum(bool(check.declined) for check in checks),
        excused=sum(bool(check.excused) for check in checks),
        narrowed=counts["not_run"] + in_a_domain,
    )


def release_of(stack: StackRecord) -> str:
    """Such as "torch 2.13.0"."""
    version = stack.versions.get(stack.name.partition(":")[0], "") if stack.origin == "library" else ""
    return f"{stack.name} {version}".strip()


def code_of(stack: StackRecord) -> str:
    maker = "kcert" if stack.origin == "portable" else stack.maker
    return release_of(stack) + (f", by {maker}" if maker else "")


def checks_in(parts: Iterable[Part]) -> list[Check]:
    return [check for part in parts for _, check in part.checks]


def _counted(parts: Sequence[Part], scoring: int) -> list[Check]:
    """The checks that make up the score of one vendor, or of one of its parts."""
    if scoring < 3:
        return checks_in(parts)
    is_tested = any(part.evidence == "tested" for part in parts)
    return [
        check
        for part in parts
        for _, check in part.checks
        if not (part.kind == AUDIT and is_tested and check.verdict != "fail")
        if not (part.vendor == USER_KERNELS and check.verdict == "unsupported" and not check.diagnosis)
    ]


def vendor_scores(parts: Sequence[Part], scoring: int = SCORING) -> tuple[VendorScore, ...]:
    scores = []
    for vendor in dict.fromkeys(part.vendor for part in parts):
        own = [part for part in parts if part.vendor == vendor]
        origins = {part.stack.origin for part in own if part.stack}
        scores.append(
            VendorScore(
                **asdict(score(vendor, _counted(own, scoring))),
                portable_only=origins == {"portable"},
                evidence=tuple(dict.fromkeys(part.evidence for part in own)),
                parts=tuple(score(part.title, _counted([part], scoring)) for part in own),
                code=tuple(dict.fromkeys(code_of(part.stack) for part in own if part.stack)),
            )
        )
    return tuple(scores)


def scored(predicate: Predicate) -> Predicate:
    return replace(
        predicate, vendors=vendor_scores(parts_of(predicate, predicate.scoring), predicate.scoring)
    )
