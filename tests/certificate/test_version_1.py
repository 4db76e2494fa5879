"""What users stored in format version 1 must open in every release. Never regenerate these fixtures."""

import json

import pytest

from basalt_cert.certificate import keys, store
from basalt_cert.contract.loader import load_contract
from tests.support import VERSION_1


@pytest.mark.parametrize(
    "name", ["certificate.json", "certificate.html", "evidence.json", "soak.json", "report.json"]
)
def test_a_signed_file_verifies_and_shows(kcert, name):
    assert kcert("verify", VERSION_1 / name, "--key", VERSION_1 / "signer.pem").status == 0
    assert "Coverage" in kcert("show", VERSION_1 / name).out


def holds(read, written):
    if isinstance(written, dict):
        return all(key in read and holds(read[key], value) for key, value in written.items())
    if isinstance(written, list):
        return len(read) == len(written) and all(map(holds, read, written))
    return read == written


@pytest.mark.parametrize("name", ["certificate.json", "evidence.json", "soak.json", "report.json"])
def test_nothing_is_lost_in_reading(name):
    read = store.read_signed(VERSION_1 / name)
    record = read.report if name == "report.json" else read.predicate
    assert holds(store.plain(record), json.loads((VERSION_1 / name).read_text())["statement"]["predicate"])


def test_the_private_key_opens():
    public = keys.read_private(VERSION_1 / "throwaway-key.pem").public_key()
    assert keys.public_pem(public) == (VERSION_1 / "signer.pem").read_text()


def test_the_contract_opens():
    assert load_contract(VERSION_1 / "contract.toml").terms.scope.ops == ("reduce_sum", "matmul")
