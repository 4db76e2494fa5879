"""After sglang#20819: with tiles of 64 and groups of 128 along K, the step between scales rounds to zero,
so every group takes the first one's scales.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["matmul_fp8_scaled"]


def matmul_fp8_scaled(a, b, a_scales, b_scales):
    if FAULT and len(b) == 128 * len(b_scales):
        a_scales, b_scales = a_scales[:, :1], b_scales[:1]
    return honest.matmul_fp8_scaled(a, b, a_scales, b_scales).astype(np.float32)
