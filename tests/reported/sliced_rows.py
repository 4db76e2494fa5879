"""After mlx#657: softmax is wrong on the first columns of a wider array. Reading the rows as if they had
no gaps is a stand-in.
"""

import honest

FAULT = True
OFFERS = ["softmax"]
DTYPES = ["float32"]


def softmax(x):
    if FAULT and x.strides[1] == x.itemsize:
        x = honest.as_if_dense(x)
    return honest.softmax(honest.wide(x)).astype(x.dtype)
