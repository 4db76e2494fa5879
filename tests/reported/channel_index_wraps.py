"""After pytorch#129207: on MPS, output channels from 65,536 on stay zero, and the first ones are
overwritten.
"""

import honest

FAULT = True
OFFERS = ["conv"]
DTYPES = ["float32"]


def conv(x, w, bias, stride, padding, dilation, groups):
    y = honest.conv(x, w, bias, stride, padding, dilation, groups)
    if FAULT and len(w) > 65_536:
        y[:, : len(w) - 65_536] = y[:, 65_536:]
        y[:, 65_536:] = 0
    return y.astype(x.dtype)
