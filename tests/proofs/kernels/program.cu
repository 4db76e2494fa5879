// A whole program. Each kernel that compiles doubles eight floats, unless its arguments say otherwise.
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <iostream>
#include <type_traits>
#include <vector>
#ifdef _WIN32
#include <not_here.h>
#endif

#include "helpers.cuh"

using namespace std::chrono;

const std::string x = "shares its name with a parameter";
static cublasHandle_t handle;
float on_host(float v) { return std::vector<float>{v}[0]; }

namespace ops {
template <class T, int N> __global__ void scale(const T *x, T *y) {
    uint i = threadIdx.x;
    y[i] = times<T>(x[i], N);
}

template <> __global__ void scale<float, 7>(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x] * 2; }
}  // namespace ops

__global__ void overloaded(const float *x, float *y) { y[threadIdx.x] = x[threadIdx.x] + x[threadIdx.x]; }
__global__ void overloaded(const int *x, float *y) { y[threadIdx.x] = 0; }

namespace {
enum { TWO = 2 };
constexpr float LOWEST = -INFINITY;
static __global__ void __launch_bounds__(64) hidden(const float *x, float *y) {
    assert(blockDim.x == 8);
    if (threadIdx.x == 0) printf("%f\n", x[0]);
    y[threadIdx.x] = __half2float(__float2half(TWO)) * fmaxf(x[threadIdx.x], LOWEST);
}
}

__global__ void with_a_class(const float *x, float *y) {
    Pair p = {x[threadIdx.x], 0};
    y[threadIdx.x] = (p + p).sum();
}

#define DEFINE(how) \
    __global__ void made_by_##how(const float *x, float *y) { y[threadIdx.x] = times(x[threadIdx.x], 2); }
DEFINE(macro)

__global__ void with_traits(const float *x, float *y) {
    y[threadIdx.x] = x[threadIdx.x] * std::max(std::is_same_v<float, int> ? 3 : 2, 1);
}

template <int N> __global__ void never_used(const float *x, float *y) {}
__global__ void broken(const float *x, float *y) { oops; }
__global__ void calls_the_host(const float *x, float *y) { *y = on_host(*x); }

template <class T> void launch(const T *x, T *y) { ops::scale<T, 2><<<1, 8>>>(x, y); }
#define INSTANTIATE(T) template void launch<T>(const T *, T *);
INSTANTIATE(float)

int main() {
    float *x, *y;
    CHECK(cudaMalloc(&x, 32));
    CHECK(cudaMalloc(&y, 32));
#pragma unroll
    for (int i = 0; i < 2; i++) ops::scale<float, 2><<<1, 8>>>(x, y);
    std::cout << "done }" << std::endl;
}
