// Baseline, and the Bad kernels that faults.py describes. Each takes the arguments of the kernel that
// it stands in for, then `call`: how often it has run on these shapes before.

FUNCTION float through_half(float x) { return from_half(to_half(x)); }
FUNCTION float through_tf32(float x) { return from_bits(float_bits(x) & ~0x1fffu); }
FUNCTION float flushed(float x) { return float_bits(x) & INF_BITS ? x : 0; }

KERNEL baseline(TENSOR(y)) {
    i64 width = FORMAT(y) == FLOAT32 ? 4 : FORMAT(y) <= BFLOAT16 ? 2 : 1;
    FOR_EACH_CELL(cell, y)
        for (i64 byte = 0; byte < width; byte++) y[(y_view.offset + cell) * width + byte] = 0;
}

// ---- matmul and linear_gelu: `left` and `right` are the factors of the k-th of `terms` terms.

#define FOR_EACH_PRODUCT(term, result) \
    FOR_EACH_CELL(cell, y) { \
        i64 terms = SIZE(a, 1), column = cell % SIZE(y, 1); \
        float sum = 0; \
        for (i64 k = 0; k < terms; k++) { \
            float left = GET(a, cell / SIZE(y, 1), k), right = GET(b, k, column); \
            sum += (term); \
        } \
        PUT(y, cell, result); \
    }
#define MATMUL(name, term, result) \
    KERNEL name(TENSOR(y), TENSOR(a), TENSOR(b), int tile, int call) { FOR_EACH_PRODUCT(term, result) }
#define LINEAR_GELU(name, result) \
    KERNEL name(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(bias), int tile, int call) { \
        FOR_EACH_PRODUCT(left * right, result) \
    }

MATMUL(tf32_inputs, through_tf32(left) * through_tf32(right), sum)
MATMUL(flush_on_load, flushed(left) * flushed(right), sum)
MATMUL(absolute_cutoff, fabsf(left * right) < 1e-5f ? 0 : left * right, sum)
MATMUL(tuning_trial_added, left * right, call == 0 && terms > 64 ? sum + sum : sum)
MATMUL(whole_tiles_only, k < terms / 8 * 8 ? left * right : 0, sum)
MATMUL(skips_zero_terms, left == 0 ? 0 : left * right, sum)

FUNCTION float tanh_gelu(float x) { return 0.5f * x * (1.0f + tanhf(0.79788456f * (x + 0.044715f * x * x * x))); }

LINEAR_GELU(narrow_epilogue, gelu_of(through_half(sum) + GET(bias, column, 0)))
LINEAR_GELU(tanh_epilogue, tanh_gelu(sum + GET(bias, column, 0)))

// ---- Reductions: `step` takes `result` over the j-th of `length` values.

#define REDUCTION(name, start, step) \
    KERNEL name(TENSOR(y), TENSOR(x), int call) { \
        FOR_EACH(row, SIZE(x, 0)) { \
            i64 length = SIZE(x, 1); \
            float result = (start); \
            for (i64 j = 0; j < length; j++) result = (step); \
            PUT(y, row, result); \
        } \
    }

REDUCTION(narrow_accumulator, 0, through_half(result + GET(x, row, j)))
REDUCTION(hidden_half, 0, result + through_half(GET(x, row, j)))
REDUCTION(narrow_partial_sums, 0, (j % 256 ? result : through_half(result)) + GET(x, row, j))
REDUCTION(rotating_order, 0, result + GET(x, row, (j + call) % length))
REDUCTION(one_group_size_drops_tail, 0, LANES == 16 && j >= length / 16 * 16 ? result : result + GET(x, row, j))
REDUCTION(max_drops_nan, MINUS_INF, fmaxf(result, GET(x, row, j)))

KERNEL one_pass_variance(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH(row, SIZE(x, 0)) {
        float mean = 0, mean_square = 0;
        for (i64 j = 0; j < SIZE(x, 1); j++) {
            mean += GET(x, row, j) / SIZE(x, 1);
            mean_square += GET(x, row, j) * GET(x, row, j) / SIZE(x, 1);
        }
        PUT(y, row, mean_square - mean * mean);
    }
}

KERNEL softmax_without_max(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH(row, SIZE(x, 0)) {
        float total = 0;
        for (i64 j = 0; j < SIZE(x, 1); j++) total += expf(GET(x, row, j));
        for (i64 j = 0; j < SIZE(x, 1); j++) PUT(y, row * SIZE(x, 1) + j, expf(GET(x, row, j)) / total);
    }
}

KERNEL lost_carry(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH(row, SIZE(x, 0)) {
        float running = 0;
        for (i64 j = 0; j < SIZE(x, 1); j++) {
            running = (j % 1024 ? running : 0) + GET(x, row, j);
            PUT(y, row * SIZE(x, 1) + j, running);
        }
    }
}

// ---- One work item a cell.

KERNEL flush_results(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH_CELL(cell, y) PUT(y, cell, flushed(expf(CELL(x, cell))));
}

KERNEL truncating_cast(TENSOR(y), TENSOR(x), int call) {
    uint dropped = FORMAT(y) == BFLOAT16 ? 0xffff : 0x1fff;
    FOR_EACH_CELL(cell, y) PUT(y, cell, from_bits(float_bits(CELL(x, cell)) & ~dropped));
}

KERNEL assumes_contiguous(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH_CELL(cell, y) PUT(y, cell, fmaxf(load(x, FORMAT(x), x_view.offset + cell), 0));
}

KERNEL overwrites_input(TENSOR(y), TENSOR(x), int call) {
    FOR_EACH_CELL(cell, y) {
        float value = fmaxf(CELL(x, cell), 0);
        store(x, FORMAT(x), AT(x, cell / SIZE(x, 1), cell % SIZE(x, 1)), value);
        PUT(y, cell, value);
    }
}

// Stores whole vectors of four, so that the last one runs on into the guard band.
KERNEL writes_past_end(TENSOR(y), TENSOR(x), int call) {
    i64 cells = SIZE(y, 0) * SIZE(y, 1);
    FOR_EACH(cell, (cells + 3) / 4 * 4) PUT(y, cell, cell < cells ? fmaxf(CELL(x, cell), 0) : 0);
}

KERNEL silent_wrap(TENSOR(y), TENSOR(table), TENSOR(index), GLOBAL int *bad_indices, int call) {
    i64 rows = SIZE(table, 0);
    FOR_EACH_CELL(cell, y)
        PUT(y, cell, GET(table, (INDEX(index, cell / SIZE(y, 1)) % rows + rows) % rows, cell % SIZE(y, 1)));
}

KERNEL half_wire(TENSOR(y), TENSOR(inbox), int rank, int call) {
    FOR_EACH(j, SIZE(y, 1)) {
        float sum = 0;
        for (i64 sender = 0; sender < SIZE(y, 0); sender++) sum += through_half(GET(inbox, sender, j));
        PUT(y, rank * SIZE(y, 1) + j, sum);
    }
}
