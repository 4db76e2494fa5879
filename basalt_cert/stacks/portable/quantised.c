// Products of integers, and values that share a scale. One work item makes a cell, or a block.

#define FOR_EACH_TERM(k, a) \
    i64 i = cell / SIZE(y, 1), j = cell % SIZE(y, 1); \
    for (i64 k = 0; k < SIZE(a, 1); k++)

KERNEL op_matmul_int8(TENSOR(y), TENSOR(a), TENSOR(b)) {
    FOR_EACH_CELL(cell, y) {
        int sum = 0;
        FOR_EACH_TERM(k, a) sum += BYTE(a, i, k) * BYTE(b, k, j);
        PUT_AS(int, y, cell, sum);
    }
}

KERNEL op_matmul_int4(TENSOR(y), TENSOR(x), TENSOR(q), TENSOR(scales)) {
    i64 block = SIZE(q, 0) / SIZE(scales, 0);
    FOR_EACH_CELL(cell, y) {
        float sum = 0;
        FOR_EACH_TERM(k, x) sum += GET(x, i, k) * (BYTE(q, k, j) * GET(scales, k / block, j));
        PUT(y, cell, sum);
    }
}

KERNEL op_matmul_fp8_scaled(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(a_scales), TENSOR(b_scales)) {
    i64 block = SIZE(b, 0) / SIZE(b_scales, 0);
    FOR_EACH_CELL(cell, y) {
        float sum = 0;
        FOR_EACH_TERM(k, a)
            sum += from_e4m3(a[AT(a, i, k)]) * GET(a_scales, i, k / block)
                   * (from_e4m3(b[AT(b, k, j)]) * GET(b_scales, k / block, j));
        PUT(y, cell, sum);
    }
}

KERNEL op_quantize_fp8(TENSOR(y), TENSOR(scales), TENSOR(x), int block) {
    FOR_EACH_CELL(number, scales) {
        i64 start = number * block;
        float largest = 1e-10f;
        for (i64 cell = start; cell < start + block; cell++) largest = fmaxf(largest, fabsf(CELL(x, cell)));
        float scale = largest / 448.0f;
        for (i64 cell = start; cell < start + block; cell++)
            PUT_AS(uchar, y, cell, to_fp8(CELL(x, cell) / scale, 3, -6, 0x7f));
        PUT(scales, number, scale);
    }
}

// Four-bit values lie two to a byte, with the first in the low half.
FUNCTION float from_e2m1(uchar pair, i64 place) {
    int code = pair >> 4 * (place & 1), exponent = code >> 1 & 3;
    float size = exponent ? ((2 + (code & 1)) << exponent) / 4.0f : (code & 1) / 2.0f;
    return code & 8 ? -size : size;
}

// Nearest, ties to even.
FUNCTION uchar to_e2m1(float x) {
    float size = fabsf(x);
    return (x < 0 ? 8 : 0) + (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f)
           + (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
}

#define E2M1(t, i, k) from_e2m1(t[AT(t, i, (k) / 2)], k)
#define FOR_EACH_FP4_TERM(k, a) \
    i64 i = cell / SIZE(y, 1), j = cell % SIZE(y, 1); \
    for (i64 k = 0; k < 2 * SIZE(a, 1); k++)

KERNEL op_matmul_mxfp4(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(a_scales), TENSOR(b_scales)) {
    FOR_EACH_CELL(cell, y) {
        float sum = 0;
        FOR_EACH_FP4_TERM(k, a)
            sum += E2M1(a, i, k) * GET(a_scales, i, k / 32) * (E2M1(b, j, k) * GET(b_scales, j, k / 32));
        PUT(y, cell, sum);
    }
}

KERNEL op_matmul_nvfp4(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(a_scales), TENSOR(b_scales), float alpha) {
    FOR_EACH_CELL(cell, y) {
        float sum = 0;
        FOR_EACH_FP4_TERM(k, a)
            sum += E2M1(a, i, k) * from_e4m3(a_scales[AT(a_scales, i, k / 16)])
                   * (E2M1(b, j, k) * from_e4m3(b_scales[AT(b_scales, j, k / 16)]));
        PUT(y, cell, sum * alpha);
    }
}

// Sizes are ordered as their bits are, and a NaN's bits are the largest of all.
#define FIND_LARGEST_BITS(largest, block) \
    uint largest = 0; \
    for (i64 cell = number * block; cell < (number + 1) * block; cell++) \
        largest = max(largest, float_bits(CELL(x, cell)) & ~SIGN)
#define PUT_FP4_BLOCK(block, scale) \
    for (i64 cell = number * block; cell < (number + 1) * block; cell += 2) \
        PUT_AS(uchar, y, cell / 2, to_e2m1(CELL(x, cell) / (scale)) | to_e2m1(CELL(x, cell + 1) / (scale)) << 4)

KERNEL op_quantize_mxfp4(TENSOR(y), TENSOR(scales), TENSOR(x)) {
    FOR_EACH_CELL(number, scales) {
        FIND_LARGEST_BITS(largest, 32);
        float scale = from_bits(largest > INF_BITS ? NAN_BITS : (max(largest >> 23, 3u) - 2) << 23);
        PUT_FP4_BLOCK(32, scale);
        PUT(scales, number, scale);
    }
}

KERNEL op_quantize_nvfp4(TENSOR(y), TENSOR(scales), TENSOR(x), float scale) {
    FOR_EACH_CELL(number, scales) {
        FIND_LARGEST_BITS(largest, 16);
        uchar code = to_fp8(from_bits(largest) / 6.0f / scale, 3, -6, 0x7e);
        PUT_FP4_BLOCK(16, from_e4m3(code) * scale);
        PUT_AS(uchar, scales, number, code);
    }
}
