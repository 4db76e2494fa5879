"""After vllm-xpu-kernels#454 and #464: when the work-group, an eighth of the width up to 1,024, is not a
power of two, channels from 257 on stay unwritten. Widths 768 and 1,408 fail; 512 and 9,472 pass.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["silu_mul"]
DTYPES = ["bfloat16"]


def silu_mul(x):
    gate, up = np.split(honest.wide(x), 2, 1)
    y = gate * honest.sigmoid(gate) * up
    width = y.shape[1]
    if FAULT and width % 8 == 0 and min(width // 8, 1024).bit_count() > 1:
        y[:, 257:] = 0
    return y.astype(x.dtype)
