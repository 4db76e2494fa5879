"""Percentages. They are rounded down, so that 100 means no failure at all."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import asdict, replace

from basalt_cert.certificate.model import JUDGED, WORST_FIRST, Check, Predicate, Score, VendorScore
from basalt_cert.certificate.parts import Part, parts_of


def percent(part: int, whole: int) -> float | None:
    return 1000 * part // whole / 10 if whole else None


def score(name: str, checks: Sequence[Check]) -> Score:
    counts = Counter(check.verdict for check in checks)
    judged = sum(counts[verdict] for verdict in JUDGED)
    strictly = sum(check.verdict == "pass" and not check.relied_on for check in checks)
    return Score(
        name=name,
        pass_percent=percent(counts["pass"], judged),
        strict_percent=percent(strictly, judged),
        coverage_percent=percent(judged, len(checks)) or 0.0,
        counts={verdict: counts[verdict] for verdict in WORST_FIRST},
    )


def checks_in(parts: Iterable[Part]) -> list[Check]:
    return [check for part in parts for _, check in part.checks]


def vendor_scores(parts: Sequence[Part]) -> tuple[VendorScore, ...]:
    scores = []
    for vendor in dict.fromkeys(part.vendor for part in parts):
        own = [part for part in parts if part.vendor == vendor]
        origins = {part.stack.origin for part in own if part.stack}
        scores.append(
            VendorScore(
                **asdict(score(vendor, checks_in(own))),
                portable_only=origins == {"portable"},
                evidence=tuple(dict.fromkeys(part.evidence for part in own)),
                parts=tuple(score(part.title, checks_in([part])) for part in own),
            )
        )
    return tuple(scores)


def scored(predicate: Predicate) -> Predicate:
    return replace(predicate, vendors=vendor_scores(parts_of(predicate)))
