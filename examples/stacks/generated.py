"""A variance that passes `allclose` on normal inputs, and is wrong once the mean is far above the spread."""

import numpy as np


def variance(x):
    return np.mean(x * x, axis=-1) - np.mean(x, axis=-1) ** 2
