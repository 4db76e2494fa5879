"""Signs a result, and writes it as JSON and as a page."""

import tempfile
from contextlib import suppress
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate import store
from basalt_cert.certificate.envelope import Envelope
from basalt_cert.certificate.model import Predicate
from basalt_cert.certificate.page import sign_page
from basalt_cert.errors import InputError
from basalt_cert.home import cache_root
from basalt_cert.render import html
from basalt_cert.render.console import say


def write_certificate(predicate: Predicate, key: Ed25519PrivateKey, out: Path) -> tuple[Envelope, list[Path]]:
    certificate, first = store.sign(predicate, key), predicate.tested[0]
    name = f"{'soak ' if predicate.soaks else ''}{first.vendor} {first.device.name}"
    page, stem = html.certificate_page(certificate), store.file_stem(name, predicate.created)
    return certificate.envelope, write_signed(certificate.envelope, page, key, out, stem)


def write_signed(envelope: Envelope, page: str, key: Ed25519PrivateKey, out: Path, stem: str) -> list[Path]:
    """The work must not be lost, so if `out` has filled up or gone, the files go wherever they can."""
    texts = {".json": envelope.to_json(), ".html": sign_page(page, envelope, key)}
    try:
        return store.write_together(out, stem, texts)
    except InputError as error:
        for spare in (cache_root() / "rescued", Path(tempfile.gettempdir()), Path.cwd()):
            with suppress(InputError):
                paths = store.write_together(spare, stem, texts)
                say(f"kcert: {error}; the files are in {spare} instead", "yellow", stderr=True)
                return paths
        raise
