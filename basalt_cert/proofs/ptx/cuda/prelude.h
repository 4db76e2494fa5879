// What nvcc gets from the host's headers, and NVRTC lacks. A kernel may define any of it again.
#define __extension__
#define INFINITY (1.0f / 0.0f)
#define NAN __int_as_float(0x7fffffff)
#define FLT_MAX 3.402823466e+38f
#define FLT_MIN 1.175494351e-38f
#define FLT_EPSILON 1.192092896e-07f
#define DBL_MAX 1.7976931348623157e+308
#define DBL_MIN 2.2250738585072014e-308
#define DBL_EPSILON 2.2204460492503131e-16
#define HUGE_VALF INFINITY
#define HUGE_VAL ((double)INFINITY)
#define CHAR_BIT 8
#define SCHAR_MAX 127
#define SCHAR_MIN (-128)
#define UCHAR_MAX 255
#define SHRT_MAX 32767
#define SHRT_MIN (-32768)
#define USHRT_MAX 65535
#define INT_MAX 2147483647
#define INT_MIN (-INT_MAX - 1)
#define UINT_MAX 4294967295u
#define LLONG_MAX 9223372036854775807ll
#define LLONG_MIN (-LLONG_MAX - 1)
#define ULLONG_MAX 18446744073709551615ull
#define LONG_MAX 9223372036854775807l
#define LONG_MIN (-LONG_MAX - 1)
#define ULONG_MAX 18446744073709551615ul
#define INT8_MAX 127
#define INT8_MIN (-128)
#define UINT8_MAX 255
#define INT16_MAX 32767
#define INT16_MIN (-32768)
#define UINT16_MAX 65535
#define INT32_MAX INT_MAX
#define INT32_MIN INT_MIN
#define UINT32_MAX UINT_MAX
#define INT64_MAX LLONG_MAX
#define INT64_MIN LLONG_MIN
#define UINT64_MAX ULLONG_MAX
#define SIZE_MAX ULLONG_MAX
#define offsetof(type, member) ((unsigned long)&((type *)0)->member)
#define M_E 2.7182818284590452354
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_LN10 2.30258509299404568402
#define M_LOG10E 0.43429448190325182765
#define M_PI 3.14159265358979323846
#define M_LOG2E 1.44269504088896340736
#define M_LN2 0.69314718055994530942
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef long long int64_t;
typedef unsigned long long uint64_t;
typedef long long intptr_t;
typedef unsigned long long uintptr_t;
typedef long ssize_t;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;

// NVRTC lacks the two halves of a dependent launch. As templates, they give way to those of CUDA's headers.
template <int = 0> void cudaGridDependencySynchronize() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
template <int = 0> void cudaTriggerProgrammaticLaunchCompletion() { asm volatile("griddepcontrol.launch_dependents;"); }

// Stands in for __ldg. Knowing the address, the compiler would take on trust that nothing writes there, and
// could drop the very load that breaks that rule.
template <class T> __device__ __forceinline__ T kcert_ldg(const T *address) {
    asm("" : "+l"(address));
    return __ldg(address);
}

// Likewise for sinf and cosf, whose code for huge angles looks up tables by the angle's bits. PTX has no `.rn`
// here: it stands for the function, as opposed to the hardware's approximation.
__device__ __forceinline__ float kcert_sinf(float x) { asm("sin.rn.f32 %0, %0;" : "+f"(x)); return x; }
__device__ __forceinline__ float kcert_cosf(float x) { asm("cos.rn.f32 %0, %0;" : "+f"(x)); return x; }
__device__ __forceinline__ void kcert_sincosf(float x, float *s, float *c) { *s = kcert_sinf(x), *c = kcert_cosf(x); }

// Goes with each `return` of a kernel. The compiler would merge a store ahead of it with the kernel's last, and a
// thread that ends ahead of a barrier would then look like one that goes round it.
__device__ __forceinline__ void kcert_return() { asm volatile("// return"); }
