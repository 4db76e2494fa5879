"""Layer norm in Triton, forward and backward. It uses no atomics, so its gradients repeat bit for bit."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton
import triton.language as tl

ARRAYS = "torch"
DTYPES = ["float32", "float16"]
OFFERS = ["layernorm"]


@triton.jit
def forward_kernel(
    x, weight, bias, y, means, scales, eps, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    x, y = x + row * columns, y + row * columns
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        sums += tl.load(x + at, (row < rows) & (at < columns), 0.0).to(tl.float32)
    mean = tl.sum(sums, 1)[:, None] / columns
    # A second pass, since the mean of the squares less the square of the mean would cancel.
    squares = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        centred = tl.load(x + at, inside, 0.0).to(tl.float32) - mean
        squares += tl.where(inside, centred * centred, 0.0)
    scale = 1 / tl.sqrt_rn(tl.sum(squares, 1)[:, None] / columns + eps)
    tl.store(means + row, mean, row < rows)
    tl.store(scales + row, scale, row < rows)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        normal = (tl.load(x + at, inside).to(tl.float32) - mean) * scale
        gain, shift = tl.load(weight + at, at < columns), tl.load(bias + at, at < columns)
        tl.store(y + at, normal * gain.to(tl.float32) + shift.to(tl.float32), inside)


@triton.jit
def input_gradient_kernel(
    x, weight, dy, dx, means, scales, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    lanes = tl.arange(0, BLOCK)[None, :]
    x, dy, dx = x + row * columns, dy + row * columns, dx + row * columns
    mean, scale = tl.load(means + row, row < rows), tl.load(scales + row, row < rows)
    sums, products = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        gain = tl.load(weight + at, at < columns, 0.0).to(tl.float32)
        slopes = tl.load(dy + at, inside, 0.0).to(tl.float32) * gain
        normal = (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * scale
        sums += slopes
        products += tl.where(inside, slopes * normal, 0.0)
    level, tilt = tl.sum(sums, 1)[:, None] / columns, tl.sum(products, 1)[:, None] / columns
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = (row < rows) & (at < columns)
        slopes = tl.load(dy + at, inside).to(tl.float32) * tl.load(weight + at, at < columns).to(tl.float32)
        normal = (tl.load(x + at, inside).to(tl.float32) - mean) * scale
        tl.store(dx + at, (slopes - level - normal * tilt) * scale, inside)


@triton.jit
def weight_gradient_kernel(
    x, dy, dweight, dbias, means, scales, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """One program sums a block of columns over all rows."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums, products = tl.zeros([ROWS, BLOCK], tl.float32), tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cells, inside = row * columns + at[None, :], (row < rows) & (at[None, :] < columns)
        mean, scale = tl.load(means + row, row < rows, 0.0), tl.load(scales + row, row < rows, 0.0)
        slopes = tl.load(dy + cells, inside, 0.0).to(tl.float32)
        sums += slopes
        products += slopes * ((tl.load(x + cells, inside, 0.0).to(tl.float32) - mean) * scale)
    tl.store(dweight + at, tl.sum(products, 0), at < columns)
    tl.store(dbias + at, tl.sum(sums, 0), at < columns)


def tiling(rows, columns):
    """The grid, and a tile's rows and columns. Short rows go many at a time. Each tile is compiled once."""
    block = 32 if columns <= 32 else 256 if columns <= 256 else 4096
    return (triton.cdiv(rows, 4096 // block),), (4096 // block, block)


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        y, (grid, tile) = x.new_empty(x.shape), tiling(*x.shape)
        means, scales = (x.new_empty(len(x), dtype=torch.float32) for _ in range(2))
        forward_kernel[grid](x, weight, bias, y, means, scales, eps, *x.shape, *tile)
        ctx.save_for_backward(x, weight, means, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, means, scales = ctx.saved_tensors
        dx, dweight, dbias = (each.new_empty(each.shape) for each in (x, weight, weight))
        dy, (grid, tile) = dy.contiguous(), tiling(*x.shape)
        input_gradient_kernel[grid](x, weight, dy, dx, means, scales, *x.shape, *tile)
        across = (triton.cdiv(len(weight), tile[1]),)
        weight_gradient_kernel[across](x, dy, dweight, dbias, means, scales, *x.shape, *tile)
        return dx, dweight, dbias, None


def layernorm(x, weight, bias, eps):
    return LayerNorm.apply(x, weight, bias, eps)
