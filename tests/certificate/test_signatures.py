import base64
import json
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from basalt_cert import files
from basalt_cert.certificate import keys, store
from basalt_cert.certificate.envelope import canonical, signature
from basalt_cert.errors import AlteredError, InputError
from tests.support import ROOT, VERSION_1, save, stored

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


def test_canonical_bytes_are_rfc_8785():
    value = {"\ufb33": [1e21, 1e-7, 2.0], "\U0001f600": None}  # In UTF-16 the second key sorts first.
    assert canonical(value).decode() == '{"\U0001f600":null,"\ufb33":[1e+21,1e-7,2]}'


def test_a_known_dsse_signature():
    key = Ed25519PrivateKey.from_private_bytes(bytes(range(32)))
    expected = "FDBuhhGZHrQaLnHA+xYDozNBKtORTT3EFhGJXczChh8PCqB471sDESzy2zguMGQOk8D+Ij2hb/eoUkqxc/qgCg=="
    assert signature(key, "http://example.com/HelloWorld", b"hello world") == expected


def test_securesystemslib_verifies_the_dsse_export(kcert):
    from securesystemslib.dsse import Envelope
    from securesystemslib.exceptions import VerificationError
    from securesystemslib.signer import SSlibKey

    exported = kcert("show", VERSION_1 / "certificate.html", "--format=dsse").json
    public = keys.read_public(VERSION_1 / "signer.pem")
    key = SSlibKey.from_crypto(public, keyid=keys.key_id(public))
    assert Envelope.from_dict(json.loads(json.dumps(exported))).verify([key], 1)
    exported["payload"] = base64.b64encode(
        base64.b64decode(exported["payload"]).replace(b"fail", b"pass")
    ).decode()
    with pytest.raises(VerificationError):
        Envelope.from_dict(exported).verify([key], 1)


@pytest.mark.skipif(not shutil.which("cosign"), reason="needs cosign")
def test_the_manuals_cosign_command_verifies_it(kcert):
    manual = (ROOT / "docs/certificates.md").read_text()
    command = manual[manual.index("cosign verify") :].partition("```")[0]
    kcert.write("signer.pem", (VERSION_1 / "signer.pem").read_text())
    exported = kcert("show", VERSION_1 / "certificate.json", "--format=dsse").json
    altered = base64.b64encode(base64.b64decode(exported["payload"]).replace(b"fail", b"pass")).decode()
    for envelope, status in ((exported, 0), (exported | {"payload": altered}, 1)):
        kcert.write("envelope.json", json.dumps(envelope))
        assert subprocess.call(command, shell=True, cwd=kcert.folder) == status


@pytest.mark.parametrize("name", ["certificate.json", "certificate.html"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_a_copy_as_people_save_it_is_intact(tmp_path, name, encoding):
    text = (VERSION_1 / name).read_text()
    text = json.dumps(json.loads(text), indent=4, sort_keys=True) if name.endswith("json") else text
    copy = tmp_path / f"ma copie é {name.upper()}"
    copy.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert store.read_certificate(copy).predicate == stored()


def test_any_changed_byte_of_the_page_is_found(tmp_path):
    page, dice = (VERSION_1 / "certificate.html").read_bytes(), random.Random(1)
    for place in [0, *dice.sample(range(len(page)), 40), *range(len(page) - 125, len(page) - 1, 4)]:
        (tmp_path / "p.html").write_bytes(page[:place] + bytes([page[place] ^ 1]) + page[place + 1 :])
        with pytest.raises(AlteredError):
            store.read_certificate(tmp_path / "p.html")


def test_verify_tells_its_four_outcomes_apart(kcert, new_home):
    home, original = new_home(), VERSION_1 / "certificate.json"
    kcert.write("altered.json", original.read_text().replace('"verdict": "fail"', '"verdict": "pass"', 1))
    kcert.write("other.json", "{}")

    def status(*args):
        return kcert(*args, KCERT_HOME=home).status

    assert status("verify", original) == 3
    assert status("verify", original, "--key", VERSION_1 / "signer.pem") == 0
    assert status("verify", "altered.json", "--key", VERSION_1 / "signer.pem") == 1
    assert status("verify", "other.json") == 2
    assert status("keys", "trust", VERSION_1 / "signer.pem") == status("verify", original) == 0
    [listed] = kcert("keys", "list", "--json", KCERT_HOME=home).json["keys"]
    assert status("keys", "untrust", listed["keyid"]) == 0
    assert status("verify", original) == 3


def test_a_retired_key_stays_trusted(kcert, new_home, monkeypatch):
    monkeypatch.setenv("KCERT_HOME", new_home())
    old = save(kcert.folder / "old.json", stored())
    assert kcert("keys", "new").is_refusal("--replace")
    assert kcert("keys", "new", "--replace").status == kcert("verify", old).status == 0


def test_totals_are_recomputed_even_under_a_good_signature(tmp_path):
    flattering = replace(stored(), vendors=(replace(stored().vendors[0], pass_percent=100.0),))
    with pytest.raises(AlteredError, match="totals"):
        store.read_certificate(save(tmp_path / "c.json", flattering))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"statement": 1, "statement": 2}', "twice"),
        ('{"statement": NaN}', "finite"),
        ('{"statement": 1e999}', "finite"),
        pytest.param("[" * 100_000, "nested", id="deep"),
        ("", "not a kcert certificate"),
    ],
)
def test_loose_json_is_refused(tmp_path, text, cause):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        store.read_certificate(tmp_path / "c.json")


@given(JSON_VALUES, st.sampled_from(["statement", "signatures"]))
def test_no_document_crashes_the_reader(value, key):
    with pytest.raises((InputError, AlteredError)):
        store.parse_envelope(
            json.dumps({"statement": {"predicate": {"public_key": ""}}, "signatures": [], key: value}), "fuzz"
        )


def test_fifty_writers_in_one_folder_lose_nothing(tmp_path):
    with ThreadPoolExecutor(50) as pool:
        pairs = list(
            pool.map(
                lambda n: store.write_together(tmp_path, "same", {".json": str(n), ".html": str(n)}),
                range(50),
            )
        )
    assert [[path.read_text() for path in pair] for pair in pairs] == [[str(n)] * 2 for n in range(50)]
    assert len(list(tmp_path.iterdir())) == 100


def test_a_disk_that_fills_between_the_two_files_leaves_neither(tmp_path, monkeypatch):
    def sync(descriptor):
        if list(tmp_path.glob("*.json")):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", sync)
    with pytest.raises(InputError, match="No space left"):
        store.write_together(tmp_path, "c", {".json": "{}", ".html": "<p>"})
    assert list(tmp_path.iterdir()) == []
