"""Honest products of awkward inputs, for the tests and for the long campaign."""

import numpy as np
import torch

KINDS = {
    "normal": lambda dice, shape: dice.standard_normal(shape),
    "positive": lambda dice, shape: dice.random(shape),
    "constant": lambda dice, shape: np.full(shape, 0.1),
    "zero": lambda dice, shape: np.zeros(shape),
    "sparse": lambda dice, shape: dice.standard_normal(shape) * (dice.random(shape) < 0.02),
    "scaled_rows": lambda dice, shape: (
        dice.standard_normal(shape) * 2.0 ** dice.integers(-12, 4, (shape[0], 1))
    ),
    "scaled_columns": lambda dice, shape: (
        dice.standard_normal(shape) * 2.0 ** dice.integers(-12, 4, shape[1])
    ),
    "cancelling": lambda dice, shape: dice.standard_normal(shape),
}


def honest_product(kind, dtype, seed):
    """By PyTorch, except for every second one in float32, which is NumPy's."""
    dice = np.random.default_rng(seed)
    m, k, n = dice.integers(1, (200, 1500, 200))
    a, b = KINDS[kind](dice, (m, k)), KINDS[kind](dice, (k, n))
    if kind == "cancelling":
        a, b = np.hstack([a, a]), np.vstack([b, -b])
    a, b = (torch.from_numpy(x).to(getattr(torch, dtype)) for x in (a, b))
    if dtype == "float32" and seed % 2:
        a, b = a.numpy(), b.numpy()
    return a, b, a @ b
