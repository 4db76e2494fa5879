"""After pytorch#186278: on MPS, tanh is a ratio of exponentials in float32, so GELU is NaN above 10."""

import honest
import numpy as np

FAULT = True
OFFERS = ["gelu_tanh"]
DTYPES = ["bfloat16"]


def gelu_tanh(x):
    wide = honest.wide(x)
    doubled = 2 * np.sqrt(2 / np.pi) * (wide + 0.044715 * wide * wide * wide)
    y = wide * honest.sigmoid(doubled)
    if FAULT:
        y[doubled > np.log(np.finfo(np.float32).max)] = np.nan
    return y.astype(x.dtype)
