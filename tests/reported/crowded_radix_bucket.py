"""After sglang#36807: a radix top-k for k = 2,048 keeps only 4,096 candidates of the bucket that holds the
threshold, so long rows of close values lose winners. A bucket here is a float16's top byte.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["topk"]
DTYPES = ["float32"]


def topk(x, k):
    keys = honest.wide(x)
    if FAULT and k == 2048:
        buckets = x.astype(np.float16).view(np.uint16) >> 8
        crowd = buckets == np.take_along_axis(buckets, np.argsort(keys, -1)[:, -k, None], -1)
        keys[crowd & (crowd.cumsum(-1) > 4096)] = -np.inf
    indices = np.argsort(keys, -1, kind="stable")[:, : -k - 1 : -1].astype(np.int64)
    return np.take_along_axis(x, indices, -1), indices
