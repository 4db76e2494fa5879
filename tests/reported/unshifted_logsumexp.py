"""After openvino#32839: logsumexp does not subtract the maximum, so float32's exp overflows from 89 on."""

import honest
import numpy as np

FAULT = True
OFFERS = ["logsumexp"]
DTYPES = ["float16"]


def logsumexp(x):
    wide = honest.wide(x)
    top = wide.max(-1)
    top[~np.isfinite(top)] = 0
    y = top + np.log(np.exp(wide - top[:, None]).sum(-1))
    if FAULT:
        y[y > np.log(np.finfo(np.float32).max)] = np.inf
    return y.astype(x.dtype)
