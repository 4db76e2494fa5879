"""An ordinary test of a Triton kernel. With the argument `unmasked`, the kernel forgets its mask."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def scale(x, y, factor, n, BLOCK: tl.constexpr, IS_MASKED: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    tl.store(y + offsets, factor * values, mask=offsets < n if IS_MASKED else None)


for n in (1024, 1000):
    x = torch.randn(n, device="cuda")
    y = torch.empty_like(x)
    scale[(triton.cdiv(n, 256),)](x, y, 0.5, n, BLOCK=256, IS_MASKED="unmasked" not in sys.argv)
    torch.testing.assert_close(y, x / 2)
