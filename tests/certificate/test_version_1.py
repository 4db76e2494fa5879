"""What users stored in format version 1 must open in every release. Never regenerate these fixtures."""

import json

import pytest

from basalt_cert.certificate import keys, store
from basalt_cert.contract.loader import load_contract
from basalt_cert.ops.catalogue import shipped_ops
from tests.support import VERSION_1, stored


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
    assert load_contract(VERSION_1 / "contract.toml", shipped_ops()).terms.scope.ops == (
        "reduce_sum",
        "matmul",
    )


def test_it_still_gates_a_run_and_its_failures_still_replay(kcert, new_home):
    home, certificate = new_home(), VERSION_1 / "certificate.json"
    kcert("keys", "trust", VERSION_1 / "signer.pem", KCERT_HOME=home)
    options = "--device=cpu", "--level=quick", "--no-audit", "--json"
    gated = kcert("run", *options, f"--baseline={certificate}", KCERT_HOME=home)
    assert (gated.status, bool(gated.checks("fail"))) == (0, True)
    [compared] = kcert("compare", certificate, kcert.written(), "--json", KCERT_HOME=home).json["comparisons"]
    assert compared["counts"]["same_bits"] > 50
    assert "lost_coverage" not in compared["counts"]
    assert compared["suite"]
    recorded = next(
        check.witness for _, check in stored().runs[0].checks() if check.op == "cumsum" and check.witness
    )
    assert kcert("replay", certificate, recorded.case, "--json").json["witness"]["detail"] == recorded.detail
