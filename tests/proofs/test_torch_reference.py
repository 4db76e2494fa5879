"""A PyTorch function as the reference."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.aten.symbolic import Symbols
from basalt_cert.proofs.ptx.evaluate import Evaluator
from basalt_cert.proofs.ptx.stops import Deadline
from basalt_cert.proofs.ptx.terms import Input, variable, workspace
from basalt_cert.proofs.ptx.values import as_kind
from tests.proofs.cases import KERNELS, given, launch, outcome, prove_source, result

PROGRAMS = """
F.softmax(x, -1) + F.log_softmax(x, 0) + x.logsumexp(1, keepdim=True)
F.layer_norm(x, (4,), x[0], x[1]) + F.rms_norm(x, (4,), x[2], 1e-5) + F.normalize(x)
F.gelu(x) + F.gelu(x, approximate="tanh") + F.silu(x) + F.elu(x) + F.softplus(x) + F.leaky_relu(x) + x.relu()
x.var(1) + x.std(1, correction=0) + x.mean(1) + x.prod(1) + x.norm(dim=1) + x.amin(1) + x.max()
x.max(1).indices + x.argmin(1) * 2 + x.argmax() + x.min(1).values
x.cumsum(1).flip(0).roll(1, 1).tril() + x.repeat(2, 1)[1:4] + F.pad(x, (1, -1), value=2.5)
x @ x.T @ x + F.linear(x, x.T @ x, x[0]) + x[0].dot(x[1]) + (x @ x[0])[:, None]
torch.einsum("ij,kj->ik", x, x) + torch.addbmm(x[0, 0], x[None], x.T[None])
F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=True)
F.conv2d(x[None, None], x[:2, :2][None, None], x[0, :1], (1, 2), 1)
F.conv1d(x[None], x[:, None, :2], dilation=3, groups=3)
x.clamp(-0.5, 0.25) + x.clamp(min=x[0]) + x.abs().sqrt() + x.abs().pow(-1.5)
2**x + x**3 + x.abs().rsqrt()
x.sigmoid() + x.tanh() + x.erf() + x.sin() * x.cos() + x.abs().log1p()
x.sign() + (5 * x).floor() + (5 * x).round()
torch.where((x > 0) & ~(x >= 0.5) | (x == 7), x, -1) + x.masked_fill(x < x[0], 3)
(x > 0).any(0) + (x > 0).all()
torch.cat([x, x.half().float()], 1).reshape(-1, 3).T.contiguous() + torch.stack([x, -x]).sum()
x[k] + F.embedding(k, x) + x.index_select(0, k) + x[:, k].sum()
x.gather(1, k[:, None]) + x[[2, 0, -1], [1, 1, 3]][:, None]
torch.zeros(3, 4).index_add_(0, k, x) + x.scatter(1, k[:, None], 9.0) + x.index_put((k,), x, accumulate=True)
(k - 1) // 2 + (k - 1) % 2 + (k - 2).abs() + (k ^ 1) + torch.div(k - 3, 2, rounding_mode="trunc")
k / 4 + (3 * x[:, 0]).int()
x.clone().mul_(2).sub_(x, alpha=3).addcmul_(x, x)[1:].T + (1 - x).reciprocal()[0, 0]
x * torch.arange(4).float().div(3).cos() + F.cross_entropy(x, k) + F.mse_loss(x, x.flip(0))
""".strip().splitlines()


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_the_terms_are_what_pytorch_computes(program):
    real = {"x": torch.randn(3, 4, generator=torch.Generator().manual_seed(0)), "k": torch.tensor([2, 0, 2])}
    bits = {"x": real["x"].numpy().view(np.uint32).ravel(), "k": real["k"].numpy()}
    placeholders = {name: torch.ones_like(tensor) for name, tensor in real.items()}
    with workspace():
        symbols = Symbols(Deadline(60))
        symbols.write(placeholders["x"], np.array([variable(Input("x", i), "f32") for i in range(12)]))
        symbols.write(placeholders["k"], np.array([variable(Input("k", i, 0, 2), "b64") for i in range(3)]))
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), symbols:
            cells = symbols.read(eval(program, {"torch": torch, "F": F, **placeholders})).to(torch.float32)
        evaluator = Evaluator(lambda v: int(bits[v.data.buffer][v.data.cell]))
        ours = [float(evaluator.value(as_kind(cell, "f32"))) for cell in cells.flat]
    expected = eval(program, {"torch": torch, "F": F, **real})
    np.testing.assert_allclose(
        np.reshape(ours, cells.shape), expected, rtol=1e-5, atol=1e-3 * ("half" in program) + 1e-5
    )


def prove(folder, body, kernel="softmax_online", ranges=None, n=6, **function):
    (folder / "ref.py").write_text(f"import torch\ndef f(x):\n    {body}\n")
    buffers = {"x": {"dtype": "float32", "shape": [2, n], "role": "input"}, "y": result(f"2 * {n}")}
    reference = {"python": "ref.py:f", "args": ["x"], "results": ["y"]} | function
    source, candidate = (KERNELS / "portable.cu").read_text(), launch(kernel, 2, 4, args=["x", "y", n])
    return prove_source(folder, source, buffers, ranges=ranges, reference=reference, candidate=candidate)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return x.softmax(-1)", "proved"),
        ("y = torch.empty_like(x); y[:] = x.exp(); y /= y.sum(1, True); return y", "proved"),
        ("return x.softmax(0)", "refuted output_differs"),
        ("y = torch.empty_like(x); y[0] = x[0].softmax(0); return y", "refuted uninitialized_read"),
        ("return x.softmax(-1) if x[0, 0] > 0 else x", "refused not_modelled"),
        ("return torch.from_numpy(x.numpy()).softmax(-1)", "refused not_modelled"),
        ("return torch.tensor(x.tolist()).softmax(-1)", "refused not_modelled"),
        ("return torch.tensor([*x.flatten()])", "refused not_modelled"),
        ("return x.sort().values", "refused not_modelled"),
        ("return torch.rand_like(x)", "refused not_modelled"),
    ],
)
def test_verdicts(body, expected, tmp_path):
    proof = prove(tmp_path, body)
    assert outcome(proof) == expected, proof.summary
    assert "ref.py" in proof.sources
    assert proof.verdict != "refused" or proof.findings[0].where == "ref.py:3"


def test_over_a_range(tmp_path):
    proof = prove(tmp_path, "return x.softmax(-1)", ranges={"n": (4, 9)}, n="n")
    assert proof.summary == "softmax_online is safe and equals ref.py:f at all 6 shapes: n = 4..9."


@pytest.mark.parametrize(("factor", "expected"), [(0.5, "proved"), (0.25, "refuted output_differs")])
def test_flat_halves_in_place(factor, expected, tmp_path):
    (tmp_path / "ref.py").write_text("def f(y, x, a):\n    y[1:].add_(x[:-1], alpha=a)\n")
    source = """#include <cuda_fp16.h>
    __global__ void k(const half *x, half *y) { int i = threadIdx.x; y[i + 1] += x[i] * half(0.5f); }"""
    buffers = {"x": given(4, "float16"), "y": result(4, "float16", "inout")}
    reference = {"python": "ref.py:f", "args": ["y", "x", factor]}
    assert (
        outcome(prove_source(tmp_path, source, buffers, reference=reference, candidate=launch("k", 1, 3)))
        == expected
    )


@pytest.mark.parametrize(
    ("body", "function", "problem"),
    [
        ("return x @ x", {}, "ref.py:3: the reference raises RuntimeError"),
        ("return x[0]", {}, r"returns the shape \[6\] for y, which has 12 cells"),
        ("return x, x", {}, "returns Tensor, Tensor, not a tensor for each of y"),
        ("return x", {"python": "ref.py:g"}, "unknown function 'g'"),
        ("return x", {"python": "ref"}, 'reference.python: expected "FILE.py:function"'),
        ("return x", {"results": ["x"]}, "unknown output 'x'"),
        ("return x", {"results": []}, "the output 'y' is missing"),
        ("return x", {"args": ["z"]}, r"reference.args\[0\]: unknown buffer 'z'"),
    ],
)
def test_a_bad_reference(body, function, problem, tmp_path):
    with pytest.raises(InputError, match=problem):
        prove(tmp_path, body, **function)
