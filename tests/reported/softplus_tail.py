"""After onnxruntime#10491: softplus loses its small results. At -12.3392 it gives 4.41073e-6 for
4.37676e-6, which is what adding 1 in float32 gives.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["softplus"]
DTYPES = ["float32"]


def softplus(x):
    y = np.logaddexp(honest.wide(x), 0)
    if FAULT:
        y = np.where(x < 0, np.log(1 + np.exp(x)), y)
    return y.astype(x.dtype)
