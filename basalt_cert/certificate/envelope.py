"""Signing and checking: an in-toto statement, Ed25519, and DSSE's pre-authentication encoding."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from basalt_cert.certificate.keys import key_id, parse_public, public_pem
from basalt_cert.errors import AlteredError

STATEMENT_TYPE = "https://in-toto.io/Statement/v1"
PAYLOAD_TYPE = "application/vnd.in-toto+json"


def canonical(value: Any) -> bytes:
    return rfc8785.dumps(value)


def digest_of(content: Any) -> str:
    return hashlib.sha256(canonical(content)).hexdigest()


def subject(name: str, content: Any) -> dict[str, Any]:
    return {"name": name, "digest": {"sha256": digest_of(content)}}


def _pre_authentication(payload_type: str, payload: bytes) -> bytes:
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def signature(key: Ed25519PrivateKey, payload_type: str, payload: bytes) -> str:
    return base64.b64encode(key.sign(_pre_authentication(payload_type, payload))).decode()


def signature_holds(key: Ed25519PublicKey, payload_type: str, payload: bytes, encoded: str) -> bool:
    try:
        raw = base64.b64decode(encoded, validate=True)
        key.verify(raw, _pre_authentication(payload_type, payload))
    except (ValueError, InvalidSignature):
        return False
    return base64.b64encode(raw).decode() == encoded  # The last letter has spare bits, which must not vary.


@dataclass(frozen=True)
class Envelope:
    """A signed statement as plain JSON data, kept apart from its typed reading."""

    document: dict[str, Any]
    signer: Ed25519PublicKey
    digest: str  # of the signed bytes, so the same for a certificate's JSON and its page

    @property
    def statement(self) -> dict[str, Any]:
        return dict(self.document["statement"])

    @property
    def signer_id(self) -> str:
        return key_id(self.signer)

    def to_json(self) -> str:
        return json.dumps(self.document, indent=1, allow_nan=False) + "\n"

    def to_dsse(self) -> dict[str, Any]:
        payload = base64.b64encode(canonical(self.statement)).decode()
        return {"payloadType": PAYLOAD_TYPE, "payload": payload, "signatures": self.document["signatures"]}


def seal(
    predicate_type: str, predicate: dict[str, Any], subjects: Sequence[dict[str, Any]], key: Ed25519PrivateKey
) -> Envelope:
    signer = key.public_key()
    statement = {
        "_type": STATEMENT_TYPE,
        "subject": list(subjects),
        "predicateType": predicate_type,
        "predicate": {**predicate, "public_key": public_pem(signer)},
    }
    payload = canonical(statement)
    signed = {"keyid": key_id(signer), "sig": signature(key, PAYLOAD_TYPE, payload)}
    return Envelope(
        {"statement": statement, "signatures": [signed]}, signer, hashlib.sha256(payload).hexdigest()
    )


def unseal(document: dict[str, Any]) -> Envelope:
    """Check that the key which the document carries signed it. That shows it intact, not who signed."""
    match document:
        case {
            "statement": {"predicate": {"public_key": str(carried)}} as statement,
            "signatures": [{"keyid": str(named), "sig": str(encoded), **extra}],
            **unsigned,
        } if not extra and not unsigned:
            signer = parse_public(carried)
        case _:
            raise AlteredError("it is not exactly one statement with one signature and its key")
    try:
        payload = canonical(statement)
    except ValueError as error:
        raise AlteredError(f"it holds a value that no signer could have written: {error}") from error
    if not signer or not signature_holds(signer, PAYLOAD_TYPE, payload, encoded):
        raise AlteredError("the signature does not match the statement")
    if named != key_id(signer):
        raise AlteredError("its keyid does not name the key that signed it")
    return Envelope(document, signer, hashlib.sha256(payload).hexdigest())
