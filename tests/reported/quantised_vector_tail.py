"""After mlx#665: one vector times a quantised matrix leaves the outputs past the last whole 32 at zero,
and gives NaN if there are fewer than 8.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["matmul_int4"]
DTYPES = ["float16"]


def matmul_int4(x, q, scales):
    y = honest.wide(x) @ honest.dequantise(q, scales)
    if FAULT and len(x) == 1:
        y[:, q.shape[1] // 32 * 32 :] = np.nan if q.shape[1] < 8 else 0
    return y.astype(x.dtype)
