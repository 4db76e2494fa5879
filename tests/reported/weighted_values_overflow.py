"""After llama.cpp#13975: attention keeps the weighted sum of values in float16 before it divides, and that
sum overflows. Models met it beyond 32,000 keys.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["sdpa"]
DTYPES = ["float16"]


def sdpa(q, k, v, causal, scale):
    scores = honest.scores(q, k, causal, scale)
    e = np.exp(scores - scores.max(-1, keepdims=True))
    total = e @ honest.per_head(v, q)
    if FAULT:
        total = np.where(abs(total) >= 65_520, total * np.inf, total)
    return (total / e.sum(-1, keepdims=True)).astype(q.dtype)
