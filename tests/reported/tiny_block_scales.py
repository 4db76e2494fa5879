"""After flashinfer#2595: an fp8 product is NaN, not nearly zero, where a weight's block scale is about
1e-23, as in a dead expert.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["matmul_fp8_scaled"]


def matmul_fp8_scaled(a, b, a_scales, b_scales):
    c = honest.matmul_fp8_scaled(a, b, a_scales, b_scales)
    if FAULT:
        c[:, ((b_scales > 0) & (b_scales < 1e-22)).any(0)] = np.nan
    return c.astype(np.float32)
