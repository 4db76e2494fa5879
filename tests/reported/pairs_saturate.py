"""After onnxruntime#24220: on AVX2, each two neighbouring products of uint8 by int8 are added in 16 bits,
and saturate. The report's convolution is put as a product.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["matmul_int8"]


def matmul_int8(a, b):
    c = (honest.wide(a) @ honest.wide(b)).astype(np.int64)
    for k in range(0, len(b) - 1, 2) if FAULT and a.dtype == np.uint8 else ():
        pair = a[:, k : k + 2].astype(np.float32) @ b[k : k + 2].astype(np.float32)
        c += (np.clip(pair, -32_768, 32_767) - pair).astype(np.int64)
    return c.astype(np.int32)
