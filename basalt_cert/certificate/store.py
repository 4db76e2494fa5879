"""Certificates on disk. There is one way to read one, and it checks the signature."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate import page
from basalt_cert.certificate.envelope import Envelope, seal, subject, unseal
from basalt_cert.certificate.model import Predicate, worst
from basalt_cert.certificate.score import vendor_scores
from basalt_cert.errors import AlteredError, InputError
from basalt_cert.files import convert, read_text, write_new

PREDICATE_TYPE = "urn:kcert:certificate:v1"
MAX_BYTES = 64 << 20
MAX_DEPTH = 32


@dataclass(frozen=True)
class Certificate:
    envelope: Envelope
    predicate: Predicate


def plain(record: object) -> Any:
    return msgspec.json.decode(msgspec.json.encode(record))


def sign(predicate: Predicate, key: Ed25519PrivateKey) -> Certificate:
    subjects = [
        subject(f"{r.stack.name} on {r.device.name}", plain([r.device, r.stack])) for r in predicate.runs
    ]
    envelope = seal(PREDICATE_TYPE, plain(predicate), subjects, key)
    return Certificate(envelope, msgspec.convert(envelope.statement["predicate"], Predicate))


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
    text = read_text(path, MAX_BYTES, errors="replace")
    try:
        if (text.lstrip().startswith("{") and not text.rstrip().endswith("-->")) or not page.is_page(text):
            return unseal(_parse(text))
        try:
            envelope = unseal(_parse(page.embedded_json(text)))
        except InputError as error:
            raise AlteredError("the certificate inside the page is damaged") from error
        page.check_page(text, envelope)
    except (AlteredError, InputError) as error:
        raise type(error)(f"{path}: {'altered: ' * isinstance(error, AlteredError)}{error}") from error
    return envelope


def read_certificate(path: Path) -> Certificate:
    return as_certificate(read_envelope(path), path)


def as_certificate(envelope: Envelope, path: Path) -> Certificate:
    kind = envelope.statement.get("predicateType")
    if kind != PREDICATE_TYPE:
        raise InputError(
            f"{path}: is a {kind!r}, and this needs a {PREDICATE_TYPE!r}; a newer kcert may read it"
        )
    predicate = convert(envelope.statement["predicate"], Predicate, str(path))
    if not _totals_hold(predicate):
        raise AlteredError(f"{path}: altered: its totals do not follow from its checks")
    return Certificate(envelope, predicate)


def _totals_hold(predicate: Predicate) -> bool:
    contracts = [contract for run in predicate.runs for contract in run.contracts]
    checks = [(contract, check) for contract in contracts for check in contract.checks]
    return (
        predicate.vendors == vendor_scores(predicate.runs)
        and all(c.verdict == worst(check.verdict for check in c.checks) for c in contracts)
        and all(contract.calibration.calibrated for contract, check in checks if check.verdict == "pass")
        and not (predicate.complete and any(check.verdict == "not_run" for _, check in checks))
    )


def _parse(text: str) -> dict[str, Any]:
    """JSON without what Python's reader lets by: repeated keys, NaN, and numbers that overflow."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            raise ValueError("a key appears twice in one object")
        return members

    def finite(literal: str) -> float:
        if not math.isfinite(number := float(literal)):
            raise ValueError(f"{literal} is not a finite number")
        return number

    try:
        document = json.loads(text, object_pairs_hook=unique, parse_float=finite, parse_constant=finite)
        _require_shallow(document)
    except ValueError as error:
        raise InputError(f"not a kcert certificate in JSON or HTML: {error}") from error
    except RecursionError as error:
        raise InputError(f"nested deeper than the limit of {MAX_DEPTH}") from error
    if not isinstance(document, dict) or "statement" not in document:
        raise InputError("not a kcert certificate: it has no `statement`")
    return document


def _require_shallow(document: Any) -> None:
    level = [document]
    for _ in range(MAX_DEPTH):
        children = (value.values() if isinstance(value, dict) else value for value in level)
        level = [
            child for group in children if not isinstance(group, str | int | float | None) for child in group
        ]
        level = [child for child in level if isinstance(child, dict | list)]
    if level:
        raise RecursionError
