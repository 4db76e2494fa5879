// The portable kernels: the `opencl` and `cuda` stacks, and Good in calibration. More follow in other files.
// All arithmetic is float32, and a result is rounded to its dtype once.

// ---- Products: one work group a square tile of the result.

FUNCTION float tile_product(TENSOR(a), TENSOR(b), int tile, i64 row, i64 column,
                            IN_SHARED float *a_tile, IN_SHARED float *b_tile) {
    int i = LANE / tile, j = LANE % tile;
    float sum = 0;
    for (i64 start = 0; start < SIZE(a, 1); start += tile) {
        a_tile[LANE] = row < SIZE(a, 0) && start + j < SIZE(a, 1) ? GET(a, row, start + j) : 0;
        b_tile[LANE] = column < SIZE(b, 1) && start + i < SIZE(b, 0) ? GET(b, start + i, column) : 0;
        BARRIER;
        for (int k = 0; k < tile; k++) sum += a_tile[i * tile + k] * b_tile[k * tile + j];
        BARRIER;
    }
    return sum;
}

#define TILE_OF_PRODUCT \
    SHARED float a_tile[MAX_LANES], b_tile[MAX_LANES]; \
    i64 across = (SIZE(y, 1) + tile - 1) / tile; \
    i64 row = GROUP / across * tile + LANE / tile, column = GROUP % across * tile + LANE % tile; \
    float sum = tile_product(a, a_view, b, b_view, tile, row, column, a_tile, b_tile); \
    int inside = row < SIZE(y, 0) && column < SIZE(y, 1)

KERNEL op_matmul(TENSOR(y), TENSOR(a), TENSOR(b), int tile) {
    TILE_OF_PRODUCT;
    if (inside) PUT(y, row * SIZE(y, 1) + column, sum);
}

KERNEL op_linear_gelu(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(bias), int tile) {
    TILE_OF_PRODUCT;
    if (inside) PUT(y, row * SIZE(y, 1) + column, gelu_of(sum + GET(bias, column, 0)));
}

KERNEL op_linear(TENSOR(y), TENSOR(a), TENSOR(b), TENSOR(bias), int tile) {
    TILE_OF_PRODUCT;
    if (inside) PUT(y, row * SIZE(y, 1) + column, sum + GET(bias, column, 0));
}

KERNEL op_conv2d(TENSOR(y), TENSOR(x), TENSOR(w)) {
    FOR_EACH_CELL(cell, y) {
        i64 left = cell % SIZE(y, 3), top = cell / SIZE(y, 3) % SIZE(y, 2);
        i64 plane = cell / (SIZE(y, 3) * SIZE(y, 2)), filter = plane % SIZE(y, 1), image = plane / SIZE(y, 1);
        float sum = 0;
        for (i64 c = 0; c < SIZE(w, 1); c++)
            for (i64 i = 0; i < SIZE(w, 2); i++)
                for (i64 j = 0; j < SIZE(w, 3); j++)
                    sum += GET4(x, image, c, top + i, left + j) * GET4(w, filter, c, i, j);
        PUT(y, cell, sum);
    }
}

// ---- Rows: one work group a row, with a tree over a power of two of lanes.

#define FOR_MY_COLUMNS(j, t) for (i64 j = LANE; j < SIZE(t, 1); j += LANES)

FUNCTION float over_group(float mine, int maximum, IN_SHARED float *lanes) {
    lanes[LANE] = mine;
    BARRIER;
    for (int reach = LANES / 2; reach > 0; reach /= 2) {
        if (LANE < reach)
            lanes[LANE] = maximum ? fmaxf(lanes[LANE], lanes[LANE + reach]) : lanes[LANE] + lanes[LANE + reach];
        BARRIER;
    }
    float all = lanes[0];
    BARRIER;
    return all;
}

FUNCTION float row_sum(TENSOR(x), IN_SHARED float *lanes) {
    float sum = 0;
    FOR_MY_COLUMNS(j, x) sum += GET(x, GROUP, j);
    return over_group(sum, 0, lanes);
}

FUNCTION float row_mean_square(TENSOR(x), float centre, IN_SHARED float *lanes) {
    float sum = 0;
    FOR_MY_COLUMNS(j, x) {
        float deviation = GET(x, GROUP, j) - centre;
        sum += deviation * deviation;
    }
    return over_group(sum, 0, lanes) / SIZE(x, 1);
}

// Drops NaN, which comes back through exp(x - peak).
FUNCTION float row_peak(TENSOR(x), IN_SHARED float *lanes) {
    float peak = MINUS_INF;
    FOR_MY_COLUMNS(j, x) peak = fmaxf(peak, GET(x, GROUP, j));
    return over_group(peak, 1, lanes);
}

FUNCTION float row_sum_exp(TENSOR(x), float peak, IN_SHARED float *lanes) {
    float sum = 0;
    FOR_MY_COLUMNS(j, x) sum += expf(GET(x, GROUP, j) - peak);
    return over_group(sum, 0, lanes);
}

KERNEL op_reduce_sum(TENSOR(y), TENSOR(x)) {
    SHARED float lanes[MAX_LANES];
    float sum = row_sum(x, x_view, lanes);
    if (LANE == 0) PUT(y, GROUP, sum);
}

// Floats as integers of the same order, with NaN on top. It is its own inverse.
FUNCTION int ordered(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

FUNCTION int rank_of(float x) { return ordered(is_nan(x) ? NAN_BITS : float_bits(x)); }

KERNEL op_reduce_max(TENSOR(y), TENSOR(x)) {
    SHARED int top;
    int mine = ordered(SIGN | INF_BITS);
    if (LANE == 0) top = mine;
    BARRIER;
    FOR_MY_COLUMNS(j, x) mine = max(mine, rank_of(GET(x, GROUP, j)));
    atomicMax(&top, mine);
    BARRIER;
    if (LANE == 0) PUT(y, GROUP, from_bits((uint)ordered(top)));
}

KERNEL op_variance(TENSOR(y), TENSOR(x)) {
    SHARED float lanes[MAX_LANES];
    float spread = row_mean_square(x, x_view, row_sum(x, x_view, lanes) / SIZE(x, 1), lanes);
    if (LANE == 0) PUT(y, GROUP, spread);
}

KERNEL op_logsumexp(TENSOR(y), TENSOR(x)) {
    SHARED float lanes[MAX_LANES];
    float peak = row_peak(x, x_view, lanes), total = row_sum_exp(x, x_view, peak, lanes);
    if (LANE == 0) PUT(y, GROUP, peak + logf(total));
}

KERNEL op_softmax(TENSOR(y), TENSOR(x)) {
    SHARED float lanes[MAX_LANES];
    float peak = row_peak(x, x_view, lanes), total = row_sum_exp(x, x_view, peak, lanes);
    FOR_MY_COLUMNS(j, x) PUT(y, GROUP * SIZE(x, 1) + j, expf(GET(x, GROUP, j) - peak) / total);
}

KERNEL op_log_softmax(TENSOR(y), TENSOR(x)) {
    SHARED float lanes[MAX_LANES];
    float peak = row_peak(x, x_view, lanes), log_total = logf(row_sum_exp(x, x_view, peak, lanes));
    FOR_MY_COLUMNS(j, x) PUT(y, GROUP * SIZE(x, 1) + j, GET(x, GROUP, j) - peak - log_total);
}

KERNEL op_cross_entropy(TENSOR(y), TENSOR(x), TENSOR(target), int ignore_index) {
    SHARED float lanes[MAX_LANES];
    float peak = row_peak(x, x_view, lanes), log_total = logf(row_sum_exp(x, x_view, peak, lanes));
    i64 wanted = INDEX(target, GROUP);
    if (LANE == 0) PUT(y, GROUP, wanted == ignore_index ? 0 : log_total - (GET(x, GROUP, wanted) - peak));
}

KERNEL op_layernorm(TENSOR(y), TENSOR(x), TENSOR(weight), TENSOR(bias), float eps) {
    SHARED float lanes[MAX_LANES];
    float mean = row_sum(x, x_view, lanes) / SIZE(x, 1);
    float scale = rsqrtf(row_mean_square(x, x_view, mean, lanes) + eps);
    FOR_MY_COLUMNS(j, x)
        PUT(y, GROUP * SIZE(x, 1) + j, (GET(x, GROUP, j) - mean) * scale * GET(weight, j, 0) + GET(bias, j, 0));
}

KERNEL op_rmsnorm(TENSOR(y), TENSOR(x), TENSOR(weight), float eps) {
    SHARED float lanes[MAX_LANES];
    float scale = rsqrtf(row_mean_square(x, x_view, 0, lanes) + eps);
    FOR_MY_COLUMNS(j, x) PUT(y, GROUP * SIZE(x, 1) + j, GET(x, GROUP, j) * scale * GET(weight, j, 0));
}

// Each lane scans its own stretch of the row, starting from the totals of the lanes before it.
KERNEL op_cumsum(TENSOR(y), TENSOR(x)) {
    SHARED float totals[MAX_LANES];
    i64 stretch = (SIZE(x, 1) + LANES - 1) / LANES, start = LANE * stretch;
    i64 end = min(start + stretch, SIZE(x, 1));
    float total = 0, running = 0;
    for (i64 j = start; j < end; j++) total += GET(x, GROUP, j);
    totals[LANE] = total;
    BARRIER;
    for (int lane = 0; lane < LANE; lane++) running += totals[lane];
    for (i64 j = start; j < end; j++) {
        running += GET(x, GROUP, j);
        PUT(y, GROUP * SIZE(x, 1) + j, running);
    }
}

// ---- One work item a cell.

KERNEL op_relu(TENSOR(y), TENSOR(x)) {
    FOR_EACH_CELL(cell, y) {
        float value = CELL(x, cell);
        PUT(y, cell, value < 0 ? 0 : value);
    }
}

KERNEL op_gelu(TENSOR(y), TENSOR(x)) { FOR_EACH_CELL(cell, y) PUT(y, cell, gelu_of(CELL(x, cell))); }

KERNEL op_exp(TENSOR(y), TENSOR(x)) { FOR_EACH_CELL(cell, y) PUT(y, cell, expf(CELL(x, cell))); }

KERNEL op_cast(TENSOR(y), TENSOR(x)) {
    FOR_EACH_CELL(cell, y) {
        float value = CELL(x, cell);
        if (FORMAT(y) == FLOAT8_E4M3FN) y[y_view.offset + cell] = to_fp8(value, 3, -6, 0x7f);
        else if (FORMAT(y) == FLOAT8_E5M2) y[y_view.offset + cell] = to_fp8(value, 2, -14, 0x7c);
        else PUT(y, cell, value);
    }
}

KERNEL op_transpose(TENSOR(y), TENSOR(x)) {
    FOR_EACH_CELL(cell, y) move(y, y_view.offset + cell, x, AT(x, cell % SIZE(y, 1), cell / SIZE(y, 1)), FORMAT(y));
}

// ---- Indices. A bad one is never followed: it is counted, and the host raises.

KERNEL op_gather(TENSOR(y), TENSOR(table), TENSOR(index), GLOBAL int *bad_indices) {
    FOR_EACH_CELL(cell, y) {
        i64 row = INDEX(index, cell / SIZE(y, 1));
        if (row < 0 || row >= SIZE(table, 0)) atomicAdd(bad_indices, 1);
        else move(y, y_view.offset + cell, table, AT(table, row, cell % SIZE(y, 1)), FORMAT(y));
    }
}

// One work item a column, so that the order is fixed. `sums` is zeroed float32 scratch.
KERNEL op_scatter_add(TENSOR(y), TENSOR(values), TENSOR(index), GLOBAL int *bad_indices, GLOBAL float *sums) {
    i64 rows = SIZE(y, 0), columns = SIZE(y, 1);
    FOR_EACH(j, columns) {
        for (i64 i = 0; i < SIZE(values, 0); i++) {
            i64 row = INDEX(index, i);
            if (row < 0 || row >= rows) atomicAdd(bad_indices, 1);
            else sums[row * columns + j] += GET(values, i, j);
        }
        for (i64 row = 0; row < rows; row++) PUT(y, row * columns + j, sums[row * columns + j]);
    }
}

// ---- All-reduce. Each rank packs its shard, the host copies it on the rank's own queue, and each
// rank then sums what has landed.

KERNEL pack_shard(TENSOR(outbox), TENSOR(shards), int rank) {
    FOR_EACH(j, SIZE(shards, 1)) move(outbox, AT(outbox, rank, j), shards, AT(shards, rank, j), FORMAT(shards));
}

KERNEL op_all_reduce(TENSOR(y), TENSOR(inbox), int rank) {
    FOR_EACH(j, SIZE(y, 1)) {
        float sum = 0;
        for (i64 sender = 0; sender < SIZE(y, 0); sender++) sum += GET(inbox, sender, j);
        PUT(y, rank * SIZE(y, 1) + j, sum);
    }
}
