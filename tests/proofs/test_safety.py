"""`kind = "safety"`, and the memory model that both kinds rest on. `t` is the thread, and `i` its cell."""

from itertools import islice

import pytest

from basalt_cert.errors import InputError
from tests.proofs.cases import given, launch, outcome, prove_source, result
from tests.proofs.lookups import lookups

BUFFERS = {
    "x": given(128),
    "k": given(128, "int32", min=0, max=7),
    "y": result(128),
    "z": result(128, role="inout"),
    "flag": result(2, "int32", "inout") | {"min": 0, "max": 0},
}


def prove(folder, body, grid=2, block=64, **more):
    source = f"""__global__ void one(const float *x, const int *k, float *y, float *z, int *flag) {{
        int t = threadIdx.x, i = blockIdx.x * blockDim.x + t; __shared__ float s[64];
        {body}
    }}"""
    return prove_source(folder, source, BUFFERS, kernel=launch("one", grid, block, **more))


def message_passing(fence):
    return f"""volatile int *f = flag;
        if (i == 0) {{ y[0] = x[0]; {fence}; *f = 1; }}
        if (i == 64) {{ while (!*f); {fence}; y[1] = y[0]; }}"""


def locked(fence):
    return (
        f"if (t == 0) {{ while (atomicCAS(flag, 0, 1)); {fence}; *z += x[i]; {fence}; atomicExch(flag, 0); }}"
    )


def named_barriers(producer):
    return f"""if (t < 32) {{ {producer} }}
        else {{ asm volatile("bar.sync 1, 64;" ::: "memory"); y[i] = s[t - 32]; }}"""


ARRIVE = 'asm volatile("bar.arrive 1, 64;" ::: "memory");'
DOT = "float v = 0; for (int j = 0; j < 4; j++) v += x[j] * x[j + 4];"
LAST_BLOCK = "int ticket = t ? 0 : atomicAdd(flag, 1); if (ticket == gridDim.x - 1)"
SWAP_THEN_RETRY = """int guess = __ldcg(flag), old = atomicCAS(flag, guess, guess + t); y[i] = x[i];
    while (old != guess) { guess = old; old = atomicCAS(flag, guess, guess + t); }"""
CASES = [
    ("s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];", "proved"),
    ("s[t] = x[i]; y[i] = s[63 - t];", "refuted race"),
    ("y[t] = x[i];", "refuted race"),
    ("y[i] = x[i + 1];", "refuted out_of_bounds"),
    ("s[t] = x[i]; if (t < 9) __syncthreads(); y[i] = s[t];", "refuted divergent_barrier"),
    ("assert(k[i] < 7);", "refuted trap"),
    ("assert(k[i] < 8);", "proved"),
    ("s[t] = x[i]; __syncthreads(); ((float4 *)y)[i / 4] = ((float4 *)s)[t / 4];", "proved"),
    (
        "__shared__ volatile float odd[3]; odd[0] = 0; ((volatile double *)s)[t / 2] = 0;",
        "refused not_modelled",
    ),
    # Unwritten memory
    ("if (t) s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];", "refuted uninitialized_read"),
    ("y[i] += x[i];", "refuted uninitialized_read"),
    ("if (x[i] > 0) y[i] = x[i];", "proved"),
    ("if (x[i] > 0) s[t] = x[i]; float v = ((volatile float *)s)[t]; y[i] = x[i] > 1 ? v : 0;", "proved"),
    (
        "y[i] = x[i]; if (x[i] == 1234.5f) y[i] += 0.0f * ((volatile float *)s)[t];",
        "refuted uninitialized_read",
    ),
    ("float sum; for (int j = 0; j < 4; j++) sum += x[j]; y[i] = sum;", "refuted uninitialized_read"),
    (
        "int n = 3, a[4]; for (int j = 0; j < n; j++) a[j] = k[j]; y[i] = a[0] + a[3];",
        "refuted uninitialized_read",
    ),
    ("float2 v; v.x = 1; if (x[i] > 0) v.y = x[i]; y[i] = v.x + v.y;", "refuted uninitialized_read"),
    (
        "struct P { float a; } p; float v; if (x[i] > 0) v = p.a = x[i]; if (x[i] > 1) y[i] = v + p.a;",
        "proved",
    ),
    # Indices and lengths that come from the data
    ("s[t] = x[i]; __syncthreads(); y[i] = s[(__float_as_int(x[i]) ^ k[i]) & 3];", "proved"),
    (
        "if (t == 0) { float sum = 0; for (int j = 0; j < k[i]; j++) sum += x[121 + j]; y[i] = sum; }",
        "proved",
    ),
    (
        "if (t == 0) { float sum = 0; for (int j = 0; j < k[i]; j++) sum += x[122 + j]; y[i] = sum; }",
        "refuted out_of_bounds",
    ),
    ("if (k[blockIdx.x] == 3) return; s[t] = x[i]; __syncthreads(); y[i] = s[63 - t];", "proved"),
    ("s[t] = x[i]; if (k[0]) __syncthreads(); y[i] = s[63 - t];", "refused not_modelled"),
    ("const float *p = x[i] > 0 ? x : z; y[i] = p[k[i]];", "proved"),
    ("const float *p = x[i] > 0 ? x : z + 121; y[i] = p[k[i]];", "refuted out_of_bounds"),
    (f"{DOT} if (v > 0) y[i] = v;", "proved"),
    (f"{DOT} y[0] = v;", "proved"),
    (f"{DOT} if (v == 3) y[0] = t;", "refuted race"),
    (f"{DOT} y[i] = fmaf(((volatile float *)s)[t], x[9], v);", "refuted uninitialized_read"),
    (f"{DOT} volatile float *w = s; *w = v; y[i] = *w;", "proved"),
    (f"{DOT} volatile float *w = s; w[t] = v; y[i] = w[t ^ 1];", "refuted race"),
    ("y[0] = x[k[0]];", "proved"),
    ("y[0] = x[k[i]];", "refuted race"),
    ("y[i] = x[120 + k[i]];", "proved"),
    ("y[i] = x[121 + k[i]];", "refuted out_of_bounds"),
    ("y[i] = x[k[i] - 1];", "refuted out_of_bounds"),
    ("y[i] = x[k[k[i]] + 121];", "refuted out_of_bounds"),
    ("float2 v = *(const float2 *)(x + k[i]); y[i] = v.x + v.y;", "refuted misaligned"),
    ("y[i] = x[((volatile int *)s)[t] & 7];", "refuted uninitialized_read"),
    ("z[i] = z[k[i]];", "refuted race"),
    # The scope of atomics and fences
    ("atomicAdd(z, x[i]);", "proved"),
    ("atomicAdd_block(z + blockIdx.x, x[i]);", "proved"),
    ("atomicAdd_block(z, x[i]);", "refuted race"),
    ("if (blockIdx.x) atomicAdd(z, x[i]); else atomicAdd_block(z, x[i]);", "refuted race"),
    ("y[i] = atomicAdd(flag, 1); atomicMax(flag, t); atomicExch(flag + 1, i);", "proved"),
    ("if (atomicAdd(flag, 1) == 0) y[0] = x[i];", "refused not_modelled"),
    ("atomicInc((unsigned *)y, 5);", "unknown undecided"),
    (f"{LAST_BLOCK} y[127 + ticket - 1] = 1;", "proved"),
    (f"{LAST_BLOCK} y[127 + ticket] = 1;", "refused not_modelled"),
    (SWAP_THEN_RETRY, "refused not_modelled"),
    (message_passing("__threadfence_block()"), "refuted race"),
    (message_passing("__threadfence()"), "refused not_modelled"),
    (locked("__threadfence_block()"), "refuted race"),
    (locked("__threadfence()"), "refused not_modelled"),
    ("y[t] = x[i]; __threadfence();", "refuted race"),
    # The non-coherent cache
    ("y[i] = __ldg(z + t);", "proved"),
    ("z[i] = 2 * __ldg(z + i);", "proved"),
    ("z[i] = x[i]; __syncthreads(); y[i] = __ldg(z + (i ^ 1));", "refuted stale_read"),
    ("y[i] = __ldg(z + i); z[i] = x[i];", "refused not_modelled"),
    # Named barriers and warps
    (named_barriers(f"s[t] = x[i]; {ARRIVE}"), "proved"),
    (named_barriers(f"{ARRIVE} s[t] = x[i];"), "refuted race"),
    ('asm volatile("bar.sync 1, 32;");', "refused not_modelled"),
    ("if (t % 32 < 5) y[i] = x[132 - __popc(__activemask())];", "proved"),
    ("if (t % 32 < 4) y[i] = x[132 - __popc(__activemask())];", "refuted out_of_bounds"),
    ("y[i] = x[131 - __popc(__match_any_sync(~0u, t / 4))];", "proved"),
]


@pytest.mark.parametrize(("body", "expected"), CASES, ids=range(len(CASES)))
def test_verdicts(body, expected, tmp_path):
    proof = prove(tmp_path, body)
    assert outcome(proof) == expected, proof.summary
    assert all(finding.witness for finding in proof.findings[: proof.verdict == "refuted"])


@pytest.mark.parametrize(("most", "expected"), [(50_256, "proved"), (50_257, "refuted out_of_bounds")])
def test_rows_are_looked_up_in_a_table_of_any_size(most, expected, tmp_path):
    source = """__global__ void embed(const float4 *table, const int *token, float4 *y) {
        y[blockIdx.x * 16 + threadIdx.x] = table[token[blockIdx.x] * 16 + threadIdx.x];
    }"""
    buffers = {"table": given(50_257 * 64), "token": given(4, "int32", min=0, max=most), "y": result(256)}
    assert outcome(prove_source(tmp_path, source, buffers, kernel=launch("embed", 4, 16))) == expected


def test_a_race_on_values_that_were_not_looked_up_is_refuted(tmp_path):
    source = """__global__ void swap(const float *table, const int *token, float *y) {
        volatile __shared__ float s[2]; int t = threadIdx.x;
        s[t] = table[token[t]]; y[t] = s[1 - t];
    }"""
    buffers = {"table": given(50_257), "token": given(2, "int32", min=0, max=50_256), "y": result(2)}
    assert outcome(prove_source(tmp_path, source, buffers, kernel=launch("swap", 1, 2))) == "refuted race"


def test_a_lookup_is_proved_just_if_every_index_is_safe(tmp_path):
    for lookup in islice(lookups(0), 30):
        assert lookup.prove(tmp_path).verdict == ("proved" if lookup.is_safe else "refuted"), lookup


def test_the_summary_says_what_is_not_written(tmp_path):
    assert "does not write 127 of the 128 cells of y" in prove(tmp_path, "if (i == 0) *y = 1;").summary


def test_dynamic_shared_memory_that_is_not_given_is_stated(tmp_path):
    body = "extern __shared__ float d[]; d[t] = x[i]; __syncthreads(); y[i] = d[t ^ 1];"
    assert "at least 256 bytes of dynamic shared memory" in prove(tmp_path, body).assumptions[1]
    assert outcome(prove(tmp_path, body, shared=252)) == "refuted out_of_bounds"


@pytest.mark.parametrize(
    ("body", "more", "problem"),
    [
        ("", {"block": [1, 1, 128]}, "kernel.block: no device launches more than 64 along z"),
        ("", {"grid": [1, 65536]}, "kernel.grid: no device launches more than 65,535 along y"),
        ("__shared__ volatile float big[32768]; big[t] = 0;", {}, "131,072 bytes of .shared memory"),
        ("((volatile float *)s)[t] = 0;", {"shared": 227 << 10}, "kernel.shared: .* more than the 227 KiB"),
        ("} __global__ void __launch_bounds__(32) two() {", {"kernel": "two"}, "at most 32 threads"),
    ],
)
def test_a_launch_that_no_device_accepts(body, more, problem, tmp_path):
    source = "__global__ void one() { int t = threadIdx.x; __shared__ float s[64]; " + body + "}"
    kernel = launch("one", 1, 64, args=[]) | more
    with pytest.raises(InputError, match=problem):
        prove_source(tmp_path, source, BUFFERS, kernel=kernel)


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        ("add.sat.s32 t, t, t;", ".sat"),
        ("ld.mmio.relaxed.sys.global.u32 t, [0];", ".mmio"),
        ("max.xorsign.abs.f32 t, t, t;", ".xorsign"),
        ("fence.proxy.alias;", ".alias"),
        ("barrier.cluster.arrive;", ".cluster"),
        ("mbarrier.arrive.relaxed.cta.shared.b64 _, [t];", ".relaxed"),
        ("vadd.s32.s32.s32 t, t, t;", "vadd"),
    ],
)
def test_what_is_not_modelled_is_refused_with_its_line(instruction, named, tmp_path):
    proof = prove(tmp_path, f'asm volatile("{{ .reg .b32 t; {instruction} }}");', arch="sm_90")
    assert (proof.verdict, proof.findings[0].where) == ("refused", "k.cu:3")
    assert named in proof.summary
