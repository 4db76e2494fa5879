"""Percentages. They are rounded down, so that 100 means no failure at all."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import asdict

from basalt_cert.certificate.model import WORST_FIRST, Check, Run, Score, VendorScore


def percent(part: int, whole: int) -> float | None:
    return 1000 * part // whole / 10 if whole else None


def score(name: str, checks: Sequence[Check]) -> Score:
    counts = Counter(check.verdict for check in checks)
    judged = counts["pass"] + counts["fail"] + counts["error"]
    strictly = sum(check.verdict == "pass" and not check.relied_on for check in checks)
    return Score(
        name=name,
        pass_percent=percent(counts["pass"], judged),
        strict_percent=percent(strictly, judged),
        coverage_percent=percent(judged, len(checks)) or 0.0,
        counts={verdict: counts[verdict] for verdict in WORST_FIRST},
    )


def _checks(runs: Sequence[Run]) -> list[Check]:
    return [check for run in runs for _, check in run.checks()]


def vendor_scores(runs: Sequence[Run]) -> tuple[VendorScore, ...]:
    scores = []
    for vendor in dict.fromkeys(run.scored_under for run in runs):
        own = [run for run in runs if run.scored_under == vendor]
        scores.append(
            VendorScore(
                **asdict(score(vendor, _checks(own))),
                portable_only=all(run.stack.origin == "portable" for run in own),
                parts=tuple(score(run.title, _checks([run])) for run in own),
            )
        )
    return tuple(scores)
