"""Signing, writing and printing a result, for the commands that issue one. Import it inside the command."""

from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate import store
from basalt_cert.certificate.envelope import Envelope
from basalt_cert.certificate.model import Predicate
from basalt_cert.certificate.parts import parts_of
from basalt_cert.certificate.report_model import Report
from basalt_cert.certificate.score import checks_in
from basalt_cert.cli.common import Exit
from basalt_cert.render import html, words
from basalt_cert.render.console import say
from basalt_cert.render.issuing import write_certificate, write_signed
from basalt_cert.render.report import print_report
from basalt_cert.render.terminal import MAX_PROBLEMS, print_certificate


def issue_certificate(predicate: Predicate, key: Ed25519PrivateKey, out: Path, as_json: bool) -> None:
    envelope, paths = write_certificate(predicate, key, out)
    _announce(envelope, paths, as_json, lambda: print_certificate(predicate, str(paths[0]), MAX_PROBLEMS))


def issue_report(report: Report, key: Ed25519PrivateKey, out: Path, as_json: bool) -> Path:
    signed = store.sign_report(report, key)
    paths = write_signed(
        signed.envelope, html.report_page(signed), key, out, store.file_stem("report", report.created)
    )
    _announce(signed.envelope, paths, as_json, lambda: print_report(report))
    return paths[0]


def _announce(envelope: Envelope, paths: list[Path], as_json: bool, print_text: Callable[[], None]) -> None:
    if as_json:
        print(envelope.to_json(), end="")
    else:
        print_text()
    for path in paths:
        say(f"Wrote {path}", stderr=as_json)


def status_of(predicate: Predicate, fail_under: float | None = None) -> Exit:
    verdicts = {check.verdict for check in checks_in(parts_of(predicate))}
    if fail_under is None:
        violated = any(c.verdict == "fail" and not c.waived for c in checks_in(parts_of(predicate)))
    else:
        violated = any(v.pass_percent is not None and v.pass_percent < fail_under for v in predicate.vendors)
    if violated and not all(run.device.is_stand_in for run in predicate.tested):
        return Exit.VIOLATION
    calibrations = [contract.calibration for run in predicate.runs for contract in run.contracts]
    doubts = (
        any(calibration.kernels and not calibration.calibrated for calibration in calibrations),
        any(proof.verdict in ("unknown", "refused") for proof in predicate.proofs),
        predicate.unjudged,
        verdicts & {"error", "uncalibrated"},
        any(run.problem or run.device.is_stand_in for run in predicate.runs),
        any(
            check.verdict == "not_run" and check.diagnosis
            for run in predicate.runs
            for _, check in run.checks()
        ),
        not verdicts & {"pass", "fail"},
    )
    return Exit.NO_CONCLUSION if any(doubts) else Exit.HOLDS


def strict_status(predicate: Predicate, as_json: bool) -> Exit:
    checks = checks_in(parts_of(predicate))
    for objection in words.strict_objections(checks):
        say(f"--strict: {objection}", "yellow", stderr=as_json)
    at_shapes = [each.check for model in predicate.models for each in model.at_shapes]
    if any(check.verdict == "pass" and check.relied_on for check in checks) or any(
        check.verdict == "fail" for check in at_shapes
    ):
        return Exit.VIOLATION
    return Exit.NO_CONCLUSION if any(check.declined or check.excused for check in checks) else Exit.HOLDS
