"""Sorting, which kcert does not ship."""

import torch

from basalt_cert import op


@op(inputs={"x": "[R, N]"}, arrays="torch")
def sort_rows(x):
    return torch.sort(x, dim=-1).values
