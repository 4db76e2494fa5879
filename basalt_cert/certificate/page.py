"""The two things that make an HTML page a signed document: the JSON inside it, and its last line."""

import json
import re

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from basalt_cert.certificate.envelope import Envelope, signature, signature_holds
from basalt_cert.errors import AlteredError

_PAGE_TYPE = "text/html"
_OPENING = '<script type="application/json" id="kcert-certificate">'
_TRAILER = "<!-- kcert page signature: "


def sign_page(html: str, envelope: Envelope, key: Ed25519PrivateKey) -> str:
    # With every "<" escaped, no text of a user's can close the element.
    data = json.dumps(envelope.document, separators=(",", ":")).replace("<", "\\u003c")
    head, closing, tail = re.sub(r"\r\n?", "\n", html).rpartition("</body>")
    body = f"{head}{_OPENING}{data}</script>\n{closing}{tail.rstrip()}\n"
    return f"{body}{_TRAILER}{signature(key, _PAGE_TYPE, body.encode())} -->\n"


def is_page(text: str) -> bool:
    return _OPENING in text or _TRAILER in text


def embedded_json(text: str) -> str:
    data, closing, _ = text.partition(_OPENING)[2].partition("</script>")
    if not closing:
        raise AlteredError("the certificate inside the page is missing")
    return data


def check_page(text: str, envelope: Envelope) -> None:
    body, _, trailer = text.rpartition(_TRAILER)
    match = re.fullmatch(r"(\S+) -->\n?", trailer)
    if not match or not signature_holds(envelope.signer, _PAGE_TYPE, body.encode(), match[1]):
        raise AlteredError("the page is not the one that was signed")
