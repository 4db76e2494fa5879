"""After onnxruntime#31161: the argmax of two or more elements, all -Inf, is the initial 2^31 - 1."""

import numpy as np

FAULT = True
OFFERS = ["argmax"]
DTYPES = ["float32"]


def argmax(x):
    index = x.argmax(-1).astype(np.int64)
    return np.where(np.isneginf(x).all(-1), 2**31 - 1, index) if FAULT and x.shape[1] > 1 else index
