"""A softmax that conforms."""

import numpy as np

DTYPES = ["float32", "float16"]


def softmax(x):
    wide = x.astype(np.float32)
    e = np.exp(wide - wide.max(axis=-1, keepdims=True))
    return (e / e.sum(axis=-1, keepdims=True)).astype(x.dtype)
