"""After pytorch#179608: on MPS, zeros that follow some 18,000 values in the millions average to less than
zero, as when windows are differences of float32 prefix sums.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["avg_pool"]
DTYPES = ["float32"]


def avg_pool(x, size, stride, padding):
    if FAULT and x.shape[2] * x.shape[3] >= 18_000:
        table = (
            np.pad(x, [(0, 0), (0, 0), (padding + 1, padding), (padding + 1, padding)]).cumsum(2).cumsum(3)
        )
        bands = table[:, :, size:] - table[:, :, :-size]
        total = (bands[..., size:] - bands[..., :-size])[:, :, ::stride, ::stride]
    else:
        total = sum(met for *_, met in honest.taps(x, size, size, stride, padding))
    return (total / size**2).astype(x.dtype)
