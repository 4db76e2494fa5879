// Each thread takes two elements, and forgets that the last may have no partner.
__global__ void twice(const float *x, float *y, int n) {
    int i = 2 * (blockIdx.x * blockDim.x + threadIdx.x);
    if (i < n) {
        y[i] = 2 * x[i];
        y[i + 1] = 2 * x[i + 1];
    }
}
