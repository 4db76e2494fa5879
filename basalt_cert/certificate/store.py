"""Certificates on disk. There is one way to read one, and it checks the signature."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate import page, strict_json
from basalt_cert.certificate.envelope import Envelope, seal, subject, unseal
from basalt_cert.certificate.model import SCORING, Predicate
from basalt_cert.certificate.parts import parts_of
from basalt_cert.certificate.report_model import Report
from basalt_cert.certificate.score import scored
from basalt_cert.errors import AlteredError, InputError, NotSignedError
from basalt_cert.files import convert, read_text, write_new
from basalt_cert.judge.results import worst

PREDICATE_TYPE = "urn:kcert:certificate:v1"
REPORT_TYPE = "urn:kcert:report:v1"
MAX_BYTES = 64 << 20


@dataclass(frozen=True)
class Certificate:
    envelope: Envelope
    predicate: Predicate


@dataclass(frozen=True)
class SignedReport:
    envelope: Envelope
    report: Report


def plain(record: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(record))


def sign(predicate: Predicate, key: Ed25519PrivateKey) -> Certificate:
    tested = [(part.device, part.stack) for part in parts_of(predicate, 1) if part.device and part.stack]
    subjects = [subject(f"{stack.name} on {device.name}", plain([device, stack])) for device, stack in tested]
    envelope = seal(PREDICATE_TYPE, plain(predicate), subjects, key)
    return Certificate(envelope, msgspec.convert(envelope.statement["predicate"], Predicate))


def sign_report(report: Report, key: Ed25519PrivateKey) -> SignedReport:
    subjects = [{"name": source.name, "digest": {"sha256": source.file_sha256}} for source in report.sources]
    return SignedReport(seal(REPORT_TYPE, plain(report), subjects, key), report)


def file_stem(name: str, created: str) -> str:
    words = re.findall(r"[a-z0-9]+", re.sub(r"\((r|tm)\)", "", name.lower()))
    return f"{'-'.join(dict.fromkeys(words))[:60].strip('-') or 'device'}-{re.sub('[-:]', '', created)}"


def write_together(folder: Path, stem: str, texts: Mapping[str, str]) -> list[Path]:
    """One file a suffix, all under the first free form of `stem`: all of them, or none."""
    for attempt in count(1):
        paths = {
            folder / f"{stem}{f'-{attempt}' * (attempt > 1)}{suffix}": text for suffix, text in texts.items()
        }
        written: list[Path] = []
        try:
            for path, text in paths.items():
                if path.exists() or not write_new(path, text.encode()):
                    break
                written.append(path)
            else:
                return written
        finally:
            if len(written) < len(paths):
                for path in written:
                    path.unlink()
    raise AssertionError("count() does not end")


def read_envelope(path: Path) -> Envelope:
    # A byte that is no longer text is an alteration like any other, so it is left for the signature to find.
    return parse_envelope(read_text(path, MAX_BYTES, errors="replace"), path)


def parse_envelope(text: str, path: Path | str) -> Envelope:
    try:
        return _envelope_in(text)
    except (AlteredError, InputError) as error:
        raise type(error)(f"{path}: {'altered: ' * isinstance(error, AlteredError)}{error}") from error


def _envelope_in(text: str) -> Envelope:
    looks_like_json = text.lstrip().startswith("{") and not text.rstrip().endswith("-->")
    if looks_like_json or not page.is_page(text):
        if text.lstrip().startswith("<"):
            raise NotSignedError("not a kcert certificate: this page holds none")
        return _unsealed(text)
    try:
        envelope = _unsealed(page.embedded_json(text))
    except InputError as error:
        raise AlteredError("the certificate inside the page is damaged") from error
    page.check_page(text, envelope)
    return envelope


def read_signed(path: Path) -> Certificate | SignedReport:
    envelope = read_envelope(path)
    if envelope.statement.get("predicateType") == REPORT_TYPE:
        return SignedReport(envelope, convert(envelope.statement["predicate"], Report, str(path)))
    return as_certificate(envelope, path)


def read_certificate(path: Path) -> Certificate:
    return as_certificate(read_envelope(path), path)


def as_certificate(envelope: Envelope, path: Path | str) -> Certificate:
    kind = envelope.statement.get("predicateType")
    if kind == REPORT_TYPE:
        raise InputError(f"{path}: is a vendor report, and this needs a certificate")
    if kind != PREDICATE_TYPE:
        raise InputError(
            f"{path}: is a {kind!r}, and this needs a {PREDICATE_TYPE!r}; a newer kcert may read it"
        )
    predicate = convert(envelope.statement["predicate"], Predicate, str(path))
    if predicate.scoring > SCORING:
        raise InputError(f"{path}: is scored by rule {predicate.scoring}; a newer kcert may read it")
    if not _totals_hold(predicate):
        raise AlteredError(f"{path}: altered: its totals do not follow from its checks")
    return Certificate(envelope, predicate)


def _totals_hold(predicate: Predicate) -> bool:
    contracts = [contract for run in predicate.runs for contract in run.contracts]
    checks = [(contract, check) for contract in contracts for check in contract.checks]
    return (
        _figures(predicate) == _figures(scored(predicate))
        and all(c.verdict == worst(check.verdict for check in c.checks) for c in contracts)
        and all(contract.calibration.calibrated for contract, check in checks if check.verdict == "pass")
        and not (predicate.complete and any(check.verdict == "not_run" for _, check in checks))
    )


def _figures(predicate: Predicate) -> list[object]:
    """Without the parts' titles, which a later release may word otherwise."""
    return [
        (vendor.name, each.pass_percent, each.strict_percent, each.coverage_percent, each.counts)
        + (each.offered_coverage_percent, each.declined, each.excused, each.narrowed)
        * (predicate.scoring > 1)
        for vendor in predicate.vendors
        for each in (vendor, *vendor.parts)
    ]


def _unsealed(text: str) -> Envelope:
    document = strict_json.parse(text)
    if not isinstance(document, dict) or not document.keys() & {"statement", "signatures"}:
        raise NotSignedError("not a kcert certificate: it has no `statement`")
    return unseal(document)
