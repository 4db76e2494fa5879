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
def wide(pointers, inside):
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def forward_kernel(x, weight, bias, y, means, scales, columns, eps, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, y = x + row * columns, y + row * columns
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        sums += wide(x + start + lanes, start + lanes < columns)
    mean = tl.sum(sums, 0) / columns
    # A second pass, since the mean of the squares less the square of the mean would cancel.
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        inside = start + lanes < columns
        centred = tl.where(inside, wide(x + start + lanes, inside) - mean, 0.0)
        squares += centred * centred
    scale = 1 / tl.sqrt_rn(tl.sum(squares, 0) / columns + eps)
    tl.store(means + row, mean)
    tl.store(scales + row, scale)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = at < columns
        normal = (wide(x + at, inside) - mean) * scale
        tl.store(y + at, normal * wide(weight + at, inside) + wide(bias + at, inside), inside)


@triton.jit
def input_gradient_kernel(x, weight, dy, dx, means, scales, columns, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x, dy, dx = x + row * columns, dy + row * columns, dx + row * columns
    mean, scale = tl.load(means + row), tl.load(scales + row)
    sums, products = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = at < columns
        slopes = wide(dy + at, inside) * wide(weight + at, inside)
        sums += slopes
        products += tl.where(inside, slopes * ((wide(x + at, inside) - mean) * scale), 0.0)
    level, tilt = tl.sum(sums, 0) / columns, tl.sum(products, 0) / columns
    for start in range(0, columns, BLOCK):
        at = start + lanes
        inside = at < columns
        slopes = wide(dy + at, inside) * wide(weight + at, inside)
        normal = (wide(x + at, inside) - mean) * scale
        tl.store(dx + at, (slopes - level - normal * tilt) * scale, inside)


@triton.jit
def weight_gradient_kernel(
    x, dy, dweight, dbias, means, scales, rows, columns, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    """One program sums some columns over all rows."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums, products = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, rows, ROWS):
        row = (start + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        cells, inside = row * columns + at[None, :], (row < rows) & (at[None, :] < columns)
        normal = (wide(x + cells, inside) - wide(means + row, row < rows)) * wide(scales + row, row < rows)
        slopes = wide(dy + cells, inside)
        sums += tl.sum(slopes, 0)
        products += tl.sum(slopes * normal, 0)
    tl.store(dweight + at, products, at < columns)
    tl.store(dbias + at, sums, at < columns)


def block_for(columns):
    """Few sizes, since each is compiled."""
    return 256 if columns <= 256 else 4096


class LayerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias, eps):
        x, weight, bias = x.contiguous(), weight.contiguous(), bias.contiguous()
        rows, columns = x.shape
        y = x.new_empty(rows, columns)
        means, scales = (x.new_empty(rows, dtype=torch.float32) for _ in range(2))
        forward_kernel[(rows,)](x, weight, bias, y, means, scales, columns, eps, block_for(columns))
        ctx.save_for_backward(x, weight, means, scales)
        return y

    @staticmethod
    def backward(ctx, dy):
        x, weight, means, scales = ctx.saved_tensors
        (rows, columns), dy = x.shape, dy.contiguous()
        dx, dweight, dbias = x.new_empty(rows, columns), x.new_empty(columns), x.new_empty(columns)
        input_gradient_kernel[(rows,)](x, weight, dy, dx, means, scales, columns, block_for(columns))
        grid = (triton.cdiv(columns, 512),)
        weight_gradient_kernel[grid](x, dy, dweight, dbias, means, scales, rows, columns, 16, 512)
        return dx, dweight, dbias, None


def layernorm(x, weight, bias, eps):
    return LayerNorm.apply(x, weight, bias, eps)
