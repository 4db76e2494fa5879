// The kernels of sass_on_gpu.py. Each reads x and writes y, 2^22 words each, and gives the same bits every time.
#define KERNEL(name) extern "C" __global__ void name(unsigned* y, const unsigned* x, int n)
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define UNROLL _Pragma("unroll")
#define FLOAT __uint_as_float
#define BITS __float_as_uint
#define MASK ((1 << 22) - 1)

KERNEL(canary) { y[ID] = ~x[ID]; }

// Victims, whose control fields are spoilt. They have no branch, and work in place through one pointer that
// lives to the end. So no stale register can become an address, and no edit can make one hang.
#define VICTIM(name) KERNEL(name) { volatile unsigned* p = y + threadIdx.x; unsigned a = p[0], b = p[32];
#define END p[0] = a; p[32] = b; }

VICTIM(victim_integers)
    UNROLL for (int i = 0; i < 4; ++i) a = a * a + b, b = (b ^ a) + (a >> 7), a = (a + 1ull) * b >> 9;
END

VICTIM(victim_guards)
    UNROLL for (int i = 0; i < 4; ++i) {
        asm volatile("{.reg .pred q; setp.lt.s32 q, %0, %1; @q st.volatile.u32 [%2], %0;}" ::"r"(a), "r"(b), "l"(p + 64 + 32 * i));
        a = a * 2654435761u + b, b = a & 64 ? b * 77 : a ^ b;
    }
END

VICTIM(victim_floats)
    UNROLL for (int i = 0; i < 3; ++i) {
        float u = __sinf(FLOAT(a)) * FLOAT(b) + 2;
        a = BITS(__log2f(u + 3)), b = BITS(fminf(u, 2.5f) + __popc(a));
    }
END

VICTIM(victim_doubles)
    double u = FLOAT(a), v = FLOAT(b);
    UNROLL for (int i = 0; i < 4; ++i) u = u * v + 0.3, v = u > 2 ? v - u : v + 1;
    a = __double2loint(u), b = __double2loint(v);
END

VICTIM(victim_memory)
    UNROLL for (int i = 0; i < 3; ++i) {
        a += __shfl_xor_sync(~0u, b, 1 << i), p[64 + 32 * i] = a;
        a = a * 5 + p[256 + 32 * i], b ^= a;
    }
END

#define MMA(d, a, b, c) asm volatile( \
    "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};" \
    : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a), "r"(b), "r"(c))
#define HALVES(word) ((word) & 0x3bff3bff)

VICTIM(victim_products)
    float d[4] = {};
    UNROLL for (int i = 0; i < 3; ++i) {
        MMA(d, HALVES(a), HALVES(b), HALVES(a ^ b));
        a ^= BITS(d[0] + d[3]), b += BITS(d[1] * d[2]);
    }
END

// Workloads, which are reassembled and rescheduled. They run in 1,024 blocks of 256 threads, with n = 64.

KERNEL(work_stream) {
    for (int i = ID; i < 1 << 20; i += 1 << 18) {
        float4 u = ((const float4*)x)[i], v = ((const float4*)x)[i ^ 4095];
        ((float4*)y)[i] = {u.x * v.y + n, u.y * v.z + n, u.z * v.w + n, u.w * v.x + n};
    }
}

KERNEL(work_sgemm) {
    __shared__ float left[8][128], right[8][128];
    int row = threadIdx.x / 16 * 8, column = threadIdx.x % 16 * 8;
    float sum[8][8] = {};
    for (int k = 0; k < n; ++k) {
        ((uint4*)left)[threadIdx.x] = ((const uint4*)x)[(blockIdx.x / 32 * n + k) * 256 + threadIdx.x & MASK / 4];
        ((uint4*)right)[threadIdx.x] = ((const uint4*)x)[(blockIdx.x % 32 * n + k + 7) * 256 + threadIdx.x & MASK / 4];
        __syncthreads();
        UNROLL for (int s = 0; s < 8; ++s) UNROLL for (int i = 0; i < 64; ++i)
            sum[i / 8][i % 8] += left[s][row + i / 8] * right[s][column + i % 8];
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 8; ++i) {
        unsigned folded = 0;
        UNROLL for (int j = 0; j < 8; ++j) folded = folded * 31 + BITS(sum[i][j]);
        y[ID * 8 + i] = folded;
    }
}

KERNEL(work_softmax) {
    __shared__ float partial[8];
    float v[16], top = 0, sum = 0;
    UNROLL for (int i = 0; i < 16; ++i) top = fmaxf(top, v[i] = FLOAT(x[blockIdx.x * 4096 + i * 256 + threadIdx.x]) * n);
    for (int lanes = 16; lanes; lanes /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lanes));
    UNROLL for (int i = 0; i < 16; ++i) sum += v[i] = expf(v[i] - top);
    for (int lanes = 16; lanes; lanes /= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
    partial[threadIdx.x / 32] = sum;
    __syncthreads();
    for (int i = 0; i < 8; ++i) sum += partial[i];
    UNROLL for (int i = 0; i < 16; ++i) y[blockIdx.x * 4096 + i * 256 + threadIdx.x] = BITS(v[i] / sum);
}

KERNEL(work_doubles) {
    double sum = 0;
    for (int i = 0; i < n / 4; ++i) {
        double v = FLOAT(x[ID + 4096 * i]);
        sum += v > 1 ? log(v) / (v + i) : sqrt(v) * sin(v * 1e6) + pow(v, 1.5 + i);
    }
    ((double*)y)[ID] = sum + (long long)(sum * 1e9) % (x[ID] | 1);
}

__device__ __noinline__ float far(float a, const unsigned* x, int i) { return i & 1 ? a / FLOAT(x[i]) : powf(fabsf(a), 0.3f); }

KERNEL(work_branches) {
    float local[24], v = FLOAT(x[ID]);
    for (int i = 0; i < 24; ++i) local[i] = FLOAT(x[i]) * v;
    for (int i = 0; i < n; ++i) {
        unsigned word = x[ID / 8 + 999 * i];
        switch (word % 9) {
            case 0: v = far(v, x, i); break;
            case 1: v += local[word % 23]; break;
            case 2: v *= FLOAT(x[i + 2]); break;
            case 3: v = __expf(-fabsf(v)); break;
            case 4: local[i % 24] = v; break;
            case 5: v -= far(FLOAT(word), x, i + 1); break;
            case 6: v = fmaxf(v, FLOAT(x[word & MASK])); break;
            case 7: v = __log2f(fabsf(v) + 1) + i; break;
            case 8: v = tanhf(v); break;
        }
    }
    y[ID] = BITS(v);
}

KERNEL(work_histogram) {
    __shared__ unsigned bins[256];
    bins[threadIdx.x] = 0;
    __syncthreads();
    unsigned long long hash = n;
    for (int i = 0; i < 16; ++i) {
        unsigned word = x[ID + (i << 18)];
        hash = hash * 6364136223846793005ull + word / (i + n);
        atomicAdd(&bins[hash >> 56], __popc(__ballot_sync(~0u, word & 8)) + __match_any_sync(~0u, word & 3));
    }
    __threadfence_block();
    __syncthreads();
    atomicAdd(y + threadIdx.x, bins[threadIdx.x]);
    __threadfence();
    y[256 + ID] = hash >> 20;
}

#if __CUDA_ARCH__ >= 800
KERNEL(work_pipeline) {
    __shared__ uint4 tiles[3][256];
    float d[4][4] = {};
    for (int k = -2; k < n; ++k) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16; cp.async.commit_group; cp.async.wait_group 2;"
                     ::"r"((unsigned)__cvta_generic_to_shared(&tiles[(k + 2) % 3][threadIdx.x])),
                     "l"(x + (4 * (ID + 256 * (k + 2)) & MASK)) : "memory");
        __syncthreads();
        if (k >= 0) UNROLL for (int s = 0; s < 4; ++s) {
            unsigned a, b, c, e;
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                         : "=r"(a), "=r"(b), "=r"(c), "=r"(e)
                         : "r"((unsigned)__cvta_generic_to_shared(&tiles[k % 3][threadIdx.x + 64 * s & 255])) : "memory");
            a = HALVES(a), b = HALVES(b), c = HALVES(c), e = HALVES(e);
            MMA(d[0], a, b, c); MMA(d[1], a, b, e); MMA(d[2], c, e, a); MMA(d[3], c, e, b);
        }
        __syncthreads();
    }
    UNROLL for (int i = 0; i < 16; ++i) y[ID + (i << 18)] = BITS(d[i / 4][i % 4]);
}
#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// A bulk copy under an mbarrier feeds warpgroup products. Its polling is bounded, so that it cannot hang.
KERNEL(work_warpgroup) {
    __shared__ alignas(1024) unsigned tile[1024];
    __shared__ unsigned long long arrived;
    unsigned at = __cvta_generic_to_shared(tile), barrier = __cvta_generic_to_shared(&arrived);
    if (!threadIdx.x) asm volatile("mbarrier.init.shared.b64 [%0], 1;" ::"r"(barrier) : "memory");
    float d[4] = {};
    for (int k = 0; k < n / 4; ++k) {
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
        if (!threadIdx.x) asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%1], 4096;"
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%2], 4096, [%1];"
            ::"r"(at), "r"(barrier), "l"(x + ((blockIdx.x + 77 * k) * 1024 & MASK)) : "memory");
        for (int tries = 0, done = 0; !done && tries < 1000; ++tries)
            asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
                         : "=r"(done) : "r"(barrier), "r"(k & 1) : "memory");
        UNROLL for (int i = 0; i < 4; ++i) tile[threadIdx.x + 256 * i] = HALVES(tile[threadIdx.x + 256 * i]);
        asm volatile("fence.proxy.async;" ::: "memory");
        __syncthreads();
        unsigned long long a = (at & 0x3ffff) >> 4 | 8ull << 16 | 16ull << 32;
        asm volatile("wgmma.fence.sync.aligned;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %4, %5, 1, 1, 1, 0, 0;"
                     "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0,%1,%2,%3}, %5, %4, 1, 1, 1, 0, 0;"
                     "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "l"(a), "l"(a + 128) : "memory");
    }
    UNROLL for (int i = 0; i < 4; ++i) y[ID + (i << 18)] = BITS(d[i]);
}
#endif
