"""Kernels in the older style, where calls return tiles and masks handle the edges."""

import math

import neuronxcc.nki.isa as nisa
import neuronxcc.nki.language as nl
import numpy as np
from neuronxcc import nki


@nki.jit
def softmax(x):
    rows, width = x.shape
    out = nl.ndarray((rows, width), x.dtype, buffer=nl.shared_hbm)
    p = nl.arange(128)[:, None]
    f = nl.arange(width)[None, :]
    for block in nl.affine_range(math.ceil(rows / 128)):
        row = block * 128 + p
        tile = nl.load(x[row, f], mask=row < rows)
        powers = nl.exp(tile - nl.max(tile, axis=1))
        nl.store(out[row, f], powers / nl.sum(powers, axis=[1]), mask=block * 128 + p < rows)
    return out


@nki.jit
def row_sums(x):
    rows, width = x.shape
    out = nl.ndarray((rows, 1), nl.float32, buffer=nl.shared_hbm)
    p, f = nl.mgrid[0:128, 0:64]
    q, one = nl.mgrid[0:128, 0:1]
    for block in nl.affine_range((rows + 127) // 128):
        total = nl.zeros((128, 1), nl.float32)
        for chunk in nl.sequential_range((width + 63) // 64):
            row = block * 128 + p
            column = chunk * 64 + f
            tile = nl.load(x[row, column], mask=(row < rows) & (column < width))
            total[...] = total + nl.sum(tile, axis=1, mask=column < width)
        nl.store(out[block * 128 + q, one], total, mask=block * 128 + q < rows)
    return out


@nki.jit
def masked_matmul(a, b):
    depth, rows = a.shape
    columns = b.shape[1]
    out = nl.ndarray((rows, columns), nl.float32, buffer=nl.shared_hbm)
    left, right, result = nl.mgrid[0:32, 0:16], nl.mgrid[0:32, 0:columns], nl.mgrid[0:16, 0:columns]
    for m in nl.affine_range(-(-rows // 16)):
        sums = nl.zeros((16, columns), nl.float32, buffer=nl.psum)
        for k in nl.affine_range(math.ceil(depth / 32)):
            x = nl.zeros((32, 16), a.dtype)
            y = nl.zeros((32, columns), b.dtype)
            inside = (k * 32 + left.p < depth) & (m * 16 + left.x < rows)
            x[...] = nl.load(a[k * 32 + left.p, m * 16 + left.x], mask=inside)
            y[...] = nl.load(b[k * 32 + right.p, right.x], mask=k * 32 + right.p < depth)
            sums += nisa.nc_matmul(x, y)
        nl.store(out[m * 16 + result.p, result.x], nl.copy(sums), mask=m * 16 + result.p < rows)
    return out


@nki.jit
def window_max(x, size):
    channels, length = x.shape
    count = length // size
    out = nl.ndarray((channels, count), x.dtype, buffer=nl.shared_hbm)
    p, window, inner = nl.mgrid[0:channels, 0:count, 0:size]
    tile = nl.load(x)
    nl.store(out, nisa.tensor_reduce(np.max, tile[p, window * size + inner], axis=2))
    return out


@nki.jit
def interleave(x):
    channels, length = x.shape
    out = nl.ndarray((channels, 2 * length), x.dtype, buffer=nl.shared_hbm)
    tile = nl.load(x)
    both = nl.ndarray((channels, 2 * length), x.dtype)
    p, f = nl.mgrid[0:channels, 0:length]
    both[p, 2 * f] = tile[p, length - 1 - f]
    both[:, 1::2] = tile * 2
    nl.store(out, both)
    return out


@nki.jit
def one_block(x):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    rows, columns = nl.ds(nl.program_id(0) * 4, 4), nl.ds(nl.program_id(1) * 8, 8)
    nl.store(out[rows, columns], nl.load(x[rows, columns]) + 1)
    return out


def launched(x):
    return one_block[x.shape[0] // 4, x.shape[1] // 8](x)
