"""Whole kernels: the pairs that must be proved, and the bugs that must be refuted."""

from dataclasses import replace

import pytest

from tests.proofs.cases import KERNELS, PORTABLE, Pair, edited, given, launch, reduction, result, softmax

SOURCE = (KERNELS / "portable.cu").read_text()
WARP_SOURCE = SOURCE + (KERNELS / "warp.cu").read_text()
HALF_MATMUL = Pair(
    {"a": given(1024, "fp16"), "b": given(1024, "fp16"), "c": result(1024)},
    (32,),
    launch("matmul_half", [2, 2], [16, 16]),
    launch("matmul_mma", [4, 2], 32),
)


@pytest.mark.parametrize("name", PORTABLE)
def test_portable_pairs_are_proved(name, tmp_path):
    proof = PORTABLE[name].prove(tmp_path)
    assert (proof.verdict, proof.findings) == ("proved", ())
    assert "real arithmetic" in proof.assumptions[0]
    assert "this launch" in proof.assumptions[1]


def test_shuffle_reduction(tmp_path):
    assert reduction(512, 1).against("sum_shuffle", 1, 96).prove(tmp_path, WARP_SOURCE).verdict == "proved"


def test_tensor_core_matmul(tmp_path):
    assert HALF_MATMUL.prove(tmp_path, WARP_SOURCE).verdict == "proved"


def test_triton_softmax(tmp_path):
    pair = softmax(2, 40, 1).against("softmax", 2, 128, file=str(KERNELS / "triton_softmax.ptx"))
    proof = pair.prove(tmp_path)
    assert proof.verdict == "proved"
    assert any("1.44269502 for 1 / ln 2" in assumption for assumption in proof.assumptions)


def test_triton_tensor_core_matmul(tmp_path):
    """Triton lays out its fragments independently of us, so this also checks `mma` and `ldmatrix`."""
    pair = HALF_MATMUL.against("matmul", [2, 2], 32, file=str(KERNELS / "triton_matmul.ptx"))
    assert pair.prove(tmp_path, WARP_SOURCE).verdict == "proved"


@pytest.mark.parametrize(
    ("family", "old", "new", "kind"),
    [
        ("shrink", "x[i] > 0.5f ||", "x[i] >= 0.5f ||", "output_differs"),  # wrong at the threshold alone
        ("layernorm", "mean + 1e-5f", "mean - 1e-5f", "output_differs"),  # epsilon's sign
        (
            "softmax",
            "row = blockIdx.x * n;\n    float top = -I",
            "row = 0;\n    float top = -I",
            "never_written",
        ),
        (
            "softmax",
            "next = fmaxf(top, x[row + i]);\n        total = total * expf(top - next) + expf(x[row + i]",
            "next = fmaxf(top, x[i]);\n        total = total * expf(top - next) + expf(x[i]",
            "output_differs",
        ),
        ("attention", "values[i] = v[head +", "values[i] = v[", "output_differs"),  # the wrong head
        ("transpose", "if (row < rows && column < columns) y", "if (row < rows) y", "out_of_bounds"),
        (
            "transpose",
            "if (row < rows && column < columns) y",
            "if (row < 5 && column < columns) y",
            "never_written",
        ),
        ("reduction", "part[t] = own;\n    __syncthreads();", "part[t] = own;", "race"),
        (
            "reduction",
            "part[t + step];\n        __syncthreads();",
            "part[t + step], __syncthreads();",
            "divergent_barrier",
        ),
        ("reduction", "step = blockDim.x / 2", "step = blockDim.x", "uninitialized_read"),
        ("reduction", "y[0] = part[0];", "atomicAdd(y, part[0]);", "uninitialized_read"),  # never zeroed
        ("reduction", "y[0] = part[0];", "y[0] = ((float *)x)[0] = part[0];", "input_written"),
        ("reduction", "y[0] = part[0];", "y[0] = part[0] * 1.0000001f;", "output_differs"),
        (
            "matmul",
            "b[(start + y) * n + column] : 0.0f",
            "b[(start + y) * n + column] : right[y + 8][x]",
            "uninitialized_read",
        ),
    ],
)
def test_bugs_are_refuted(family, old, new, kind, tmp_path):
    proof = PORTABLE[family].prove(tmp_path, edited(SOURCE, old, new))
    assert proof.verdict == "refuted"
    assert kind in [finding.kind for finding in proof.findings]


@pytest.mark.parametrize(
    ("old", "new", "kind"),
    [
        ('asm volatile("cp.async.wait_group 0;");', "", "uninitialized_read"),
        ('0;");\n        __syncwarp();', '0;");', "race"),
        ("x2.trans", "x2", "output_differs"),
    ],
)
def test_tensor_core_bugs(old, new, kind, tmp_path):
    pair = replace(HALF_MATMUL, scalars=(16,), reference=launch("matmul_half", 1, [16, 16]))
    pair = replace(pair, buffers=pair.buffers | {"c": result(256)}).against("matmul_mma", 2, 32)
    assert pair.prove(tmp_path, edited(WARP_SOURCE, old, new)).findings[0].kind == kind


def test_a_finding_names_threads_address_and_source_line(tmp_path):
    source = edited(SOURCE, "part[t] = own;\n    __syncthreads();", "part[t] = own;")
    finding = PORTABLE["reduction"].prove(tmp_path, source).findings[0]
    line = source.splitlines()[int(finding.where.removeprefix("k.cu:")) - 1]
    assert "part[t]" in line
    assert finding.witness["thread"] != finding.witness["other_thread"]
    assert "part" in finding.witness["buffer"]
