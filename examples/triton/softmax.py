"""Softmax in Triton, forward and backward. A program walks along its rows, a tile at a time."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton
import triton.language as tl

ARRAYS = "torch"
DTYPES = ["float32", "float16"]
OFFERS = ["softmax"]


@triton.jit
def forward_kernel(x, y, row_stride, column_stride, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    x, y = x + row * row_stride, y + row * columns
    tops = tl.full([ROWS, BLOCK], -float("inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        values = tl.load(x + at * column_stride, (row < rows) & (at < columns), -float("inf"))
        tops = tl.maximum(tops, values.to(tl.float32))
    top = tl.max(tops, 1)[:, None]
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        values = tl.load(x + at * column_stride, (row < rows) & (at < columns), -float("inf"))
        sums += tl.exp(values.to(tl.float32) - top)
    total = tl.sum(sums, 1)[:, None]
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        tl.store(y + at, tl.exp(tl.load(x + at * column_stride, inside).to(tl.float32) - top) / total, inside)


@triton.jit
def backward_kernel(
    y, dy, dx, row_stride, column_stride, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, BLOCK).to(tl.int64)[None, :]
    y, dy, dx = y + row * columns, dy + row * row_stride, dx + row * columns
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        weights = tl.load(y + at, inside, 0.0).to(tl.float32)
        sums += weights * tl.load(dy + at * column_stride, inside, 0.0).to(tl.float32)
    mean = tl.sum(sums, 1)[:, None]
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        weights = tl.load(y + at, inside).to(tl.float32)
        slopes = tl.load(dy + at * column_stride, inside).to(tl.float32)
        tl.store(dx + at, weights * (slopes - mean), inside)


def tiling(rows, columns):
    """The grid, and a tile's rows and columns. Short rows go many at a time. Each tile is compiled once."""
    block = 32 if columns <= 32 else 256 if columns <= 256 else 4096
    return (triton.cdiv(rows, 4096 // block),), (4096 // block, block)


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y, (grid, tile) = x.new_empty(x.shape), tiling(*x.shape)
        forward_kernel[grid](x, y, *x.stride(), *x.shape, *tile)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        dx, (grid, tile) = y.new_empty(y.shape), tiling(*y.shape)
        backward_kernel[grid](y, dy, dx, *dy.stride(), *y.shape, *tile)
        return dx


def softmax(x):
    return Softmax.apply(x)
