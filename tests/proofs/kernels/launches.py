"""A program for `kcert prove -- COMMAND`, written as for a GPU. Each kernel's name says what it shows."""

import sys

import torch
import triton
import triton.language as tl
from triton.language.extra.libdevice import tanh
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def in_place(p):
    cells = p + tl.arange(0, 64)
    tl.store(cells, tanh(tl.load(cells).to(tl.float32)).to(p.dtype.element_ty) * tl.load(cells))


@triton.jit
def add_to_empty(x, y):
    i = tl.arange(0, 128)
    tl.store(y + i, tl.load(y + i) + tl.load(x + i))


@triton.jit
def overlapping_views(x, y):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(y + i, tl.load(x + i) + 1)


@triton.jit
def count_down(k, last):
    i = tl.arange(0, 4)
    tl.store(k + i, last - i)


@triton.jit
def look_up(x, k, y):
    i = tl.arange(0, 4)
    tl.store(y + i, tl.load(x + tl.load(k + i)))  # the stray load


@triton.jit
def through_a_table(table):
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(row + tl.arange(0, 8), 1.0)


@triton.autotune([triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})], key=[], cache_results=True)
@triton.jit
def tuned(y, BLOCK: tl.constexpr):
    tl.store(y + tl.arange(0, BLOCK), 1.0)


@triton.jit
def by_descriptor(source, y):
    tile = source.load([0, 0]).to(tl.float32)
    tl.store(y + tl.arange(0, 8), tl.sum(tile, 1))


@triton.jit
def not_interpreted(k):
    i = tl.arange(0, 4)
    tl.store(k + i, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [i], tl.int32, True, 1))


class Halved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / 2

    @staticmethod
    def backward(ctx, grad):
        grad = torch.ones(64, device="cuda", dtype=torch.bfloat16)
        for _ in range(2):
            in_place[(1,)](grad)
        assert abs(grad[0].item() - 0.49) < 0.01
        return grad.float()


def ones(*shape, **options):
    return torch.ones(shape, device="cuda", **options)


print("{ no JSON")
assert torch.cuda.is_available() and ones(1).cpu().to("cuda:0").is_cuda
Halved.apply(ones(64, requires_grad=True)).sum().backward()
add_to_empty[(1,)](ones(128), torch.empty(128).cuda())
add_to_empty[(1,)](ones(128), torch.empty(128).cuda().zero_())
whole = ones(512)
overlapping_views[(2,)](whole, whole[256:])
overlapping_views[(2,)](whole, whole[128:])
k = torch.empty(4, dtype=torch.int32, device="cuda")
for last in (7, 7, 8):
    count_down[(1,)](k, last)
    look_up[(1,)](ones(8), k, ones(4))
rows = [ones(8), ones(7)]
for count in (1, 2):
    through_a_table[(count,)](torch.tensor([row.data_ptr() for row in rows], device="cuda"))
torch.set_default_device("cuda")
assert triton.testing.do_bench(lambda: tuned[(1,)](torch.ones(8))) > 0
by_descriptor[(1,)](TensorDescriptor.from_tensor(ones(8, 64).to(torch.float8_e4m3fn), [8, 64]), ones(8))
not_interpreted[(1,)](k)
look_up[(1,)](ones(8), k.flip(0), ones(4))
sys.exit(4)
