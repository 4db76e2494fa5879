#pragma once
#include <cstdio>
#include <string>

#define HOST_DEVICE __host__ __device__ __forceinline__
#define CHECK(call) check((call), __FILE__, __LINE__)

inline void check(cudaError_t status, const char *file, int line) {
    if (status != cudaSuccess) fprintf(stderr, "%s:%d\n", file, line);
}

template <class T> HOST_DEVICE T times(T value, int n) { return value * n; }

struct Pair {
    float a, b;
    std::string describe() const { return std::to_string(a); }
    HOST_DEVICE float sum() const { return a + b; }
};

HOST_DEVICE Pair operator+(Pair p, Pair q) { return {p.a + q.a, p.b + q.b}; }
