"""Certificates that are about to be relied on: intact, and from a signer whom the user trusts."""

import hashlib
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from basalt_cert.certificate.keys import known_signers
from basalt_cert.certificate.model import Predicate, Source
from basalt_cert.certificate.store import REPORT_TYPE, Certificate, as_certificate, read_envelope
from basalt_cert.errors import InputError, NotSignedError, UnknownSignerError

SUFFIXES = (".json", ".html", ".htm")


@dataclass(frozen=True)
class Admitted:
    source: Source
    predicate: Predicate


@dataclass(frozen=True)
class Trust:
    signers: Mapping[str, str]
    anyone: bool = False

    def read(self, path: Path) -> Admitted:
        return self._admit(as_certificate(read_envelope(path), path), path)

    def read_all(self, paths: Iterable[Path]) -> Iterator[Admitted]:
        """A folder may also hold reports, and files that never were certificates."""
        for path in paths:
            yield from self._read_folder(path) if path.is_dir() else [self.read(path)]

    def _read_folder(self, folder: Path) -> Iterator[Admitted]:
        seen: set[tuple[Path, str]] = set()  # A run's JSON and its page are one certificate.
        for file in _candidates(folder):
            try:
                envelope = read_envelope(file)
            except NotSignedError:
                continue
            twins = file.with_suffix(""), envelope.digest
            if twins not in seen and envelope.statement.get("predicateType") != REPORT_TYPE:
                seen.add(twins)
                yield self._admit(as_certificate(envelope, file), file)

    def _admit(self, certificate: Certificate, path: Path) -> Admitted:
        signer, predicate = certificate.envelope.signer_id, certificate.predicate
        if signer not in self.signers and not self.anyone:
            raise UnknownSignerError(f"{unknown_signer(path, signer)} (or give --allow-unknown-signers)")
        source = Source(
            name=path.name.encode(errors="replace").decode(),
            created=predicate.created,
            node=predicate.environment.node,
            digest=certificate.envelope.digest,
            file_sha256=hashlib.sha256(path.read_bytes()).hexdigest(),
            signer=signer,
            trusted=signer in self.signers,
        )
        return Admitted(source, predicate)


def require_known(path: Path, signer: str, own_signer: str) -> None:
    if signer not in {own_signer, *known_signers()}:
        raise UnknownSignerError(unknown_signer(path, signer))


def unknown_signer(path: Path, signer: str) -> str:
    return (
        f"{path}: intact, but from an unknown signer ({signer}). Confirm that ID with them, then run: "
        f"kcert keys trust {shlex.quote(str(path))}"
    )


def _candidates(folder: Path) -> list[Path]:
    """JSON first, so that it and not its page is named as the source."""
    try:
        files = [p for p in folder.rglob("*") if p.suffix.lower() in SUFFIXES and p.is_file()]
    except OSError as error:
        raise InputError(f"{folder}: cannot be read: {error.strerror}") from error
    visible = (file for file in files if not file.name.startswith("."))
    return sorted(visible, key=lambda file: (SUFFIXES.index(file.suffix.lower()), file))
