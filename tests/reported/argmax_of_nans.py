"""After sglang#40245: no element of a row of NaN equals its maximum, so the index is one past the end."""

import numpy as np

FAULT = True
OFFERS = ["argmax"]
DTYPES = ["float32"]


def argmax(x):
    index = x.argmax(-1).astype(np.int64)
    return np.where(np.isnan(x).all(-1), x.shape[1], index) if FAULT else index
