"""The dispatcher, its limits, and the command."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.prove import check_file, prove_file
from tests.proofs.cases import KERNELS, PORTABLE, given

KCERT = [sys.executable, "-m", "basalt_cert", "prove"]
SUM = PORTABLE["reduction"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses /proc and signals")


def mover(folder, body, name="p"):
    (folder / f"{name}.py").write_text(f"import os, time\ndef same(x): return x\ndef other(x):\n    {body}\n")
    text = (
        f'kind = "permutation"\nreference = "{name}.py:same"\ncandidate = "{name}.py:other"\nshapes = [[4]]\n'
    )
    (folder / f"{name}.toml").write_text(text)
    return folder / f"{name}.toml"


def test_prints_cannot_spoil_json_and_the_gravest_verdict_is_the_status(tmp_path):
    files = mover(tmp_path, "print('{'); os.write(1, b'['); return x"), mover(tmp_path, "return x[::-1]", "q")
    done = subprocess.run([*KCERT, "--json", *files], capture_output=True, text=True)
    proofs = json.loads(done.stdout)["proofs"]
    assert (done.returncode, [proof["verdict"] for proof in proofs]) == (1, ["proved", "refuted"])
    assert set(proofs[0]["sources"]) == {"p.toml", "p.py"}


def test_files_saved_on_windows(tmp_path):
    path = SUM.write(tmp_path)
    for file in (path, tmp_path / "k.cu"):
        file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-16"))
    done = subprocess.run([*KCERT, path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[0]) == (0, "proved")
    assert "Assumes: real arithmetic" in done.stdout


@pytest.mark.parametrize(
    ("body", "limits", "kind"),
    [
        ("time.sleep(60)", {"seconds": 0.1}, "time_limit"),
        pytest.param(
            "kept = b'x' * (400 << 20); time.sleep(60)", {"memory_mib": 300}, "memory_limit", marks=linux_only
        ),
        ("os._exit(0)", {}, "crash"),
    ],
)
def test_limits_give_unknown(body, limits, kind, tmp_path):
    proof = prove_file(mover(tmp_path, body), **limits)
    assert (proof.verdict, proof.findings[0].kind) == ("unknown", kind)


@linux_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGKILL"])
def test_no_child_is_left(name, tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    path = mover(tmp_path, f"held = open({str(pipe)!r}, 'w'); time.sleep(600)")
    restore = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"  # A shell's `&` ignores it.
    )
    command = [sys.executable, "-c", f"{restore}; from basalt_cert.cli import main; main()", "prove", path]
    with subprocess.Popen(command) as process, pipe.open() as held:
        started = time.monotonic()
        process.send_signal(getattr(signal, name))
        assert held.read() == ""  # The pipe ends when the prover does.
    assert time.monotonic() - started < 100


@pytest.mark.parametrize(
    ("pair", "problem"),
    [
        (replace(SUM, buffers=SUM.buffers | {"x": given(0)}), "buffers.x: count"),
        (replace(SUM, buffers=SUM.buffers | {"x": given(4, "flaot32")}), "did you mean 'float32'"),
        (replace(SUM, buffers={"x": given(4)}), "nothing would be compared"),
        (SUM.against("sum_tree", 1, 2048), "candidate.block: a block has at most 1024"),
        (SUM.against("sum_tree", args=["x", "z", 1]), r"candidate.args\[1\]: unknown buffer 'z'"),
        (SUM.against("sum_tree", file="gone.cu"), "candidate.file: .*gone.cu: cannot be read"),
        (SUM.against("sum_tree", grids=1), "did you mean 'grid'"),
    ],
)
def test_check_names_the_key(pair, problem, tmp_path):
    with pytest.raises(InputError, match=f"proof.toml: .*{problem}"):
        check_file(pair.write(tmp_path))


@pytest.mark.parametrize(
    ("pair", "problem"),
    [
        (SUM.against("sum_tre"), "did you mean 'sum_tree'"),
        (SUM.against("sum_tree", args=["x", "y"]), "takes 3 arguments, not 2"),
        (SUM.against("sum_tree", args=["x", "y", "x"]), "not a pointer"),
        (SUM.against("softmax", file=str(KERNELS / "triton_softmax.ptx")), r"requires a block of \[128\]"),
    ],
)
def test_a_launch_that_does_not_suit_the_kernel(pair, problem, tmp_path):
    with pytest.raises(InputError, match=f"proof.toml: candidate.*{problem}"):
        pair.prove(tmp_path)


def test_a_compiler_error_crosses_the_process_boundary(tmp_path):
    with pytest.raises(InputError, match=r"k.cu\(2\).*oops"):
        prove_file(SUM.write(tmp_path, "__global__ void k() {\n oops; }"))


def test_a_missing_extra_says_how_to_install_it(tmp_path):
    hide = "import sys; sys.modules['z3'] = None; from basalt_cert.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", hide, "prove", SUM.write(tmp_path)], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "pip install 'basalt-cert[proofs]'" in done.stderr
