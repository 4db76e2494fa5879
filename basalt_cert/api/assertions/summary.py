"""What `pytest --kcert` has found, as lines for the terminal and as a certificate."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from basalt_cert.api.assertions.judging import Comparison
from basalt_cert.certificate import keys
from basalt_cert.certificate.model import ModelRun, Predicate, StackRecord
from basalt_cert.devices.host import host_device
from basalt_cert.devices.profiles import vendor_of
from basalt_cert.files import read_text, text_digest
from basalt_cert.judge.results import Check
from basalt_cert.numerics.declarations import Declaration
from basalt_cert.privacy import scrub
from basalt_cert.render import words
from basalt_cert.render.issuing import write_certificate
from basalt_cert.runs.record import Evidence, record
from basalt_cert.runs.settings import Settings

_LOOSEST = 5


def lines(found: Sequence[Comparison]) -> Iterator[str]:
    verdicts = Counter(each.verdict for each in found)
    judged, faults = len(found) - verdicts["not_run"], words.plural(verdicts["fail"], "fault")
    yield f"{judged:,} of {words.plural(len(found), 'comparison')} of floats judged; {faults} found."
    unjudged = defaultdict[str, list[str]](list)
    for each in (each for each in found if each.verdict == "not_run"):
        unjudged[each.says].append(each.place)
    for why, places in unjudged.items():
        yield f"Not judged, {len(places):,}, as at {places[0]}: {why}."
    loose = sorted((each for each in found if each.resolution), key=_looseness)
    loosest = [*{(each.place, each.dtype): each for each in loose if _looseness(each) > 2}.values()]
    if loosest:
        yield "The loosest tolerances:"
    for each in sorted(loosest, key=_looseness, reverse=True)[:_LOOSEST]:
        allowed, caught = words.share(each.lets_through), words.share(each.resolution or 0)
        yield f"  {each.place}, {each.dtype}: lets a fault of {allowed} through; kcert would catch {caught}"


def _looseness(comparison: Comparison) -> float:
    return comparison.lets_through / (comparison.resolution or 1)


def _check(test: str, dtype: str, found: Sequence[Comparison]) -> Check:
    """A test function in one dtype, over all of its parameters."""
    first = min(found, key=lambda each: ["fail", "not_run", "pass"].index(each.verdict))
    verdicts = Counter(each.verdict for each in found)
    return Check(
        op=scrub(test),
        dtype=dtype or "unknown",
        verdict=first.verdict,
        diagnosis=scrub(f"Not judged: {first.says}." if first.verdict == "not_run" else first.says),
        cases=len(found) - verdicts["not_run"],
        failed=verdicts["fail"],
        withheld=verdicts["not_run"],
        relied_on=tuple(sorted({reason for each in found for reason in each.relied_on})),
        cause=first.cause,
        severity=first.severity,
        witness=first.witness,
        resolution=max((each.resolution for each in found if each.resolution), default=None),
    )


def predicate(
    by_test: Mapping[str, Sequence[Comparison]],
    root: Path,
    declarations: Sequence[Declaration],
    created: str,
    seconds: float,
) -> Predicate:
    groups = defaultdict[tuple[str, str], list[Comparison]](list)
    for test, found in sorted(by_test.items()):
        for each in found:
            groups[test.partition("[")[0], each.dtype].append(each)
    checks = sorted((_check(*key, found) for key, found in groups.items()), key=lambda c: not c.failed)
    files = sorted({name for test in by_test if (root / (name := test.partition("::")[0])).is_file()})
    modules = {scrub(name): text_digest(read_text(root / name)) for name in files}
    stack = StackRecord(
        name="pytest",
        origin="user",
        maker="the user",
        digest=text_digest(repr(modules)),
        versions={"torch": str(torch.__version__)},
        modules=modules,
        declarations=tuple(declarations),
    )
    left = Counter(
        scrub(f"{test}: {c.says}") for (test, _), cs in groups.items() for c in cs if c.verdict == "not_run"
    )
    judged, device = sum(check.cases for check in checks), host_device()
    model = ModelRun(
        name="pytest",
        command="pytest",
        vendor=vendor_of(device),
        device=device,
        stack=stack,
        calls=judged + left.total(),
        judged=judged,
        checks=tuple(checks),
        unjudged=dict(left),
    )
    reasons = ["some comparisons were not judged"] if left else []
    return record(created, seconds, Settings("standard", 0), (), reasons, Evidence(models=(model,)))


def write(found: Predicate, out: Path) -> list[Path]:
    return write_certificate(found, keys.signing_key(None), out)[1]
