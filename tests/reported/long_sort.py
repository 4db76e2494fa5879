"""After mlx#882: sorting is wrong on an axis of more than 32,768 elements. Leaving out the last merge is a
stand-in.
"""

import numpy as np

FAULT = True
OFFERS = ["sort_rows"]
DTYPES = ["float32"]


def sort_rows(x):
    if FAULT and x.shape[1] > 32_768:
        return np.concatenate([np.sort(x[:, :32_768]), np.sort(x[:, 32_768:])], 1)
    return np.sort(x)
