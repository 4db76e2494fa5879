"""Small kernels, one feature each. `i` is the thread, `a` and `b` its cells of x, and y[i] its result."""

import pytest

from basalt_cert.proofs.ptx import scheduler
from tests.proofs.cases import Pair, given, launch, result

PRELUDE = """
#include <math.h>
#include <cuda_fp16.h>
#include <cuda_bf16.h>
__constant__ float table[4] = {1, 2, 3, 4};
__constant__ float w[2];
__device__ __noinline__ float twice(float v) { return v + v; }
"""


def prove(folder, reference, candidate, threads=2, role="output", index_range=(0, 3), seconds=60):
    def kernel(name, body):
        statements = body if ";" in body else f"y[i] = {body};"
        return f"""__global__ void {name}(const float *x, const int *k, float *y) {{
            int i = threadIdx.x; float a = x[i], b = x[i + {threads}]; __shared__ float s[64];
            {statements}
        }}
        """

    both = reference + candidate
    needs_headers = "half" in both or "bfloat" in both  # They take a while to compile.
    prelude = "\n".join(line for line in PRELUDE.splitlines() if needs_headers or "cuda_" not in line)
    limits = dict(zip(("min", "max"), index_range, strict=False))
    buffers = {
        "x": given(2 * threads),
        "k": given(threads, "int32", **limits),
        "y": result(threads, role=role),
    }
    args = {"args": ["x", "k", "y"]}
    pair = Pair(
        buffers | {"w": given(2)}, (), launch("one", 1, threads, **args), launch("two", 1, threads, **args)
    )
    return pair.prove(folder, f"{prelude}\n{kernel('one', reference)}{kernel('two', candidate)}", seconds)


EQUAL = [
    ("expf(a) * expf(b)", "__expf(a + b)"),
    ("exp2f(a * 1.44269504f)", "(float)exp((double)a)"),
    ("logf(expf(a) + expf(b))", "fmaxf(a, b) + __logf(expf(a - fmaxf(a, b)) + expf(b - fmaxf(a, b)))"),
    ("log1pf(expf(a))", "log2f(1 + expf(a)) * 0.69314718f"),
    ("tanhf(a)", "2 / (1 + expf(-2 * a)) - 1"),
    ("a > 0 ? a : expm1f(a)", "a <= 0 ? expf(a) - 1 : a"),
    ("0.5f * a * (1 + erff(a * 0.70710678f))", "a / 2 * erfcf(-a / sqrtf(2.0f))"),
    ("sinf(a) * cosf(b)", "float u, v; sincosf(-a, &u, &v); y[i] = -u * __cosf(-b);"),
    ("a / 3", "a * (1.0f / 3)"),
    ("fmaxf(a, 0)", "a * (a > 0)"),
    ("fminf(fmaxf(a, 0), 6)", "fmaxf(fminf(a, 6), 0)"),
    ("fmaxf(a, 0.1f * a)", "a > 0 ? a : 0.1f * a"),
    ("fabsf(a)", "__uint_as_float(__float_as_uint(a) & 0x7fffffff)"),
    ("fmaxf(fmaxf(-FLT_MAX, a), b)", "a > b ? a : b"),
    ("expf(k[i] ? a : -INFINITY)", "k[i] != 0 ? expf(a) : 0.0f"),
    ("a * b", "__half2float(__low2half(__hmul2(__floats2half2_rn(a, b), __floats2half2_rn(b, b))))"),
    ("a + b", "__bfloat162float(__hadd(__float2bfloat16(a), __float2bfloat16(b)))"),
    ("2 * a * (i + 1)", "twice(a) * table[i]"),
    ("w[0] * a + w[1] * a", "a * (w[1] + w[0])"),
    ("x[k[i]]", "float own[4]; for (int j = 0; j < 4; j++) own[j] = x[3 - j]; y[i] = own[3 - k[i]];"),
    ("(float)(k[i] * 5 / 2)", "(float)(2 * k[i] + (k[i] >> 1))"),
    ("x[0] > 0 || x[1] > 0 ? a : b", "__any_sync(3, a > 0) ? a : b"),
    ("(float)((x[0] > 0) + (x[1] > 0))", "(float)__popc(__ballot_sync(3, a > 0))"),
    ("x[0] + x[1]", "if (i == 0) s[0] = 0; __syncthreads(); atomicAdd(s, a); __syncthreads(); y[i] = s[0];"),
    ("x[k[i] & 1]", "__shfl_sync(3, a, k[i] & 1)"),
    ("x[0]", "s[0] = x[0]; y[i] = s[0];"),
    ("x[1 - i]", "s[i] = a; __syncwarp(3); y[i] = s[1 - i];"),
    (
        "a > 0 ? a : b > 0 ? b : 0",
        "y[i] = 0; for (int j = i; j < 4; j += 2) if (x[j] > 0) { y[i] = x[j]; break; }",
    ),
]

DIFFERENT = [
    ("a", "a == 1234.5f ? 0 : a", "output_differs"),
    ("a", "a + 2 * b == 77 && a - b == 11 ? 0 : a", "output_differs"),
    ("a > 0.1f ? a : 0", "a >= 0.1f ? a : 0", "output_differs"),
    ("sinf(a)", "cosf(a)", "output_differs"),
    ("a", "a + 1e-9f", "output_differs"),
    ("a", "sqrtf(a) * sqrtf(a)", "output_differs"),
    ("b == 0 ? 0 : a / b", "a / b", "output_differs"),
    ("fmaxf(a, b)", "fmaxf(fmaxf(-1e30f, a), b)", "output_differs"),
    ("1 + erff(a * 0.70710678f)", "1 + tanhf(0.7978846f * (a + 0.044715f * a * a * a))", "output_differs"),
    ("a", "__fadd_rn(__fadd_rn(a, 12582912.0f), -12582912.0f)", "output_differs"),
    ("a", "(float)(int)a", "output_differs"),
    ("a", "a + 0.0f * s[i]", "uninitialized_read"),
    ("a", "if (a != 5) y[i] = a;", "uninitialized_read"),
    ("a", "a + __shfl_down_sync(3, b, 2)", "uninitialized_read"),
    ("a", "y[i] = a; if (a == 42) y[i + 2] = 0;", "out_of_bounds"),
    ("x[k[i]]", "x[k[i] + 1]", "out_of_bounds"),
    ("a", "y[i] = a; if (b == 7) y[0] = 0;", "race"),
    ("x[1 - i]", "s[i] = a; y[i] = ((volatile float *)s)[1 - i];", "race"),
    ("a", "s[i] = a; if (a > 0) __syncthreads(); y[i] = s[i];", "divergent_barrier"),
    ("a", "((const float2 *)(x + 1))->x + ((const float2 *)(x + 1))->y", "misaligned"),
    ("a", "if (a == 3) __trap(); y[i] = a;", "trap"),
]


@pytest.mark.parametrize(("reference", "candidate"), EQUAL)
def test_equal(reference, candidate, tmp_path):
    proof = prove(tmp_path, reference, candidate)
    assert proof.verdict == "proved", proof.summary


@pytest.mark.parametrize(("reference", "candidate", "kind"), DIFFERENT)
def test_different(reference, candidate, kind, tmp_path):
    proof = prove(tmp_path, reference, candidate)
    assert (proof.verdict, proof.findings[0].kind) == ("refuted", kind), proof.summary


def test_the_witness_is_the_one_bad_value(tmp_path):
    witness = prove(tmp_path, "a", "a == 1234.5f ? 0 : a").findings[0].witness
    assert witness == {
        "buffer": "y",
        "index": 0,
        "reference": 1234.5,
        "candidate": 0,
        "inputs": {"x": {"0": 1234.5}},
    }


def test_scatter_with_atomics(tmp_path):
    serial = "if (i == 0) for (int j = 3; j >= 0; j--) y[k[j]] += x[j];"
    assert prove(tmp_path, serial, "atomicAdd(y + k[i], a);", threads=4, role="inout").verdict == "proved"


def test_an_index_of_any_value(tmp_path):
    checked = "k[i] >= 0 && k[i] < 4 ? x[k[i]] : 0"
    assert (
        prove(tmp_path, checked, "(unsigned)k[i] < 4 ? x[(unsigned)k[i]] : 0", index_range=()).verdict
        == "proved"
    )
    assert (
        prove(tmp_path, checked, "k[i] < 4 ? x[k[i]] : 0", index_range=()).findings[0].kind == "out_of_bounds"
    )


def test_spare_threads_may_leave_before_a_barrier(tmp_path):
    assert (
        prove(tmp_path, "a", "if (i) return; s[0] = x[1]; __syncthreads(); y[0] = a; y[1] = s[0];").verdict
        == "proved"
    )


def test_rounding_of_a_constant_is_no_accusation(tmp_path):
    assert (
        prove(tmp_path, "a * 0.1234567f * 0.7654321f", "a * (0.1234567f * 0.7654321f)").verdict == "unknown"
    )


@pytest.mark.parametrize(
    ("candidate", "named"),
    [("y[i] = atomicAdd(s, a);", "atom"), ("atomicExch(y + i, a);", "atom"), ("a + clock()", "%clock")],
)
def test_what_is_not_modelled_is_refused_by_name(candidate, named, tmp_path):
    proof = prove(tmp_path, "a", candidate)
    assert proof.verdict == "refused"
    assert named in proof.summary
    assert proof.findings[0].where.startswith("k.cu:")


@pytest.mark.parametrize(
    ("loop", "seconds", "kind"),
    [
        (
            "for (unsigned j = i * 2; j != 7; j += 2) a = ((volatile const float *)x)[0]; y[i] = a;",
            1,
            "time_limit",
        ),
        ("while (a > 1) a = a * b; y[i] = a;", 60, "loop_limit"),
    ],
)
def test_an_endless_loop_is_unknown(loop, seconds, kind, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_JUMPS", 10**12)  # Or a fast machine gets there within the second.
    proof = prove(tmp_path, "a", loop, seconds=seconds)
    assert (proof.verdict, proof.findings[0].kind) == ("unknown", kind)


@pytest.mark.parametrize(("terms", "verdicts"), [(2, {"proved"}), (3, {"proved", "unknown"})])
def test_an_online_softmax_that_branches_on_a_new_maximum(terms, verdicts, tmp_path):
    """Past two terms its selections have no normal form yet. That may cost the proof, but never accuses."""
    plain = f"expf(a) / ({' + '.join(f'expf(x[{j}])' for j in range(terms))})"
    online = f"""float m = -INFINITY, d = 0;
        for (int j = 0; j < {terms}; j++)
            if (x[j] > m) d = d * expf(m - x[j]) + 1, m = x[j]; else d += expf(x[j] - m);
        y[i] = expf(a - m) / d;"""
    assert prove(tmp_path, plain, online).verdict in verdicts


@pytest.mark.parametrize(("last", "kinds"), [(1, []), (2, ["undefined_behaviour"])])
@pytest.mark.parametrize("cell", ["own[j]", "grid[1][j]"])
def test_a_stray_index_that_the_compiler_drops_is_not_proved(cell, last, kinds, tmp_path):
    body = f"""float own[2] = {{a, b}}, grid[2][2] = {{}}; // own[9]
        for (int j = 0; j <= {last}; j++) {cell} = a;
        y[i] = own[0];"""
    proof = prove(tmp_path, "a", body)
    assert [finding.kind for finding in proof.findings] == kinds
    assert proof.verdict == ("unknown" if kinds else "proved")
