"""After triton#621: the tutorial's attention has a head size of 64 built in, and at 128 uses the first 64
elements only.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["sdpa"]
DTYPES = ["float16"]


def sdpa(q, k, v, causal, scale):
    used = 64 if FAULT and q.shape[3] == 128 else q.shape[3]
    y = np.zeros(q.shape, q.dtype)
    y[..., :used] = honest.sdpa(q[..., :used], k[..., :used], v[..., :used], causal, scale)
    return y
