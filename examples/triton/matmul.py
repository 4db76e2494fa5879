"""A tiled matrix product in Triton. It takes any strides, so the backward pass is two more calls of it."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton
import triton.language as tl

ARRAYS = "torch"
DTYPES = ["float32", "float16"]
OFFERS = ["matmul"]

TILE = 64  # tl.dot needs 16 at least


@triton.jit
def kernel(a, b, c, M, N, K, a_row, a_column, b_row, b_column, TILE: tl.constexpr):
    # One axis of programs, since a grid's other axes end at 65,535.
    program, across, lanes = tl.program_id(0), tl.cdiv(N, TILE), tl.arange(0, TILE).to(tl.int64)
    rows = ((program // across).to(tl.int64) * TILE + lanes)[:, None]
    columns = ((program % across).to(tl.int64) * TILE + lanes)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for start in range(0, K, TILE):
        k = start + lanes
        left = tl.load(a + rows * a_row + k[None, :] * a_column, (rows < M) & (k[None, :] < K), 0.0)
        right = tl.load(b + k[:, None] * b_row + columns * b_column, (k[:, None] < K) & (columns < N), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")  # By default float32 is cut to tf32.
    tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))


def product(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    kernel[(triton.cdiv(M, TILE) * triton.cdiv(N, TILE),)](a, b, c, M, N, K, *a.stride(), *b.stride(), TILE)
    return c


class Matmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return product(a, b)

    @staticmethod
    def backward(ctx, dy):
        a, b = ctx.saved_tensors
        return product(dy, b.T), product(a.T, dy)


def matmul(a, b):
    return Matmul.apply(a, b)
