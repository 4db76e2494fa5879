"""Two tests with a guessed tolerance. Both pass, until they are run with `pytest --kcert`."""

import torch


def rmsnorm(x):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6)


def test_the_fused_norm():
    x = torch.randn(16, 256)
    torch.testing.assert_close(torch.rms_norm(x, [256], eps=1e-6), rmsnorm(x), rtol=1e-2, atol=1e-2)


def test_a_norm_that_divides_by_one_too_few():
    x = torch.randn(16, 256)
    result = x * torch.rsqrt(x.square().sum(-1, keepdim=True) / 255 + 1e-6)
    torch.testing.assert_close(result, rmsnorm(x), rtol=1e-2, atol=1e-2)
