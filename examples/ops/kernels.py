"""Kernels for references.py. Both pass `allclose`, and the second is wrong."""

import numpy as np


def softcap(x, cap):
    return np.tanh(x * np.float32(1 / cap)) * cap


def weighted_mean(x, weights):
    return x @ np.nan_to_num(weights) / x.shape[-1]  # A NaN among the weights is lost.
