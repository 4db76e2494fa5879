"""The user's signing key, and the signers whom they trust."""

import base64
import hashlib
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from basalt_cert.errors import InputError
from basalt_cert.files import read_text, write_new, write_over
from basalt_cert.home import config_dir

_OWNER_ONLY = 0o600
_MALFORMED = (ValueError, TypeError, UnsupportedAlgorithm)


def _fingerprint(key: Ed25519PublicKey) -> bytes:
    _, wire = key.public_bytes(pem.Encoding.OpenSSH, pem.PublicFormat.OpenSSH).split()
    return hashlib.sha256(base64.b64decode(wire)).digest()


def key_id(key: Ed25519PublicKey) -> str:
    """The OpenSSH fingerprint, which is what cosign expects."""
    return "SHA256:" + base64.b64encode(_fingerprint(key)).decode().rstrip("=")


def public_pem(key: Ed25519PublicKey) -> str:
    return key.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo).decode()


def parse_public(text: str) -> Ed25519PublicKey | None:
    try:
        key = pem.load_pem_public_key(text.encode())
    except _MALFORMED:
        return None
    return key if isinstance(key, Ed25519PublicKey) else None


def read_public(path: Path) -> Ed25519PublicKey:
    if is_private(path):
        raise InputError(
            f"{path}: this is a private key; give the public one, which `kcert keys export` prints"
        )
    if key := parse_public(read_text(path)):
        return key
    raise InputError(f"{path}: not an Ed25519 public key in PEM form")


def read_private(path: Path) -> Ed25519PrivateKey:
    text = read_text(path)
    if "PUBLIC KEY" in text:
        raise InputError(f"{path}: this is a public key; signing needs the private one")
    try:
        key = pem.load_pem_private_key(text.encode(), password=None)
    except _MALFORMED as error:
        raise InputError(f"{path}: not an unencrypted private key in PEM form") from error
    if not isinstance(key, Ed25519PrivateKey):
        raise InputError(f"{path}: not an Ed25519 key; `openssl genpkey -algorithm ed25519` makes one")
    return key


def own_key_path() -> Path:
    return config_dir() / "key.pem"


def _new_private_pem() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption()
    )


def own_key() -> Ed25519PrivateKey:
    """Made on first use. Of two processes that race to make it, both end up with the winner's."""
    if not own_key_path().exists():
        try:
            write_new(own_key_path(), _new_private_pem(), _OWNER_ONLY)
        except InputError as error:
            raise InputError(f"{error}; set KCERT_HOME to a folder that can be, or give --key") from error
    return read_private(own_key_path())


def retire_own_key() -> Path:
    """Move the key aside and go on trusting it, so that what it signed still verifies."""
    public = own_key().public_key()
    trust(public)
    return own_key_path().rename(config_dir() / f"key-{_fingerprint(public).hex()[:16]}.pem")


def _trusted_path(key: Ed25519PublicKey) -> Path:
    return config_dir() / "trusted" / f"{_fingerprint(key).hex()}.pem"


def trust(key: Ed25519PublicKey) -> None:
    write_over(_trusted_path(key), public_pem(key).encode())


def _node_path(node: str) -> Path:
    return config_dir() / "nodes" / f"{quote(node, safe='')}.pem"


def enrol(node: str, key: Ed25519PublicKey, replace: bool = False) -> bool:
    """Trust a node's key at first contact. False if the node is known by another."""
    path, text = _node_path(node), public_pem(key).encode()
    if replace:
        write_over(path, text)
    return write_new(path, text) or key_id(read_public(path)) == key_id(key)


def _trusted_files() -> dict[Path, str]:
    paths = [path for folder in ("nodes", "trusted") for path in sorted(config_dir().glob(f"{folder}/*.pem"))]
    return {path: key_id(read_public(path)) for path in paths}


def untrust(wanted: str) -> str:
    """`wanted` is a key's ID, or a start of it that no other has."""
    start = "SHA256:" + wanted.strip().removeprefix("SHA256:")
    matches = {path: name for path, name in _trusted_files().items() if name.startswith(start)}
    if len(set(matches.values())) != 1 or start == "SHA256:":
        how_many = "more than one" if matches else "no"
        raise InputError(f"{how_many} trusted signer has the ID {wanted!r}; see `kcert keys list`")
    for path in matches:
        path.unlink()
    return next(iter(matches.values()))


def known_signers(also: Iterable[Path] = ()) -> dict[str, str]:
    """Key IDs, each with why it is trusted. `also` names public keys to trust this once."""
    signers = {
        name: f"the node {unquote(path.stem)}" if path.parent.name == "nodes" else "a trusted signer"
        for path, name in _trusted_files().items()
    }
    if own_key_path().exists():
        signers[key_id(own_key().public_key())] = "your own key"
    return signers | {key_id(read_public(path)): f"the key in {path}" for path in also}


def signing_key(path: Path | None) -> Ed25519PrivateKey:
    return read_private(path) if path else own_key()


def is_private(path: Path) -> bool:
    return "PRIVATE KEY" in read_text(path)
