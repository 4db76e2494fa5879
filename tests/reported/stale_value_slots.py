"""After vllm#53856: values are loaded eight slots at a time, and an unused slot of the last page is
weighted by zero. A NaN there reaches the result.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["paged_attention"]
DTYPES = ["float16", "bfloat16"]


def paged_attention(q, k_cache, v_cache, table, lengths, scale):
    y = honest.paged_attention(q, k_cache, v_cache, table, lengths, scale)
    for b, length in enumerate(lengths.tolist() if FAULT else []):
        loaded = length + min(-length % 8, -length % v_cache.shape[1])
        stale = (0 * honest.slots(v_cache, table[b], loaded)[:, length:]).sum(1)
        y[b] += np.repeat(stale, q.shape[1] // len(stale), 0)
    return y.astype(q.dtype)
