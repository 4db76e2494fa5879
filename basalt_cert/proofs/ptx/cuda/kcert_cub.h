// CUDA 13 dropped these from CUB, and most kernels were written before it.
#pragma once
#include <cub/version.cuh>
#if CUB_VERSION >= 300000
namespace cub {
struct Sum { template <class T, class U> auto operator()(const T &a, const U &b) const { return a + b; } };
struct Max { template <class T, class U> auto operator()(const T &a, const U &b) const { return b > a ? b : a; } };
struct Min { template <class T, class U> auto operator()(const T &a, const U &b) const { return b < a ? b : a; } };
}
#endif
