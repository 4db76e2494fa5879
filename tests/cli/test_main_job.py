import getpass
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.support import COMMAND, ROOT, Kcert


@pytest.fixture(scope="module")
def main_job(tmp_path_factory):
    kcert = Kcert(tmp_path_factory.mktemp("main-job"))
    return kcert, kcert(
        "run",
        "--device=opencl:0",
        "--stack=opencl",
        "--no-audit",
        "--json",
        KCERT_NODE="bench",
        KCERT_JOBS="",
    )


def test_twelve_contracts_calibrate_and_pass_on_the_embedded_device(main_job):
    _, result = main_job
    assert result.status == 0, result.err
    assert result.predicate["complete"]
    run = result.predicate["runs"][0]
    assert len(run["contracts"]) == 12
    for contract in run["contracts"]:
        calibration = contract["calibration"]
        assert [contract["verdict"], *map(calibration.get, ("baseline", "bad", "good"))] == [
            "pass",
            "fail",
            "fail",
            "pass",
        ]
        assert sum(kernel["role"] == "bad" for kernel in calibration["kernels"]) >= 2
    assert result.predicate["vendors"][0]["pass_percent"] == 100
    assert result.predicate["vendors"][0]["coverage_percent"] >= 80
    assert run["fingerprint"]["matmul.float32"]["accumulator_bits"] == 24


def test_both_files_verify_and_name_nobody(main_job):
    kcert, result = main_job
    document, page = kcert.written(), kcert.written(".html")
    assert document.stem == page.stem
    assert document.read_text() == result.out
    assert kcert("verify", document, page).status == 0
    for text in (document.read_text(), page.read_text()):
        assert str(Path.home()) + "/" not in text
        assert f'"{getpass.getuser()}"' not in text


def test_the_verdict_comes_from_the_device(kcert):
    options = (
        "--device=opencl:0",
        "--stack=opencl",
        "--contract=c-prc-03",
        "--op=matmul",
        "--level=quick",
        "--no-audit",
        "--json",
    )
    result = kcert("run", *options, PYOPENCL_BUILD_OPTIONS="-cl-denorms-are-zero")
    assert result.status == 1
    assert result.predicate["environment"]["variables"]["PYOPENCL_BUILD_OPTIONS"] == "-cl-denorms-are-zero"
    assert ("C-PRC-03", "matmul", "float32") in result.checks("fail")
    assert not result.predicate["complete"]
    assert kcert("replay", kcert.written(), "C-PRC-03/matmul/float32").status == 0


def test_numpys_float16_scatter_add_fails_with_a_witness_that_replays(kcert):
    result = kcert("run", "--device=cpu", "--contract=C-PRC-01", "--op=scatter_add", "--no-audit", "--json")
    check = result.checks("fail")["C-PRC-01", "scatter_add", "float16"]
    assert result.status == 1
    assert "11 significant bits" in check["diagnosis"]
    assert ("C-PRC-01", "scatter_add", "float32") in result.checks("pass")

    again = kcert("replay", kcert.written(), check["witness"]["case"], "--json", "--script=bug.py")
    assert (again.status, again.json["witness"]["detail"]) == (1, check["witness"]["detail"])
    assert kcert.fails_by_assertion("bug.py")


@pytest.mark.parametrize(("floor", "status"), [(50, 0), (100, 1)])
def test_fail_under_judges_the_score(kcert, floor, status):
    assert (
        kcert(
            "run",
            "--device=cpu",
            "--contract=C-PRC-01",
            "--level=quick",
            "--no-audit",
            f"--fail-under={floor}",
        ).status
        == status
    )


def test_a_loosened_bound_is_uncalibrated_and_never_a_pass(kcert):
    shipped = (ROOT / "contracts/C-PRC-03.toml").read_text()
    kcert.write("own/loose.toml", shipped.replace('"roundoff + rounding"', '"roundoff + rounding + 1e-3"'))
    result = kcert(
        "run",
        "--device=cpu",
        "--contracts=own",
        "--contract=C-PRC-03",
        "--level=quick",
        "--no-audit",
        "--json",
    )
    assert result.status == 3
    assert result.checks("uncalibrated")
    assert not result.checks("pass")


def test_a_thirteenth_contract_runs(kcert):
    assert kcert("contracts", "new", "x-sum-01").status == 0
    [path] = kcert.folder.rglob("X-SUM-01.toml")
    result = kcert(
        "run", "--device=cpu", "--contracts", path.parent, "--contract=X-*", "--no-audit", "--json"
    )
    assert len(result.predicate["contracts"]) == 13
    assert ("X-SUM-01", "matmul", "float32") in result.checks("pass")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--stack=torhc"], ["'torch'"]),
        (["--stack=torch:complie"], ["'compile'"]),
        (["--contract=C-PRC-9"], ["C-PRC-0"]),
        (["--device=99"], ["99"]),
        (["--op=sofmax"], ["'softmax'"]),
        (["--dtype=flaot16"], ["'float16'"]),
        (["--shape=attention:Q=4"], ["axis", "'Q'"]),
        (["--shape=attention:S=1000000,T=1000000"], ["too large for memory"]),
        (["--model=absent.py"], ["absent.py"]),
        (["--device=0", "--all"], ["not both"]),
        (["--out=/proc/none"], ["/proc/none", "cannot write"]),
        (["--audit=absent.so"], ["absent.so"]),
        (["--prove=absent.toml"], ["absent.toml"]),
        (["--key=absent.pem"], ["absent.pem"]),
        (["--baseline=absent.json"], ["absent.json"]),
    ],
)
def test_bad_usage_gets_one_message_before_any_work(kcert, options, words):
    assert kcert("run", *options).is_refusal(*words)
    assert not list(kcert.folder.glob("reports/*"))


def test_help_loads_no_heavy_library():
    code = "import sys, basalt_cert.cli; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert "typer" in loaded
    assert not {"numpy", "pyopencl", "cryptography", "jinja2"} & set(loaded)


def test_devices_end_with_the_cpu(kcert):
    devices = kcert("devices", "--json").json["devices"]
    assert "opencl:0" in [device["id"] for device in devices]
    assert [device for device in devices if not device.get("problem")][-1]["id"] == "cpu"


def test_first_runs_that_race_end_with_one_private_key(kcert, new_home):
    home = new_home()
    racers = [kcert.start("keys", "export", KCERT_HOME=home) for _ in range(6)]
    [public] = {racer.communicate()[0] for racer in racers}
    assert "PUBLIC KEY" in public
    assert stat.S_IMODE(Path(home, "key.pem").stat().st_mode) == 0o600


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process_and_signs_what_it_has(kcert, how):
    kcert.write(
        "slow.py",
        "import subprocess, time\ndef relu(x):\n"
        "    child = subprocess.Popen(['sleep', '600'], start_new_session=True)\n"
        "    open('pid', 'w').write(str(child.pid))\n    time.sleep(600)",
    )
    process = kcert.start(
        "run", "--device=cpu", "--stack=slow.py", "--contract=C-PRC-03", "--level=quick", "--timeout=600"
    )
    marker = kcert.folder / "pid"
    while not (marker.exists() and marker.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    for _ in range(5 if how == signal.SIGTERM else 1):  # Slurm sends it more than once.
        process.send_signal(how)
        time.sleep(0.01)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    status = Path(f"/proc/{marker.read_text()}/status")
    for _ in range(200):
        if gone := not status.exists() or "zombie" in status.read_text():
            break
        time.sleep(0.05)
    assert gone
    if how != signal.SIGKILL:
        assert kcert("verify", kcert.written()).status == 0
        assert not kcert("show", kcert.written(), "--json").predicate["complete"]


def test_a_kernel_builds_with_no_path(kcert):
    """PoCL links each new kernel with the first `ld` on PATH, and aborts if there is none."""
    source = (ROOT / "examples/stacks/relu_opencl.py").read_text()
    kcert.write(
        "k.py",
        source.replace("int n", f"int n{time.time_ns()}, int n").replace("x, x.size,", "x, 0, x.size,"),
    )
    result = kcert(
        "run",
        "--device=opencl:0",
        "--stack=k.py",
        "--contract=C-PRC-03",
        "--level=quick",
        "--no-audit",
        PATH="",
    )
    assert result.status == 0, result.err


def test_proofs_and_audits_score_in_their_own_rows(kcert):
    from basalt_cert.devices.nvrtc import compile_cuda
    from basalt_cert.stacks.portable.launches import source

    (kcert.folder / "good.cubin").write_bytes(compile_cuda(source("good.c"), "sm_90").binary)
    proofs = [f"--prove={ROOT}/examples/proofs/nki/{name}.toml" for name in ("whole_tiles", "any_depth")]
    result = kcert(
        "run", "--device=cpu", "--contract=C-ORD-03", "--level=quick", "--audit=good.cubin", *proofs, "--json"
    )
    rows = {vendor["name"]: vendor for vendor in result.predicate["vendors"]}
    assert result.status == 1
    assert (rows["AWS"]["pass_percent"], rows["AWS"]["evidence"]) == (50, ["static"])
    assert rows["NVIDIA"]["pass_percent"] == 100
    assert result.predicate["audits"][0]["calibration"]["bad"] == "fail"
    for text in (kcert.written(".html").read_text(), kcert("show", kcert.written()).out):
        assert all(word in text for word in ("good.cubin", "any_depth.toml", "Static evidence"))


def test_a_full_standard_output_is_one_message():
    with Path("/dev/full").open("w") as full:
        ran = subprocess.run([*COMMAND, "contracts", "list"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ran.returncode, ran.stderr) == (2, "kcert: cannot go on: No space left on device\n")
