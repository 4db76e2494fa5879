"""After FlagGems#1082: RMSNorm's backward pass reads the incoming gradient as if it were contiguous."""

import honest
import numpy as np

FAULT = True
OFFERS = ["rmsnorm", "rmsnorm_backward"]
DTYPES = ["float32"]


def inverse_root(x, eps):
    return 1 / np.sqrt((honest.wide(x) ** 2).mean(-1, keepdims=True) + eps)


def rmsnorm(x, weight, eps):
    return (x * inverse_root(x, eps) * weight).astype(x.dtype)


def rmsnorm_backward(x, weight, eps, dy):
    dy = honest.wide(honest.as_if_dense(dy) if FAULT else dy)
    inverse = inverse_root(x, eps)
    unit, weighted = x * inverse, dy * weight
    dx = inverse * (weighted - unit * (weighted * unit).mean(-1, keepdims=True))
    return dx.astype(x.dtype), (dy * unit).sum(0).astype(x.dtype)
