"""Two ops that kcert does not ship, each given as its reference. kernels.py has kernels for them."""

import numpy as np

from basalt_cert import op


@op(inputs={"x": "[R, N]", "cap": [30.0, 50.0]})
def softcap(x, cap):
    return cap * np.tanh(x / cap)


@op(inputs={"x": "[R, N]", "weights": "[N]"})
def weighted_mean(x, weights):
    return (x * weights).mean(axis=-1)
