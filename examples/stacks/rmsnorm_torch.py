"""On PyTorch tensors, as a Triton kernel would be. Autograd follows it, so its gradient is judged too."""

import torch

ARRAYS = "torch"
DTYPES = ["float32", "float16"]


def rmsnorm(x, weight, eps):
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)
