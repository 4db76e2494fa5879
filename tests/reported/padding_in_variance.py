"""After Liger-Kernel#519: the mean is subtracted from the padding lanes too, so layernorm is wrong when
the width is not a power of two.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["layernorm"]
DTYPES = ["float32"]


def layernorm(x, weight, bias, eps):
    wide, width = honest.wide(x), x.shape[1]
    mean = wide.mean(-1, keepdims=True)
    squares = ((wide - mean) ** 2).sum(-1, keepdims=True)
    if FAULT:
        squares += ((1 << (width - 1).bit_length()) - width) * mean**2
    return ((wide - mean) / np.sqrt(squares / width + eps) * weight + bias).astype(x.dtype)
