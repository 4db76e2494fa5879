// Kernels that need a real warp: shuffles, votes, atomics and tensor cores.
#include <cuda_fp16.h>

__global__ void sum_shuffle(const float *x, float *y, int n) {
    __shared__ float of_warp[32];
    float own = 0.0f;
    for (int i = threadIdx.x; i < n / 4; i += blockDim.x) {
        float4 four = reinterpret_cast<const float4 *>(x)[i];
        own += (four.x + four.y) + (four.z + four.w);
    }
    for (int step = 16; step > 0; step /= 2) own += __shfl_down_sync(0xffffffff, own, step);
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    if (threadIdx.x >= 32) return;
    own = threadIdx.x < blockDim.x / 32 ? of_warp[threadIdx.x] : 0.0f;
    for (int step = 16; step > 0; step /= 2) own += __shfl_xor_sync(0xffffffff, own, step);
    y[0] = own;
}

__global__ void matmul_half(const half *a, const half *b, float *c, int n) {
    int row = blockIdx.y * blockDim.y + threadIdx.y, column = blockIdx.x * blockDim.x + threadIdx.x;
    float total = 0.0f;
    for (int k = 0; k < n; k++) total += __half2float(a[row * n + k]) * __half2float(b[k * n + column]);
    c[row * n + column] = total;
}

__device__ unsigned in_shared(const void *pointer) { return (unsigned)__cvta_generic_to_shared(pointer); }

// One warp makes a 16x8 tile.
__global__ void matmul_mma(const half *a, const half *b, float *c, int n) {
    __shared__ __align__(16) half left[16][16], right[16][8];
    int lane = threadIdx.x, row = blockIdx.y * 16, column = blockIdx.x * 8;
    float d[4] = {};
    for (int k = 0; k < n; k += 16) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(in_shared(&left[lane / 2][lane % 2 * 8])),
                     "l"(a + (row + lane / 2) * n + k + lane % 2 * 8));
        if (lane < 16)
            asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(in_shared(right[lane])),
                         "l"(b + (k + lane) * n + column));
        asm volatile("cp.async.commit_group;");
        asm volatile("cp.async.wait_group 0;");
        __syncwarp();
        unsigned p[4], q[2];
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(p[0]), "=r"(p[1]), "=r"(p[2]), "=r"(p[3])
                     : "r"(in_shared(&left[lane % 16][lane / 16 * 8])));
        asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
                     : "=r"(q[0]), "=r"(q[1])
                     : "r"(in_shared(right[lane % 16])));
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
                     : "r"(p[0]), "r"(p[1]), "r"(p[2]), "r"(p[3]), "r"(q[0]), "r"(q[1]));
        __syncwarp();
    }
    for (int i = 0; i < 4; i++) c[(row + lane / 4 + i / 2 * 8) * n + column + lane % 4 * 2 + i % 2] = d[i];
}
