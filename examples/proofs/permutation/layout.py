import numpy as np


def naive(x):
    return x.T


def tiled(x, tile=16):
    y = np.empty(x.shape[::-1], x.dtype)
    for i in range(0, x.shape[0], tile):
        for j in range(0, x.shape[1], tile):
            y[j : j + tile, i : i + tile] = x[i : i + tile, j : j + tile].T
    return y
