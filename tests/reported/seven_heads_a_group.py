"""After flashinfer#1148: causal attention is wrong with seven query heads to a group, as in Qwen 2.5.
Handing the group's heads each other's results is a stand-in.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["sdpa"]
DTYPES = ["float16", "bfloat16"]


def sdpa(q, k, v, causal, scale):
    y = honest.sdpa(q, k, v, causal, scale)
    if FAULT and causal and q.shape[1] == 7 * k.shape[1] and q.shape[2] > 1:
        y = np.roll(y.reshape(len(y), -1, 7, *y.shape[2:]), 1, 2).reshape(y.shape)
    return y.astype(q.dtype)
