// What PyTorch's headers offer to device code, with the layouts and conversions that its manual gives them.
// NVRTC cannot read those headers. A part is compiled only if the kernel has one of the words after "for:".
#define C10_HOST_DEVICE
#define C10_DEVICE __device__
#define C10_HOST __host__
#define C10_ALWAYS_INLINE __forceinline__
#define C10_NOINLINE __noinline__
#define C10_RESTRICT __restrict__
#define C10_UNUSED [[maybe_unused]]
#define C10_LIKELY(test) (test)
#define C10_UNLIKELY(test) (test)
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_0 __launch_bounds__(256, 4)
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define CUDA_KERNEL_ASSERT(test) assert(test)
#define CUDA_KERNEL_ASSERT_MSG(test, message) assert(test)
#define CUDA_KERNEL_LOOP_TYPE(i, n, type) \
    int64_t kcert_##i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; \
    for (type i = kcert_##i; kcert_##i < (n); i = kcert_##i += blockDim.x * gridDim.x)
#define CUDA_KERNEL_LOOP(i, n) CUDA_KERNEL_LOOP_TYPE(i, n, int)

namespace c10 {}
namespace at {
using namespace c10;
namespace native {}
namespace cuda {}
}
namespace torch {
using namespace at;
namespace headeronly { using namespace c10; }
}

// for: c10 at torch
#include <cuda_fp16.h>
#include <cuda_bf16.h>
namespace c10 {
// A narrow float computes as a float. With a wider float the result is the wider, and otherwise its own type.
#define KCERT_MIXED(T, op, Other, Wide, Result) \
    inline Result operator op(T a, Other b) { return Wide(float(a)) op Wide(b); } \
    inline Result operator op(Other a, T b) { return Wide(a) op Wide(float(b)); }
#define KCERT_ARITHMETIC(T, op) \
    inline T operator op(T a, T b) { return float(a) op float(b); } \
    inline T &operator op##=(T &a, const T &b) { return a = a op b; } \
    inline float &operator op##=(float &a, const T &b) { return a op##= float(b); } \
    KCERT_MIXED(T, op, float, float, float) KCERT_MIXED(T, op, double, double, double) \
    KCERT_MIXED(T, op, int, T, T) KCERT_MIXED(T, op, int64_t, T, T)
#define KCERT_COMPARISON(T, op) inline bool operator op(T a, T b) { return float(a) op float(b); } \
    template <class U> bool operator op(T a, U b) { return float(a) op b; } \
    template <class U> bool operator op(U a, T b) { return a op float(b); }
#define KCERT_FLOAT(T, Bits, ...) \
    struct alignas(sizeof(Bits)) T { \
        Bits x; \
        struct from_bits_t {}; \
        static constexpr from_bits_t from_bits() { return {}; } \
        T() = default; \
        constexpr T(Bits bits, from_bits_t) : x(bits) {} \
        __VA_ARGS__ \
    }; \
    inline T operator-(T a) { return -float(a); } \
    KCERT_ARITHMETIC(T, +) KCERT_ARITHMETIC(T, -) KCERT_ARITHMETIC(T, *) KCERT_ARITHMETIC(T, /) \
    KCERT_COMPARISON(T, <) KCERT_COMPARISON(T, >) KCERT_COMPARISON(T, <=) KCERT_COMPARISON(T, >=) \
    KCERT_COMPARISON(T, ==) KCERT_COMPARISON(T, !=)
KCERT_FLOAT(Half, unsigned short,
    Half(float value) : x(__half_as_ushort(__float2half(value))) {}
    Half(const __half &value) : x(__half_as_ushort(value)) {}
    operator float() const { return __half2float(__ushort_as_half(x)); }
    operator __half() const { return __ushort_as_half(x); })
KCERT_FLOAT(BFloat16, unsigned short,
    BFloat16(float value) : x(__bfloat16_as_ushort(__float2bfloat16(value))) {}
    BFloat16(const __nv_bfloat16 &value) : x(__bfloat16_as_ushort(value)) {}
    operator float() const { return __bfloat162float(__ushort_as_bfloat16(x)); }
    explicit operator __nv_bfloat16() const { return __ushort_as_bfloat16(x); })
template <class T> struct kcert_wider { using type = T; };
template <> struct kcert_wider<Half> { using type = float; };
template <> struct kcert_wider<BFloat16> { using type = float; };
inline Half __ldg(const Half *at) { return {::__ldg(&at->x), Half::from_bits()}; }
inline BFloat16 __ldg(const BFloat16 *at) { return {::__ldg(&at->x), BFloat16::from_bits()}; }
}

// for: Float8_e4m3fn Float8_e5m2
namespace c10 {
// PyTorch converts these in software, so they serve on any `arch`. Past the largest number, e4m3 stays there.
#define KCERT_FLOAT8(T, format, clamp) \
    KCERT_FLOAT(T, uint8_t, \
        T(float value) { \
            unsigned short pair; \
            asm("cvt.rn" clamp "." format "x2.f32 %0, 0f00000000, %1;" : "=h"(pair) : "f"(value)); \
            x = pair; \
        } \
        operator float() const { \
            float value; \
            asm("cvt.f32." format " %0, %1;" : "=f"(value) : "h"((unsigned short)x)); \
            return value; \
        }) \
    template <> struct kcert_wider<T> { using type = float; };
KCERT_FLOAT8(Float8_e4m3fn, "e4m3", ".satfinite")
KCERT_FLOAT8(Float8_e5m2, "e5m2", "")
}

// for: numeric_limits
#include <cuda/std/limits>
#define KCERT_LIMITS(T, top, least, step, infinite, sign) \
    template <> class cuda::std::numeric_limits<c10::T> { \
        static constexpr c10::T of(int bits) { return c10::T(bits, c10::T::from_bits()); } \
    public: \
        static constexpr bool is_specialized = true, is_signed = true, is_integer = false; \
        static constexpr bool has_infinity = infinite; \
        static constexpr c10::T max() { return of(top); } \
        static constexpr c10::T min() { return of(least); } \
        static constexpr c10::T lowest() { return of(top | sign); } \
        static constexpr c10::T epsilon() { return of(step); } \
        static constexpr c10::T infinity() { return of(infinite); } \
    };
#ifdef KCERT_FLOAT
KCERT_LIMITS(Half, 0x7bff, 0x0400, 0x1400, 0x7c00, 0x8000)
KCERT_LIMITS(BFloat16, 0x7f7f, 0x0080, 0x3c00, 0x7f80, 0x8000)
#endif
#ifdef KCERT_FLOAT8
KCERT_LIMITS(Float8_e4m3fn, 0x7e, 0x08, 0x20, 0, 0x80)
KCERT_LIMITS(Float8_e5m2, 0x7b, 0x04, 0x34, 0x7c, 0x80)
#endif
namespace at {
template <class T> struct numeric_limits : ::cuda::std::numeric_limits<T> {
    using Limits = ::cuda::std::numeric_limits<T>;
    static T upper_bound() { return Limits::has_infinity ? Limits::infinity() : Limits::max(); }
    static T lower_bound() { return Limits::has_infinity ? T(-Limits::infinity()) : Limits::lowest(); }
};
}

// for: acc_type opmath_type
namespace at {
template <class T> using opmath_type = typename c10::kcert_wider<T>::type;
template <class T> struct kcert_sum { using type = opmath_type<T>; };
#define KCERT_SUM(T, Sum) template <> struct kcert_sum<T> { using type = Sum; };
KCERT_SUM(__half, float) KCERT_SUM(int8_t, int64_t) KCERT_SUM(uint8_t, int64_t) KCERT_SUM(char, int64_t)
KCERT_SUM(int16_t, int64_t) KCERT_SUM(int32_t, int64_t)
template <class T, bool on_cuda> using acc_type = typename kcert_sum<T>::type;
}

// for: PackedTensorAccessor32 PackedTensorAccessor64 GenericPackedTensorAccessor PackedTensorAccessor TensorAccessor RestrictPtrTraits DefaultPtrTraits
namespace at {
template <class T> struct DefaultPtrTraits { using PtrType = T *; };
template <class T> struct RestrictPtrTraits { using PtrType = T *__restrict__; };
// `Sizes` is an array in a kernel's argument, and a pointer into that in what indexing gives.
template <class T, size_t N, template <class> class Traits, class Index, class Sizes> struct kcert_accessor {
    typename Traits<T>::PtrType data_;
    Sizes sizes_, strides_;
    T *data() const { return data_; }
    Index size(Index axis) const { return sizes_[axis]; }
    Index stride(Index axis) const { return strides_[axis]; }
    decltype(auto) operator[](Index i) const {
        T *at = data_ + strides_[0] * i;
        if constexpr (N == 1) return *at;
        else return kcert_accessor<T, N - 1, Traits, Index, const Index *>{at, sizes_ + 1, strides_ + 1};
    }
};
#define KCERT_ACCESSOR template <class T, size_t N, template <class> class Traits = DefaultPtrTraits
KCERT_ACCESSOR, class Index = int64_t> using TensorAccessor = kcert_accessor<T, N, Traits, Index, const Index *>;
KCERT_ACCESSOR, class Index = int64_t> using GenericPackedTensorAccessor = kcert_accessor<T, N, Traits, Index, Index[N]>;
KCERT_ACCESSOR, class Index = int64_t> using PackedTensorAccessor = GenericPackedTensorAccessor<T, N, Traits, Index>;
KCERT_ACCESSOR> using PackedTensorAccessor32 = GenericPackedTensorAccessor<T, N, Traits, int32_t>;
KCERT_ACCESSOR> using PackedTensorAccessor64 = GenericPackedTensorAccessor<T, N, Traits, int64_t>;
}

// for: gpuAtomicAdd gpuAtomicAddNoReturn
template <class T, class U> T gpuAtomicAdd(T *at, U value) {
    if constexpr (sizeof(T) == 8 && T(0.5) == 0) return atomicAdd((unsigned long long *)at, T(value));
    else return atomicAdd(at, T(value));
}
#ifdef KCERT_FLOAT
template <class U> c10::Half gpuAtomicAdd(c10::Half *at, U value) {
    return atomicAdd((__half *)at, __float2half(value));
}
template <class U> c10::BFloat16 gpuAtomicAdd(c10::BFloat16 *at, U value) {
    return atomicAdd((__nv_bfloat16 *)at, __float2bfloat16(value));
}
#endif
template <class T, class U> void gpuAtomicAddNoReturn(T *at, U value) { gpuAtomicAdd(at, value); }

// for: atomicAdd
#ifdef KCERT_FLOAT
inline c10::Half atomicAdd(c10::Half *at, c10::Half value) { return atomicAdd((__half *)at, __float2half(value)); }
inline c10::BFloat16 atomicAdd(c10::BFloat16 *at, c10::BFloat16 value) {
    return atomicAdd((__nv_bfloat16 *)at, __float2bfloat16(value));
}
#endif

// for: WARP_SHFL
template <class T> T WARP_SHFL(T v, int lane, int width = 32, unsigned mask = ~0u) { return __shfl_sync(mask, +v, lane, width); }
// for: WARP_SHFL_XOR
template <class T> T WARP_SHFL_XOR(T v, int by, int width = 32, unsigned mask = ~0u) { return __shfl_xor_sync(mask, +v, by, width); }
// for: WARP_SHFL_UP
template <class T> T WARP_SHFL_UP(T v, unsigned by, int width = 32, unsigned mask = ~0u) { return __shfl_up_sync(mask, +v, by, width); }
// for: WARP_SHFL_DOWN
template <class T> T WARP_SHFL_DOWN(T v, unsigned by, int width = 32, unsigned mask = ~0u) { return __shfl_down_sync(mask, +v, by, width); }
// for: WARP_BALLOT
inline unsigned WARP_BALLOT(int vote, unsigned mask = ~0u) { return __ballot_sync(mask, vote); }
// for: WARP_SYNC
inline void WARP_SYNC(unsigned mask = ~0u) { __syncwarp(mask); }

// for: compat
namespace c10::cuda::compat {
using ::abs, ::ceil, ::copysign, ::exp, ::floor, ::log, ::log1p, ::max, ::min, ::pow, ::rsqrt, ::sqrt, ::tan, ::tanh;
}

// for: ceil_div round_up
namespace at {
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }
}

// for: aligned_vector
namespace at::native::memory {
template <class T, int N> struct alignas(sizeof(T) * N) aligned_vector { T val[N]; };
}
