"""The scripts that the manual names run to their end, on small inputs of our own.

They take minutes even so, and run only when asked for: scripts/test -m campaign
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from scripts.campaigns import reported_rates
from tests.sass.support import compiled, entry, fatbin, library
from tests.support import ROOT

PACKAGES = Path(sysconfig.get_path("purelib"))
SOME = r"[1-9][\d,]*"
# Each command, and what it must print.
CAMPAIGNS = {
    "sass.audit_campaign kernels.so --arch=sm_90 --per-kind=2": rf"differently: 0 of {SOME}(?s:.*)\nall ",
    "sass.audit_compiled compiled --arch=90": "10 of 10 cubins clean",
    "bench.audit kernels.so": rf"from the cache +{SOME} ",
    "bench.freivalds detection": r"1\.0 +100%",
    "bench.freivalds honest": "False alarms in 10,000 honest products: 0",
    "bench.freivalds overhead": r"8,192 +[\d.]+ +[\d.]+%",
    "bench.nki aws nki_tensor_add": r"\Aproved ",
    "bench.nki_library aws cumsum": "{'proved': 1}",
    "bench.proofs": r"\A.*\n(.* proved .*\n){8}\Z",
    "bench.run --peer=. --level=quick": r"([\d.]+ times faster(?s:.*)){4}",
    "bench.sass kernels.so --arch=sm_90 --instructions=100": r"stall cycles over the shipped: [01]\.",
    "sass.check_sass_assembler kernels.so --arch=sm_90": "0  failures\n +1  cubins",
    "sass.check_sass_registers kernels.so --arch=sm_90": f"sm_90: 0 differ of {SOME} words",
    "campaigns.good_seeds 1": f": 0 false alarms in {SOME} fresh cases",
    "campaigns.honest_trials --trials=500": f"jax: 0 false alarms in {SOME} trials",
    "campaigns.kernelbench bench": r"1 of 1 problems get a verdict; 0 honest(?s:.*)first result +1 +1",
    "sass.measure_sass_encoder kernels.so --arch=sm_90 --most=200": r"at random +200 +(100|99)\.\d+% right",
    "sass.measure_sass_scheduler kernels.so --arch=sm_90": (
        f"{SOME} instructions, 0 unclean, 0 illegal, 0 refused"
    ),
    "sass.mine_sass_gaps sm_90 kernels.so": rf"read_after_write .* > \w+:\d+\({SOME}\)",
    "campaigns.mutate_nki 3 0 rows": "\n0 disagree with enumeration",
    "campaigns.mutate_proofs --count=2": r" 0 WRONG\n +[12] equivalence",
    "campaigns.plan_reach softmax": f"\nall +{SOME} of {SOME}",
    "campaigns.ptx_coverage libcudadevrt.a": r"100\.0% parse",
    "campaigns.reported_rates argmax_sentinel": "Caught 1 of 1. Twins accused: 0; not judged: 0",
    "campaigns.zoo_rates": r"kcert, standard level +(\d+) of \1 +0 of",
    # These rewrite tables that the others read, so they come last.
    "sass.compile_rare_sass rare --arch=90": f"sm_90a: {SOME} kernels",
    "sass.mine_sass_habits kernels.so --arch=sm_90": "sm_90: also awaited",
    "sass.learn_sass_encodings kernels.so --arch=sm_90": f"sm_90: {SOME} shapes, {SOME} patterns",
    "write_schemas": r"\A\Z",
}
NKI_COPY = """
import nki
import nki.isa as nisa
import nki.language as nl

@nki.jit
def cumsum(x, *others):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out, src=x)
    return out

nki_tensor_add = cumsum
"""


def test_each_script_that_the_manual_names_has_a_run_and_can_be_imported():
    text = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    paths = re.findall(r"python (?:-m )?scripts[./](\w+(?:[./](?!py\b)\w+)?)", text)
    named = {path.replace("/", ".") for path in paths}
    assert named - {command.split()[0] for command in CAMPAIGNS} == {"sass.sass_on_gpu"}  # It needs a GPU.
    imports = "; ".join(f"import scripts.{name}" for name in named)
    subprocess.run([sys.executable, "-c", imports], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, with stand-ins for NVIDIA's libraries, KernelBench and AWS's kernels."""
    root = tmp_path_factory.mktemp("campaigns") / "checkout"
    shutil.copytree(ROOT, root, ignore=shutil.ignore_patterns(".*"))
    inputs = {
        "kernels.so": library(fatbin(entry(compiled("sm_90a")))),
        "libcudadevrt.a": (PACKAGES / "nvidia/cu13/lib/libcudadevrt.a").read_bytes(),
        "bench/level1/problem.py": (ROOT / "examples/generated/problem.py").read_bytes(),
        "aws/src/nki_samples/tutorials/tensor_addition/tensor_addition_nki_kernels.py": NKI_COPY.encode(),
        "aws/src/nkilib_src/nkilib/core/cumsum/cumsum.py": NKI_COPY.encode(),
    }
    for name, content in inputs.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content)
    return root


def ptxas_version():
    found = re.search(r"release (\d+)\.(\d+)", subprocess.getoutput("ptxas --version"))
    return tuple(map(int, found.groups())) if found else ()


@pytest.mark.campaign
@pytest.mark.parametrize("command", CAMPAIGNS)
def test_a_campaign_runs(command, checkout, monkeypatch):
    name, *arguments = command.split()
    if name == "sass.compile_rare_sass" and ptxas_version() < (13, 5):
        pytest.skip("needs ptxas of CUDA 13.5 or later on PATH")
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{PACKAGES}/triton/backends/nvidia/bin")  # cuobjdump
    script = [sys.executable, "-m", f"scripts.{name}", *arguments]
    ran = subprocess.run(script, cwd=checkout, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert re.search(CAMPAIGNS[command], ran.stdout), ran.stdout


def test_a_crash_of_kcert_is_not_counted_as_a_verdict(tmp_path, monkeypatch):
    (tmp_path / "basalt_cert.py").write_text("raise ImportError('a broken install')")
    monkeypatch.setattr(reported_rates, "ROOT", tmp_path)
    status, failed, problem = reported_rates.judge("argmax_sentinel", fault=False)
    assert (status, failed) == (3, {})
    assert "a broken install" in problem
