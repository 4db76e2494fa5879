extern "C" __global__ void serial(const float *x, float *y, int n) {
    float total = 0;
    for (int i = 0; i < n; i++) total += x[i];
    *y = total;
}

// Each block has n threads, and sums n cells.
extern "C" __global__ void tree(const float *x, float *y, int n) {
    __shared__ float part[256];
    int t = threadIdx.x;
    part[t] = x[blockIdx.x * n + t];
    for (int step = n / 2; step > 0; step /= 2) {
#ifndef NO_BARRIER
        __syncthreads();
#endif
        if (t < step) part[t] += part[t + step];
    }
    if (t == 0) y[blockIdx.x] = part[0];
}
