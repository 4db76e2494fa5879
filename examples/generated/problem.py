"""A problem in KernelBench's convention. solution.py claims to solve it."""

import torch
from torch import nn


class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width), nn.LayerNorm(width)

    def forward(self, x):
        return self.norm(self.linear(x))


def get_init_inputs():
    return [32]


def get_inputs():
    return [torch.rand(8, 32)]
