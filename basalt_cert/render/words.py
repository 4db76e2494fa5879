"""The wording that the terminal and the page share."""

import shlex
from collections.abc import Iterator, Sequence

from basalt_cert.certificate.model import Check, Predicate, Run, Score, Verdict, Witness

LABELS: dict[Verdict, str] = {
    "pass": "pass",
    "fail": "FAIL",
    "error": "ERROR",
    "uncalibrated": "UNCALIBRATED",
    "unsupported": "unsupported",
    "not_run": "not run",
}
PORTABLE_ONLY = "kcert's portable kernels through this device's compiler and runtime; no vendor library ran."
COARSE = (
    "This stack compiles once for each shape, so it was given fewer shapes; --level thorough gives it all."
)


def percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}%"


def counts(score: Score) -> str:
    order: tuple[Verdict, ...] = ("pass", "fail", "error", "uncalibrated", "unsupported", "not_run")
    return ", ".join(f"{score.counts[v]} {LABELS[v].lower()}" for v in order if score.counts.get(v))


def replay_command(certificate: str, predicate: Predicate, run: Run, case: str) -> str:
    which = ["--stack", run.stack.name, "--device", run.device.id] if len(predicate.runs) > 1 else []
    return shlex.join(["kcert", "replay", certificate, case, *which])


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
