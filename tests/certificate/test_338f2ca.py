"""What that release wrote opens, compares, gates and replays. Never regenerate these fixtures."""

import json

import pytest

from basalt_cert.certificate import store
from basalt_cert.contract.loader import load_contract
from basalt_cert.ops.catalogue import shipped_ops
from tests.certificate.test_version_1 import holds
from tests.support import RELEASE, VERSION_1

CERTIFICATE = RELEASE / "certificate.json"


def without_editions(table):
    """These only told `compare` how to match two editions of a contract. They are still verified."""
    return {key: value for key, value in table.items() if key not in ("extends", "first_edition")}


@pytest.mark.parametrize("name", ["certificate.json", "report.json"])
def test_it_verifies_shows_and_loses_nothing(kcert, name):
    assert kcert("verify", RELEASE / name, "--key", VERSION_1 / "signer.pem").status == 0
    assert "Coverage" in kcert("show", RELEASE / name).out
    read = store.read_signed(RELEASE / name)
    record = read.report if name == "report.json" else read.predicate
    written = json.loads((RELEASE / name).read_text(), object_hook=without_editions)
    assert holds(store.plain(record), written["statement"]["predicate"])


def test_a_contract_with_retired_keys_opens():
    assert "extends" in (RELEASE / "contract.toml").read_text()
    assert load_contract(RELEASE / "contract.toml", shipped_ops()).terms.protocol.sweep


def test_it_gates_a_run_and_its_witnesses_replay(kcert, new_home):
    home, old = {"KCERT_HOME": new_home()}, store.read_certificate(CERTIFICATE).predicate
    kcert("keys", "trust", VERSION_1 / "signer.pem", **home)
    files = f"--stack={RELEASE / 'kernels.py'}", f"--ops={RELEASE / 'ops.py'}"
    gated = kcert(
        "run",
        "--device=cpu",
        f"--level={old.level}",
        "--no-audit",
        *files,
        f"--baseline={CERTIFICATE}",
        **home,
    )
    assert (gated.status, "The suite has changed" in gated.out) == (0, True), gated.out
    recorded = next(check.witness for _, check in old.runs[0].checks() if check.witness)
    again = kcert("replay", CERTIFICATE, recorded.case, *files, "--json", **home)
    assert (again.status, again.json["witness"]["observed"]["bits"]) == (1, recorded.observed.bits)
