"""After llama.cpp#8311: a quantised product assumes that K is a multiple of 128, and is wrong when it is
only a multiple of 64. Losing the last 64 terms is a stand-in.
"""

import honest

FAULT = True
OFFERS = ["matmul_int4"]
DTYPES = ["float32"]


def matmul_int4(x, q, scales):
    terms = len(q) - 64 if FAULT and len(q) > 128 and len(q) % 128 == 64 else len(q)
    return (honest.wide(x)[:, :terms] @ honest.dequantise(q, scales)[:terms]).astype(x.dtype)
