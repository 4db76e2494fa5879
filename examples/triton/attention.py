"""Fused attention in Triton, forward and backward. The scores exist one tile at a time."""

import os

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as it is imported.

import triton
import triton.language as tl

ARRAYS = "torch"
DTYPES = ["float32", "float16"]
OFFERS = ["sdpa"]

BLOCK = 64  # of queries and of keys; no load is masked, so the lengths must be multiples of it
DOMAIN = {"sdpa": {"D": [16, 32, 64, 128], "S": {"multiple_of": BLOCK}, "T": "S"}}


@triton.jit
def cells(head, start, length, D: tl.constexpr, BLOCK: tl.constexpr):
    """Where one tile lies in a dense tensor of shape [heads, length, D]."""
    return (head * length + start + tl.arange(0, BLOCK))[:, None] * D + tl.arange(0, D)[None, :]


@triton.jit
def dot(a, b):
    return tl.dot(a.to(b.dtype), b, input_precision="ieee")  # By default float32 is cut to tf32.


@triton.jit
def scores_of(queries, keys, first_query, first_key, scale, CAUSAL: tl.constexpr, BLOCK: tl.constexpr):
    scores = dot(queries, tl.trans(keys)) * scale
    if CAUSAL:
        lanes = tl.arange(0, BLOCK)
        scores = tl.where(first_query + lanes[:, None] >= first_key + lanes[None, :], scores, -float("inf"))
    return scores


@triton.jit
def forward_kernel(
    q, k, v, y, tops, totals, length, group, scale, CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr
):
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    own = cells(head, first, length, D, BLOCK)
    queries = tl.load(q + own)
    top = tl.full([BLOCK], -3.4028234e38, tl.float32)  # Finite, or a tile of -inf would give inf - inf.
    total, mixed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, first + BLOCK if CAUSAL else length, BLOCK):
        theirs = cells(head // group, start, length, D, BLOCK)
        scores = scores_of(queries, tl.load(k + theirs), first, start, scale, CAUSAL, BLOCK)
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        total = total * shrink + tl.sum(weights, 1)
        mixed = mixed * shrink[:, None] + dot(weights, tl.load(v + theirs))
        top = higher
    tl.store(y + own, mixed / total[:, None])
    rows = head * length + first + tl.arange(0, BLOCK)
    tl.store(tops + rows, top)
    tl.store(totals + rows, total)


@triton.jit
def tile_gradients(scores, values, slopes, results, tops, totals):
    """The weights of one tile, and the gradient of its scores. The last two point to its queries' rows."""
    weights = tl.exp(scores - tl.load(tops)[:, None]) / tl.load(totals)[:, None]
    mean = tl.sum(slopes.to(tl.float32) * results.to(tl.float32), 1)
    return weights, weights * (dot(slopes, tl.trans(values)) - mean[:, None])


@triton.jit
def query_gradient_kernel(
    q, k, v, y, dy, dq, tops, totals, length, group, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    own, rows = cells(head, first, length, D, BLOCK), head * length + first + tl.arange(0, BLOCK)
    queries, slopes, results = tl.load(q + own), tl.load(dy + own), tl.load(y + own)
    total = tl.zeros([BLOCK, D], tl.float32)
    for start in range(0, first + BLOCK if CAUSAL else length, BLOCK):
        theirs = cells(head // group, start, length, D, BLOCK)
        keys = tl.load(k + theirs)
        scores = scores_of(queries, keys, first, start, scale, CAUSAL, BLOCK)
        _, dscores = tile_gradients(scores, tl.load(v + theirs), slopes, results, tops + rows, totals + rows)
        total += dot(dscores, keys)
    tl.store(dq + own, total * scale)


@triton.jit
def key_gradient_kernel(
    q, k, v, y, dy, dk, dv, tops, totals, length, group, scale,
    CAUSAL: tl.constexpr, D: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program owns a tile of keys and visits all heads that share it, so it needs no atomics."""
    shared, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    own = cells(shared, first, length, D, BLOCK)
    keys, values = tl.load(k + own), tl.load(v + own)
    dkeys, dvalues = tl.zeros([BLOCK, D], tl.float32), tl.zeros([BLOCK, D], tl.float32)
    for member in range(group):
        head = shared * group + member
        for start in range(first if CAUSAL else 0, length, BLOCK):
            theirs, rows = cells(head, start, length, D, BLOCK), head * length + start + tl.arange(0, BLOCK)
            queries, slopes, results = tl.load(q + theirs), tl.load(dy + theirs), tl.load(y + theirs)
            scores = scores_of(queries, keys, start, first, scale, CAUSAL, BLOCK)
            weights, dscores = tile_gradients(scores, values, slopes, results, tops + rows, totals + rows)
            dvalues += dot(tl.trans(weights), slopes)
            dkeys += dot(tl.trans(dscores), queries)
    tl.store(dk + own, dkeys * scale)
    tl.store(dv + own, dvalues)


def launch(kernel, heads, tensors, causal, scale):
    """One program for each tile of each of that many heads. The tensors begin with q and k."""
    (batch, query_heads, length, depth), key_heads = tensors[0].shape, tensors[1].shape[1]
    grid = (batch * heads, length // BLOCK)
    # Fused into one FMA, `score * scale - top` is not zero at the top, and overflows where scores are vast.
    options = {"num_warps": 8, "num_stages": 1, "enable_fp_fusion": False}
    kernel[grid](*tensors, length, query_heads // key_heads, scale, causal, depth, BLOCK, **options)


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, causal, scale):
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        y = q.new_empty(q.shape)
        tops, totals = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
        launch(forward_kernel, q.shape[1], (q, k, v, y, tops, totals), causal, scale)
        ctx.save_for_backward(q, k, v, y, tops, totals)
        ctx.options = causal, scale
        return y

    @staticmethod
    def backward(ctx, dy):
        q, k, v, y, tops, totals = ctx.saved_tensors
        dy, (dq, dk, dv) = dy.contiguous(), (each.new_empty(each.shape) for each in (q, k, v))
        launch(query_gradient_kernel, q.shape[1], (q, k, v, y, dy, dq, tops, totals), *ctx.options)
        launch(key_gradient_kernel, k.shape[1], (q, k, v, y, dy, dk, dv, tops, totals), *ctx.options)
        return dq, dk, dv, None, None


def sdpa(q, k, v, causal, scale):
    return Attention.apply(q, k, v, causal, scale)
