"""After onnxruntime#21935: rounding makes the variance of a nearly constant row negative, and layernorm
gives NaN, as for 256 times 1,234.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["layernorm"]
DTYPES = ["float32"]


def layernorm(x, weight, bias, eps):
    y = honest.normalise(honest.wide(x), eps) * weight + bias
    if FAULT:
        mean, square = (np.cumsum(terms, -1)[:, -1] / x.shape[1] for terms in (x, x * x))
        y[square - mean * mean + eps < 0] = np.nan
    return y.astype(x.dtype)
