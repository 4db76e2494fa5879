"""After ROCm/triton#958: an int8 product carries its int32 sum through float32, which rounds sums past
2^24. The report has K = 4,608.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["matmul_int8"]


def matmul_int8(a, b):
    c = honest.wide(a) @ honest.wide(b)
    if FAULT and a.dtype == np.int8:
        c = c.astype(np.float32)
    return c.astype(np.int64).astype(np.int32)
