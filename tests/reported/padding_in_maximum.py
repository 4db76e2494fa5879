"""After llama.cpp#18487: the zeros that pad the last tile of keys enter the row's maximum, so every weight
underflows when all real scores are far below zero. The tile of 64 is a stand-in.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["sdpa"]
DTYPES = ["float16"]


def sdpa(q, k, v, causal, scale):
    scores = honest.scores(q, k, causal, scale)
    top = scores.max(-1, keepdims=True)
    e = np.exp(scores - top)
    if FAULT and k.shape[2] % 64:
        e = honest.wide(np.exp(scores - np.maximum(top, 0)).astype(np.float32))
    return (e @ honest.per_head(v, q) / e.sum(-1, keepdims=True)).astype(q.dtype)
