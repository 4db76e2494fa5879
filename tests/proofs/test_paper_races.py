"""What only looks like a race or a hang is proved, and its nearest faulty twin is not."""

import pytest

from tests.proofs.cases import given, launch, outcome, prove_source, result
from tests.proofs.test_safety import prove

KEEP = 'float v; asm volatile("ld.f32 %0, [%1];" : "=f"(v) : "l"({}) : "memory");'
BUTTERFLY = "for (int step = 16; step; step /= 2) v += __shfl_xor_sync(~0u, v, step);"
STAGED = "s[t] = x[i] * x[i + 1] + x[i + 2] * x[i + 3] + x[i + 4] * x[i + 5]; __syncthreads();"
SAME_SUM = "float v = 0; for (int j = 0; j < 6; j++) v += x[i + j];"
SHARED_OUT = "__syncthreads(); y[i] = s[0];"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = 2 * v;", "proved"),
        (KEEP.format("z + i / 2") + "if (i % 2) z[i / 2] = sqrtf(v);", "proved"),
        (KEEP.format("z + i % 64") + "if (i < 64) z[i] = 2 * v;", "proved"),
        (KEEP.format("z + i % 64") + "if (i < 64) z[i] = 2 * v; if (i == 127) y[0] = v;", "refuted race"),
        (
            KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = 2 * v; else if (v > 0) y[i] = 1;",
            "refuted race",
        ),
        (KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = 2 * v; else assert(v != 7);", "refuted race"),
        (
            KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = v + 1; else y[i] = x[(int)v];",
            "refuted race",
        ),
        (
            KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = 2 * v; else atomicAdd(z + 99, v);",
            "refuted race",
        ),
        (
            KEEP.format("z + i / 2") + "if (i % 2 == 0) z[i / 2] = 2 * v; y[i + 1] = 0;",
            "refuted out_of_bounds",
        ),
        (KEEP.format("z + i / 2") + "v = __shfl_xor_sync(~0u, v, 1); if (i % 2) z[i / 2] = v + 1;", "proved"),
        (
            "z[i] = 0;" + KEEP.format("z + (i ^ 1)") + "while (t == 1 && v > 1) v *= x[0]; y[i] = 0;",
            "refuted race",
        ),
        ("s[t] = x[i];" + KEEP.format("s + (t ^ 32)") + "y[i] = k[i] > 7 ? v : 0;", "proved"),
        ("s[t] = x[i];" + KEEP.format("s + (t ^ 32)") + "y[i] = k[i] > 6 ? v : 0;", "refuted race"),
        ("if (k[0]) z[i] = 0;" + KEEP.format("z + (i ^ 1)") + "y[i] = k[0] ? 0 : v;", "proved"),
        ("if (k[0]) z[i] = 0;" + KEEP.format("z + (i ^ 1)") + "y[i] = k[0] > 1 ? 0 : v;", "refuted race"),
    ],
)
def test_a_racy_read_counts_if_its_value_is_used(body, expected, tmp_path):
    proof = prove(tmp_path, body)
    assert outcome(proof) == expected, proof.summary
    assert proof.verdict == "refuted" or any(
        "races" in each or "shuffle" in each for each in proof.assumptions
    )


def test_an_unused_racy_read_in_each_of_many_blocks(tmp_path):
    source = f"""__global__ void k(float *z, int last) {{
        int i = blockIdx.x * 2; {KEEP.format("z + i")}
        if (threadIdx.x == 0) z[i] = v + 1; else if (blockIdx.x == last) z[i + 1] = v;
    }}"""
    buffers = {"z": result(2000, role="inout")}
    for last, expected in ((1000, "proved"), (999, "refuted race")):
        proof = prove_source(tmp_path, source, buffers, kernel=launch("k", 1000, 2, args=["z", last]))
        assert outcome(proof) == expected


@pytest.mark.parametrize(
    ("body", "block", "expected"),
    [
        (f"{STAGED} float v = s[t]; {BUTTERFLY} s[0] = v; {SHARED_OUT}", 32, "proved"),
        (f"{STAGED} float v = s[t]; {BUTTERFLY} if (t == 9) s[0] = v; {SHARED_OUT}", 32, "proved"),
        (f"{STAGED} float v = s[t % 32]; {BUTTERFLY} s[0] = v; {SHARED_OUT}", 64, "refuted race"),
        (f"{STAGED} float v = s[t]; {BUTTERFLY} y[i] = v; if (t == 9) s[0] = x[99];", 32, "refuted race"),
        (
            f"{STAGED} float w = s[t]; {SAME_SUM} {BUTTERFLY} s[0] = v; y[i] = __shfl_sync(~0u, w, 0);",
            32,
            "refuted race",
        ),
        (f"{STAGED} float v = x[t], w = s[t]; {BUTTERFLY} y[i] = w; s[0] = v;", 32, "refuted race"),
        (
            f"{STAGED} float v = s[t]; v += __shfl_xor_sync(~0u, v, 1); y[i] = v; if (t == 9) s[0] = v;",
            32,
            "refuted race",
        ),
    ],
)
def test_a_store_follows_the_read_that_it_needs(body, block, expected, tmp_path):
    assert outcome(prove(tmp_path, body, grid=1, block=block)) == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("if (t >= 32) { y[i] = 0; return; } s[t] = x[i]; __syncthreads(); y[i] = s[31 - t];", "proved"),
        ("if (t >= 40) { y[i] = 0; return; } s[t] = x[i]; __syncthreads(); y[i] = s[39 - t];", "proved"),
        ("if (t >= 40) { y[i] = x[0]; return; } s[t] = x[i]; __syncthreads(); y[i] = s[39 - t];", "proved"),
        (
            "if (t >= 40) { y[i] = 0; return; } s[t] = x[i]; __syncthreads(); y[i] = s[40 - t];",
            "refuted uninitialized_read",
        ),
        (
            "for (int j = t; j < 100; j += 64) { s[t] = j; __syncthreads(); } y[i] = s[t];",
            "refuted divergent_barrier",
        ),
        ("if (t >= 40) { y[i] = x[i]; return; } s[t] = x[i]; __syncthreads(); y[i] = s[39 - t];", "proved"),
        (
            "if (t >= 40) {\ny[i] = x[i];\nreturn; } s[t] = x[i]; __syncthreads();\ny[i] = s[39 - t];",
            "proved",
        ),
        ("s[t] = x[i]; if (t >= 32) return; __syncthreads(); y[i] = s[63 - t];", "refused not_modelled"),
        ("s[t] = x[i]; if (t < 32) __syncthreads(); y[i] = s[63 - t];", "refuted race"),
        (
            "if (k[t / 32]) { y[i] = 0; return; } s[t] = x[i]; __syncthreads(); y[i] = s[t ^ 1];",
            "refused not_modelled",
        ),
    ],
)
def test_threads_may_end_ahead_of_a_barrier(body, expected, tmp_path):
    assert outcome(prove(tmp_path, body)) == expected


@pytest.mark.parametrize(
    ("loop", "ends"),
    [
        (
            "int old = *flag, was; do was = old, old = atomicCAS(flag, was, was + t); while (old != was);",
            True,
        ),
        (
            "int was; do was = *(volatile int *)flag; while (atomicCAS(flag, was, was * 3) != was);",
            True,
        ),
        ("int old = *flag; while (old < t) old = atomicCAS(flag, old, t);", True),
        ("int guess = *flag; while (atomicCAS(flag, guess, guess + t) != guess) guess += t;", False),
        ("int guess = *flag; while (atomicCAS(flag, guess, guess + 1) != guess);", False),
        (
            "int guess; do guess = ((volatile int *)flag)[1]; while (atomicCAS(flag, guess, t) != guess);",
            False,
        ),
        ("while (atomicCAS(flag, 0, 1)); if (k[i]) atomicExch(flag, 0);", False),
        ("int old = *flag; do old = atomicCAS(flag, old, old + 2); while (old != 7);", False),
    ],
)
def test_a_loop_round_a_swap_has_to_end(loop, ends, tmp_path):
    assert prove(tmp_path, loop).verdict == ("proved" if ends else "refused")


BULK = """__global__ void copy(const float *x, float *y) {
    __shared__ __align__(16) float s[4]; __shared__ unsigned long long full;
    unsigned tile = __cvta_generic_to_shared(s), bar = __cvta_generic_to_shared(&full);
    asm volatile("mbarrier.init.shared.b64 [%0], 1; mbarrier.arrive.expect_tx.shared.b64 _, [%0], 16;"
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2], 16, [%0];"
        "REST" :: "r"(bar), "r"(tile), "l"(x), "l"(y) : "memory");
}"""
LOADED = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [%0], 0; @!p bra AGAIN; }"
STORED = "cp.async.bulk.global.shared::cta.bulk_group [%3], [%1], 16; cp.async.bulk.commit_group;"


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        (f"{LOADED} {STORED} cp.async.bulk.wait_group.read 0;", "proved"),
        (f"{LOADED} {STORED} cp.async.bulk.wait_group.read 1;", "refuted unfinished_copy"),
        (f"{LOADED} {STORED}", "refuted unfinished_copy"),
        ("", "refuted unfinished_copy"),
    ],
)
def test_a_block_has_to_outlive_its_bulk_copies(rest, expected, tmp_path):
    buffers, kernel = {"x": given(4), "y": result(4)}, launch("copy", arch="sm_90")
    assert outcome(prove_source(tmp_path, BULK.replace("REST", rest), buffers, kernel=kernel)) == expected


@pytest.mark.parametrize(("offset", "expected"), [(8, "proved"), (4, "refuted misaligned")])
def test_a_wmma_pointer_is_aligned_to_32_bytes(offset, expected, tmp_path):
    source = f"""#include <mma.h>
    using namespace nvcuda::wmma;
    __global__ void k(float *y) {{
        fragment<accumulator, 16, 16, 16, float> c; fill_fragment(c, 0);
        store_matrix_sync(y + {offset}, c, 20, mem_row_major);
    }}"""
    assert outcome(prove_source(tmp_path, source, {"y": result(400)}, kernel=launch("k", 1, 32))) == expected
