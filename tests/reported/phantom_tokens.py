"""After verl#2899 and #5349: a vocabulary that is not a multiple of 256 is padded with logits of zero,
which enter the loss.
"""

import honest
import numpy as np

FAULT = True
OFFERS = ["cross_entropy"]
DTYPES = ["bfloat16"]


def cross_entropy(logits, target, ignore_index):
    wide, kept = honest.wide(logits), target != ignore_index
    if ((target[kept] < 0) | (target[kept] >= logits.shape[1])).any():
        raise IndexError("a target is out of range")
    if FAULT:
        wide = np.pad(wide, [(0, 0), (0, -logits.shape[1] % 256)])
    loss = -honest.log_softmax(wide)[np.arange(len(wide)), np.where(kept, target, 0)]
    return np.where(kept, loss, 0).astype(logits.dtype)
