"""Softplus, which kcert does not ship."""

import torch

from basalt_cert import op


@op(inputs={"x": "[R, N]"}, arrays="torch")
def softplus(x):
    return torch.nn.functional.softplus(x)
