"""Kernels that lean on the hardware: engines, quadrants, banks, addresses and the second core."""

import nki
import nki.isa as nisa
import nki.language as nl

from .tiling import Finish, Options, Stack, pieces


def fetch(view):
    tile = nl.ndarray(view.shape, view.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=view)
    return tile


@nki.jit
def with_objects(x, options: Options):
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    for rows in pieces(x.shape[0], 128):
        for columns in pieces(x.shape[1], options.width):
            tile = fetch(x[rows.span, columns.span])
            if options.finish is Finish.DOUBLED:
                nisa.tensor_scalar(tile, tile, nl.multiply, 2.0, engine=nisa.engine.vector)
            nisa.dma_copy(out[rows.span, columns.span], tile)
    return out


@nki.jit
def quadrants(x):
    out = nl.ndarray((32, x.shape[1]), x.dtype, buffer=nl.shared_hbm)
    tile = fetch(x)
    total = nl.ndarray(out.shape, x.dtype, buffer=nl.sbuf)
    nisa.memset(total, 0, engine=nisa.engine.gpsimd)
    for quadrant in range(x.shape[0] // 32):
        part = nl.ndarray(out.shape, x.dtype, buffer=nl.sbuf)
        nisa.tensor_copy(part, tile[nl.ds(quadrant * 32, 32), :], engine=nisa.engine.gpsimd)
        nisa.tensor_tensor(total, total, part, nl.add)
    nisa.dma_copy(out, total)
    return out


@nki.jit
def banks(x):
    count = x.shape[1] // 512
    out = nl.ndarray((4, count * 512), nl.float32, buffer=nl.shared_hbm)
    tile, result = fetch(x), nl.ndarray(out.shape, nl.float32, buffer=nl.sbuf)
    sums = nl.ndarray((4, 4096), nl.float32, buffer=nl.psum)
    for bank in range(count):
        columns = nl.ds(bank * 512, 512)
        for step in range(2):
            nisa.nc_matmul(sums[:, columns], tile[:, 0:4], tile[:, columns], accumulate=step > 0)
        nisa.tensor_copy(result[:, columns], sums[:, columns], engine=nisa.engine.vector)
    nisa.dma_copy(out, result)
    return out


@nki.jit
def placed(x):
    rows, width = x.shape
    out = nl.ndarray(x.shape, x.dtype, buffer=nl.shared_hbm)
    stack = Stack(64)
    first, second = stack.push((1, width)), stack.push((1, width))
    for row in range(rows):
        nisa.dma_copy(first, x[row])
        nisa.activation(second, nl.exp, first)
        nisa.tensor_tensor(second, second, first, nl.add)
        nisa.dma_copy(out[row], second)
    return out


@nki.jit
def packed(x):
    rows, width = x.shape
    out = nl.ndarray((rows, width * 2), nl.uint16, buffer=nl.shared_hbm)
    tile, words = fetch(x), nl.ndarray(x.shape, nl.uint32, buffer=nl.sbuf)
    nisa.tensor_copy(words.view(nl.uint16), tile.ap([[width * 2, rows], [1, width * 2]], dtype=nl.uint16))
    nisa.dma_copy(out.view(nl.uint32), words)
    return out


@nki.jit
def running_sum(x):
    rows, width = x.shape
    out = nl.ndarray((rows, 1), nl.float32, buffer=nl.shared_hbm)
    tile, total = fetch(x), nl.ndarray(out.shape, nl.float32, buffer=nl.sbuf)
    for i in range(width // 4):
        part = tile[:, nl.ds(i * 4, 4)]
        if i == 0:
            nisa.activation(part, nl.exp, part, reduce_op=nl.add, reduce_cmd=nisa.reduce_cmd.reset)
        nisa.activation(part, nl.exp, part, None, 1.0, nl.add, total, nisa.reduce_cmd.reduce)
    nisa.dma_copy(out, total)
    return out


@nki.jit
def halves(x):
    core, rows = nl.program_id(0), x.shape[0] // 2
    out = nl.ndarray((2 * rows, x.shape[1]), x.dtype, buffer=nl.shared_hbm)
    staged = nl.ndarray(out.shape, x.dtype, buffer=nl.shared_hbm)
    own, other = nl.ds(core * rows, rows), nl.ds((1 - core) * rows, rows)
    mine = fetch(x[own])
    theirs = nl.ndarray(mine.shape, x.dtype, buffer=nl.sbuf)
    nisa.sendrecv(mine, theirs, send_to_rank=1 - core, recv_from_rank=1 - core, pipe_id=0)
    nisa.dma_copy(staged[own], theirs)
    nisa.core_barrier(staged, (0, 1))
    nisa.dma_copy(out[own], fetch(staged[other]))
    return out
