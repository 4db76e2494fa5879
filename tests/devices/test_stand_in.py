"""The CUDA path over a driver that launches nothing. Values mean nothing here; errors and dtypes do."""

import json
import subprocess
import sys

import pytest

from tests import stand_in
from tests.support import ROOT, Kcert

pytestmark = pytest.mark.skipif(not stand_in.CAN_RUN, reason="needs x86-64 Linux and gcc")
FEW = "--level=quick", "--json"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    return stand_in.build(tmp_path_factory.mktemp("stand-in"))


@pytest.fixture(scope="module")
def certified(machine, tmp_path_factory):
    """Under the one contract that has every op in every dtype."""
    options = "--device=0", "--contract=C-PRC-01", "--no-audit"
    return Kcert(tmp_path_factory.mktemp("run"))("run", *options, *FEW, **machine)


@pytest.mark.parametrize("stack", ["cuda", "cupy"])
def test_every_op_and_dtype_compiles_launches_and_gives_the_right_dtype(certified, stack):
    [run] = [run for run in certified.predicate["runs"] if run["stack"]["name"] == stack]
    checks = [check for check in run["contracts"][0]["checks"] if check["diagnosis"] or check.get("cases")]
    assert len(checks) > 50
    assert [c for c in checks if c["verdict"] not in ("pass", "fail") or c.get("cause") == "malformed"] == []
    assert run["stack"]["versions"].keys() >= {"cupy", "runtime", "nvrtc", *["cublas"] * (stack == "cupy")}


@pytest.mark.usefixtures("certified")
def test_the_audit_reads_what_was_loaded(kcert, machine):
    """At the thorough level, since a busy machine uses up the time that a quick audit has."""
    options = "--device=0", "--stack=cuda", "--contract=C-CMP-02", "--op=softmax", "--level=thorough"
    [audit] = kcert("run", *options, "--json", **machine).predicate["audits"]
    verdicts = [file["verdict"] for file in audit["files"]]
    assert (audit["arch"], "corrupt" in verdicts) == ("sm_90", False)
    assert verdicts.count("clean") > 20


def test_the_certificate_says_so_and_scores_no_vendor(certified):
    assert [vendor["name"] for vendor in certified.predicate["vendors"]] == ["No vendor (stand-in driver)"]
    assert certified.status == 3


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"STAND_IN_DRIVER": "0"}, ["no NVIDIA driver", "install one"]),
        ({"STAND_IN_DRIVER": "12040"}, ["CUDA 12.4", "update the driver", "cuda12"]),
        ({"STAND_IN_MAJOR": "6"}, ["dropped sm_60", "cuda12"]),
        ({"STAND_IN_LARGEST_MIB": "0"}, ["out of memory", "stop what else"]),
    ],
)
def test_a_card_that_cannot_be_used_gets_one_message_and_no_score(kcert, machine, setting, words):
    assert kcert("run", "--device=cuda", **machine, **setting).is_refusal(*words)
    assert not list(kcert.folder.glob("reports/*"))


def test_a_pytorch_without_cuda_never_certifies_the_cpu_in_the_cards_name(kcert, machine):
    assert kcert("run", "--device=0", "--stack=torch", **machine).is_refusal("does not reach cuda:0")


def test_no_launch_passes_a_kernels_own_limit_on_its_group(kcert, machine):
    options = "--device=0", "--stack=cuda", "--contract=C-CMP-02", "--op=softmax", "--no-audit"
    result = kcert("run", *options, *FEW, **machine, STAND_IN_GROUP_LIMIT="128")
    assert (len(result.checks("fail")), result.checks("error")) == (3, {})


def test_gpu_check_goes_on_past_a_failure_and_leaves_its_evidence(tmp_path, machine, monkeypatch):
    for name, value in machine.items():
        monkeypatch.setenv(name, value)
    steps = [f"--only={name}" for name in ("devices", "stack-torch", "check-matmul")]
    subprocess.run([sys.executable, ROOT / "scripts/gpu_check", tmp_path, *steps], capture_output=True)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert list(summary) == ["devices", "stack-torch", "check-matmul"]
    assert [summary[name]["status"] for name in ("devices", "stack-torch")] == [0, 2]
    assert "H100" in (tmp_path / "devices.log").read_text()
