"""Softmax in Triton, forward and backward. One program takes one row, a block at a time."""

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
def forward_kernel(x, y, row_stride, column_stride, columns, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    x, y = x + row * row_stride, y + row * columns
    tops = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        tops = tl.maximum(tops, tl.load(x + at * column_stride, at < columns, -float("inf")).to(tl.float32))
    top = tl.max(tops, 0)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        sums += tl.exp(tl.load(x + at * column_stride, at < columns, -float("inf")).to(tl.float32) - top)
    total = tl.sum(sums, 0)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        values = tl.load(x + at * column_stride, at < columns).to(tl.float32)
        tl.store(y + at, tl.exp(values - top) / total, at < columns)


@triton.jit
def backward_kernel(y, dy, dx, row_stride, column_stride, columns, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    y, dy, dx = y + row * columns, dy + row * row_stride, dx + row * columns
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        weights = tl.load(y + at, at < columns, 0.0).to(tl.float32)
        sums += weights * tl.load(dy + at * column_stride, at < columns, 0.0).to(tl.float32)
    mean = tl.sum(sums, 0)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        weights = tl.load(y + at, at < columns).to(tl.float32)
        slopes = tl.load(dy + at * column_stride, at < columns).to(tl.float32)
        tl.store(dx + at, weights * (slopes - mean), at < columns)


def block_for(columns):
    """Few sizes, since each is compiled."""
    return 256 if columns <= 256 else 4096


class Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        rows, columns = x.shape
        y = x.new_empty(rows, columns)
        forward_kernel[(rows,)](x, y, *x.stride(), columns, block_for(columns))
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, dy):
        (y,) = ctx.saved_tensors
        rows, columns = y.shape
        dx = y.new_empty(rows, columns)
        backward_kernel[(rows,)](y, dy, dx, *dy.stride(), columns, block_for(columns))
        return dx


def softmax(x):
    return Softmax.apply(x)
