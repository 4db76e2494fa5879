"""Signing, writing and printing a result, for the commands that issue one. Import it inside the command."""

from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate import store
from basalt_cert.certificate.envelope import Envelope
from basalt_cert.certificate.model import Predicate
from basalt_cert.certificate.page import sign_page
from basalt_cert.certificate.parts import parts_of
from basalt_cert.certificate.report.model import Report
from basalt_cert.certificate.score import checks_in
from basalt_cert.cli.common import Exit
from basalt_cert.render import html
from basalt_cert.render.console import say
from basalt_cert.render.report import print_report
from basalt_cert.render.terminal import MAX_PROBLEMS, print_certificate


def issue_certificate(predicate: Predicate, key: Ed25519PrivateKey, out: Path, as_json: bool) -> None:
    certificate = store.sign(predicate, key)
    first = (predicate.runs or predicate.soaks)[0]
    name = f"{'soak ' * bool(predicate.soaks)}{first.vendor} {first.device.name}"
    paths = _write(
        certificate.envelope,
        html.certificate_page(certificate),
        key,
        out,
        store.file_stem(name, predicate.created),
    )
    _announce(
        certificate.envelope,
        paths,
        as_json,
        lambda: print_certificate(predicate, str(paths[0]), MAX_PROBLEMS),
    )


def issue_report(report: Report, key: Ed25519PrivateKey, out: Path, as_json: bool) -> Path:
    signed = store.sign_report(report, key)
    paths = _write(
        signed.envelope, html.report_page(signed), key, out, store.file_stem("report", report.created)
    )
    _announce(signed.envelope, paths, as_json, lambda: print_report(report))
    return paths[0]


def _write(envelope: Envelope, page: str, key: Ed25519PrivateKey, out: Path, stem: str) -> list[Path]:
    return store.write_together(
        out, stem, {".json": envelope.to_json(), ".html": sign_page(page, envelope, key)}
    )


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
        violated = "fail" in verdicts
    else:
        violated = any(v.pass_percent is not None and v.pass_percent < fail_under for v in predicate.vendors)
    if violated:
        return Exit.VIOLATION
    calibrations = [contract.calibration for run in predicate.runs for contract in run.contracts]
    doubts = (
        any(calibration.kernels and not calibration.calibrated for calibration in calibrations),
        any(proof.verdict in ("unknown", "refused") for proof in predicate.proofs),
        verdicts & {"error", "uncalibrated"},
        not verdicts & {"pass", "fail"},
    )
    return Exit.NO_CONCLUSION if any(doubts) else Exit.HOLDS
