// Kernels that reach every unit that the audit models. They are compiled and audited; only `chain` is run.
#define KERNEL extern "C" __global__ void
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
typedef unsigned long long u64;

KERNEL chain(unsigned* y, const unsigned* x) {
    unsigned a = x[ID], b = a + 1;
#pragma unroll
    for (int i = 0; i < 12; ++i) {
        a = a * a + b;
        b = (b ^ a) + (a >> 7);
    }
    y[ID] = a + b;
}

KERNEL floats(float* y, const float* x, int n) {
    for (int i = ID; i < n; i += gridDim.x * blockDim.x) {
        float v = x[i];
        y[i] = v > 0 ? expf(v) / (1 + sqrtf(v)) : tanhf(v) + __sinf(v) * rintf(v) + (int)v % n;
    }
}

KERNEL doubles(double* y, const double* x, const long long* k, int n) {
    double sum = 0;
    for (int i = 0; i < n; ++i) sum += x[i] > 1 ? log(x[i]) / x[ID] : sqrt(x[i]) * k[i] + (float)x[i];
    y[ID] = sum + (double)(k[ID] / n) + (long long)floor(sum);
}

KERNEL reduce(float* y, const float4* x, unsigned* counts, int n) {
    __shared__ float partial[256];
    __shared__ unsigned bins[32];
    float4 v = x[ID];
    float sum = v.x * v.y + v.z * v.w;
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    partial[threadIdx.x] = sum;
    atomicAdd(&bins[__popc(__ballot_sync(~0u, sum > 0)) & 31], __clz(n + ID) + __brev(n));
    if (__syncthreads_or(sum < 0)) atomicCAS(counts, __match_any_sync(~0u, n + ID), bins[n & 31]);
    for (int i = 0; i < n; ++i) sum += partial[(threadIdx.x + i) & 255];
    __threadfence();
    atomicAdd(y, sum);
}

__device__ __noinline__ float far(float a, const float* x, int n) { return n ? a / x[n] : powf(a, x[0]); }

KERNEL branches(float* y, const float* x, const int* which, int n) {
    float local[24], v = x[ID];
    for (int i = 0; i < 24; ++i) local[i] = x[i] * v;
    for (int i = 0; i < n; ++i) {
        switch (which[i]) {
            case 0: v = far(v, x, i); break;
            case 1: v += local[which[ID] % 24]; break;
            case 2: v *= x[i + 2]; break;
            case 3: v = __expf(v); break;
            case 4: y[i] = v; break;
            case 5: v -= far(x[i], y, n); break;
            case 6: v = fmaxf(v, y[i]); break;
            case 7: v = __log2f(v) + i; break;
        }
    }
    y[ID] = v;
}

KERNEL halves(unsigned* y, const unsigned* x) {
    unsigned a = x[ID], b = x[ID + 32], c;
    asm("{.reg .pred p, q; fma.rn.f16x2 %0, %1, %2, %1; mul.f16x2 %0, %0, %0; add.f16x2 %0, %0, %2;"
        "setp.gt.f16x2 p|q, %0, %1; @p neg.f16x2 %0, %0; @q set.lt.f16x2.f16x2 %0, %0, %2;}"
        : "=&r"(c) : "r"(a), "r"(b));
    y[ID] = __dp4a(c, a, b) + __byte_perm(a, c, 0x4321) + __umulhi(c, b) + __sad(a, c, b) + __vabsdiffu4(a, c);
}

KERNEL half_tests(unsigned* y, const unsigned* x, int n) {
    unsigned a = x[ID], c;
    asm("{.reg .pred p, q; .reg .b16 l, h; mov.b32 {l, h}, %1; setp.lt.s32 p, %1, %2; setp.gt.and.f16 q, l, h, p;"
        "setp.ne.or.f16 p, h, l, q; selp.b32 %0, %1, %2, p;}" : "=r"(c) : "r"(a), "r"(n));
    y[ID] = c;
}

KERNEL textures(float4* y, u64 texture, u64 surface, const float4* x) {
    float4 v = x[ID];
    int i = v.x, j = v.y;
    y[ID] = tex1Dfetch<float4>(texture, i);
    y[ID + 32] = tex3D<float4>(texture, v.x, v.y, v.z);
    y[ID + 64] = tex2DLayered<float4>(texture, v.x, v.y, j);
    y[ID + 96] = tex2Dgather<float4>(texture, v.z, v.w, 1);
    y[ID + 128].x = tex2DGrad<float2>(texture, v.x, v.y, {v.z, v.w}, {v.w, v.x}).y;
    y[ID + 160].x = tex2DLod<float>(texture, v.x, v.y, v.z);
    surf3Dwrite(surf2Dread<float2>(surface, i, j), surface, j, i, ID);
}

// A generic address, and more warp sums than there are scoreboards.
KERNEL generic(float** y, const int* x) {
    int sum = x[ID];
#if __CUDA_ARCH__ >= 800
#pragma unroll
    for (int i = 0; i < 12; ++i) sum ^= __reduce_add_sync(~0u, x[ID] * (i + 3));
#endif
    asm volatile("red.add.f32 [%0], %1;" ::"l"(y[ID]), "f"((float)sum) : "memory");
}

KERNEL external(const u64* x) { printf("%llu %lld\n", x[ID] * x[0], clock64()); }

// A product whose result feeds, in turn, an accumulator, a factor, arithmetic and a store.
#define PRODUCT(name, T, C, op, D, A, B)                                                              \
    KERNEL name(T* y, const unsigned* x) {                                                            \
        T d[4] = {y[ID], y[ID + 32], y[ID + 64], y[ID + 96]};                                         \
        unsigned a[4] = {x[ID], x[ID + 32], x[ID + 64], x[ID + 96]};                                  \
        _Pragma("unroll") for (int i = 0; i < 7; ++i) {                                               \
            asm volatile("mma.sync.aligned." op " " D "," A "," B "," D ";"                           \
                         : "+" C(d[0]), "+" C(d[1]), "+" C(d[2]), "+" C(d[3])                         \
                         : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));                               \
            if (i == 1) d[0] *= d[1];                                                                 \
            if (i == 2) a[0] = *(unsigned*)&d[0];                                                     \
            if (i == 3) a[0] ^= *(unsigned*)&d[1];                                                    \
            if (i == 4) a[0] = __popc(*(unsigned*)&d[0]);                                             \
        }                                                                                             \
        y[ID] = d[0];                                                                                 \
    }
#define D2 "{%0,%1}"
#define D4 "{%0,%1,%2,%3}"
#define X1 "{%4}"
#define X2 "{%4,%5}"
#define X4 "{%4,%5,%6,%7}"

PRODUCT(mma_f32_k8, float, "f", "m16n8k8.row.col.f32.f16.f16.f32", D4, X2, X1)
PRODUCT(mma_f16_k8, unsigned, "r", "m16n8k8.row.col.f16.f16.f16.f16", D2, X2, X1)
PRODUCT(mma_s8_m8, unsigned, "r", "m8n8k16.row.col.s32.s8.s8.s32", D2, X1, X1)

KERNEL matrices(unsigned* y, const uint4* x) {
    __shared__ uint4 tile[64];
    unsigned a, b, c, d, at = __cvta_generic_to_shared(tile + threadIdx.x);
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group;"
                 "cp.async.cg.shared.global [%0+512], [%1+512], 16; cp.async.commit_group;"
                 "cp.async.wait_group 1;" ::"r"(at), "l"(x + ID) : "memory");
#else
    tile[threadIdx.x] = x[ID];
#endif
    __syncthreads();
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 "movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(at) : "memory");
#if __CUDA_ARCH__ >= 800
    a = __reduce_add_sync(~0u, a) + __reduce_max_sync(~0u, b);
#endif
    y[ID] = a + b * c + d;
}

#if __CUDA_ARCH__ >= 800
PRODUCT(mma_f32_k16, float, "f", "m16n8k16.row.col.f32.bf16.bf16.f32", D4, X4, X2)
PRODUCT(mma_f16_k16, unsigned, "r", "m16n8k16.row.col.f16.f16.f16.f16", D2, X4, X2)
PRODUCT(mma_tf32_k4, float, "f", "m16n8k4.row.col.f32.tf32.tf32.f32", D4, X2, X1)
PRODUCT(mma_tf32_k8, float, "f", "m16n8k8.row.col.f32.tf32.tf32.f32", D4, X4, X2)
PRODUCT(mma_s8_k16, unsigned, "r", "m16n8k16.row.col.s32.s8.s8.s32", D4, X2, X1)
PRODUCT(mma_s8_k32, unsigned, "r", "m16n8k32.row.col.s32.s8.s8.s32", D4, X4, X2)

KERNEL mma_f64(double* y) {
    double a = y[ID], c = y[ID + 32], d = y[ID + 64];
#pragma unroll
    for (int i = 0; i < 5; ++i) {
        asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%2}, {%0,%1};"
                     : "+d"(c), "+d"(d) : "d"(a));
        if (i == 1) c *= d;
        if (i == 2) a = c;
    }
    y[ID] = c;
}
#endif

#if __CUDA_ARCH__ >= 890
PRODUCT(mma_fp8, float, "f", "m16n8k32.row.col.f32.e4m3.e4m3.f32", D4, X4, X2)
PRODUCT(mma_fp8_f16, unsigned, "r", "m16n8k32.row.col.f16.e4m3.e4m3.f16", D2, X4, X2)
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
KERNEL warpgroup(float* y, u64 a, u64 b, int n) {
    float d[4] = {};
    for (int i = 0; i < n; ++i) {
        asm volatile("wgmma.fence.sync.aligned;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %5, %4, 1, 1, 1, 0, 0;"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a + i), "l"(b) : "memory");
    }
    y[ID] = d[0] * d[1] + d[2] * d[3];
}
#endif

#if __CUDA_ARCH__ >= 900
// Copies that name several uniform registers by the first, and loads and sums of whole vectors.
KERNEL bulk(float4* y, const char* map, int i, int j) {
    __shared__ alignas(128) char tile[1024];
    unsigned at = __cvta_generic_to_shared(tile), barrier = at + 512;
    asm volatile("mbarrier.init.shared.b64 [%1], 1; fence.proxy.async; prefetch.tensormap [%2];"
                 "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 "    [%0], [%2, {%3, %4}], [%1];"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], 64, [%1];"
                 "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], 64, [%1];"
                 "cp.async.bulk.prefetch.L2.global [%2], 64;"
                 "cp.async.bulk.prefetch.tensor.1d.L2.global [%2, {%3}];"
                 "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%2, {%3, %4, %3}], [%0];"
                 "cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%2, {%4, %3}], [%0];"
                 "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [%2], [%0], 64;"
                 "cp.async.bulk.global.shared::cta.bulk_group [%2], [%0], 64;"
                 "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;"
                 ::"r"(at), "r"(barrier), "l"(map), "r"(i), "r"(j) : "memory");
    unsigned a, b, c, d;
    asm volatile("multimem.ld_reduce.relaxed.sys.global.max.v4.f16x2 {%0,%1,%2,%3}, [%4];"
                 "red.global.add.noftz.v4.bf16x2 [%4+64], {%0,%1,%2,%3};"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(y + ID) : "memory");
}
#endif

#if __CUDA_ARCH__ >= 1000
// 256-bit loads whose masks leave words out, so that other values may live between the loaded ones.
struct alignas(32) Octet { float word[8]; };

KERNEL masked(float* y, const Octet* x, int n) {
    float total = 0;
    for (int i = ID; i < n; i += 32) {
        Octet a = x[i], b = x[i + n], c = x[i + 2 * n];
        total += a.word[0] * a.word[2] + a.word[4] * a.word[6];
        total *= b.word[1] * b.word[2] + b.word[3] * b.word[4] + b.word[7];
        total -= c.word[0] * c.word[3] + c.word[5] * c.word[6] + c.word[7];
    }
    y[ID] = total;
}
#endif
