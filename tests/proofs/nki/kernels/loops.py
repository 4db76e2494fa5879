"""Loops that carry something from one iteration to the next, or that count in an unusual way."""

import nki
import nki.isa as nisa
import nki.language as nl


def copy(dst, src):
    tile = nl.ndarray(src.shape, src.dtype)
    nisa.dma_copy(tile, src)
    nisa.dma_copy(dst, tile)


def output_like(x):
    return nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)


@nki.jit
def running_max(x):
    assert x.shape[1] % 8 == 0
    out = output_like(x)
    best = nl.ndarray((x.shape[0], 8), x.dtype)
    offset = 0
    for i in nl.sequential_range(x.shape[1] // 8):
        tile = nl.ndarray((x.shape[0], 8), x.dtype)
        nisa.dma_copy(tile, x[:, offset : offset + 8])
        if i == 0:
            nisa.tensor_copy(best, tile)
        else:
            nisa.tensor_tensor(best, best, tile, nl.maximum)
        nisa.dma_copy(out[:, i * 8 : i * 8 + 8], best)
        offset += 8
    return out


@nki.jit
def prefetched(x):
    steps = x.shape[1] // 4
    out = output_like(x)
    stages = nl.ndarray((x.shape[0], steps, 4), x.dtype)
    nisa.dma_copy(stages[:, 0, :], x[:, 0:4])
    for i in nl.sequential_range(steps):
        nisa.dma_copy(out[:, nl.ds(i * 4, 4)], stages[:, i, :])
        if i + 1 >= steps:
            continue
        nisa.dma_copy(stages[:, i + 1, :], x[:, nl.ds((i + 1) * 4, 4)])
    return out


@nki.jit
def flattened(x):
    out = output_like(x)
    across = x.shape[1] // 8
    for t in nl.affine_range(x.shape[0] // 4 * across):
        rows, columns = nl.ds(t // across * 4, 4), nl.ds(t % across * 8, 8)
        copy(out[rows, columns], x[rows, columns])
    return out


@nki.jit
def with_tail(x, size):
    out = output_like(x)
    whole, rest = divmod(x.shape[0], size)
    for i in reversed(range(whole)):
        copy(out[i * size : (i + 1) * size], x[i * size : (i + 1) * size])
    if rest > 0:
        copy(out[whole * size :], x[x.shape[0] - rest :])
    return out


@nki.jit
def triangle(x):
    blocks = x.shape[0] // 4
    out = output_like(x)
    zero = nl.zeros((4, 4), x.dtype)
    for i in nl.affine_range(blocks):
        for j in nl.affine_range(i + 1):
            copy(out[nl.ds(4 * i, 4), nl.ds(4 * j, 4)], x[nl.ds(4 * i, 4), nl.ds(4 * j, 4)])
        for j in nl.affine_range(i + 1, blocks):
            nisa.dma_copy(out[nl.ds(4 * i, 4), nl.ds(4 * j, 4)], zero)
    return out


@nki.jit
def double_buffered(x):
    out = output_like(x)
    flat_in, flat_out = x.reshape((x.shape[0] * 3, 8)), out.reshape((-1, 8))
    buffers = [nl.ndarray((1, 8), x.dtype) for _ in range(2)]
    for row in nl.sequential_range(x.shape[0]):
        for part in range(3):
            nisa.dma_copy(buffers[part % 2], flat_in[row * 3 + part])
            nisa.dma_copy(flat_out[3 * row + part], buffers[part % 2])
    return out


@nki.jit
def halving(x):
    out = output_like(x)
    start = 0
    while start < x.shape[0]:
        size = max(1, (x.shape[0] - start) // 2)
        copy(out[start : start + size], x[start : start + size])
        start += size
    return out
