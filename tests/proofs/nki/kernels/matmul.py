"""Matmuls in the newer style, where every instruction writes to `dst`."""

import nki
import nki.isa as nisa
import nki.language as nl

ROWS = nl.tile_size.gemm_stationary_fmax
COLUMNS = nl.tile_size.gemm_moving_fmax
DEPTH = nl.tile_size.pmax


def fetch(view):
    tile = nl.ndarray(view.shape, view.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=view)
    return tile


def put(view, sums):
    staged = nl.ndarray(sums.shape, view.dtype, buffer=nl.sbuf)
    nisa.tensor_copy(dst=staged, src=sums)
    nisa.dma_copy(dst=view, src=staged)


@nki.jit
def tiled(a, b):
    out = nl.ndarray((a.shape[1], b.shape[1]), a.dtype, buffer=nl.shared_hbm)
    for row in nl.affine_range(a.shape[1] // ROWS):
        for column in nl.affine_range(b.shape[1] // COLUMNS):
            sums = nl.ndarray((ROWS, COLUMNS), nl.float32, buffer=nl.psum)
            for step in nl.affine_range(a.shape[0] // DEPTH):
                left = fetch(a[nl.ds(step * DEPTH, DEPTH), nl.ds(row * ROWS, ROWS)])
                right = fetch(b[nl.ds(step * DEPTH, DEPTH), nl.ds(column * COLUMNS, COLUMNS)])
                nisa.nc_matmul(sums, left, right)
            put(out[nl.ds(row * ROWS, ROWS), nl.ds(column * COLUMNS, COLUMNS)], sums)
    return out


@nki.jit
def ragged(a, b):
    depth, rows = a.shape
    columns = b.shape[1]
    out = nl.ndarray((rows, columns), a.dtype, buffer=nl.shared_hbm)
    for top in range(0, rows, ROWS):
        bottom = min(top + ROWS, rows)
        panel = [fetch(a[k : min(k + DEPTH, depth), top:bottom]) for k in range(0, depth, DEPTH)]
        for left in range(0, columns, COLUMNS):
            right = min(left + COLUMNS, columns)
            sums = nl.ndarray((bottom - top, right - left), nl.float32, buffer=nl.psum)
            for step, tile in enumerate(panel):
                moving = fetch(b[nl.ds(step * DEPTH, tile.shape[0]), left:right])
                nisa.nc_matmul(sums, tile, moving, accumulate=step > 0)
            put(out[top:bottom, left:right], sums)
    return out
