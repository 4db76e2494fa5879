"""After pytorch#188335: on MPS, a depthwise float32 filter as tall as the image, 256 rows in the report,
is wrong for a batch of more than one. Repeating the first image's result is a stand-in.
"""

import honest

FAULT = True
OFFERS = ["conv"]
DTYPES = ["float32"]


def conv(x, w, bias, stride, padding, dilation, groups):
    y = honest.conv(x, w, bias, stride, padding, dilation, groups)
    if FAULT and groups == x.shape[1] > 1 and w.shape[2] == x.shape[2] >= 256:
        y[1:] = y[0]
    return y.astype(x.dtype)
