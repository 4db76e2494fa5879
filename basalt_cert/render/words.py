"""The wording that the terminal and the page share."""

import shlex
from collections.abc import Iterator, Sequence

from basalt_cert.certificate.model import (
    Audit,
    Check,
    Event,
    Predicate,
    Run,
    Score,
    Soak,
    Traits,
    VendorScore,
    Verdict,
    Witness,
)

LABELS: dict[Verdict, str] = {
    "pass": "pass",
    "fail": "FAIL",
    "error": "ERROR",
    "uncalibrated": "UNCALIBRATED",
    "unsupported": "unsupported",
    "not_run": "not run",
}
PORTABLE_ONLY = "kcert's portable kernels through this device's compiler and runtime; no vendor library ran."
STATIC = "Static evidence: the source was analysed, and nothing ran on the hardware."
AUDITED = "An audit of machine code; no kernel ran on this vendor's hardware."
COARSE = (
    "This stack compiles once for each shape, so it was given fewer shapes; --level thorough gives it all."
)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}%"


def counts(score: Score) -> str:
    order: tuple[Verdict, ...] = ("pass", "fail", "error", "uncalibrated", "unsupported", "not_run")
    return ", ".join(f"{score.counts[v]} {LABELS[v].lower()}" for v in order if score.counts.get(v))


def shares(score: Score) -> list[str]:
    return [percent(share) for share in (score.pass_percent, score.strict_percent, score.coverage_percent)]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def what_ran(vendor: VendorScore) -> str:
    """Empty where the row rests on tests of real libraries."""
    if vendor.portable_only:
        return PORTABLE_ONLY
    if "tested" in vendor.evidence:
        return ""
    return " ".join(AUDITED if kind == "audited" else STATIC for kind in vendor.evidence)


def partial(predicate: Predicate) -> str:
    return f"Partial run: {'; '.join(predicate.partial_because)}."


def trait(name: str) -> str:
    return name.replace("_", " ").replace("ulp", "ULP").replace("fma", "FMA")


def traits(measured: Traits) -> str:
    return "; ".join(f"{trait(name)}: {value}" for name, value in measured.items())


def audit_calibration(audit: Audit) -> str:
    if not audit.calibration:
        return "Not calibrated: no kernel here could be used to try the audit."
    if not audit.calibrated:
        return f"NOT calibrated: the audit misjudged {audit.calibration.kernel} or a spoilt copy of it."
    return f"Calibrated: the audit passed {audit.calibration.kernel} as shipped, and caught each spoilt copy."


def soak_summary(soak: Soak) -> str:
    products = ", ".join(f"{calls:,} in {dtype}" for dtype, calls in soak.calls.items())
    return (
        f"Products checked in {soak.seconds:g} s: {products}, which is {soak.operations:.3g} operations. "
        f"{plural(len(soak.events), 'event')}."
    )


def event_heading(event: Event) -> str:
    return f"{event.kind} at {event.seconds:g} s, matmul {event.dtype}"


def replay_words(certificate: str, case: str, *options: str) -> str:
    return shlex.join(["kcert", "replay", certificate, case, *options])


def replay_command(certificate: str, predicate: Predicate, run: Run, case: str) -> str:
    which = ["--stack", run.stack.name, "--device", run.device.id] if len(predicate.runs) > 1 else []
    return replay_words(certificate, case, *which)


def explanation(diagnosis: str, witness: Witness | None) -> list[str]:
    return list(filter(None, [diagnosis, f"{witness.detail} {witness.boundary}".strip() if witness else ""]))


def problem_lines(contract: str, check: Check) -> list[str]:
    lines = explanation(check.diagnosis, check.witness) + (
        [f"case {check.witness.case}"] if check.witness else []
    )
    return [
        f"{LABELS[check.verdict]}  {contract}  {check.op}  {check.dtype}",
        *(f"      {line}" for line in lines),
    ]


def problems(runs: Sequence[Run]) -> Iterator[tuple[Run, str, Check]]:
    """The checks that failed, then those that erred or accuse their own contract."""
    for verdict in ("fail", "error", "uncalibrated"):
        for run in runs:
            for contract in run.contracts:
                # An uncalibrated contract is reported once, and not for each of its checks.
                if verdict != "uncalibrated" or contract.calibration.calibrated:
                    yield from ((run, contract.id, c) for c in contract.checks if c.verdict == verdict)
