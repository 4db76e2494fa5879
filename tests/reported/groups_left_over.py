"""After vllm#28366: from a width of 4,096, eight warps share a row's groups of 128, and the quantiser is
wrong when they do not share out evenly, as at 33 groups. Zeros in the rest are a stand-in.
"""

import honest
import ml_dtypes
import numpy as np

FAULT = True
OFFERS = ["quantize_fp8"]
DTYPES = ["bfloat16"]


def quantize_fp8(x, block):
    blocks = honest.wide(x).reshape(len(x), -1, block)
    scales = np.maximum(abs(blocks).max(-1) / 448, 2.0**-149).astype(np.float32)
    q = np.clip(blocks / scales[..., None], -448, 448)
    if FAULT and block == 128 and x.shape[1] >= 4096:
        q[:, q.shape[1] // 8 * 8 :] = 0
    return q.reshape(x.shape).astype(ml_dtypes.float8_e4m3fn), scales
