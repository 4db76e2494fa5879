#include <cstdio>
#include <cuda_runtime.h>
#include <vector>

namespace rows {

// One block a row, one thread a column.
template <class T, int Width> __global__ void softmax(const T *x, T *y) {
    __shared__ T part[Width];
    const uint t = threadIdx.x;
    const T own = x[blockIdx.x * Width + t];

    part[t] = own;
    for (int step = Width / 2; step > 0; step /= 2) {
        __syncthreads();
        if (t < step) part[t] = max(part[t], part[t + step]);
    }
    __syncthreads();
    const T weight = exp(own - part[0]);
#ifndef NO_BARRIER
    __syncthreads();
#endif
    part[t] = weight;
    for (int step = Width / 2; step > 0; step /= 2) {
        __syncthreads();
        if (t < step) part[t] += part[t + step];
    }
    __syncthreads();
    y[blockIdx.x * Width + t] = weight / part[0];
}

}  // namespace rows

int main() {
    std::vector<float> host(8 * 128, 1.0f);
    float *x, *y;
    cudaMalloc(&x, host.size() * sizeof(float));
    cudaMalloc(&y, host.size() * sizeof(float));
    cudaMemcpy(x, host.data(), host.size() * sizeof(float), cudaMemcpyHostToDevice);
    rows::softmax<float, 128><<<8, 128>>>(x, y);
    cudaMemcpy(host.data(), y, host.size() * sizeof(float), cudaMemcpyDeviceToHost);
    printf("%g\n", host[0]);
}
