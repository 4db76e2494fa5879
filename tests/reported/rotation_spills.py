"""After sglang#35096: rope works in place on a width rounded up to a power of two, so any other width
rotates the start of the next row once more.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["rope"]
DTYPES = ["float32", "bfloat16"]


def rotate(x, cos, sin):
    first, second = np.split(x, 2, -1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def rope(x, cos, sin):
    cos, sin = honest.wide(cos), honest.wide(sin)
    y = rotate(honest.wide(x), cos, sin)
    spill = (1 << (x.shape[2] - 1).bit_length()) - x.shape[2]
    if FAULT and spill:
        y[1:, :, :spill] = rotate(y, cos, sin)[1:, :, :spill]
    return y.astype(x.dtype)
