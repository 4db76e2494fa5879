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
