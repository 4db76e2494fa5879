"""After pytorch#118115: on MPS, the step that updates a parameter is wrong when the parameter is
transposed. Storing it in the order of a dense one is a stand-in.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["adamw"]
DTYPES = ["float32"]


def adamw(p, g, m, v, step, lr, beta1, beta2, eps, decay):
    first = beta1 * honest.wide(m) + (1 - beta1) * honest.wide(g)
    second = beta2 * honest.wide(v) + (1 - beta2) * honest.wide(g) ** 2
    update = lr * first / (1 - beta1**step) / (np.sqrt(second / (1 - beta2**step)) + eps)
    new = honest.wide(p) * (1 - lr * decay) - update
    if FAULT and p.ndim == 2 and 0 < p.strides[0] < p.strides[1]:
        new = new.reshape(p.shape[::-1]).T
    return new.astype(p.dtype), first.astype(m.dtype), second.astype(v.dtype)
