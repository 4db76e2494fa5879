"""A run neither flatters nor accuses, and is not lost."""

import os
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest

NUMPY = "import numpy as np\n"
WAITS = """
import os, time
def transpose(x): return x.T.copy()
def reduce_max(x):
    if not os.path.exists("pid"):
        open("pid", "w").write(str(os.getpid()))
        while not os.path.exists("go"): time.sleep(0.05)
    return x.max(-1)
"""


def test_a_declared_narrow_accumulator_lets_no_zeros_through(kcert):
    source = (
        NUMPY
        + "DECLARES = {'accumulator': 'bfloat16'}\ndef reduce_sum(x): return x.sum(-1) * (x.shape[1] < 1000)"
    )
    result = kcert.judge(source, "--no-audit", "--contract=C-PRC-01", "--contract=C-ORD-01")
    assert result.status == 1
    assert result.predicate["vendors"][0]["excused"]


def test_declines_stand_beside_the_score_and_give_no_conclusion_when_strict(kcert):
    source = "def reduce_max(x):\n    if not (x == x).all(): raise NotImplementedError\n    return x.max(-1)"
    options = "--no-audit", "--contract=C-EXC-*"
    assert kcert.judge(source, *options).status == 0
    assert "1 declined" in kcert("show", kcert.written()).out
    assert kcert.judge(source, *options, "--strict").status == 3


def test_a_backward_pass_that_raises_is_an_error_with_its_traceback(kcert):
    source = """
        import torch
        ARRAYS = "torch"
        class Softmax(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.softmax(-1))
            backward = staticmethod(lambda context, dy: dy @ dy @ dy.T[:1])
        def softmax(x): return Softmax.apply(x)
    """
    result = kcert.judge(source, "--no-audit", "--contract=C-PRC-01")
    assert (
        "kernels.py"
        in result.checks("error")["C-PRC-01", "softmax_backward", "float32"]["witness"]["traceback"]
    )
    assert result.status == 3


def test_the_first_screen_names_each_defect_once_and_whose_it_is(kcert):
    options = "--device=cpu", "--op=scatter_add", "--op=exp", "--level=quick", "--no-audit"
    screen = kcert("run", *options, COLUMNS="200").out.strip().splitlines()[:6]
    assert screen[0].startswith("1 defect in numpy")
    assert "by the NumPy project" in screen[1]
    assert all(
        words in screen[3] for words in ("scatter_add, float16", "11 significant bits", "C-PRC-01, C-ORD-01")
    )


def test_flushing_in_many_ops_is_one_defect(kcert):
    source = """
        import numpy as np
        def flushed(x): return np.where(abs(x) < 2.0**-126, 0, x)
        def relu(x): return np.maximum(flushed(x), 0)
        def reduce_max(x): return flushed(x).max(-1)
    """
    kcert.judge(source, "--no-audit", "--contract=C-PRC-03")
    shown = kcert("show", kcert.written(), COLUMNS="200").out
    assert "1 defect in" in shown
    assert "Also in relu" in shown


def test_a_wrapped_exception_leads_to_the_line_that_raised(kcert):
    source = """
        def inner(x): return x.no_such_thing
        def relu(x):
            try: return inner(x)
            except AttributeError as error: raise RuntimeError("wrapped") from error
    """
    errors = kcert.judge(source, "--no-audit", "--contract=C-PRC-03").checks("error")
    assert "x.no_such_thing" in errors["C-PRC-03", "relu", "float32"]["witness"]["traceback"]


def test_results_are_the_same_for_any_number_of_jobs(kcert):
    options = "--device=cpu", "--op=*add", "--op=ma*", "--level=quick", "--seed=5", "--no-audit", "--json"
    one, three = (kcert("run", *options, f"--jobs={jobs}") for jobs in (1, 3))
    assert one.checks("fail")
    assert one.predicate["runs"] == three.predicate["runs"]


@pytest.fixture
def waiting(kcert):
    """A run whose kernel waits for the file `go`, and that kernel's process."""
    kcert.write("k.py", WAITS)
    contracts = "--contract=C-PRC-03", "--contract=C-EXC-01"
    options = (
        "--device=cpu",
        "--stack=k.py",
        "--level=quick",
        "--no-audit",
        "--jobs=1",
        "--timeout=4",
        "--json",
    )
    process, marker = kcert.start("run", *options, *contracts), kcert.folder / "pid"
    while not (marker.exists() and marker.read_text()):
        assert process.poll() is None
        time.sleep(0.05)
    return process, psutil.Process(int(marker.read_text()))


def finished(kcert, process):
    kcert.write("go", "")
    return kcert.result_of(process)


def test_a_stopped_process_is_no_hang(kcert, waiting):
    process, kernel = waiting
    kernel.suspend()
    time.sleep(6)
    kernel.resume()
    assert finished(kcert, process).status == 0


def test_a_killed_judge_costs_only_its_check(kcert, waiting):
    process, kernel = waiting
    os.kill(kernel.ppid(), signal.SIGKILL)
    result = finished(kcert, process)
    assert (result.status, len(result.checks("pass")), result.checks("error")) == (3, 3, {})
    assert "no fault of the kernel" in result.checks()["C-PRC-03", "reduce_max", "float32"]["diagnosis"]


def test_a_certificate_that_cannot_be_written_is_saved_elsewhere(kcert, waiting):
    shutil.rmtree(kcert.folder / "reports", ignore_errors=True)
    kcert.write("reports", "now a file")
    result = finished(kcert, waiting[0])
    [saved] = [line.removeprefix("Wrote ") for line in result.err.splitlines() if line.endswith(".json")]
    assert (result.status, kcert("verify", saved).status) == (0, 0)


def test_a_corrupt_compiler_cache_of_ours_is_nobodys_fault(kcert):
    home = {"KCERT_HOME": str(kcert.folder / "home")}
    options = (
        "--device=opencl:0",
        "--stack=opencl",
        "--contract=C-PRC-03",
        "--op=exp",
        "--level=quick",
        "--jobs=1",
    )
    assert kcert("run", *options, "--no-audit", **home).status == 0
    compiled = list(Path(home["KCERT_HOME"]).rglob("*.so"))
    for path in compiled:
        path.write_bytes(b"torn")
    assert (bool(compiled), kcert("run", *options, "--no-audit", **home).status) == (True, 0)


def test_text_that_no_encoding_takes_breaks_no_run_and_no_export(kcert):
    from xml.etree.ElementTree import fromstring

    result = kcert.judge(
        "def relu(x): raise ValueError('\\ud800 \\uffff')", "--no-audit", "--contract=C-PRC-03"
    )
    assert len(result.checks("error")) == 1
    assert fromstring(kcert("show", kcert.written(), "--format=junit").out).get("errors") == "1"
    assert "signed by" in kcert("show", kcert.written(), "--format=markdown").out
