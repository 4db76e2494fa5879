// Activations, ranking, images and the optimiser. One work item makes a cell, unless a comment says otherwise.

FUNCTION float sigmoid_of(float x) {
    float small = expf(-fabsf(x));
    return (x < 0 ? small : 1.0f) / (1.0f + small);
}

#define CELLWISE(name, result) \
    KERNEL op_##name(TENSOR(y), TENSOR(x)) { \
        FOR_EACH_CELL(cell, y) { \
            float value = CELL(x, cell); \
            PUT(y, cell, result); \
        } \
    }

CELLWISE(sigmoid, sigmoid_of(value))
CELLWISE(silu, value * sigmoid_of(value))
CELLWISE(gelu_tanh, value * sigmoid_of(1.59576912f * (value + 0.044715f * value * value * value)))
CELLWISE(tanh, tanhf(value))
CELLWISE(log, logf(value))
CELLWISE(rsqrt, 1.0f / sqrtf(value))

KERNEL op_silu_mul(TENSOR(y), TENSOR(x)) {
    FOR_EACH_CELL(cell, y) {
        i64 row = cell / SIZE(y, 1), j = cell % SIZE(y, 1);
        float gate = GET(x, row, j);
        PUT(y, cell, gate * sigmoid_of(gate) * GET(x, row, j + SIZE(y, 1)));
    }
}

// The host broadcasts, by strides of zero.
KERNEL op_add(TENSOR(y), TENSOR(a), TENSOR(b)) { FOR_EACH_CELL(cell, y) PUT(y, cell, CELL(a, cell) + CELL(b, cell)); }
KERNEL op_mul(TENSOR(y), TENSOR(a), TENSOR(b)) { FOR_EACH_CELL(cell, y) PUT(y, cell, CELL(a, cell) * CELL(b, cell)); }

KERNEL op_rope(TENSOR(y), TENSOR(x), TENSOR(cosines), TENSOR(sines)) {
    i64 depth = SIZE(x, 2), pairs = depth / 2;
    FOR_EACH_CELL(cell, y) {
        i64 d = cell % depth, s = cell / depth % SIZE(x, 1), h = cell / depth / SIZE(x, 1);
        float turned = GET4(x, h, s, (d + pairs) % depth, 0) * GET(sines, s, d % pairs);
        PUT(y, cell, GET4(x, h, s, d, 0) * GET(cosines, s, d % pairs) + (d < pairs ? -turned : turned));
    }
}

KERNEL op_bmm(TENSOR(y), TENSOR(a), TENSOR(b)) {
    FOR_EACH_CELL(cell, y) {
        i64 j = cell % SIZE(y, 2), i = cell / SIZE(y, 2) % SIZE(y, 1), batch = cell / SIZE(y, 2) / SIZE(y, 1);
        float sum = 0;
        for (i64 k = 0; k < SIZE(a, 2); k++) sum += GET4(a, batch, i, k, 0) * GET4(b, batch, k, j, 0);
        PUT(y, cell, sum);
    }
}

// ---- Ranking: one work item a row. Of equal values the first comes first.

KERNEL op_argmax(TENSOR(y), TENSOR(x)) {
    FOR_EACH(row, SIZE(x, 0)) {
        i64 best = 0;
        for (i64 j = 1; j < SIZE(x, 1); j++)
            if (rank_of(GET(x, row, j)) > rank_of(GET(x, row, best))) best = j;
        PUT_AS(i64, y, row, best);
    }
}

// An insertion sort into the k places, from the end of which the smallest falls off.
KERNEL op_topk(TENSOR(y), TENSOR(indices), TENSOR(x), int k) {
    FOR_EACH(row, SIZE(x, 0)) {
        GLOBAL i64 *top = (GLOBAL i64 *)indices + indices_view.offset + row * k;
        for (i64 j = 0; j < SIZE(x, 1); j++) {
            i64 place = j < k ? j : k;
            for (; place > 0 && rank_of(GET(x, row, j)) > rank_of(GET(x, row, top[place - 1])); place--)
                if (place < k) top[place] = top[place - 1];
            if (place < k) top[place] = j;
        }
        for (int place = 0; place < k; place++) PUT(y, row * k + place, GET(x, row, top[place]));
    }
}

// ---- Images

// `top` and `left` are the corner of the window that makes a cell.
#define WINDOW_OF(cell) \
    i64 left = cell % SIZE(y, 3) * stride - padding, top = cell / SIZE(y, 3) % SIZE(y, 2) * stride - padding; \
    i64 plane = cell / (SIZE(y, 3) * SIZE(y, 2)), channel = plane % SIZE(y, 1), image = plane / SIZE(y, 1)
#define FOR_EACH_TAP(height, width, gap) \
    for (i64 i = 0, row = top; i < (height); i++, row += (gap)) \
        for (i64 j = 0, column = left; j < (width); j++, column += (gap)) \
            if (row >= 0 && row < SIZE(x, 2) && column >= 0 && column < SIZE(x, 3))

KERNEL op_conv(TENSOR(y), TENSOR(x), TENSOR(w), TENSOR(bias), int stride, int padding, int dilation, int groups) {
    FOR_EACH_CELL(cell, y) {
        WINDOW_OF(cell);
        i64 first = channel / (SIZE(w, 0) / groups) * SIZE(w, 1);
        float sum = 0;
        for (i64 c = 0; c < SIZE(w, 1); c++)
            FOR_EACH_TAP(SIZE(w, 2), SIZE(w, 3), dilation)
                sum += GET4(x, image, first + c, row, column) * GET4(w, channel, c, i, j);
        PUT(y, cell, sum + GET(bias, channel, 0));
    }
}

KERNEL op_max_pool(TENSOR(y), TENSOR(x), int size, int stride, int padding) {
    FOR_EACH_CELL(cell, y) {
        WINDOW_OF(cell);
        int largest = rank_of(MINUS_INF);
        FOR_EACH_TAP(size, size, 1) largest = max(largest, rank_of(GET4(x, image, channel, row, column)));
        PUT(y, cell, from_bits((uint)ordered(largest)));
    }
}

KERNEL op_avg_pool(TENSOR(y), TENSOR(x), int size, int stride, int padding) {
    FOR_EACH_CELL(cell, y) {
        WINDOW_OF(cell);
        float sum = 0;
        FOR_EACH_TAP(size, size, 1) sum += GET4(x, image, channel, row, column);
        PUT(y, cell, sum / (size * size));
    }
}

// One work group a group of channels. `j` counts the group's cells.
#define GROUP_CELL GET4(x, GROUP / groups, first + j / area, j % area / SIZE(x, 3), j % SIZE(x, 3))
KERNEL op_groupnorm(TENSOR(y), TENSOR(x), int groups, TENSOR(weight), TENSOR(bias), float eps) {
    SHARED float lanes[MAX_LANES];
    i64 area = SIZE(x, 2) * SIZE(x, 3), first = GROUP % groups * (SIZE(x, 1) / groups);
    i64 count = SIZE(x, 1) / groups * area;
    float sum = 0, squares = 0;
    for (i64 j = LANE; j < count; j += LANES) sum += GROUP_CELL;
    float mean = over_group(sum, 0, lanes) / count;
    for (i64 j = LANE; j < count; j += LANES) squares += (GROUP_CELL - mean) * (GROUP_CELL - mean);
    float scale = rsqrtf(over_group(squares, 0, lanes) / count + eps);
    for (i64 j = LANE; j < count; j += LANES) {
        i64 channel = first + j / area;
        PUT(y, GROUP * count + j, (GROUP_CELL - mean) * scale * GET(weight, channel, 0) + GET(bias, channel, 0));
    }
}

// ---- The optimiser

KERNEL op_adamw(TENSOR(y), TENSOR(new_m), TENSOR(new_v), TENSOR(p), TENSOR(g), TENSOR(m), TENSOR(v),
                int step, float lr, float beta1, float beta2, float eps, float decay) {
    float rate = lr / (1.0f - powf(beta1, (float)step)), correction = sqrtf(1.0f - powf(beta2, (float)step));
    FOR_EACH_CELL(cell, y) {
        float gradient = CELL(g, cell);
        float first = beta1 * CELL(m, cell) + (1.0f - beta1) * gradient;
        float second = beta2 * CELL(v, cell) + (1.0f - beta2) * gradient * gradient;
        PUT(y, cell, CELL(p, cell) * (1.0f - lr * decay) - rate * (first / (sqrtf(second) / correction + eps)));
        PUT(new_m, cell, first);
        PUT(new_v, cell, second);
    }
}
