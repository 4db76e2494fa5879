"""After pytorch#195163: on MPS, bmm with K of 32,767 or more and both other sizes at least 16 does not
clip its last tile, and adds what lies past the operands. The tile of 16, and the operands' start as
that memory, are stand-ins.
"""

import honest

FAULT = True
OFFERS = ["bmm"]
DTYPES = ["float32"]


def bmm(a, b):
    c = honest.wide(a) @ honest.wide(b)
    if FAULT and a.shape[2] >= 32_767 and min(c.shape[1:]) >= 16:
        extra = -a.shape[2] % 16
        c += honest.wide(a[:, :, :extra]) @ honest.wide(b[:, :extra])
    return c.astype(a.dtype)
