"""After pytorch#38839: for logits near -1e7, log_softmax gives whole numbers, as when the maximum and the
logarithm of the sum are added in float32 before they are subtracted.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["log_softmax"]
DTYPES = ["float32"]


def log_softmax(x):
    wide = honest.wide(x)
    y = honest.log_softmax(wide)
    if FAULT:
        y = wide - (wide.max(-1, keepdims=True) - y.max(-1, keepdims=True)).astype(np.float32)
    return y.astype(x.dtype)
