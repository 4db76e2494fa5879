// Kernels on the instructions of newer devices, each after a plain one that it must equal.
#include <cuda.h>
#include <mma.h>
using namespace nvcuda;

__global__ void product(const half *a, const half *b, float *c) {
    float total = 0;
    for (int k = 0; k < 16; k++) total += (float)a[threadIdx.y * 16 + k] * (float)b[k * 16 + threadIdx.x];
    c[threadIdx.y * 16 + threadIdx.x] = 2 * total;
}

__global__ void product_wmma(const half *a, const half *b, float *c) {
    __shared__ __align__(32) half tile[256];
    wmma::fragment<wmma::matrix_a, 16, 16, 16, half, wmma::row_major> left;
    wmma::fragment<wmma::matrix_b, 16, 16, 16, half, wmma::col_major> right;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> total;
    for (int i = threadIdx.x; i < 256; i += 32) tile[i % 16 * 16 + i / 16] = b[i];
    __syncwarp();
    wmma::fill_fragment(total, 0);
    wmma::load_matrix_sync(left, a, 16);
    wmma::load_matrix_sync(right, tile, 16);
    wmma::mma_sync(total, left, right, total);
    for (int i = 0; i < total.num_elements; i++) total.x[i] *= 2;
    wmma::store_matrix_sync(c, total, 16, wmma::mem_row_major);
}

__global__ void tall_product(const half *a, const half *b, float *c, int n) {
    float total = 0;
    for (int k = 0; k < n; k++) total += (float)a[blockIdx.x * n + k] * (float)b[k * 16 + threadIdx.x];
    c[blockIdx.x * 16 + threadIdx.x] = total;
}

__global__ void largest(const float *x, float *y) {
    for (int i = 0; i < 8; i++) *y = fmaxf(*y, x[i]);
}

__global__ void largest_by_swaps(const float *x, float *y) {
    float own = x[blockIdx.x * 4 + threadIdx.x];
    int old = *(int *)y, assumed;
    do {
        assumed = old;
        old = atomicCAS((int *)y, assumed, __float_as_int(fmaxf(own, __int_as_float(assumed))));
    } while (assumed != old);
}

__device__ unsigned shared(const void *pointer) { return __cvta_generic_to_shared(pointer); }

#define PTX(code, ...) asm volatile(code ::__VA_ARGS__ : "memory")

__device__ void wait(uint64_t *barrier, int parity) {
    PTX("{ .reg .pred p; again: mbarrier.try_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }",
        "r"(shared(barrier)), "r"(parity));
}

__global__ void reversed(const float *x, float *y) { y[blockIdx.x * 32 + threadIdx.x] = x[blockIdx.x * 32 + 31 - threadIdx.x]; }

// One warp fetches four rows into two stages. The other reverses each, and sends it out with a bulk copy.
__global__ void reversed_in_stages(const __grid_constant__ CUtensorMap x, float *y) {
    __shared__ __align__(128) float stage[2][32], out[32];
    __shared__ uint64_t full[2], empty[2];
    int t = threadIdx.x;
    if (t < 2) {
        PTX("mbarrier.init.shared.b64 [%0], 1;", "r"(shared(full + t)));
        PTX("mbarrier.init.shared.b64 [%0], 32;", "r"(shared(empty + t)));
    }
    __syncthreads();
    for (int row = 0; row < 4; row++) {
        int s = row % 2, parity = row / 2;
        if (t == 32) {
            wait(empty + s, parity ^ 1);
            PTX("mbarrier.arrive.expect_tx.shared.b64 _, [%0], 128;", "r"(shared(full + s)));
            PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {0, %2}], [%3];",
                "r"(shared(stage[s])), "l"(&x), "r"(row), "r"(shared(full + s)));
        } else if (t < 32) {
            wait(full + s, parity);
            out[t] = stage[s][31 - t];
            PTX("mbarrier.arrive.shared.b64 _, [%0];", "r"(shared(empty + s)));
            PTX("fence.proxy.async;");
            __syncwarp();
            if (t == 0) {
                PTX("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], 128;", "l"(y + row * 32), "r"(shared(out)));
                PTX("cp.async.bulk.commit_group;");
                PTX("cp.async.bulk.wait_group.read 0;");
            }
            __syncwarp();
        }
    }
}
