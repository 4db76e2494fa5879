"""After flashinfer#4347: paged attention is wrong with pages of more than 128 slots. Reading a page's
first 128 slots over again is a stand-in.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["paged_attention"]
DTYPES = ["float16", "bfloat16"]


def paged_attention(q, k_cache, v_cache, table, lengths, scale):
    if FAULT and k_cache.shape[1] > 128:
        slot = np.arange(k_cache.shape[1]) % 128
        k_cache, v_cache = k_cache[:, slot], v_cache[:, slot]
    return honest.paged_attention(q, k_cache, v_cache, table, lengths, scale).astype(q.dtype)
