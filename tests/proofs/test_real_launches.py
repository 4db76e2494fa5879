"""What production kernels take: PyTorch's types, 8-bit floats, pointers, indices and slots."""

import ml_dtypes
import numpy as np
import pytest

from basalt_cert.errors import InputError
from basalt_cert.proofs.ptx.numbers import decode, encode
from tests.proofs.cases import given, launch, outcome, prove_source, result

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"


def indices(**more):
    return given(16, "int32", min=0, max=19, **more)


@pytest.mark.parametrize(
    ("body", "known", "expected"),
    [
        ("y[k[i]] = x[i];", {}, "refuted race"),
        ("y[k[i]] = x[i];", {"distinct": True}, "proved"),
        ("y[k[i]] = x[i];", {"sorted": True}, "refuted race"),
        ("y[k[i] / 2] = x[i];", {"distinct": True}, "refuted race"),
        ("y[k[i & 14]] = x[i];", {"distinct": True}, "refuted race"),
        ("y[k[i] + 1] = x[i];", {"distinct": True}, "refuted out_of_bounds"),
        ("if (i < 15) y[i] = x[k[i + 1] - k[i]];", {"sorted": True}, "proved"),
        ("if (i < 15) y[i] = x[k[i + 1] - k[i]];", {"distinct": True}, "refuted out_of_bounds"),
        ("if (i < 15) y[i] = x[k[i] - k[i + 1]];", {"sorted": True}, "refuted out_of_bounds"),
        ("if (i < 15) y[i] = x[k[i + 1] - k[i] - 1];", {"sorted": True}, "refuted out_of_bounds"),
        ("if (i < 15) y[i] = x[k[i + 1] - k[i] - 1];", {"sorted": True, "distinct": True}, "proved"),
        ("y[i] = x[k[i] - i];", {"sorted": True, "distinct": True}, "proved"),
        ("if (i < 15 && k[i] != k[i + 1]) y[k[i]] = x[i];", {"sorted": True}, "proved"),
    ],
)
def test_distinct_and_sorted_indices(body, known, expected, tmp_path):
    source = f"__global__ void f(const float *x, const int *k, float *y) {{ {INDEX} {body} }}"
    proof = prove_source(
        tmp_path, source, {"x": given(20), "k": indices(**known), "y": result(20)}, kernel=launch("f", 2, 8)
    )
    assert outcome(proof) == expected
    cells = proof.findings[0].witness.get("inputs", {}).get("k", {}) if proof.findings else {}
    values = [cells[index] for index in sorted(cells, key=int)]
    assert "distinct" not in known or len(set(values)) == len(values)
    assert "sorted" not in known or values == sorted(values)


SHARED_COUNTER = "__shared__ int n; if (threadIdx.x == 0) n = 0; __syncthreads();"


@pytest.mark.parametrize(
    ("body", "slots", "expected"),
    [
        ("y[atomicAdd(count, 1)] = x[i];", 16, "proved"),
        ("y[atomicAdd(count, 1)] = x[i];", 15, "refuted out_of_bounds"),
        ("if (x[i] > 0) y[atomicAdd(count, 1)] = x[i];", 16, "proved"),
        ("if (x[i] > 0) y[atomicAdd(count, 1)] = x[i];", 12, "refuted out_of_bounds"),
        ("int at = atomicAdd(count, 1); if (at < 12) y[at] = x[i];", 12, "proved"),
        ("int at = atomicAdd(count, 2); y[at] = x[i]; y[at + 1] = 0;", 32, "proved"),
        ("int at = atomicAdd(count, 1); y[at] = x[i]; y[at + 1] = 0;", 32, "refuted race"),
        ("y[atomicAdd(count + i % 2, 1)] = x[i];", 16, "refuted race"),
        ("y[i] = x[15 - atomicAdd(count, 1)];", 16, "proved"),
        (f"{SHARED_COUNTER} y[blockIdx.x * 8 + atomicAdd(&n, 1)] = x[i];", 16, "proved"),
        (f"{SHARED_COUNTER} y[atomicAdd(&n, 1)] = x[i];", 16, "refuted race"),
        ("y[atomicAdd(count, 1)] = x[i]; if (i == 15) atomicSub(count, 3);", 16, "refused not_modelled"),
        ("y[atomicAdd(count, 1)] = x[i]; if (i == 15) atomicExch(count, 0);", 16, "refused not_modelled"),
        ("y[atomicAdd(count, 1) + (i == 0)] = x[i];", 17, "refuted race"),
        ("y[atomicAdd(count, 1) + (i == 15)] = x[i];", 17, "refused not_modelled"),
    ],
)
def test_slots_from_a_counter(body, slots, expected, tmp_path):
    source = f"__global__ void f(const float *x, float *y, int *count) {{ {INDEX} {body} }}"
    buffers = {
        "x": given(16),
        "y": result(slots),
        "count": result(2, "int32", "inout") | {"min": 0, "max": 0},
    }
    proof = prove_source(tmp_path, source, buffers, kernel=launch("f", 2, 8))
    assert outcome(proof) == expected, proof.summary


TABLE = "__global__ void f(float **rows, const float *x) { rows[blockIdx.x][threadIdx.x] = x[blockIdx.x]; }"


@pytest.mark.parametrize(
    ("rows", "x", "expected"),
    [
        (["a", "b", "a + 4"], "x + 1", "proved"),
        (["a", "b", "a + 3"], "x", "refuted race"),
        (["a", "b + 1", "a + 4"], "x", "refuted out_of_bounds"),
        (["a", 0, "a + 4"], "x", "refuted out_of_bounds"),
        (["a", "b", "a + 2 * 2"], "x + 2", "refuted out_of_bounds"),
        (["a", "b", "a + 4"], "x - 1", "refuted out_of_bounds"),
    ],
)
def test_pointers_with_offsets_and_in_tables(rows, x, expected, tmp_path):
    buffers = {
        "rows": {"dtype": "pointer", "role": "input", "values": rows},
        "a": result(8),
        "b": result(4),
        "x": given(4),
    }
    assert (
        outcome(prove_source(tmp_path, TABLE, buffers, kernel=launch("f", 3, 4, args=["rows", x])))
        == expected
    )


@pytest.mark.parametrize(
    ("more", "problem"),
    [
        ({"distinct": True, "min": 0, "max": 2}, "no 4 distinct values from 0 to 2"),
        ({"sorted": True, "dtype": "float32"}, "only an integer input"),
        ({"values": [1, 2]}, "4 by its count and 2 by its values"),
        ({"values": [1, 2, 3, 1 << 31]}, r"values\[3\]: 2147483648 does not fit in int32"),
        ({"values": ["k"] * 4}, 'has the dtype "pointer"'),
        ({"values": "gone.bin"}, "gone.bin cannot be read"),
        ({"shape": [2, 3]}, "4 by its count and 6 by its shape"),
    ],
)
def test_a_bad_buffer(more, problem, tmp_path):
    with pytest.raises(InputError, match=f"buffers.k: .*{problem}"):
        prove_source(tmp_path, "", {"k": given(4, "int32") | more}, kernel=launch("f"))


@pytest.mark.parametrize(("first", "expected"), [(3, "proved"), (4, "refuted out_of_bounds")])
def test_structures_within_structures(first, expected, tmp_path):
    source = """struct alignas(64) Map { unsigned long long opaque[16]; };
    struct Part { bool on; float *to; };
    struct All { short gap[3]; Part part; Map map; int first; };
    __global__ void f(const __grid_constant__ All a) { if (a.part.on) a.part.to[a.first + a.gap[2]] = 1; }"""
    tensor_map = {"tensor": "y", "shape": [8], "box": [4]}
    whole = [{"dtype": "int16", "value": 2, "count": 3}, [True, "y + 2"], tensor_map, first]
    proof = prove_source(tmp_path, source, {"y": result(8)}, kernel=launch("f", args=[whole], arch="sm_90"))
    assert outcome(proof) == expected


@pytest.mark.parametrize(
    ("kind", "dtype"), [("e4m3", ml_dtypes.float8_e4m3fn), ("e5m2", ml_dtypes.float8_e5m2)]
)
def test_every_8_bit_float(kind, dtype):
    values = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float64)
    np.testing.assert_array_equal([float(decode(bits, kind)) for bits in range(256)], values)
    finite = np.unique(values[np.isfinite(values) & (values > 0)])
    between = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, 0.3 * finite[3:], [1e6]])
    assert [encode(x, kind) for x in between] == between.astype(dtype).view(np.uint8).tolist()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("c10::Float8_e4m3fn(fminf(fmaxf(2 * float(x[i]), -448), 448)).x", "proved"),
        ("__nv_fp8x2_e4m3(make_float2(0, float(x[i] + x[i]))).__x >> 8", "proved"),
        ("__nv_fp8_e4m3(fminf(2 * float(x[i]), 240)).__x", "refuted output_differs"),
        ("__nv_fp8_e5m2(2 * float(x[i])).__x", "refuted output_differs"),
    ],
)
def test_quantising_to_8_bits(value, expected, tmp_path):
    source = f"""#include <cuda_fp8.h>
    #include <c10/util/Float8_e4m3fn.h>
    __global__ void one(const half *x, __nv_fp8_e4m3 *y) {{ {INDEX} y[i] = __nv_fp8_e4m3(2 * float(x[i])); }}
    __global__ void two(const c10::Half *x, unsigned char *y) {{ {INDEX} y[i] = {value}; }}"""
    sides = {
        side: launch(name, 1, 2, arch="sm_89") for side, name in (("reference", "one"), ("candidate", "two"))
    }
    proof = prove_source(
        tmp_path, source, {"x": given(2, "float16"), "y": result(2, "float8_e4m3fn")}, **sides
    )
    assert outcome(proof) == expected, proof.summary


@pytest.mark.parametrize(("second", "expected"), [("x[8 + k]", "proved"), ("x[k]", "refuted output_differs")])
def test_tensor_cores_on_8_bit_floats(second, expected, tmp_path):
    """With one row of A and one column of B, which lanes 0 to 3 hold."""
    source = f"""#include <cuda_fp8.h>
    __global__ void one(const __nv_fp8_e4m3 *x, float *y) {{
        *y = 0; for (int k = 0; k < 8; k++) *y += float(x[k]) * float({second});
    }}
    __global__ void two(const unsigned *x, float *y) {{
        int t = threadIdx.x; float d[4] = {{}};
        asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"
            " {{%0,%1,%2,%3}}, {{%4,0,0,0}}, {{%5,0}}, {{%0,%1,%2,%3}};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
            : "r"(t < 2 ? x[t] : 0), "r"(t < 2 ? x[t + 2] : 0));
        if (t == 0) *y = d[0];
    }}"""
    sides = {"reference": launch("one", arch="sm_89"), "candidate": launch("two", 1, 32, arch="sm_89")}
    assert (
        outcome(prove_source(tmp_path, source, {"x": given(16, "float8_e4m3fn"), "y": result(1)}, **sides))
        == expected
    )


EXTENSION = """#include <torch/extension.h>
#include <ATen/cuda/Atomic.cuh>
#include <cublasLt.h>
typedef struct { __extension__ union { struct { float a, b; }; float2 both; }; } Pair;
template <class T> C10_HOST_DEVICE T larger(T a, T b) { return a > b ? a : b; }
template <class T> __global__ void unrelated(T *y) { *y = sizeof(cublasLtHandle_t); }
template <class T> C10_LAUNCH_BOUNDS_1(64) __global__ void rows(
    torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x, T *y, int n) {
    CUDA_KERNEL_LOOP(row, n) {
        CUDA_KERNEL_ASSERT(row < x.size(0));
        at::acc_type<T, true> sum = 0;
        T top = std::numeric_limits<T>::lowest();
        for (int j = 0; j < x.size(1); j++) sum += x[row][j] * 2, top = larger(top, x[row][j]);
        gpuAtomicAdd(y, std::nearbyint(Pair{sum}.a) - top / 3.0f + __ldg(x.data()));
    }
}
int on_host(int n,
#ifdef OLD
    int algorithm);
#else
    cublasGemmAlgo_t algorithm);
#endif
#define MAKE(T) template __global__ void unrelated<T>(T *);
MAKE(float) MAKE(at::Half)
void launch(torch::Tensor x) { TORCH_CHECK(x.is_cuda()); }
"""


@pytest.mark.parametrize(
    ("type_", "dtype", "n", "expected"),
    [
        ("at::Half", "float16", 3, "proved"),
        ("c10::BFloat16", "bfloat16", 3, "proved"),
        ("float", "float32", 4, "refuted trap"),
    ],
)
def test_a_pytorch_extension(type_, dtype, n, expected, tmp_path):
    buffers = {"x": given(6, dtype), "y": result(1, dtype, "inout")}
    kernel = launch(f"rows<{type_}>", 1, 2, args=[["x", 3, 2, 2, 1], "y", n])
    assert outcome(prove_source(tmp_path, EXTENSION, buffers, kernel=kernel)) == expected


ROWS = """__global__ void rows(const int *starts, const int *columns, const float *x, float *y) {
    float sum = 0;
    for (int j = starts[threadIdx.x]; j < starts[threadIdx.x + 1] + MORE; j++) sum += x[columns[j]];
    y[threadIdx.x] = sum;
}"""


@pytest.mark.parametrize(
    ("more", "last", "expected"),
    [(0, 9999, "proved"), (1, 99, "refuted out_of_bounds"), (0, 10_000, "refuted out_of_bounds")],
)
def test_a_loop_between_sorted_offsets(more, last, expected, tmp_path):
    buffers = {
        "starts": given(5, "int32", min=0, max=12, sorted=True),
        "columns": given(12, "int32", min=0, max=last),
        "x": given(10_000),
        "y": result(4),
    }
    kernel = launch("rows", 1, 4, defines={"MORE": more})
    assert outcome(prove_source(tmp_path, ROWS, buffers, kernel=kernel)) == expected


@pytest.mark.parametrize(
    ("body", "cells", "expected"),
    [
        ("y[k[i]] += x[i];", 256, "proved"),
        ("((float2 *)y)[k[i]] = {x[i], 0}; y[2 * k[i] + 1] += 1;", 512, "proved"),
        ("if (k[i] > 0) y[(k[i] - 1) / 16 * 32 + (k[i] - 1) % 16] = x[i];", 512, "proved"),
        ("if (x[i] > 0) y[atomicAdd(count, 1)] = x[i];", 256, "proved"),
        ("if (x[i] > 0) y[atomicAdd(count, 1)] = x[i];", 255, "refuted out_of_bounds"),
        ("y[k[i]] = x[i];", 255, "refuted out_of_bounds"),
        ("y[k[i] / 2] = x[i];", 256, "refuted race"),
        ("y[k[i / 2]] = x[i];", 256, "refuted race"),
        ("if (i < 2) y[k[i] + i] = x[i];", 257, "refuted race"),
        ("if (i < 2) y[k[0] * (i + 1)] = x[i];", 512, "refuted race"),
        ("if (i == 0) y[k[0]] = 1; if (i == 255) y[7] = 2;", 256, "refuted race"),
        ("if (i == 255) y[k[0]] = 1; if (i == 0) y[7] = 2;", 256, "refuted race"),
        ("if (i < 40) y[atomicAdd(count, 1)] = 1; if (i == 255) y[k[0]] = 2;", 256, "refuted race"),
        ("__shared__ volatile float s[2]; if (i == 0) y[k[i]] = s[1];", 256, "refuted uninitialized_read"),
    ],
)
def test_a_scatter_of_hundreds(body, cells, expected, tmp_path):
    source = f"__global__ void f(const float *x, const int *k, float *y, int *count) {{ {INDEX} {body} }}"
    buffers = {
        "x": given(256),
        "k": given(256, "int32", min=0, max=255, distinct=True),
        "y": result(cells, role="inout"),
        "count": result(1, "int32", "inout") | {"min": 0, "max": 0},
    }
    assert outcome(prove_source(tmp_path, source, buffers, kernel=launch("f", 4, 64))) == expected
