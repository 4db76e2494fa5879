"""After openvino#35897: in a row that holds +Inf, softmax gives NaN there only, and 0 for the finite
elements. Other runtimes give NaN throughout.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["softmax"]
DTYPES = ["float32"]


def softmax(x):
    y = honest.softmax(honest.wide(x))
    if FAULT:
        y[np.isposinf(x.max(-1, keepdims=True)) & np.isfinite(x)] = 0
    return y.astype(x.dtype)
