// Attention: an online softmax, one work item a query. `sums` is float32 scratch like the result.

// `key` and `value` are the d-th numbers of the t-th key and its value, and `asks` is that of the query.
#define ATTEND(keys, is_seen, asks, key, value) \
    GLOBAL float *mine = sums + query * depth; \
    float peak = MINUS_INF, total = 0; \
    for (i64 t = 0; t < (keys); t++) { \
        if (!(is_seen)) continue; \
        float score = 0; \
        for (i64 d = 0; d < depth; d++) score += (asks) * (key); \
        score = rounded(score * scale); \
        if (score == MINUS_INF) continue; \
        float fade = score > peak ? expf(peak - score) : 1.0f; \
        peak = fmaxf(peak, score); \
        float weight = expf(score - peak); \
        total = total * fade + weight; \
        for (i64 d = 0; d < depth; d++) mine[d] = mine[d] * fade + weight * (value); \
    } \
    for (i64 d = 0; d < depth; d++) PUT(y, query * depth + d, total == 0 ? 0 : mine[d] / total)

// Keeps a compiler from fusing the product into `score - peak`, which would then not be zero at the peak.
FUNCTION float rounded(float x) {
    volatile float kept = x;
    return kept;
}

KERNEL op_attention(TENSOR(y), TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(mask), GLOBAL float *sums) {
    i64 depth = SIZE(q, 2);
    float scale = rsqrtf((float)depth);
    FOR_EACH(query, SIZE(q, 0) * SIZE(q, 1)) {
        i64 head = query / SIZE(q, 1), s = query % SIZE(q, 1);
        ATTEND(SIZE(k, 1), mask[AT(mask, s, t)], GET4(q, head, s, d, 0), GET4(k, head, t, d, 0),
               GET4(v, head, t, d, 0));
    }
}

KERNEL op_sdpa(TENSOR(y), TENSOR(q), TENSOR(k), TENSOR(v), int causal, float scale, GLOBAL float *sums) {
    i64 heads = SIZE(q, 1), queries = SIZE(q, 2), depth = SIZE(q, 3), keys = SIZE(k, 2);
    FOR_EACH(query, SIZE(q, 0) * heads * queries) {
        i64 s = query % queries, h = query / queries % heads, b = query / queries / heads;
        i64 g = h / (heads / SIZE(k, 1));
        ATTEND(causal ? s + keys - queries + 1 : keys, 1, GET4(q, b, h, s, d), GET4(k, b, g, t, d),
               GET4(v, b, g, t, d));
    }
}

#define SLOT(cache) GET4(cache, INT32(table, b, t / SIZE(cache, 1)), t % SIZE(cache, 1), g, d)
KERNEL op_paged_attention(TENSOR(y), TENSOR(q), TENSOR(k), TENSOR(v), TENSOR(table), TENSOR(lengths),
                          float scale, GLOBAL float *sums) {
    i64 heads = SIZE(q, 1), depth = SIZE(q, 2);
    FOR_EACH(query, SIZE(q, 0) * heads) {
        i64 h = query % heads, b = query / heads, g = h / (heads / SIZE(k, 2));
        ATTEND(INT32(lengths, b, 0), 1, GET4(q, b, h, d, 0), SLOT(k), SLOT(v));
    }
}
