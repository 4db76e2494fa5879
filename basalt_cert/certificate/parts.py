"""Every kind of evidence as checks, so that scores, exports, comparisons and reports treat them alike."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from basalt_cert.certificate.envelope import digest_of
from basalt_cert.certificate.model import (
    SCORING,
    STAND_IN,
    USER_KERNELS,
    Audit,
    Evidence,
    ModelRun,
    Predicate,
    Run,
    Soak,
    StackRecord,
)
from basalt_cert.devices.model import Device
from basalt_cert.judge.results import Check, Traits, Verdict
from basalt_cert.proofs.model import Proof
from basalt_cert.sass.model import FileAudit

# These stand where a run's checks have a contract's ID, which is never in lower case.
AUDIT, PROOF, SOAK, MODEL = "audit", "proof", "soak", "model"
RUN, OWN_CONTRACTS = "run", "own contracts"

_AUDIT_VERDICTS: dict[str, Verdict] = {"clean": "pass", "hazards": "fail", "not_run": "not_run"}
_PROOF_VERDICTS: dict[str, Verdict] = {"proved": "pass", "tested": "pass", "refuted": "fail"}


@dataclass(frozen=True)
class Part:
    """A run, a soak, a model, an audit, or the proofs that score in one row."""

    kind: str  # one of the names above
    vendor: str  # the row in which it scores
    title: str
    evidence: Evidence
    checks: Sequence[tuple[str, Check]]
    device: Device | None = None
    stack: StackRecord | None = None
    fingerprint: dict[str, Traits] = field(default_factory=dict)
    seconds: float = 0.0  # of a soak
    model: ModelRun | None = None


def parts_of(predicate: Predicate, scoring: int = SCORING) -> list[Part]:
    """Rule 1 counted a user's contracts under the vendor, and every copy of an audited file."""
    own = {contract.id for contract in predicate.contracts if not contract.shipped and scoring > 1}
    counted: set[tuple[str, str]] | None = set() if scoring > 1 else None
    audits = [_audit(audit, counted) for audit in predicate.audits]
    if any(run.device.is_stand_in for run in predicate.runs):
        audits = [replace(audit, vendor=STAND_IN) for audit in audits]
    return [
        *(part for run in predicate.runs for part in _run(run, own)),
        *map(_soak, predicate.soaks),
        *map(_model, predicate.models),
        *audits,
        *_proofs(predicate.proofs),
    ]


def _row(tested: Run | Soak | ModelRun) -> str:
    if tested.device.is_stand_in:
        return STAND_IN
    return USER_KERNELS if tested.stack.origin == "user" else tested.vendor


def _run(run: Run, own_contracts: set[str]) -> Iterator[Part]:
    whole = Part(
        RUN, _row(run), run.title, "tested", list(run.checks()), run.device, run.stack, run.fingerprint
    )
    own = [pair for pair in whole.checks if pair[0] in own_contracts and whole.vendor == run.vendor]
    yield (
        replace(whole, checks=[pair for pair in whole.checks if pair[0] not in own_contracts])
        if own
        else whole
    )
    if own:
        yield replace(
            whole, kind=OWN_CONTRACTS, vendor=USER_KERNELS, title=f"{run.title}, own contracts", checks=own
        )


def _soak(soak: Soak) -> Part:
    def check(dtype: str, calls: int) -> Check:
        events = [event for event in soak.events if event.dtype == dtype]
        wrong = [event for event in events if event.kind != "error"]
        kinds = ", ".join(f"{count} {kind}" for kind, count in Counter(e.kind for e in events).items())
        return Check(
            op="matmul",
            dtype=dtype,
            verdict="fail" if wrong else "error" if events else "pass" if calls else "not_run",
            diagnosis=f"Events in {calls:,} products: {kinds}." if events else "",
            cases=calls,
            failed=len(wrong),
            witness=(wrong or events)[0].witness if events else None,
        )

    checks = [(SOAK, check(*pair)) for pair in soak.calls.items()]
    return Part(SOAK, _row(soak), soak.title, "tested", checks, soak.device, soak.stack, seconds=soak.seconds)


def _model(model: ModelRun) -> Part:
    checks = [(MODEL, check) for check in model.checks]
    return Part(
        MODEL,
        _row(model),
        model.title,
        "tested",
        checks,
        model.device,
        model.stack,
        model.fingerprint,
        model=model,
    )


def _names(paths: Sequence[str]) -> list[str]:
    """A file's name, which is the same from machine to machine; its path where two would share one."""
    counts = Counter(PurePath(path).name for path in paths)
    return [path if counts[name := PurePath(path).name] > 1 else name for path in paths]


def _audit(audit: Audit, counted: set[tuple[str, str]] | None) -> Part:
    def check(name: str, file: FileAudit) -> Check:
        verdict = _AUDIT_VERDICTS.get(file.verdict, "unsupported")
        error = next((finding for finding in file.findings if finding.severity == "error"), None)
        diagnosis = "" if verdict == "pass" else f"The audit's result is {file.verdict}."
        if error:
            diagnosis = (
                f"{error.message}, at {error.offset:#06x} of {error.kernel}. Errors in all: {file.errors:,}."
            )
        # A hazard stands even so: the kernel that calibrates is one of those audited, and may hold it.
        if verdict == "pass" and not audit.calibrated:
            verdict, diagnosis = "uncalibrated", "The audit could not be shown to be sharp on this code."
        return Check(
            op=name,
            dtype=audit.arch,
            verdict=verdict,
            diagnosis=diagnosis,
            cases=file.kernels,
            inputs_digest=file.sha256 or "",
        )

    names = _names([file.path for file in audit.files])
    checks = [(AUDIT, check(*pair)) for pair in zip(names, audit.files, strict=True)]
    if counted is not None:  # Copies of a clean file must not dilute a hazard.
        by_content = {(check.inputs_digest or check.op, audit.arch): check for _, check in reversed(checks)}
        checks = [(AUDIT, check) for key, check in reversed(by_content.items()) if key not in counted]
        counted.update(by_content)
    return Part(AUDIT, "NVIDIA", audit.title, "audited", checks)


def _proofs(proofs: Sequence[Proof]) -> Iterator[Part]:
    rows: dict[str, list[tuple[str, Check]]] = {}
    for name, proof in zip(_names([proof.file for proof in proofs]), proofs, strict=True):
        check = Check(
            op=name,
            dtype=proof.kind,
            verdict=_PROOF_VERDICTS.get(proof.verdict, "unsupported"),
            diagnosis=f"{proof.verdict.capitalize()}: {proof.summary}",
            inputs_digest=digest_of(proof.sources),
        )
        rows.setdefault("AWS" if proof.kind == "nki" else USER_KERNELS, []).append((PROOF, check))
    return (Part(PROOF, vendor, "proofs", "static", checks) for vendor, checks in rows.items())
