"""After onnxruntime#22557: far out on the left, sigmoid is zero or negative. At -18 it is -2^-24."""

import honest

FAULT = True
OFFERS = ["sigmoid"]
DTYPES = ["float32"]


def sigmoid(x):
    y = honest.sigmoid(honest.wide(x))
    if FAULT:
        y[x < -18] = 0
        y[x == -18] = -(2.0**-24)
    return y.astype(x.dtype)
