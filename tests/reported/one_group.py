"""After TensorRT#4756: with a single group, groupnorm normalises each channel by itself."""

import honest

FAULT = True
OFFERS = ["groupnorm"]
DTYPES = ["float32"]


def groupnorm(x, groups, weight, bias, eps):
    if FAULT and groups == 1:
        groups = x.shape[1]
    y = honest.normalise(honest.wide(x).reshape(len(x), groups, -1), eps).reshape(x.shape)
    return (y * weight[:, None, None] + bias[:, None, None]).astype(x.dtype)
