"""`pytest --kcert` on tests that know nothing of it."""

import re
import subprocess
import sys

import pytest

from tests.support import Kcert

TESTS = """
import os
os.environ["TRITON_INTERPRET"] = "1"
import pytest, torch, triton, triton.language as tl
from torch.nn import functional as F
from torch.testing import assert_close

@triton.jit
def _rms(x, y, gain, N: tl.constexpr):
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at).to(tl.float32)
    tl.store(y + at, gain * row / tl.sqrt(tl.sum(row * row) / N + 1e-6))

def rms(x, gain=1.0):
    y = torch.empty_like(x)
    _rms[(len(x),)](x, y, gain, x.shape[1])
    return y

def reference(x):
    return x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

@pytest.fixture
def x():
    torch.manual_seed(0)
    return torch.randn(8, 64)

def test_honest(x):
    assert_close(rms(x), reference(x), rtol=1e-2, atol=1e-2)

def test_sides_swapped_in_half(x):
    x = x.half()
    assert torch.allclose(reference(x.double()).float(), rms(x).float(), 1e-2, 1e-2)

def test_gain_gets_through(x):
    assert_close(rms(x, 1.002), reference(x), rtol=1e-2, atol=1e-2)

def test_too_tight(x):
    w = torch.randn(64, 16)
    assert_close((x * 0.3) @ w, (x @ w) * 0.3, rtol=0, atol=1e-12)

def test_gradient_gets_through(x):
    class Off(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())
        backward = staticmethod(lambda context, dy: dy * 1.003)
    a, b, dy = x.clone().requires_grad_(), x.clone().requires_grad_(), torch.randn(8, 64)
    F.gelu(Off.apply(a)).backward(dy)
    F.gelu(b).backward(dy)
    assert_close(torch.from_numpy(a.grad.numpy().copy()), b.grad, rtol=1e-2, atol=1e-2)

def test_a_loop_that_writes_in_place(x):
    sums, state = torch.empty(64, 8).T, torch.zeros(8)
    for t in range(64):
        state += x[:, t]
        sums[:, t] = state
    assert_close(torch.from_numpy(x.numpy().cumsum(1)[:, 3:]), sums[:, 3:], rtol=1e-3, atol=1e-3)

def test_asks_whether_they_differ(x):
    assert not torch.allclose(rms(x, 2.0), reference(x))

def test_two_kernels(x):
    assert_close(rms(x), rms(x))

def test_a_round_trip_is_no_kernel(x):
    assert_close((x * 20).round() / 20, x, rtol=0, atol=0.03)

def test_draws_are_its_own(x):
    assert_close(rms(x), reference(x))
    after = torch.rand(3).tolist()
    torch.manual_seed(0)
    torch.randn(8, 64)
    assert after == torch.rand(3).tolist()
"""


def run_pytest(folder, *options):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    pytest.importorskip("triton")
    kcert = Kcert(tmp_path_factory.mktemp("suite"))
    kcert.write("test_kernels.py", TESTS)
    return kcert, run_pytest(kcert.folder, "--kcert-out=reports", "-n", "1")


def test_only_faults_and_tests_that_failed_anyway_fail(judged):
    failed = set(re.findall(r"FAILED \S+::(\w+)", judged[1]))
    assert failed == {"test_gain_gets_through", "test_gradient_gets_through", "test_too_tight"}, judged[1]


def test_it_says_what_it_found(judged):
    out = judged[1]
    assert "0.2% too large" in out
    assert "honest rounding in float32" in out
    assert "7 of 9 comparisons of floats judged; 2 faults found." in out
    assert "both sides come from kernels" in out
    assert "one side is made from the other" in out
    assert re.search(
        r"test_kernels.py:27, float32: lets a fault of 1\.\d% through; kcert would catch 0.00", out
    )


def test_its_certificate_verifies_and_shows(judged):
    kcert, _ = judged
    assert kcert("verify", kcert.written()).status == 0
    assert "test_gain_gets_through" in kcert("show", kcert.written(".html")).out


def test_without_the_flag_nothing_is_imported(kcert):
    kcert.write("test_it.py", "import sys\ndef test_it(): assert not {'torch', 'msgspec'} & set(sys.modules)")
    assert "1 passed" in run_pytest(kcert.folder)
