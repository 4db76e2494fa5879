// The dialect in which the kernels are written, for OpenCL C 1.2, CUDA and HIP.

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel void
#define FUNCTION static inline
#define GLOBAL __global
#define SHARED __local
#define IN_SHARED __local
#define LANE ((int)get_local_id(0))
#define LANES ((int)get_local_size(0))
#define GROUP ((i64)get_group_id(0))
#define GROUPS ((i64)get_num_groups(0))
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define atomicAdd atomic_add
#define atomicMax atomic_max
#define expf exp
#define logf log
#define erff erf
#define tanhf tanh
#define sqrtf sqrt
#define rsqrtf rsqrt
#define fabsf fabs
#define fmaxf fmax
#define powf pow
#define rintf rint
#define ldexpf ldexp
#define float_bits as_uint
#define from_bits as_float
typedef long i64;

FUNCTION float from_half(ushort h) { return vload_half(0, (const half *)&h); }
FUNCTION ushort to_half(float x) {
    ushort h;
    vstore_half_rte(x, 0, (half *)&h);
    return h;
}
#else
#define KERNEL extern "C" __global__ void
#define FUNCTION static __device__ inline
#define GLOBAL
#define SHARED __shared__
#define IN_SHARED
#define LANE ((int)threadIdx.x)
#define LANES ((int)blockDim.x)
#define GROUP ((i64)blockIdx.x)
#define GROUPS ((i64)gridDim.x)
#define BARRIER __syncthreads()
#define float_bits __float_as_uint
#define from_bits __uint_as_float
typedef long long i64;
typedef unsigned int uint;
typedef unsigned short ushort;
typedef unsigned char uchar;

#ifdef __HIPCC_RTC__
FUNCTION float from_half(ushort h) { return (float)__builtin_bit_cast(_Float16, h); }
FUNCTION ushort to_half(float x) { return __builtin_bit_cast(ushort, (_Float16)x); }
#else
FUNCTION float from_half(ushort h) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h));
    return x;
}
FUNCTION ushort to_half(float x) {
    ushort h;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
}
#endif
#endif

#define MAX_LANES 256
#define SIGN 0x80000000u
#define INF_BITS 0x7f800000u
#define NAN_BITS 0x7fc00000u
#define MINUS_INF from_bits(SIGN | INF_BITS)

FUNCTION int is_nan(float x) { return (float_bits(x) & ~SIGN) > INF_BITS; }

FUNCTION ushort to_bfloat(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
    ushort h;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(x));
    return h;
#else
    uint bits = float_bits(x);
    return is_nan(x) ? NAN_BITS >> 16 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}

// Nearest, ties to even. `beyond` is the code for overflow: NaN in e4m3fn, Inf in e5m2.
FUNCTION uchar to_fp8(float x, int fraction_bits, int min_exponent, uint beyond) {
    uint sign = float_bits(x) >> 24 & 0x80;
    int exponent = max((int)(float_bits(x) >> 23 & 0xff) - 127, min_exponent);
    if (is_nan(x)) return 0x7f;
    if (exponent > 16) return sign | beyond;
    uint steps = (uint)rintf(ldexpf(fabsf(x), fraction_bits - exponent));
    return sign | min(((uint)(exponent - min_exponent) << fraction_bits) + steps, beyond);
}

FUNCTION float from_e4m3(uchar code) {
    int exponent = code >> 3 & 15, steps = (code & 7) + (exponent ? 8 : 0);
    float size = (code & 0x7f) == 0x7f ? from_bits(NAN_BITS) : steps * from_bits((uint)(max(exponent, 1) + 117) << 23);
    return code & 0x80 ? -size : size;
}

// The format is an argument and not a macro: one program serves every dtype, and builds are slow.
enum { FLOAT32, FLOAT16, BFLOAT16, FLOAT8_E4M3FN, FLOAT8_E5M2, UINT8 };

// A strided tensor inside a buffer. The offset and the strides count elements.
typedef struct {
    i64 format, offset, size[4], stride[4];
} View;

FUNCTION float load(GLOBAL const uchar *data, i64 format, i64 at) {
    if (format == FLOAT32) return ((GLOBAL const float *)data)[at];
    ushort bits = ((GLOBAL const ushort *)data)[at];
    return format == FLOAT16 ? from_half(bits) : from_bits((uint)bits << 16);
}

FUNCTION void store(GLOBAL uchar *data, i64 format, i64 at, float x) {
    if (format == FLOAT32) ((GLOBAL float *)data)[at] = x;
    else ((GLOBAL ushort *)data)[at] = format == FLOAT16 ? to_half(x) : to_bfloat(x);
}

// Copies bits, so that NaN payloads survive.
FUNCTION void move(GLOBAL uchar *to, i64 at, GLOBAL const uchar *from, i64 from_at, i64 format) {
    if (format == FLOAT32) ((GLOBAL uint *)to)[at] = ((GLOBAL const uint *)from)[from_at];
    else ((GLOBAL ushort *)to)[at] = ((GLOBAL const ushort *)from)[from_at];
}

#define TENSOR(t) GLOBAL uchar *t, View t##_view
#define SIZE(t, axis) t##_view.size[axis]
#define FORMAT(t) t##_view.format
#define AT4(t, i, j, k, l) (t##_view.offset + (i) * t##_view.stride[0] + (j) * t##_view.stride[1] \
                            + (k) * t##_view.stride[2] + (l) * t##_view.stride[3])
#define AT(t, i, j) AT4(t, i, j, 0, 0)
#define GET(t, i, j) load(t, FORMAT(t), AT(t, i, j))
#define GET4(t, i, j, k, l) load(t, FORMAT(t), AT4(t, i, j, k, l))
#define INDEX(t, i) ((GLOBAL const i64 *)t)[AT(t, i, 0)]
#define INT32(t, i, j) ((GLOBAL const int *)t)[AT(t, i, j)]
#define BYTE(t, i, j) (FORMAT(t) == UINT8 ? (int)t[AT(t, i, j)] : (t[AT(t, i, j)] ^ 0x80) - 0x80)
// Results are dense, so one flat position names a cell.
#define PUT(t, cell, x) store(t, FORMAT(t), t##_view.offset + (cell), x)

#define PUT_AS(type, t, cell, x) ((GLOBAL type *)t)[t##_view.offset + (cell)] = (x)
// Shares out 0..count-1 among all work items, whatever the launch.
#define FOR_EACH(i, count) for (i64 i = GROUP * LANES + LANE; i < (count); i += GROUPS * LANES)
#define FOR_EACH_CELL(cell, t) FOR_EACH(cell, SIZE(t, 0) * SIZE(t, 1) * SIZE(t, 2) * SIZE(t, 3))
// The value of the matrix `t` at a flat position.
#define CELL(t, cell) GET(t, (cell) / SIZE(t, 1), (cell) % SIZE(t, 1))

FUNCTION float gelu_of(float x) { return 0.5f * x * (1.0f + erff(x * 0.70710678f)); }
